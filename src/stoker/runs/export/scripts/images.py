"""Preprocess image files for the network, as in training.

This script needs NumPy and Pillow. Images of more than 8 bits also need tifffile or OpenCV.
"""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

SETTINGS = json.loads(Path(__file__).with_name("model.json").read_bytes())["images"]
CHANNELS = SETTINGS["channels"]


def samples_in(path: Path) -> list[Path]:
    """Return the samples in a file. An image file is one sample."""
    return [path]


def batch(files: list[Any]) -> dict[str, np.ndarray]:
    """Return the network's inputs for a list of paths or open files, such as `io.BytesIO(data)`."""
    pixels = np.stack([*map(shares_of, files)])
    pixels = pixels[..., ::-1] if SETTINGS["bgr"] and CHANNELS == 3 else pixels
    normalised = (pixels - SETTINGS["mean"]) / SETTINGS["std"]
    return {"image": np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)}


def size_of(file: Any) -> tuple[int, int]:
    """Return the width and the height of the upright image."""
    if SETTINGS["full_depth"]:
        _, height, width = bands_of(file).shape
        return width, height
    with Image.open(file) as opened:
        return ImageOps.exif_transpose(opened).size


def shares_of(file: Any) -> np.ndarray:
    """Return the cropped image as HWC, from 0 for black to 1 for white."""
    if not SETTINGS["full_depth"]:
        return cropped(stored(file)) / 255
    bands = map(Image.fromarray, bands_of(file))
    return np.dstack([cropped(b.resize(reduced(b.size), Image.Resampling.BILINEAR)) for b in bands])


def stored(file: Any) -> Image.Image:
    """Return the upright image, resized and compressed as it was in the training cache."""
    with Image.open(file) as opened:
        # Decode a large JPEG at a fraction of its size.
        opened.draft(None, reduced(opened.size))
        image = as_rgb(ImageOps.exif_transpose(with_scaled_colours(opened)))
    image = image.resize(reduced(image.size), Image.Resampling.BILINEAR)
    if SETTINGS["store_format"] == "jpeg":
        image.save(compressed := io.BytesIO(), "JPEG", quality=90, subsampling="4:2:0")
        return Image.open(compressed)
    return image


def reduced(size: tuple[int, int]) -> tuple[int, int]:
    """Scale a size down, so that its shorter side is at most `store_size`."""
    scale = min(1, (SETTINGS["store_size"] or min(size)) / min(size))
    return round(size[0] * scale), round(size[1] * scale)


def scaled(values: np.ndarray, white: int) -> np.ndarray:
    """Scale values to uint8, from `pixel_range` if that is set, or else from 0 to `white`."""
    low, high = SETTINGS["pixel_range"] or (0, white)
    exact = values.astype(np.result_type(values.dtype, np.float32))
    return np.rint(((exact - low) * (255 / (high - low))).clip(0, 255)).astype(np.uint8)


def with_scaled_colours(image: Any) -> Any:
    """Scale a 16-bit colour image by `pixel_range`.

    OpenCV decodes the image, because Pillow keeps only the upper 8 bits of each colour.
    """
    if not SETTINGS["pixel_range"] or image.mode not in ("RGB", "RGBA"):
        return image
    if image.format not in ("PNG", "TIFF", "PPM"):
        return image
    import cv2

    image.fp.seek(0)
    values: Any = cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype != np.uint16:
        return image
    bands = np.dstack([scaled(values[..., 2::-1], 65535), (values[..., 3:] >> 8).astype(np.uint8)])
    result = Image.fromarray(bands)
    result.info = {key: value for key, value in image.info.items() if key == "exif"}
    return result


def as_rgb(image: Any) -> Image.Image:
    """Convert an image to 8-bit RGB, with any transparent parts on a white background."""
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(scaled(np.asarray(image), 1 if image.mode == "F" else 65535))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB")
    if image.has_transparency_data and (SETTINGS["has_alpha"] or image.mode not in ("RGBA", "LA")):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def cropped(image: Image.Image) -> np.ndarray:
    """Return the central box of `size` pixels, which spans `share` of the image."""
    size, sides = np.broadcast_to(SETTINGS["size"], 2)[::-1], np.array(image.size)
    resample, wanted = Image.Resampling[SETTINGS["interpolation"].upper()], tuple(size.tolist())
    # The axis along which the box reaches the image's edges first.
    tight = (sides / size).argmin()
    if SETTINGS["crops_first"]:
        box = np.rint(sides[tight] * size / size[tight] * SETTINGS["share"]).clip(1).astype(int)
        box = sides if SETTINGS["squash"] else box
        corner = np.rint((sides - box) / 2).astype(int)
        image = image.crop((*corner.tolist(), *(corner + box).tolist()))
        is_mild = (box <= 1.25 * size).all() and SETTINGS["interpolation"] == "bilinear"
        if SETTINGS["full_depth"] or not is_mild:
            return np.asarray(image.resize(wanted, resample))
        # A small change is not antialiased.
        scale = (box[0] / size[0], 0, 0, 0, box[1] / size[1], 0)
        return np.asarray(image.transform(wanted, Image.Transform.AFFINE, scale, resample))
    resized = (size / SETTINGS["share"] + 1e-6).astype(int)
    if not SETTINGS["squash"]:
        resized = resized[tight] * sides // sides[tight]
    spare = (resized - size) / 2
    corner = np.where((spare < 0) | SETTINGS["rounds_down"], np.trunc(spare), np.rint(spare))
    left, top = corner.astype(int).tolist()
    whole = image.resize(tuple(resized.tolist()), resample)
    return np.asarray(whole.crop((left, top, left + wanted[0], top + wanted[1])))


# The rest reads images that are not 8-bit RGB, at their full depth.


def bands_of(file: Any) -> np.ndarray:
    """Return the network's input channels as CHW, from 0 for black to 1 for white."""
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
    """Decode a file's pixel values, as HW or HWC."""
    if data[:2] in (b"II", b"MM"):
        import tifffile

        with tifffile.TiffFile(io.BytesIO(data)) as tiff:
            page: Any = tiff.pages.first
            shape = tiff.series[0].shape
            # Photometric 1 is greyscale, and 2 is RGB.
            if page.samplesperpixel > 1 and page.photometric in (1, 2):
                return masked(np.moveaxis(page.asarray(), page.axes.index("S"), 2), page)
            if CHANNELS not in (1, 3) and len(shape) == 3:
                # Each page of the TIFF is one band.
                return masked(
                    np.moveaxis(tiff.asarray(), 2 if shape[2] == CHANNELS else 0, 2), page
                )
            is_deep_grey = page.photometric in (0, 1) and page.dtype not in (np.uint8, np.bool_)
            if is_deep_grey and SETTINGS["obeys_tiff_tags"]:
                return one_band(data, page)
    with Image.open(io.BytesIO(data)) as opened:
        if opened.format in ("PNG", "PPM") and opened.mode in ("RGB", "RGBA"):
            # Pillow keeps only the upper 8 bits of a 16-bit colour.
            import cv2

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
