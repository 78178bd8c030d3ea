"""The augmentation rules for the transforms of albumentations, which compute as OpenCV does.

Each function takes a transform and the `Form` of its input. It returns the transform's rule, or the
new `Form` if the transform is a conversion. This module imports neither albumentations nor OpenCV.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.images.compiled.instructions import (
    Border,
    Draw,
    Filter,
    Op,
    Padding,
    Rounding,
    Style,
    Tone,
)
from stoker.images.rules import (
    ALMOST_ONE,
    NOTHING,
    ROUNDS,
    TRUNCATES,
    Form,
    NotCompiled,
    Rule,
    affine,
    choice,
    sequence,
    shuffled,
    tone,
    turn,
)

# The keys are the values of OpenCV's constants.
_FILTERS = {
    0: Filter.NEAREST_CORNER,
    1: Filter.LINEAR,
    2: Filter.CUBIC,
    3: Filter.AREA,
    6: Filter.NEAREST,
}
_BORDERS = {0: Border.FILL, 1: Border.REPEAT, 2: Border.SYMMETRIC, 4: Border.REFLECT}
# The fraction of the padding that goes above the image, and on its left.
_POSITIONS = {
    "center": (0.5, 0.5),
    "top_left": (0, 0),
    "top_right": (0, 1),
    "bottom_left": (1, 0),
    "bottom_right": (1, 1),
    "random": (0, 0),
}
_QUARTER_TURNS = [NOTHING, turn(True, False, True), turn(True, True), turn(False, True, True)]
CONVERSIONS = {"Normalize", "ToFloat", "ToTensorV2"}


def lower(step: Any, form: Form, is_forced: bool = False) -> Rule | Form:
    """Return the rule of a transform whose class is exactly one of the known ones.

    Set `is_forced` for the children of `OneOf`, whose `p` is a weight and not a probability.
    """
    name = type(step).__name__
    if not type(step).__module__.startswith("albumentations.") or name not in _TABLE:
        raise NotCompiled("its class is not known")
    if form.container != "array" or (form.is_float and name != "ToTensorV2"):
        raise NotCompiled("it is not given an array of uint8")
    lowered, chance = _TABLE[name](step, form), 1 if is_forced else step.p
    if isinstance(lowered, Form) and chance < 1:
        raise NotCompiled("it converts only sometimes")
    return lowered.maybe(chance) if isinstance(lowered, Rule) else lowered


def _children(step: Any, form: Form, is_forced: bool = False) -> list[Rule]:
    lowered = [lower(child, form, is_forced) for child in step.transforms]
    _require(all(isinstance(rule, Rule) for rule in lowered), "it holds a conversion")
    return lowered  # type: ignore[return-value]


def _require(is_supported: object, cause: str) -> None:
    if not is_supported:
        raise NotCompiled(cause)


# Geometry.


def _filters(step: Any) -> dict[str, Any]:
    _require(step.interpolation in _FILTERS, "its interpolation is not supported")
    _require(step.mask_interpolation in (0, 6), "its masks are interpolated")
    _require(not getattr(step, "area_for_downscale", None), "it has area_for_downscale")
    return {"kind": _FILTERS[step.interpolation], "mask_kind": _FILTERS[step.mask_interpolation]}


def _borders(step: Any, form: Form) -> dict[str, Any]:
    _require(step.border_mode in _BORDERS, "its border_mode is not supported")
    mask_fill = np.ravel(step.fill_mask or 0)[0]
    _require(mask_fill % 1 == 0 and mask_fill >= 0, "its fill_mask is no class number")
    fill = form.fill_colour(np.round(step.fill))
    return {"border": _BORDERS[step.border_mode], "fill": fill, "mask_fill": int(mask_fill)}


def _resize(step: Any, form: Form) -> Rule:
    return Rule(
        Draw.RESIZE, height=step.height, width=step.width, is_precise=True, **_filters(step)
    )


def _max_size(style: Style) -> Callable[[Any, Form], Rule]:
    def lowering(step: Any, form: Form) -> Rule:
        sizes = (
            [step.max_size_hw]
            if step.max_size is None
            else [(s, s) for s in np.ravel(step.max_size)]
        )
        # A side that is not given must not decide the scale.
        free = 0 if style == Style.COVER_ROUNDED else 2**31 - 1
        fields = {"style": style, "is_precise": True, **_filters(step)}
        rules = [Rule(Draw.RESIZE, height=h or free, width=w or free, **fields) for h, w in sizes]
        return choice(rules) if rules[1:] else rules[0]

    return lowering


def _resized_crop(step: Any, form: Form) -> Rule:
    height, width = step.size
    return Rule(
        Draw.RESIZED_CROP, step.scale, step.ratio, height=height, width=width, **_filters(step)
    )


def _crop(draw: Draw) -> Callable[[Any, Form], Rule]:
    def lowering(step: Any, form: Form) -> Rule:
        size: dict[str, Any] = {"height": step.height, "width": step.width}
        crop = Rule(draw, style=Style.ROUNDS_DOWN, **size)
        if not step.pad_if_needed:
            return crop
        return sequence(_padding(step, form, step.pad_position, (0, 0), **size), crop)

    return lowering


def _padding(step: Any, form: Form, position: str, divisors: Any, **size: Any) -> Rule:
    padding = Padding.RANDOM if position == "random" else Padding.REFUSE
    amounts = zip(divisors, _POSITIONS[position], strict=True)
    return Rule(Draw.PAD_TO_SIZE, *amounts, padding=padding, **size | _borders(step, form))


def _pad_if_needed(step: Any, form: Form) -> Rule:
    divisors = step.pad_height_divisor or 0, step.pad_width_divisor or 0
    size = {"height": step.min_height or 0, "width": step.min_width or 0}
    return _padding(step, form, step.position, divisors, **size)


def _pad(step: Any, form: Form) -> Rule:
    left, top, right, bottom = np.resize(step.padding, 4).tolist()
    return Rule(Draw.PAD, (top, bottom), (left, right), **_borders(step, form))


def _warping(step: Any, form: Form) -> dict[str, Any]:
    _require(step.interpolation in (0, 1, 2), "its interpolation is not supported")
    _require(step.rotate_method == "largest_box", "its rotate_method is not supported")
    return {"style": Style.ALBUMENTATIONS, **_filters(step), **_borders(step, form)}


def _affine(step: Any, form: Form) -> Rule:
    _require(not step.fit_output, "it has fit_output")
    fields = _warping(step, form) | {"keeps_ratio": step.keep_ratio, "shears_by_angle": True}
    if step.translate_px is None:
        shift = [(step.translate_percent or {}).get(axis, 0) for axis in "xy"]
        fields |= {"is_relative": True, "rounding": Rounding.TOWARDS_ZERO}
    else:
        ends = (step.translate_px[axis] for axis in "xy")
        shift = [(int(low) - 0.5 + 1e-6, int(high) + 0.5 - 1e-6) for low, high in ends]
        fields |= {"rounding": Rounding.NEAREST}
    shear_x, shear_y = ([-angle for angle in step.shear[axis]] for axis in "xy")

    def halves(scale: Any) -> list[Any]:
        """Split a scale range at 1 for `balanced_scale`, which picks each half equally often."""
        if not step.balanced_scale:
            return [scale]
        return [(scale[0], 1)] * (scale[0] < 1) + [(1, scale[1])] * (scale[1] > 1) or [1]

    scales = [(x, y) for x in halves(step.scale["x"]) for y in halves(step.scale["y"])]
    return choice(
        [affine(step.rotate, (shift[0], shift[1]), s, (shear_x, shear_y), **fields) for s in scales]
    )


def _rotate(step: Any, form: Form) -> Rule:
    _require(not step.crop_border, "it has crop_border")
    return affine(step.limit, **_warping(step, form))


def _symmetry(step: Any, form: Form) -> Rule:
    return choice([turn(bool(bits & 1), bool(bits & 2), bits > 3) for bits in range(8)])


# Colours.


def _brightness_contrast(step: Any, form: Form) -> Rule:
    _require(step.brightness_by_max, "it has brightness_by_max=False")
    _require(not step.ensure_safe_range, "it has ensure_safe_range")
    gain, offset = np.add(step.contrast_limit, 1), np.multiply(step.brightness_limit, 255)
    return tone(Tone.LINEAR, gain.tolist(), offset.tolist(), bias=TRUNCATES)


def _hsv(step: Any, form: Form) -> Rule:
    limits = step.hue_shift_limit, step.sat_shift_limit, step.val_shift_limit
    _require(np.abs(limits[0]).max() <= 180, "its hue_shift_limit is beyond 180")
    return tone(Tone.OPENCV_HSV, *limits) if np.any(limits) else NOTHING


def _color_jitter(step: Any, form: Form) -> Rule:
    hue = [tone(Tone.OPENCV_HSV, [180 * share for share in step.hue], 0, 0)] * any(step.hue)
    brightness = tone(Tone.LINEAR, step.brightness, 0, bias=TRUNCATES)
    contrast = tone(Tone.CONTRAST, step.contrast, 0, bias=TRUNCATES)
    return shuffled([brightness, contrast, tone(Tone.SATURATION, step.saturation, ROUNDS), *hue])


def _to_gray(step: Any, form: Form) -> Rule:
    _require(step.method == "weighted_average", "its method is not weighted_average")
    _require(step.num_output_channels == 3, "it changes the number of channels")
    return tone(Tone.SATURATION, 0, ROUNDS)


def _posterize(step: Any, form: Form) -> Rule:
    _require(isinstance(step.num_bits, tuple), "it has bits for each channel")
    return tone(Tone.POSTERIZE, (step.num_bits[0], step.num_bits[1] + ALMOST_ONE))


def _equalize(step: Any, form: Form) -> Rule:
    _require(step.by_channels and step.mask is None, "it has a mask, or by_channels=False")
    _require(step.mode == "cv", "its mode is not cv")
    return tone(Tone.OPENCV_EQUALIZE)


def _auto_contrast(step: Any, form: Form) -> Rule:
    is_plain = step.method == "pil" and not step.cutoff and step.ignore is None
    _require(is_plain, "it has a cutoff, or another method than pil")
    return tone(Tone.AUTOCONTRAST)


def _blur(step: Any, form: Form) -> Rule:
    # A size of 0 is derived from sigma, and an even size is increased by one.
    radii = (
        size // 2 if size else -1 for size in range(step.blur_limit[0], step.blur_limit[1] + 1)
    )
    fields: dict[str, Any] = {"op": Op.BLUR, "border": Border.REFLECT}
    return choice([Rule(Draw.VALUES, step.sigma_limit, r, r, **fields) for r in radii])


def _coarse_dropout(step: Any, form: Form) -> Rule:
    _require(not isinstance(step.fill, str), f"its fill is {step.fill}")
    _require(step.fill_mask is None, "it has a fill_mask")
    ranges: Any = step.hole_height_range, step.hole_width_range
    if not (is_relative := ranges[0][1] < 1):
        ranges = tuple((int(low), int(high + 1) - 1 + ALMOST_ONE) for low, high in ranges)
    hole = Rule(Draw.HOLE, *ranges, is_relative=is_relative, fill=form.fill_colour(step.fill))
    least, most = step.num_holes_range
    return choice([sequence(*[hole] * count) for count in range(least, most + 1)])


def _to_tensor(step: Any, form: Form) -> Form:
    _require(not step.transpose_mask, "it has transpose_mask")
    return replace(form, container="tensor")


def _normalize(step: Any, form: Form) -> Form:
    _require(step.normalization == "standard", "it measures each image")
    mean, std = (np.multiply(values, step.max_pixel_value) for values in (step.mean, step.std))
    return form.normalised(mean, std)


_TABLE: dict[str, Callable[[Any, Form], Rule | Form]] = {
    "Resize": _resize,
    "LongestMaxSize": _max_size(Style.FIT_ROUNDED),
    "SmallestMaxSize": _max_size(Style.COVER_ROUNDED),
    "CenterCrop": _crop(Draw.CENTER_CROP),
    "RandomCrop": _crop(Draw.RANDOM_CROP),
    "RandomResizedCrop": _resized_crop,
    "Pad": _pad,
    "PadIfNeeded": _pad_if_needed,
    "HorizontalFlip": lambda step, form: turn(mirrors=True),
    "VerticalFlip": lambda step, form: turn(flips=True),
    "Transpose": lambda step, form: turn(transposes=True),
    "RandomRotate90": lambda step, form: choice(_QUARTER_TURNS),
    "D4": _symmetry,
    "SquareSymmetry": _symmetry,
    "Rotate": _rotate,
    "Affine": _affine,
    "ShiftScaleRotate": _affine,
    "RandomBrightnessContrast": _brightness_contrast,
    "RandomGamma": lambda step, form: tone(Tone.GAMMA, [g / 100 for g in step.gamma_limit]),
    "HueSaturationValue": _hsv,
    "ColorJitter": _color_jitter,
    "ToGray": _to_gray,
    "InvertImg": lambda step, form: tone(Tone.LINEAR, -1, 255),
    "Solarize": lambda step, form: tone(Tone.SOLARIZE, [255 * t for t in step.threshold_range]),
    "Posterize": _posterize,
    "Equalize": _equalize,
    "AutoContrast": _auto_contrast,
    "GaussianBlur": _blur,
    "CoarseDropout": _coarse_dropout,
    "NoOp": lambda step, form: NOTHING,
    "Compose": lambda step, form: sequence(*_children(step, form)),
    "Sequential": lambda step, form: sequence(*_children(step, form)),
    "OneOf": lambda step, form: choice(_children(step, form, is_forced=True), step.transforms_ps),
    "Normalize": _normalize,
    "ToFloat": lambda step, form: form.normalised(0, step.max_value or 255),
    "ToTensorV2": _to_tensor,
}
