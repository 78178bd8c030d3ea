"""From image files to what the network takes, as in training. It needs NumPy and Pillow."""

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
        image = as_rgb(ImageOps.exif_transpose(opened))
    image = image.resize(reduced(image.size), Image.Resampling.BILINEAR)
    if SETTINGS["store_format"] == "jpeg":
        image.save(compressed := io.BytesIO(), "JPEG", quality=90, subsampling="4:2:0")
        return Image.open(compressed)
    return image


def reduced(size: tuple[int, int]) -> tuple[int, int]:
    """The size, with its shorter side at most `store_size`."""
    scale = min(1, (SETTINGS["store_size"] or min(size)) / min(size))
    return round(size[0] * scale), round(size[1] * scale)


def as_rgb(image: Any) -> Image.Image:
    """As a viewer would show it: deep grey scaled down, and anything transparent on white."""
    if image.mode.startswith(("I", "F")):
        grey = np.asarray(image, np.float32) * (255 / (1 if image.mode == "F" else 65535))
        image = Image.fromarray(np.rint(grey).astype(np.uint8))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB")
    if image.has_transparency_data:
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
