"""The pixel format of a dataset, and the scaling of *deep* images, which have more than 8 bits."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Len

from stoker.core.errors import Unreadable, UserError

Range = tuple[float, float]  # The values that become black and white.
TypedRange = Literal["auto"] | Annotated[list[float], Len(2, 2)] | None
Channels = Literal["auto"] | Annotated[int, Ge(1)]
FEW_LEVELS = 16
# The weights of red, green and blue in a grey value.
GREY = (0.2989, 0.587, 0.114)


@dataclass(frozen=True)
class PixelFormat:
    """Describes how a dataset's images are decoded. The defaults match an image viewer."""

    pixel_range: Range | None = None
    # If False, a fourth band is a measurement, such as near infrared, and not transparency.
    has_alpha: bool = True
    channels: int = 3
    # If True, images stay `uint16`. `bands.py` then decodes them, and torch augments them.
    full_depth: bool = False
    # For images of several bands: the range of each band, in place of `pixel_range`.
    band_ranges: tuple[Range, ...] = ()
    # If True, a one-band TIFF is read in its own dtype, and `GDAL_NODATA` marks missing pixels.
    obeys_tiff_tags: bool = True

    @classmethod
    def of_model(cls, preprocessing: dict[str, Any]) -> "PixelFormat":
        ends = preprocessing.get("pixel_range")
        names = ("has_alpha", "channels", "full_depth", "obeys_tiff_tags")
        others = {name: preprocessing[name] for name in names if name in preprocessing}
        bands = tuple((low, high) for low, high in preprocessing.get("band_ranges", ()))
        return cls((ends[0], ends[1]) if ends else None, band_ranges=bands, **others)

    def for_checkpoint(self) -> dict[str, Any]:
        ends = self.pixel_range and list(self.pixel_range)
        return vars(self) | {"pixel_range": ends, "band_ranges": [*map(list, self.band_ranges)]}

    @property
    def steps(self) -> int:
        """The stored pixel value of white. Black is 0."""
        return 65535 if self.full_depth else 255


def chosen_range(typed: TypedRange, lows: np.ndarray, highs: np.ndarray) -> Range | None:
    """Resolve `data.pixel_range`, given the lowest and highest value of each deep image."""
    if typed is not None and typed != "auto":
        if len(typed) != 2 or isinstance(typed, str) or not -np.inf < typed[0] < typed[1] < np.inf:
            raise UserError(f"data.pixel_range={typed} is empty. Give black first, and then white.")
        return float(typed[0]), float(typed[1])
    if typed is None or not len(lows) or not lows.min() < highs.max():
        return None
    return float(lows.min()), float(highs.max())


def to_bytes(values: np.ndarray, ends: Range) -> np.ndarray:
    """Scale pixel values from the range `ends` to `uint8`. Values outside it are clipped."""
    low, high = ends
    exact = values.astype(np.result_type(values.dtype, np.float32))
    scaled = np.ma.filled(((exact - low) * (255 / (high - low))).clip(0, 255), 0)
    return np.rint(scaled).astype(np.uint8)


def refuse_if_large(width: int, height: int, max_megapixels: float) -> None:
    """Raise `Unreadable` if the size in an image's header exceeds the limit."""
    if (megapixels := width * height / 1e6) > max_megapixels:
        raise Unreadable(
            f"{width:,} x {height:,} is {megapixels:,.1f} megapixels, "
            f"above data.max_megapixels={max_megapixels:g}"
        )


def scaling_line(count: int, ends: Range, steps: int = 255) -> str:
    """Return the console line that says how deep images are scaled."""
    return (
        f"{count:,} images have more than 8 bits, and are given {steps + 1:,} levels from "
        f"{ends[0]:g} to {ends[1]:g} (data.pixel_range)"
    )


def scaling_warnings(
    lows: np.ndarray, highs: np.ndarray, ends: tuple[Any, Any], steps: int = 255
) -> list[str]:
    """Return warnings about deep images that scaling would clip or flatten.

    `lows` and `highs` are each image's extreme values. The `ends` may differ between images.
    """
    found, spans = [], highs - lows
    if clipped := int(((lows < ends[0]) | (highs > ends[1])).sum()):
        found.append(
            f"{clipped:,} images have values beyond data.pixel_range, which are clipped. "
            f"The data runs from {lows.min():g} to {highs.max():g}."
        )
    if flat := int(((spans > 0) & (steps * spans < FEW_LEVELS * (ends[1] - ends[0]))).sum()):
        found.append(
            f"{flat:,} of the {len(lows):,} deep images keep fewer than {FEW_LEVELS} levels of "
            "grey after scaling. To fit the range to a typical image, train with "
            f"'data.pixel_range=[{np.median(lows):g},{np.median(highs):g}]'."
        )
    return found
