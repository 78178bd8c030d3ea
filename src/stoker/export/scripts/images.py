"""From image files to what the network takes, as in training.

It needs NumPy and Pillow, and for colours of 16 bits OpenCV.
"""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

SETTINGS = json.loads(Path(__file__).with_name("model.json").read_bytes())["images"]


def samples_in(path: Path) -> list[Any]:
    """A file is one image."""
    return [path]


def batch(files: list[Any]) -> dict[str, np.ndarray]:
    """Each of `files` is a path, or an open file such as `io.BytesIO(upload)`."""
    pixels = np.stack([cropped(stored(file)) for file in files]) / 255
    pixels = pixels[..., ::-1] if SETTINGS["bgr"] else pixels
    normalised = (pixels - SETTINGS["mean"]) / SETTINGS["std"]
    return {"image": np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)}


def stored(file: Any) -> Image.Image:
    """The upright image, reduced and compressed as training's cache held it."""
    with Image.open(file) as opened:
        opened.draft(None, reduced(opened.size))  # A large JPEG is decoded at a fraction.
        image = as_rgb(ImageOps.exif_transpose(with_scaled_colours(opened)))
    image = image.resize(reduced(image.size), Image.Resampling.BILINEAR)
    if SETTINGS["store_format"] == "jpeg":
        image.save(compressed := io.BytesIO(), "JPEG", quality=90, subsampling="4:2:0")
        return Image.open(compressed)
    return image


def reduced(size: tuple[int, int]) -> tuple[int, int]:
    """The size, with its shorter side at most `store_size`."""
    scale = min(1, (SETTINGS["store_size"] or min(size)) / min(size))
    return round(size[0] * scale), round(size[1] * scale)


def scaled(values: np.ndarray, white: int) -> np.ndarray:
    """Deep values as bytes. They span `pixel_range`, or else 0 to `white`."""
    low, high = SETTINGS["pixel_range"] or (0, white)
    exact = values.astype(np.result_type(values.dtype, np.float32))
    return np.rint(((exact - low) * (255 / (high - low))).clip(0, 255)).astype(np.uint8)


def with_scaled_colours(image: Any) -> Any:
    """Pillow keeps only the upper half of a 16-bit colour."""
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
    """Deep grey is scaled down, and anything transparent is shown on white."""
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(scaled(np.asarray(image), 1 if image.mode == "F" else 65535))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB")
    if image.has_transparency_data and (SETTINGS["has_alpha"] or image.mode not in ("RGBA", "LA")):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def cropped(image: Image.Image) -> np.ndarray:
    """The central square of `size` pixels, which spans `share` of the shorter side."""
    size, sides = SETTINGS["size"], np.array(image.size)
    resample = Image.Resampling[SETTINGS["interpolation"].upper()]
    if SETTINGS["crops_first"]:
        side = max(1, round(sides.min() * SETTINGS["share"]))
        left, top = np.rint((sides - side) / 2).astype(int).tolist()
        square = image.crop((left, top, left + side, top + side))
        if side > 1.25 * size:
            return np.asarray(square.resize((size, size), resample))
        scale = (side / size, 0, 0, 0, side / size, 0)  # A small change is not antialiased.
        return np.asarray(square.transform((size, size), Image.Transform.AFFINE, scale, resample))
    side = int(size / SETTINGS["share"] + 1e-6)
    resized = side * sides // (sides if SETTINGS["squash"] else sides.min())
    spare = (resized - size) / 2
    corner = np.where((spare < 0) | SETTINGS["rounds_down"], np.trunc(spare), np.rint(spare))
    left, top = corner.astype(int).tolist()
    whole = image.resize(tuple(resized.tolist()), resample)
    return np.asarray(whole.crop((left, top, left + size, top + size)))
