"""The formulas of `Tone`, written once for both executors.

They use only arithmetic and a few methods of `torch.Tensor`. The torch executor gives them tensors,
and `simd.py` gives them a `Vector`, which emits machine code. Pixel values run from 0 to 255, and
`v` holds the instruction's `values`. The executor rounds and clips the result.
"""

from collections.abc import Sequence
from typing import Any

GREY = (0.299, 0.587, 0.114)

Colour = tuple[Any, Any, Any]


def linear(x: Any, v: Sequence[Any]) -> Any:
    """Multiply by `v[0]`, and add `v[1]`."""
    return x * v[0] + v[1]


def solarize(x: Any, v: Sequence[Any]) -> Any:
    """Invert the values that reach the threshold `v[0]`."""
    return x.where(x < v[0], 255 - x)


def solarize_add(x: Any, v: Sequence[Any]) -> Any:
    """Add `v[0]` to the lower half of the values."""
    return (x + v[0].floor()).where(x < 128, x)


def posterize(x: Any, v: Sequence[Any]) -> Any:
    """Round down to a multiple of `v[0]`, which `draws.py` derives from a number of bits."""
    return (x * (1 / v[0])).floor() * v[0]


def scale_channels(colour: Colour, v: Sequence[Any]) -> Colour:
    """Multiply each channel by one of `v[:3]`, and add one of `v[3:]`."""
    return colour[0] * v[0] + v[3], colour[1] * v[1] + v[4], colour[2] * v[2] + v[5]


def grey_of(colour: Colour) -> Any:
    """Return the luma."""
    return colour[0] * GREY[0] + colour[1] * GREY[1] + colour[2] * GREY[2]


def saturation(colour: Colour, v: Sequence[Any]) -> Colour:
    """Scale the saturation by `v[0]`. The grey value is rounded down after `v[1]` is added."""
    grey = (grey_of(colour) + v[1]).floor()
    red, green, blue = ((channel - grey) * v[0] + grey for channel in colour)
    return red, green, blue


def jitter(colour: Colour, v: Sequence[Any]) -> Colour:
    """Scale brightness, contrast and saturation by `v[:3]` at once. `v[3]` is the mean grey."""
    gain = v[0] * v[1]
    shared = grey_of(colour) * (gain * (1 - v[2])) + v[3] * v[0] * (1 - v[1])
    red, green, blue = (channel * (gain * v[2]) + shared for channel in colour)
    return red, green, blue


def hue(colour: Colour, v: Sequence[Any]) -> Colour:
    """Rotate the hue by the fraction `v[0]` of a full circle."""
    sixths, spread, value = _to_hsv(colour)
    return _from_hsv(_wrapped(sixths + 6 * v[0], 6), spread, value)


def pillow_hue(colour: Colour, v: Sequence[Any]) -> Colour:
    """Rotate the hue as Pillow does, which truncates hue and saturation to 8 bits."""
    sixths, spread, value = _to_hsv(colour)
    turned = _wrapped((sixths * 42.5).floor() + (255 * v[0]).trunc(), 256)
    share = (255 * spread / value.clamp(min=1)).floor() * (1 / 255)
    return _from_hsv(turned * (6 / 255), share * value, value)


def opencv_hsv(colour: Colour, v: Sequence[Any]) -> Colour:
    """Add `v[:3]` to OpenCV's 8-bit hue, saturation and value. Grey stays grey."""
    sixths, spread, value = _to_hsv(colour)
    turned = _wrapped((sixths * 30 + 0.5).floor() + v[0].floor(), 180)
    share = (255 * spread / value.clamp(min=1) + 0.5).floor()
    share = share.where(share < 1, (share + v[1].trunc()).clamp(0, 255))
    value = (value + v[2].trunc()).clamp(0, 255)
    return _from_hsv(turned * (1 / 30), share * value * (1 / 255), value)


def _to_hsv(colour: Colour) -> Colour:
    """Return the hue from 0 to 6, the chroma (largest minus smallest channel), and the value."""
    red, green, blue = colour
    value = red.maximum(green).maximum(blue)
    spread = value - red.minimum(green).minimum(blue)
    others = (blue - red + 2 * spread).where(green >= value, red - green + 4 * spread)
    sixths = (green - blue).where(red >= value, others) / spread.clamp(min=1e-6)
    return sixths.where(sixths >= 0, sixths + 6), spread, value


def _from_hsv(sixths: Any, spread: Any, value: Any) -> Colour:
    lacks = 2 - (sixths - 3).abs(), (sixths - 2).abs() - 1, (sixths - 4).abs() - 1
    red, green, blue = (value - spread * lack.clamp(0, 1) for lack in lacks)
    return red, green, blue


def _wrapped(x: Any, period: int) -> Any:
    """Return `x` modulo `period`, for an `x` that is less than one period out of range."""
    x = x.where(x >= 0, x + period)
    return x.where(x < period, x - period)
