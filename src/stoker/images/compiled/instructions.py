"""The format of an augmentation program, which Python and the compiled code share.

A program is a tree of *rules*, such as "crop at random" or "choose one of these". For each sample,
`draws.py` turns the rules into a short list of *instructions*, in which nothing is random. An
executor then moves the pixels: `kernel.py` for 8-bit images on a CPU, and torch for all others.
"""

from enum import IntEnum, auto

import numpy as np

# In a mask, this value marks padding and pixels that are not to be scored.
IGNORE = 255


class Op(IntEnum):
    """The kinds of instruction. `RESIZE`, `MOVE` and `WARP` also apply to masks and boxes."""

    END = 0
    # Resize a box of the image, and keep a window of the result.
    RESIZE = auto()
    # A warp that only moves whole pixels: a crop, padding, a flip or a transposition.
    MOVE = auto()
    WARP = auto()
    # Change each pixel's values by the formula or the lookup table that `Tone` names.
    TONE = auto()
    BLUR = auto()
    SHARPEN = auto()
    FILL = auto()


class Draw(IntEnum):
    """The kinds of rule."""

    SEQUENCE = 0
    CHOICE = auto()
    # Copy the rule as an instruction, with `values` sampled from the rule's `amounts`.
    VALUES = auto()
    RESIZE = auto()
    RESIZED_CROP = auto()
    CENTRAL_BOX = auto()
    GIVEN_BOX = auto()
    CENTER_CROP = auto()
    RANDOM_CROP = auto()
    PAD = auto()
    PAD_TO_SIZE = auto()
    TURN = auto()
    AFFINE = auto()
    PERSPECTIVE = auto()
    ERASE = auto()
    HOLE = auto()


class Filter(IntEnum):
    """The ways to interpolate. The antialiased ones apply only to `Op.RESIZE`."""

    NEAREST = 0
    # As OpenCV's and torch's "nearest", which look at a pixel's corner and not at its centre.
    NEAREST_CORNER = auto()
    LINEAR = auto()
    # OpenCV's and torch's bicubic filter.
    CUBIC = auto()
    # The bicubic filter of Pillow's affine transforms.
    SHARP_CUBIC = auto()
    ANTIALIASED_LINEAR = auto()
    ANTIALIASED_CUBIC = auto()
    LANCZOS = auto()
    AREA = auto()
    # The built-in crops' filter: `LINEAR`, but antialiased once it shrinks by over 1.25 times.
    MIXED_LINEAR = auto()


class Border(IntEnum):
    """The ways to fill the area beyond the edge of an image."""

    # The fill colour, which is blended with the outermost pixels.
    FILL = 0
    # The fill colour with a hard edge, as in Pillow.
    HARD_FILL = auto()
    REPEAT = auto()
    # A mirror image that does not repeat the outermost pixel, and one that does.
    REFLECT = auto()
    SYMMETRIC = auto()
    # For a flip or a transposition, which keeps the whole image and never leaves it.
    NONE = auto()


class Tone(IntEnum):
    """The kinds of `Op.TONE`. `colours.py` has their formulas."""

    LINEAR = 0
    SOLARIZE = auto()
    SOLARIZE_ADD = auto()
    POSTERIZE = auto()
    SATURATION = auto()
    HUE = auto()
    PILLOW_HUE = auto()
    OPENCV_HSV = auto()
    # These depend on statistics of the whole image, or need a lookup table.
    CONTRAST = auto()
    JITTER = auto()
    AUTOCONTRAST = auto()
    EQUALIZE = auto()
    OPENCV_EQUALIZE = auto()
    GAMMA = auto()


class Noise(IntEnum):
    """The kinds of `Op.FILL`. Noise is normal, with `fill` as its mean and `values` as its std."""

    NONE = 0
    PER_PIXEL = auto()
    PER_BOX = auto()


class Style(IntEnum):
    """The variants of a rule, for cases in which the libraries differ."""

    USUAL = 0
    # For `Draw.RESIZE`: keep the aspect ratio, and cover the size or fit into it.
    COVER = auto()
    COVER_ROUNDED = auto()
    FIT_ROUNDED = auto()
    # For `Draw.CENTER_CROP`. Usually a centre between two pixels is rounded to even.
    ROUNDS_DOWN = auto()
    # For `Draw.AFFINE`, which is usually torchvision's.
    ALBUMENTATIONS = auto()
    # For `Draw.CHOICE`: no child is picked twice.
    DISTINCT = auto()


class Padding(IntEnum):
    """The ways in which a crop handles an image that is too small."""

    REFUSE = 0
    CENTRED = auto()
    RANDOM = auto()


class Rounding(IntEnum):
    """The ways to round the translation of `Draw.AFFINE` to whole pixels."""

    NONE = 0
    NEAREST = auto()
    TOWARDS_ZERO = auto()


_INSTRUCTION_FIELDS = [
    # Maps the coordinates (x, y, 1) of the result to those of the input. Pixel 0 spans 0 to 1.
    ("matrix", "f8", (3, 3)),
    ("seed", "i8"),
    ("op", "i4"),
    # A `Filter`, a `Tone` or a `Noise`.
    ("kind", "i4"),
    ("border", "i4"),
    # The size of the result.
    ("height", "i4"),
    ("width", "i4"),
    # The box that is resized or filled.
    ("top", "i4"),
    ("left", "i4"),
    ("rows", "i4"),
    ("columns", "i4"),
    # A resize makes the box this large, and keeps the window that starts at `down` and `right`.
    ("full_height", "i4"),
    ("full_width", "i4"),
    ("down", "i4"),
    ("right", "i4"),
    ("is_mirrored", "i4"),
    # If set, a resize uses weights of at least 14 bits. Otherwise small filters use 7 bits.
    ("is_precise", "i4"),
    # The library's own filter and fill for masks.
    ("mask_kind", "i4"),
    ("mask_fill", "i4"),
    # This is added before a value is truncated to an integer, so 0.5 rounds and 0 truncates.
    ("bias", "f4"),
    ("fill", "f4", (3,)),
    ("values", "f4", (7,)),
]
INSTRUCTION = np.dtype(_INSTRUCTION_FIELDS, align=True)

# A rule starts with the fields that its instruction inherits.
RULE = np.dtype(
    [
        *_INSTRUCTION_FIELDS,
        # Each amount is (low, high, mean, std). It is uniform if std is 0, else a clipped normal.
        ("amounts", "f8", (7, 4)),
        # The centre of `Draw.AFFINE` as (x, y), or NaN for the image's centre.
        ("centre", "f8", (2,)),
        ("chance", "f8"),
        # The probability that the parent's choice picks this rule.
        ("weight", "f8"),
        ("draw", "i4"),
        ("style", "i4"),
        ("padding", "i4"),
        ("rounding", "i4"),
        # Whether lengths are fractions of the image's sides, and not pixels.
        ("is_relative", "i4"),
        # Whether one scale serves both axes, and whether shears are angles or else slopes.
        ("keeps_ratio", "i4"),
        ("shears_by_angle", "i4"),
        # A rule's children are adjacent in the array. A choice picks `picks` of them.
        ("first", "i4"),
        ("children", "i4"),
        ("picks", "i4"),
    ],
    align=True,
)

# In place of a number of channels, this marks an input whose three channels are separate planes.
PLANES = 0
# The kernel's output formats: HWC uint8, HWC float32, CHW float32, or one plane of float32.
BYTES, PACKED, PLANAR, ONE_PLANE = range(4)
