"""Decode an image file as a viewer shows it, and reduce it for the cache."""

import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from typing import BinaryIO, TypeVar

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from stoker.core.errors import Unreadable
from stoker.core.install import install_command
from stoker.core.parallel import stage
from stoker.core.patches import without_pillows_limit
from stoker.images.compiled.calls import Program
from stoker.images.compiled.instructions import Draw, Filter
from stoker.images.depth import PixelFormat, Range, refuse_if_large, to_bytes
from stoker.images.rules import Rule, program_of
from stoker.images.tiff import read_tiff

# Pillow supports more formats, but among them is EPS, which it would run with Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "ICO", "TGA")
_HEIC = {".heic", ".heif", ".hif"}
# These files count as samples, so that they are reported as unreadable and not skipped silently.
_UNSUPPORTED = {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".eps", ".exr", ".hdr", ".jxl", ".nef"}
_UNSUPPORTED |= {".orf", ".psd", ".raf", ".rw2", ".svg"}
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".bmp", ".gif"}
SUFFIXES |= {".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".ico", ".tga"}
SUFFIXES |= _HEIC | _UNSUPPORTED

_TOO_LARGE_FOR_PILLOW = (Image.DecompressionBombError, Image.DecompressionBombWarning)
_READ_AT_ONCE = 1 << 24  # A larger file may be refused from its header alone.
# For each EXIF orientation: whether x and y swap, and then whether x and whether y is mirrored.
TURNS = {
    2: (0, 1, 0),
    3: (0, 1, 1),
    4: (0, 0, 1),
    5: (1, 0, 0),
    6: (1, 1, 0),
    7: (1, 1, 1),
    8: (1, 0, 1),
}
_BITS_PER_SAMPLE = 258  # A TIFF tag.
AS_VIEWED = PixelFormat()

T = TypeVar("T")


@lru_cache(maxsize=256)
def _shrinking(height: int, width: int) -> Program:
    """Return the program that matches torchvision's antialiased resize."""
    kind = Filter.ANTIALIASED_LINEAR
    return program_of(Rule(Draw.RESIZE, height=height, width=width, kind=kind, is_precise=True))


def suffix_of(path: str) -> str:
    """Return a file name's suffix in lower case."""
    _, dot, suffix = path.rpartition(".")  # `splitext` takes five times as long.
    return f".{suffix.lower()}" if dot and "/" not in suffix and "\\" not in suffix else ""


def is_image(path: str) -> bool:
    """Return True if a file is an image, judging by its suffix or else by its contents.

    Args:
        path: The file's path. The file is opened only if its suffix is not a known image suffix.

    Returns:
        True for an image, even one whose format Stoker cannot decode, such as camera raw.

    Example:
        >>> is_image("photos/cat.JPG")
        True
    """
    if path.endswith((".jpg", ".JPEG", ".png")) or suffix_of(path) in SUFFIXES:
        return True
    try:
        with Image.open(path, formats=_FORMATS[:-2]):  # ICO and TGA headers are too easy to match.
            return True
    except _TOO_LARGE_FOR_PILLOW:
        return True
    except (OSError, ValueError):
        return False


def open_image(path: str) -> BinaryIO:
    """Open an image file. A small file is read into memory with a single call."""
    suffix = suffix_of(path)
    if suffix in _UNSUPPORTED:
        raise Unreadable(f"{suffix} files are not supported; convert it to PNG or JPEG")
    with explained(), stage("read"):
        file = io.FileIO(path)
        if os.fstat(file.fileno()).st_size >= _READ_AT_ONCE:
            return io.BufferedReader(file)
        with file:
            return io.BytesIO(file.readall())


def decode(
    path: str, store_size: int | None, max_megapixels: float, levels: PixelFormat = AS_VIEWED
) -> np.ndarray:
    """Decode an image file to HWC, and reduce its shorter side to at most `store_size`."""
    with open_image(path) as file:
        return decode_file(file, store_size, max_megapixels, levels)


def decode_file(
    file: BinaryIO, store_size: int | None, max_megapixels: float, levels: PixelFormat = AS_VIEWED
) -> np.ndarray:
    """Decode an open file, or bytes from a store, as `decode` does."""
    with explained(), stage("decode"):
        if isinstance(file, io.BytesIO) and (data := file.getvalue()).startswith(b"\xff\xd8\xff"):
            # On failure, fall back to Pillow, which is more tolerant and has clearer errors.
            with suppress(Exception):
                return _plain_jpeg(data, store_size, max_megapixels)
        if (grey := _one_band_tiff(file, max_megapixels, levels)) is not None:
            return reduced(grey.repeat(3, axis=2), store_size)
        return look_at(file, max_megapixels, partial(_pixels, store_size=store_size, levels=levels))


def _one_band_tiff(file: BinaryIO, max_megapixels: float, levels: PixelFormat) -> np.ndarray | None:
    """Decode a one-band TIFF of more than 8 bits to upright `uint8`. Other files return None."""
    tiff = read_tiff(file, max_megapixels, None, levels.obeys_tiff_tags, only_one_band=True)
    if tiff is None:
        return None
    pixels = to_bytes(tiff.values, levels.pixel_range or viewed_range(tiff.values))
    return upright(pixels, tiff.orientation)


def look_at(file: BinaryIO, max_megapixels: float, look: Callable[[Image.Image], T]) -> T:
    """Open a file with Pillow, check its size against the limit, and return `look(image)`."""
    start = file.read(32)
    if not start:
        raise Unreadable("the file is empty")
    formats: tuple[str, ...] = _FORMATS
    if start[4:11] in (b"ftyphei", b"ftyphev", b"ftypmif"):
        formats += _heic_format(required=b"avif" not in start)
    with suppress(*_TOO_LARGE_FOR_PILLOW), Image.open(file, formats=formats) as image:
        return look(_within_limit(image, max_megapixels))
    # The image is above Pillow's own limit, so `max_megapixels` alone decides.
    with without_pillows_limit(), Image.open(file, formats=formats) as image:
        return look(_within_limit(image, max_megapixels))


def from_pillow(
    image: Image.Image, store_size: int | None, max_megapixels: float, levels: PixelFormat
) -> np.ndarray:
    """Convert a PIL image that the caller has opened, as `decode` does, without changing it."""
    with explained():
        _within_limit(image, max_megapixels).load()
        return _pixels(image, store_size, levels)


def has_deep_colour(image: Image.Image) -> bool:
    """Return True for a 16-bit colour file, not yet loaded, that Pillow would cut to 8 bits."""
    if image.mode not in ("RGB", "RGBA") or not (tiles := getattr(image, "tile", None)):
        return False
    if image.format == "PPM":
        return tiles[0].codec_name == "ppm" and tiles[0].args[-1] > 255
    bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, ())
    return 16 in bits or (image.format == "PNG" and ";16" in tiles[0].args)


def deep_values(image: Image.Image) -> np.ndarray | None:
    """Return the HW or HWC pixels of an image of more than 8 bits, or None for other images."""
    if has_deep_colour(image):
        return _deep_colours(image.fp)  # type: ignore[attr-defined]
    if not image.mode.startswith(("I", "F")):
        return None
    values = np.asarray(image)
    if not np.isfinite(values).all():
        raise Unreadable("some of its values are NaN or infinite; fill them in")
    return values


@contextmanager
def explained() -> Iterator[None]:
    """Turn the errors of reading an image into `Unreadable`."""
    try:
        yield
    except UnidentifiedImageError as error:
        raise Unreadable("it is not an image, or its header is damaged") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        if "truncated" in str(error).lower():
            raise Unreadable("the file ends early") from error
        cause = getattr(error, "strerror", None) or f"the file is damaged ({str(error).strip()})"
        raise Unreadable(cause) from error


def reduced(pixels: np.ndarray, store_size: int | None) -> np.ndarray:
    """Shrink an image so that its shorter side is at most `store_size`."""
    size = reduced_size(pixels.shape[0], pixels.shape[1], store_size)
    return pixels if size == pixels.shape[:2] else _shrinking(*size).apply(pixels)


def _plain_jpeg(data: bytes, store_size: int | None, max_megapixels: float) -> np.ndarray:
    """Decode an ordinary JPEG directly into an array, with the same pixels as Pillow."""
    height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    is_usual = min(height, width) >= 8 and height * width <= max_megapixels * 1e6
    if colours not in ("YCbCr", "Gray") or not is_usual:
        raise ValueError("not a plain JPEG")
    least = reduced_size(height, width, store_size)
    spare = min(height // least[0], width // least[1])
    # A JPEG can be decoded at a half, a quarter or an eighth of its size.
    scale = 1 << min(spare.bit_length() - 1, 3)
    pixels = simplejpeg.decode_jpeg(
        data, min_height=-(-height // scale), min_width=-(-width // scale), min_factor=scale
    )
    orientation = 1
    if b"Exif" in data or b":Orientation" in data:
        with JpegImageFile(io.BytesIO(data)) as image:  # Its size has been checked.
            orientation = orientation_of(image)
    return upright(reduced(pixels, store_size), orientation)


def _within_limit(image: Image.Image, max_megapixels: float) -> Image.Image:
    refuse_if_large(image.width, image.height, max_megapixels)
    return image


def _pixels(image: Image.Image, store_size: int | None, levels: PixelFormat) -> np.ndarray:
    image.draft(None, reduced_size(image.width, image.height, store_size))
    rgb = as_rgb(_to_eight_bits(image, levels.pixel_range), levels.has_alpha)
    return upright(reduced(np.asarray(rgb), store_size), orientation_of(image))


def frame_of(image: Image.Image) -> tuple[int, int, int]:
    """Return an image's height and width before EXIF rotation, and its EXIF orientation."""
    orientation, (width, height) = orientation_of(image), image.size
    if orientation not in TURNS:
        return height, width, 1
    is_swapped = image.format == "TIFF" and orientation > 4  # Pillow gives its upright size.
    return (width, height, orientation) if is_swapped else (height, width, orientation)


def orientation_of(image: Image.Image) -> int:
    """Return an image's EXIF orientation, which is 1 for an upright image."""
    with suppress(SyntaxError, ValueError, OSError, struct.error):  # Viewers ignore bad EXIF too.
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip an image's pixels according to an EXIF orientation."""
    if orientation not in TURNS:
        return pixels
    swaps, mirrors_x, mirrors_y = TURNS[orientation]
    turned = pixels.swapaxes(0, 1) if swaps else pixels
    return turned[:: -1 if mirrors_y else 1, :: -1 if mirrors_x else 1].copy()


def reduced_size(side: int, other: int, store_size: int | None) -> tuple[int, int]:
    """Return the two sides of an image after its shorter side is reduced to `store_size`."""
    scale = min(1.0, store_size / min(side, other)) if store_size else 1.0
    return round(side * scale), round(other * scale)


def as_rgb(image: Image.Image, has_alpha: bool) -> Image.Image:
    """Convert an 8-bit image to RGB as a viewer does, with transparency blended onto white."""
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    if image.has_transparency_data and (has_alpha or image.mode not in ("RGBA", "LA")):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def viewed_range(values: np.ndarray) -> Range:
    """Return the black and white that a viewer assumes: 0 and 1 for floats, else 0 and 65535."""
    white = 1 if values.dtype.kind == "f" else 65535
    if np.ma.count(values) and not 0 <= values.min() <= values.max() <= white:
        raise Unreadable(
            f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}, "
            "so its black and white are unknown; rescale it, or train with data.pixel_range"
        )
    return 0, white


def _to_eight_bits(image: Image.Image, ends: Range | None) -> Image.Image:
    """Scale an image of more than 8 bits to `uint8`, from `ends` or else its dtype's range.

    Pillow's `convert` cannot be used, because it clips every value above 255 to white.
    """
    values = deep_values(image) if ends or not has_deep_colour(image) else None
    image.load()
    if values is None:
        return image
    pixels = to_bytes(values, ends or viewed_range(values))
    if values.shape[2:] == (4,):
        pixels[..., 3] = values[..., 3] >> 8
    elif values.ndim == 2 and "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    return Image.fromarray(pixels)


def _deep_colours(file: BinaryIO) -> np.ndarray:
    import cv2

    file.seek(0)
    values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype != np.uint16 or values.ndim != 3:
        raise Unreadable("its 16-bit bands cannot be decoded; save it with three or four")
    return values[..., [2, 1, 0, 3][: values.shape[2]]]


@cache
def _heic_format(required: bool) -> tuple[str, ...]:
    try:
        import pillow_heif
    except ImportError:
        if required:
            raise Unreadable(f"HEIC needs an extra: {install_command('heic')}") from None
        return ()
    pillow_heif.register_heif_opener()
    return ("HEIF",)
