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
    shares = ((values.astype(np.float64) - low) / (high - low)).clip(0, 1)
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
                return np.moveaxis(page.asarray(), page.axes.index("S"), 2)
            if CHANNELS not in (1, 3) and len(shape) == 3:  # The pages are the bands.
                return np.moveaxis(tiff.asarray(), 2 if shape[2] == CHANNELS else 0, 2)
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


def cropped(band: np.ndarray) -> np.ndarray:
    """Reduced as training's cache held it. Then the square of `share` of the shorter side."""
    image, bilinear = Image.fromarray(band), Image.Resampling.BILINEAR
    scale = min(1, (SETTINGS["store_size"] or min(image.size)) / min(image.size))
    image = image.resize((round(image.width * scale), round(image.height * scale)), bilinear)
    side = max(1, round(min(image.size) * SETTINGS["share"]))
    left, top = np.rint((np.array(image.size) - side) / 2).astype(int).tolist()
    square = image.crop((left, top, left + side, top + side))
    return np.asarray(square.resize((SETTINGS["size"],) * 2, bilinear))
