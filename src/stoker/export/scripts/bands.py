"""From image files of any depth and bands to what the network takes, as in training.

It needs NumPy, Pillow and tifffile, and for colours of 16 bits in other formats OpenCV.
"""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageOps

SETTINGS = json.loads(Path(__file__).with_name("model.json").read_bytes())["images"]
CHANNELS = SETTINGS["channels"]


def samples_in(path: Path) -> list[Any]:
    """A file is one image."""
    return [path]


def batch(files: list[Any]) -> dict[str, np.ndarray]:
    """Each of `files` is a path, or an open file such as `io.BytesIO(upload)`."""
    pixels = np.stack([np.dstack([*map(cropped, bands_of(file))]) for file in files])
    pixels = pixels[..., ::-1] if SETTINGS["bgr"] and CHANNELS == 3 else pixels
    normalised = (pixels - SETTINGS["mean"]) / SETTINGS["std"]
    return {"image": np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)}


def bands_of(file: Any) -> np.ndarray:
    """Each of the network's channels, from 0 for black to 1 for white."""
    data = file.getvalue() if isinstance(file, io.BytesIO) else None
    values = np.atleast_3d(
        values_of(data or (file.read() if hasattr(file, "read") else Path(file).read_bytes()))
    )
    white = 255 if values.dtype == np.uint8 else 1 if values.dtype.kind == "f" else 65535
    low, high = (white != 255 and SETTINGS["pixel_range"]) or (0, white)
    if SETTINGS["band_ranges"] and values.shape[2] > 1 and white != 255:
        ranges = [*SETTINGS["band_ranges"], *[(low, high)] * values.shape[2]]
        low, high = np.array(ranges[: values.shape[2]]).T
    # A missing pixel is black.
    shares = np.ma.filled(((values.astype(np.float64) - low) / (high - low)).clip(0, 1), 0)
    if SETTINGS["has_alpha"] and values.shape[2] == 4:
        opacity = values[..., 3:] / white
        shares = shares[..., :3] * opacity + (1 - opacity)
    if (shares.shape[2], CHANNELS) == (3, 1):
        shares = shares @ np.array([[0.2989], [0.587], [0.114]])
    shares = shares.repeat(3, axis=2) if (shares.shape[2], CHANNELS) == (1, 3) else shares
    if shares.shape[2] < CHANNELS:
        raise ValueError(f"{file} has {shares.shape[2]} bands, and the model takes {CHANNELS}.")
    return shares[..., :CHANNELS].transpose(2, 0, 1).astype(np.float32)


def values_of(data: bytes) -> np.ndarray:
    """A file's values, as HW or HWC."""
    if data[:2] in (b"II", b"MM"):
        with tifffile.TiffFile(io.BytesIO(data)) as tiff:
            page: Any = tiff.pages.first
            shape = tiff.series[0].shape
            if page.samplesperpixel > 1 and page.photometric in (1, 2):  # Grey, or RGB.
                return masked(np.moveaxis(page.asarray(), page.axes.index("S"), 2), page)
            if CHANNELS not in (1, 3) and len(shape) == 3:  # The pages are the bands.
                return masked(
                    np.moveaxis(tiff.asarray(), 2 if shape[2] == CHANNELS else 0, 2), page
                )
            is_deep_grey = page.photometric in (0, 1) and page.dtype not in (np.uint8, np.bool_)
            if is_deep_grey and SETTINGS["obeys_tiff_tags"]:
                return one_band(data, page)
    with Image.open(io.BytesIO(data)) as opened:
        if opened.format in ("PNG", "PPM") and opened.mode in ("RGB", "RGBA"):
            import cv2  # Pillow keeps only the upper half of a 16-bit colour.

            colours: Any = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
            if colours.dtype == np.uint16:
                return colours[..., [2, 1, 0, 3][: colours.shape[2]]]
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")) or (image.mode == "LA" and CHANNELS == 2):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def one_band(data: bytes, page: Any) -> np.ndarray:
    """Return the upright values of a TIFF that has one band of more than 8 bits."""
    try:
        values, turn = page.asarray(), page.tags.valueof("Orientation", 1)
    # Without imagecodecs, only Pillow can decompress some files. It also turns them upright.
    except (ValueError, ImportError):
        values, turn = np.asarray(Image.open(io.BytesIO(data))), 1
    values = masked(values.T if turn > 4 else values, page)
    # In such a file, zero is white.
    if page.photometric == 0:
        values = 1 - values if values.dtype.kind == "f" else ~values
    return values[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]


def masked(values: np.ndarray, page: Any) -> np.ndarray:
    """Mask the pixels that the TIFF's tag GDAL_NODATA marks as missing."""
    text = page.tags.valueof("GDAL_NODATA", "").strip().replace(",", ".")
    if not text or not SETTINGS["obeys_tiff_tags"]:
        return values
    # The tag may have fewer digits than the float32 that it stands for.
    tolerance = 1e-5 if abs(float(text)) > 1e30 else 1e-7 * (values.dtype == np.float32)
    is_missing = np.isclose(values.astype(np.float64), float(text), tolerance, 0, equal_nan=True)
    return np.ma.masked_array(np.where(is_missing, 0, values), is_missing)


def cropped(band: np.ndarray) -> np.ndarray:
    """Reduced as training's cache held it. Then the square of `share` of the shorter side."""
    image, bilinear = Image.fromarray(band), Image.Resampling.BILINEAR
    scale = min(1, (SETTINGS["store_size"] or min(image.size)) / min(image.size))
    image = image.resize((round(image.width * scale), round(image.height * scale)), bilinear)
    side = max(1, round(min(image.size) * SETTINGS["share"]))
    left, top = np.rint((np.array(image.size) - side) / 2).astype(int).tolist()
    square = image.crop((left, top, left + side, top + side))
    return np.asarray(square.resize((SETTINGS["size"],) * 2, bilinear))
