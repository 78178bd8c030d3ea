"""Read the TIFF files that Pillow would misread, or whose extra bands it would drop."""

from typing import Any, BinaryIO, NamedTuple

import numpy as np

from stoker.core.errors import Unreadable
from stoker.core.install import install_command
from stoker.images.depth import refuse_if_large

_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Photometric interpretations.
_ZERO_IS_WHITE, _ZERO_IS_BLACK, _RGB = 0, 1, 2
_COLOUR_BANDS = {_ZERO_IS_BLACK: 1, _RGB: 3}
# The kinds of extra sample that mean transparency.
_ALPHAS = {1, 2}
_ORIENTATION, _GDAL_NODATA = 274, 42113
# The one-band dtypes that Pillow reads correctly, without needing imagecodecs.
_RIGHT_IN_PILLOW = {"<u2", ">u2", "<i2", "<i4", "<f4"}


class NoCodec(Unreadable):
    """Raised if a TIFF's compression needs a missing codec. `args[1]` is the number of bands."""

    def __str__(self) -> str:
        return str(self.args[0])


class Tiff(NamedTuple):
    """The contents of a TIFF file."""

    # HWC. Pixels that the file marks as missing are masked.
    values: np.ndarray
    # Whether the first three bands are red, green and blue.
    is_rgb: bool = False
    orientation: int = 1
    # Whether the file has further pages, which were not read.
    has_pages: bool = False


def read_tiff(
    file: BinaryIO,
    max_megapixels: float,
    channels: int | None,
    obeys_tags: bool,
    only_one_band: bool = False,
) -> Tiff | None:
    """Read a TIFF file, or return None if it is not a TIFF or Pillow should read it.

    Args:
        file: An open file, which is left at its start.
        max_megapixels: A larger image is refused before it is decoded.
        channels: If a file has this many pages of one band, the pages are read as its bands.
        obeys_tags: False leaves one-band files to Pillow, and ignores `GDAL_NODATA`.
        only_one_band: Leave a file of several bands to Pillow.
    """
    start = file.read(4)
    file.seek(0)
    if start not in _STARTS:
        return None
    import tifffile

    try:
        with tifffile.TiffFile(file) as tiff:
            page: Any = tiff.pages.first
            if only_one_band and page.samplesperpixel > 1:
                return None
            no_data = _no_data_value(page) if obeys_tags else None
            if not _pillow_keeps_every_band(page) or (no_data is not None and _is_deep_rgb(page)):
                refuse_if_large(page.imagewidth, page.imagelength, max_megapixels)
                values = np.moveaxis(_decoded(page, page), page.axes.index("S"), 2)
                return Tiff(_checked(values, no_data), page.photometric == _RGB)
            shape = tiff.series[0].shape if page.samplesperpixel == 1 else ()
            if channels not in (None, 1, 3) and len(shape) == 3 and channels in shape[::2]:
                refuse_if_large(*(shape[:2] if shape[2] == channels else shape[1:]), max_megapixels)
                values = _decoded(tiff.series[0], page)
                values = values if shape[2] == channels else np.moveaxis(values, 0, 2)
                return Tiff(_checked(values, no_data))
            if obeys_tags and _is_one_deep_band(page):
                refuse_if_large(page.imagewidth, page.imagelength, max_megapixels)
                return _one_band(file, page, no_data)._replace(has_pages=len(tiff.pages) > 1)
            return None
    # Leave a damaged file to Pillow, whose error says what is wrong.
    except (tifffile.TiffFileError, IndexError):
        return None
    finally:
        file.seek(0)


def _one_band(file: BinaryIO, page: Any, no_data: float | None) -> Tiff:
    orientation = int(page.tags.valueof(_ORIENTATION, 1))
    try:
        values = _decoded(page, page)
    except NoCodec:
        stored_type = page.dtype.newbyteorder(page.parent.byteorder).str
        if stored_type not in _RIGHT_IN_PILLOW or page.photometric != _ZERO_IS_BLACK:
            raise
        from PIL.TiffImagePlugin import TiffImageFile

        file.seek(0)
        # Pillow also turns the image upright.
        values, orientation = np.asarray(TiffImageFile(file)).astype(page.dtype), 1
    values = _checked(values.reshape(*values.shape[:2], -1)[..., :1], no_data)
    if page.photometric == _ZERO_IS_WHITE:
        values = 1 - values if values.dtype.kind == "f" else ~values
    return Tiff(values, orientation=orientation if 1 <= orientation <= 8 else 1)


def _is_one_deep_band(page: Any) -> bool:
    is_grey = page.samplesperpixel == 1 and page.photometric in (_ZERO_IS_WHITE, _ZERO_IS_BLACK)
    is_deep = page.dtype is not None and page.dtype not in (np.uint8, np.bool_)
    return is_grey and is_deep and len(page.shape) == 2


def _is_deep_rgb(page: Any) -> bool:
    return page.photometric == _RGB and page.samplesperpixel == 3 and page.dtype != np.uint8


def _pillow_keeps_every_band(page: Any) -> bool:
    if page.samplesperpixel == 1 or page.photometric not in _COLOUR_BANDS:
        return True
    colours, extras = _COLOUR_BANDS[page.photometric], page.extrasamples
    has_depth = page.dtype == np.uint8 or (
        page.dtype == np.uint16 and colours == 3 and page.axes[-1] == "S"
    )
    has_bands = page.samplesperpixel == colours + len(extras) <= colours + 1
    return has_depth and has_bands and _ALPHAS.issuperset(extras)


def _no_data_value(page: Any) -> float | None:
    if (text := page.tags.valueof(_GDAL_NODATA)) is None or not str(text).strip():
        return None
    try:
        return float(str(text).replace(",", "."))
    except ValueError:
        raise Unreadable(f"its GDAL_NODATA tag, {text!r:.40}, is not a number") from None


def _decoded(part: Any, page: Any) -> np.ndarray:
    try:
        return part.asarray(maxworkers=1)
    except (ValueError, ImportError, NotImplementedError) as error:
        if "imagecodecs" not in str(error):
            raise
        fix = f"its compression needs an extra: {install_command('tiff')}"
        raise NoCodec(fix, page.samplesperpixel) from error


def _checked(values: np.ndarray, no_data: float | None) -> np.ndarray:
    """Mask the missing pixels, and refuse any other value that is not a finite number."""
    if no_data is not None and values.dtype.kind in "iuf":
        # The tag is text, which may have fewer digits than the float32 value that it means.
        tolerance = 1e-5 if values.dtype.kind == "f" and abs(no_data) > 1e30 else 0
        with np.errstate(over="ignore", invalid="ignore"):
            is_missing = (values == no_data) | (np.isnan(values) & np.isnan(no_data))
            if tolerance:
                is_missing |= np.isclose(values.astype(np.float64), no_data, tolerance)
        values = np.ma.masked_array(np.where(is_missing, 0, values), is_missing)
    return finite(values)


def finite(values: np.ndarray) -> np.ndarray:
    """Return these values, or raise `Unreadable` if any is NaN, infinite or not a number."""
    if values.dtype.kind not in "iuf" or not np.isfinite(np.ma.getdata(values)).all():
        raise Unreadable("some of its values are NaN, infinite or not numbers; fill them in")
    return values
