"""The augmentation rules for the transforms of torchvision (v1 and v2) and of timm.

Each function takes a transform and the `Form` of its input. It returns the transform's rule, or the
new `Form` if the transform is a conversion. The libraries compute differently on PIL images and on
tensors, so the rules depend on the `Form`. This module imports neither library.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stoker.core.patches import auto_augment_policies
from stoker.images.compiled.instructions import (
    Border,
    Draw,
    Filter,
    Noise,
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
    Amount,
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

Lowering = Callable[[Any, Form], Rule | Form]

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_BORDERS = {
    "constant": Border.FILL,
    "edge": Border.REPEAT,
    "reflect": Border.REFLECT,
    "symmetric": Border.SYMMETRIC,
}


def lower(step: Any, form: Form) -> Rule | Form:
    """Return the rule of a transform whose class is exactly one of the known ones."""
    module, name = type(step).__module__, type(step).__name__
    table = TIMM if module.startswith("timm.data.") else TORCHVISION
    if not module.startswith(("timm.data.", "torchvision.transforms.")) or name not in table:
        raise NotCompiled("its class is not known")
    if form.container == "array" and name not in CONVERSIONS:
        raise NotCompiled("it does not take a NumPy array")
    lowered = table[name](step, form)
    if isinstance(lowered, Rule) and name.startswith("Random") and name not in _OWN_CHANCE:
        return lowered.maybe(getattr(step, "p", 1))
    return lowered


def _same_form(step: Any, form: Form) -> Rule:
    """Return the rule of a transform that is applied only sometimes."""
    if isinstance(rule := lower(step, form), Form) or (
        type(step).__name__ == "Grayscale" and step.num_output_channels != form.channels
    ):
        raise NotCompiled(f"its {type(step).__name__} changes the type of the image")
    return rule


# Geometry.


def _filter_name(interpolation: Any) -> str:
    value = getattr(interpolation, "value", interpolation)
    return _PILLOW_FILTERS.get(value, value)


def _resize_filter(interpolation: Any, antialias: bool | None, form: Form) -> Filter:
    is_smooth = antialias or not form.is_tensor
    filters = {
        "nearest": Filter.NEAREST_CORNER if form.is_tensor else Filter.NEAREST,
        "nearest-exact": Filter.NEAREST,
        "bilinear": Filter.ANTIALIASED_LINEAR if is_smooth else Filter.LINEAR,
    }
    # On floats, these filters overshoot the range of pixel values, which uint8 cannot represent.
    if not form.is_float:
        filters["bicubic"] = Filter.ANTIALIASED_CUBIC if is_smooth else Filter.CUBIC
    if not form.is_tensor:
        filters["lanczos"] = Filter.LANCZOS
    if (name := _filter_name(interpolation)) not in filters:
        raise NotCompiled(f"its interpolation is {name}")
    return filters[name]


def _fills(fill: Any, form: Form) -> dict[str, Any]:
    """Return the fill of the image and of masks. In v2, a dict can set a fill for each type."""
    if not isinstance(fill, dict):
        fill = {"others": fill}
    by_name = {
        getattr(kind, "__module__", "") + "." + getattr(kind, "__name__", kind): v
        for kind, v in fill.items()
    }
    own = {"PIL image": "PIL.Image.Image", "tensor": "torch.Tensor"}.get(
        form.container, "_image.Image"
    )
    of_image, of_mask = (
        next((value for name, value in by_name.items() if name.endswith(end)), fill.get("others"))
        for end in (own, ".Mask")
    )
    return {"fill": form.fill_colour(of_image), "mask_fill": int(np.ravel(of_mask or 0)[0])}


def _warping(interpolation: Any, fill: Any, form: Form) -> dict[str, Any]:
    filters = {"nearest": Filter.NEAREST, "bilinear": Filter.LINEAR}
    if not form.is_tensor:
        filters["bicubic"] = Filter.SHARP_CUBIC
    if (name := _filter_name(interpolation)) not in filters:
        raise NotCompiled(f"its interpolation is {name}")
    border, bias = (Border.FILL, ROUNDS) if form.is_tensor else (Border.HARD_FILL, TRUNCATES)
    return {"kind": filters[name], "border": border, "bias": bias, **_fills(fill, form)}


def _size(size: Any) -> dict[str, Any]:
    height, width = np.broadcast_to(size, 2).tolist()
    return {"height": int(height), "width": int(width)}


def _resize(step: Any, form: Form) -> Rule:
    if step.size is None:
        raise NotCompiled("it has no size")
    style = Style.COVER if np.size(step.size) == 1 else Style.USUAL
    kind = _resize_filter(step.interpolation, step.antialias, form)
    return Rule(
        Draw.RESIZE, step.max_size or 0, kind=kind, style=style, is_precise=True, **_size(step.size)
    )


def _resized_crop(step: Any, form: Form) -> Rule:
    # timm may choose among several filters.
    several = (
        step.interpolation if isinstance(step.interpolation, list | tuple) else [step.interpolation]
    )
    kinds = (_resize_filter(each, getattr(step, "antialias", True), form) for each in several)
    ranges = sorted(step.scale), sorted(step.ratio)
    rules = [Rule(Draw.RESIZED_CROP, *ranges, kind=kind, **_size(step.size)) for kind in kinds]
    return choice(rules) if rules[1:] else rules[0]


def _pads(padding: Any) -> tuple[list[int], list[int]]:
    """Return the padding above and below, and that on the left and the right."""
    left, top, right, bottom = np.resize(padding or 0, 4).tolist()
    return [top, bottom], [left, right]


def _pad(step: Any, form: Form) -> Rule:
    pads = _pads(step.padding)
    if np.min(pads) < 0:
        raise NotCompiled("its padding is negative")
    return Rule(Draw.PAD, *pads, border=_BORDERS[step.padding_mode], **_fills(step.fill, form))


def _random_crop(step: Any, form: Form) -> Rule:
    pads = _pads(step.padding)
    # v2 keeps its padding as left, right, top and bottom.
    if ".v2" in type(step).__module__ and step.padding:
        pads = step.padding[2:], step.padding[:2]
    return Rule(
        Draw.RANDOM_CROP,
        *pads,
        padding=Padding.RANDOM if step.pad_if_needed else Padding.REFUSE,
        border=_BORDERS[step.padding_mode],
        **_size(step.size) | _fills(step.fill, form),
    )


def _center_crop(step: Any, form: Form) -> Rule:
    return Rule(Draw.CENTER_CROP, padding=Padding.CENTRED, **_size(step.size) | _fills(0, form))


def _centre(step: Any) -> dict[str, Any]:
    return {} if step.center is None else {"centre": step.center}


def _rotation(step: Any, form: Form) -> Rule:
    if step.expand:
        raise NotCompiled("it has expand=True")
    # A rotation is anticlockwise, and an affine transform's angle is clockwise.
    angle = [-degrees for degrees in step.degrees]
    return affine(angle, **_warping(step.interpolation, step.fill, form) | _centre(step))


def _affine(step: Any, form: Form) -> Rule:
    across, down = step.translate or (0, 0)
    shear = [*(step.shear or (0, 0)), 0, 0]
    return affine(
        step.degrees,
        ((-across, across), (-down, down)),
        (step.scale or 1, 1),
        (shear[:2], shear[2:4]),
        **dict.fromkeys(("is_relative", "keeps_ratio", "shears_by_angle"), True),
        rounding=Rounding.NEAREST,
        **_warping(step.interpolation, step.fill, form) | _centre(step),
    )


def _perspective(step: Any, form: Form) -> Rule:
    return Rule(
        Draw.PERSPECTIVE, step.distortion_scale, **_warping(step.interpolation, step.fill, form)
    )


# Colours.


def _colour(name: str, amount: Amount, form: Form) -> Rule:
    """Return the rule of one of the colour operations that the automatic policies name."""
    form.require_pixel_values()
    bias, is_pillow = ROUNDS if form.is_float else TRUNCATES, not form.is_tensor
    if form.is_float and name in ("Posterize", "Equalize"):
        raise NotCompiled("it is applied to floats")
    rules = {
        "Brightness": lambda: tone(Tone.LINEAR, amount, 0, bias=bias),
        "Contrast": lambda: tone(Tone.CONTRAST, amount, is_pillow, bias=bias),
        "Color": lambda: tone(Tone.SATURATION, amount, ROUNDS if is_pillow else bias, bias=bias),
        "Hue": lambda: tone(
            Tone.PILLOW_HUE if is_pillow else Tone.HUE, amount, bias=ROUNDS if is_pillow else bias
        ),
        "Sharpness": lambda: Rule(Draw.VALUES, amount, op=Op.SHARPEN, bias=bias),
        "Posterize": lambda: tone(Tone.POSTERIZE, amount),
        "Solarize": lambda: tone(Tone.SOLARIZE, amount),
        "AutoContrast": lambda: tone(Tone.AUTOCONTRAST, bias=bias),
        "Equalize": lambda: tone(Tone.EQUALIZE),
        "Invert": lambda: tone(Tone.LINEAR, -1, 255),
    }
    return rules[name]()


def _color_jitter(step: Any, form: Form) -> Rule:
    ranges = {
        "Brightness": step.brightness,
        "Contrast": step.contrast,
        "Color": step.saturation,
        "Hue": step.hue,
    }
    return shuffled([_colour(name, amount, form) for name, amount in ranges.items() if amount])


def _blur(step: Any, form: Form) -> Rule:
    radii = (side // 2 for side in step.kernel_size)
    return Rule(Draw.VALUES, step.sigma, *radii, op=Op.BLUR, border=Border.REFLECT)


def _erasing_fill(value: Any, form: Form) -> dict[str, Any]:
    """Return the fields of a box that is filled with a value, or with normal noise if None."""
    if not form.is_tensor:
        raise NotCompiled("it needs a tensor")
    if value is not None:
        return {"fill": form.pixel_values(value) if form.is_float else form.fill_colour(value)}
    if not form.is_float:
        raise NotCompiled("it fills uint8 with noise")
    return {"kind": Noise.PER_PIXEL, "fill": form.mean, "values": [*form.std, 0, 0, 0, 0]}


def _erasing(step: Any, form: Form) -> Rule:
    value = None if isinstance(step.value, str) else step.value
    return Rule(Draw.ERASE, step.scale, step.ratio, **_erasing_fill(value, form))


# torchvision's automatic policies.

_SIGNED_LIMITS = {
    "ShearX": 0.3,
    "ShearY": 0.3,
    "TranslateX": 150 / 331,
    "TranslateY": 150 / 331,
    "Rotate": 30,
}
_ENHANCEMENTS = ("Brightness", "Color", "Contrast", "Sharpness")
_OPERATIONS = (
    "Identity",
    *_SIGNED_LIMITS,
    *_ENHANCEMENTS,
    "Posterize",
    "Solarize",
    "AutoContrast",
    "Equalize",
)
_WIDE_LIMITS = {"ShearX": 0.99, "ShearY": 0.99, "TranslateX": 32, "TranslateY": 32, "Rotate": 135}


def _geometric(name: str, amount: Amount, **fields: Any) -> Rule:
    pair = (amount, 0) if "X" in name else (0, amount)
    if name.startswith("Shear"):
        return affine(shear=pair, centre=(0, 0), **fields)
    return (
        affine(shift=pair, **fields) if name.startswith("Translate") else affine(amount, **fields)
    )


def _operation(step: Any, name: str, level: float, form: Form, is_wide: bool = False) -> Rule:
    """Return the rule of a policy's operation, at a level from 0 to 1 and with a random sign."""
    if name in _SIGNED_LIMITS:
        limit = (_WIDE_LIMITS if is_wide else _SIGNED_LIMITS)[name] * (1 + 1e-9)
        fields = _warping(step.interpolation, step.fill, form)
        fields |= {"rounding": Rounding.TOWARDS_ZERO, "is_relative": not is_wide}
        return choice([_geometric(name, sign * level * limit, **fields) for sign in (1, -1)])
    if name in _ENHANCEMENTS:
        limit = 0.99 if is_wide else 0.9
        return choice([_colour(name, 1 + sign * level * limit, form) for sign in (1, -1)])
    amounts = {
        "Posterize": 8 - round(level * (6 if is_wide else 4)),
        "Solarize": 255 * (1 - level) - 1e-4,
    }
    return NOTHING if name == "Identity" else _colour(name, amounts.get(name, 0), form)


def _rand_augment(step: Any, form: Form) -> Rule:
    level = step.magnitude / (step.num_magnitude_bins - 1)
    return choice([_operation(step, name, level, form) for name in _OPERATIONS], picks=step.num_ops)


def _trivial_augment(step: Any, form: Form) -> Rule:
    levels = np.linspace(0, 1, step.num_magnitude_bins).tolist()
    return choice(
        [
            choice([_operation(step, name, level, form, is_wide=True) for level in levels])
            for name in _OPERATIONS
        ]
    )


def _auto_augment(step: Any, form: Form) -> Rule:
    def sub_policy(operations: Any) -> Rule:
        return sequence(
            *(
                _operation(step, name, (level or 0) / 9, form).maybe(p)
                for name, p, level in operations
            )
        )

    return choice([*map(sub_policy, auto_augment_policies(step))])


# Conversions.


def _to_tensor(form: Form, container: Any = "tensor") -> Form:
    return replace(form, container=container)


def _to_floats(step: Any, form: Form) -> Form:
    if form.is_tensor:
        raise NotCompiled("it is given a tensor")
    return _to_tensor(form).normalised(0, 255)


def _to_dtype(step: Any, form: Form) -> Form:
    dtype, scales = step.dtype, getattr(step, "scale", True)
    if isinstance(dtype, dict):
        wanted = {
            value for kind, value in dtype.items() if getattr(kind, "__name__", "") == "Image"
        }
        others = {
            value for kind, value in dtype.items() if getattr(kind, "__name__", "") != "Image"
        }
        dtype = (
            wanted.pop()
            if form.container == "tv_tensors.Image" and wanted and others <= {None}
            else None
        )
    if not form.is_tensor or dtype not in (
        torch.float32,
        torch.float32 if form.is_float else torch.uint8,
    ):
        raise NotCompiled("it converts to another type than float32")
    return (
        form if form.is_float or dtype == torch.uint8 else form.normalised(0, 255 if scales else 1)
    )


def _normalize(step: Any, form: Form) -> Form:
    if not (form.is_tensor and form.is_float):
        raise NotCompiled("it needs a tensor of floats")
    return form.normalised(step.mean, step.std)


def _to_pil(step: Any, form: Form) -> Form:
    form.require_pixel_values()
    if step.mode is not None or form.container == "PIL image":
        raise NotCompiled("it has a mode, or is given a PIL image")
    return Form("PIL image", form.channels)


def _pil_to_tensor(step: Any, form: Form) -> Form:
    if form.container != "PIL image":
        raise NotCompiled("it needs a PIL image")
    return _to_tensor(form)


TORCHVISION: dict[str, Lowering] = {
    "Resize": _resize,
    "CenterCrop": _center_crop,
    "RandomCrop": _random_crop,
    "RandomResizedCrop": _resized_crop,
    "Pad": _pad,
    "RandomHorizontalFlip": lambda step, form: turn(mirrors=True),
    "RandomVerticalFlip": lambda step, form: turn(flips=True),
    "RandomRotation": _rotation,
    "RandomAffine": _affine,
    "RandomPerspective": _perspective,
    "ColorJitter": _color_jitter,
    "Grayscale": lambda step, form: _colour("Color", 0, form),
    "RandomGrayscale": lambda step, form: _colour("Color", 0, form),
    "GaussianBlur": _blur,
    "RandomPosterize": lambda step, form: _colour("Posterize", step.bits, form),
    "RandomSolarize": lambda step, form: _colour("Solarize", step.threshold * form.std[0], form),
    "RandomInvert": lambda step, form: _colour("Invert", 0, form),
    "RandomAdjustSharpness": lambda step, form: _colour("Sharpness", step.sharpness_factor, form),
    "RandomAutocontrast": lambda step, form: _colour("AutoContrast", 0, form),
    "RandomEqualize": lambda step, form: _colour("Equalize", 0, form),
    "RandAugment": _rand_augment,
    "TrivialAugmentWide": _trivial_augment,
    "AutoAugment": _auto_augment,
    "RandomErasing": _erasing,
    "Identity": lambda step, form: NOTHING,
    "Compose": lambda step, form: sequence(*(_same_form(s, form) for s in step.transforms)),
    "RandomApply": lambda step, form: sequence(*(_same_form(s, form) for s in step.transforms)),
    "RandomChoice": lambda step, form: choice(
        [_same_form(s, form) for s in step.transforms], step.p
    ),
    "RandomOrder": lambda step, form: shuffled([_same_form(s, form) for s in step.transforms]),
    "ToTensor": _to_floats,
    "PILToTensor": _pil_to_tensor,
    "ToImage": lambda step, form: _to_tensor(form, "tv_tensors.Image"),
    "ToPureTensor": lambda step, form: _to_tensor(form) if form.is_tensor else form,
    "ToDtype": _to_dtype,
    "ConvertImageDtype": _to_dtype,
    "Normalize": _normalize,
    "ToPILImage": _to_pil,
    "RGB": lambda step, form: replace(form, channels=3),
}
# For these transforms, `p` is not the probability of applying the transform.
_OWN_CHANCE = ("RandomChoice",)
CONVERSIONS = {"ToTensor", "PILToTensor", "ToImage", "ToPureTensor", "ToDtype", "ConvertImageDtype"}
CONVERSIONS |= {"Normalize", "ToPILImage", "MaybeToTensor", "MaybePILToTensor"}


# timm.


def _timm_operation(op: Any, form: Form) -> Rule:
    if form.is_tensor or type(op).__name__ != "AugmentOp":
        raise NotCompiled("it needs a PIL image")
    highest, spread, name = op.magnitude_max or 10, op.magnitude_std, op.name
    usual = min(max(op.magnitude, 0), highest)

    def amount(
        base: float, slope: float, least: float = -math.inf, most: float = math.inf
    ) -> Amount:
        """Return `base + slope * level / 10` for the operation's random level, within limits."""
        levels = (0, usual) if spread == math.inf else (0, highest) if spread else (usual, usual)
        ends = np.clip(sorted(base + slope * level / 10 for level in levels), least, most).tolist()
        is_normal = 0 < spread < math.inf
        return (
            [*ends, base + slope * op.magnitude / 10, abs(slope) * spread / 10]
            if is_normal
            else ends
        )

    limits = {"Rotate": 30, "Shear": 0.3, "TranslateXRel": op.hparams.get("translate_pct", 0.45)}
    limits |= {
        "TranslateYRel": limits["TranslateXRel"],
        "Translate": op.hparams.get("translate_const"),
    }
    if (limit := limits.get(name, limits.get(name.rstrip("XY")))) is not None:
        resample = op.kwargs["resample"]
        filters = resample if isinstance(resample, list | tuple) else [resample]
        warps = [
            _warping(each, op.kwargs["fillcolor"], replace(form, channels=3)) for each in filters
        ]
        is_relative = name.endswith("Rel")
        signed = (amount(0, sign * limit) for sign in (1, -1))
        return choice(
            [_geometric(name, a, is_relative=is_relative, **w) for a in signed for w in warps]
        )
    if (plain := name.removesuffix("Increasing")) in _ENHANCEMENTS:
        amounts = (
            [amount(0.1, 1.8)] if plain == name else [amount(1, s, least=0.1) for s in (0.9, -0.9)]
        )
        return choice([_colour(plain, each, form) for each in amounts])
    # timm truncates these levels to integers, which `ALMOST_ONE` compensates for.
    others = {
        "Posterize": lambda: _colour("Posterize", amount(0, 4), form),
        "PosterizeIncreasing": lambda: _colour("Posterize", amount(4 + ALMOST_ONE, -4), form),
        "PosterizeOriginal": lambda: _colour("Posterize", amount(4, 4), form),
        "Solarize": lambda: _colour("Solarize", amount(-0.999, 256), form),
        "SolarizeIncreasing": lambda: _colour("Solarize", amount(256, -256), form),
        "SolarizeAdd": lambda: tone(Tone.SOLARIZE_ADD, amount(0, 110, most=128)),
        "Desaturate": lambda: _colour("Color", amount(0.5, -0.5, least=0), form),
        "GaussianBlur": lambda: Rule(
            Draw.VALUES, amount(0.1, 1.9, most=2), -1, -1, op=Op.BLUR, border=Border.REPEAT
        ),
    }
    if name not in (*others, "AutoContrast", "Equalize", "Invert"):
        raise NotCompiled(f"its operation {name} is not known")
    return others[name]() if name in others else _colour(name, 0, form)


def _timm_op_with_chance(op: Any, form: Form) -> Rule:
    return _timm_operation(op, form).maybe(min(op.prob, 1))


def _timm_rand_augment(step: Any, form: Form) -> Rule:
    rules, weights = [_timm_op_with_chance(op, form) for op in step.ops], step.choice_weights
    return choice(rules, weights, step.num_layers, is_distinct=weights is not None)


def _timm_auto_augment(step: Any, form: Form) -> Rule:
    return choice(
        [sequence(*(_timm_op_with_chance(op, form) for op in ops)) for ops in step.policy]
    )


def _timm_erasing(step: Any, form: Form) -> Rule:
    fields = _erasing_fill(None if step.per_pixel or step.rand_color else 0, form)
    fields |= {"kind": Noise.PER_BOX} if step.rand_color else {}
    ratio = [*map(math.exp, step.log_aspect_ratio)]

    def boxes(count: int) -> Rule:
        area = step.min_area / count, step.max_area / count
        return sequence(*[Rule(Draw.ERASE, area, ratio, **fields)] * count)

    return choice([*map(boxes, range(step.min_count, step.max_count + 1))]).maybe(step.probability)


TIMM: dict[str, Lowering] = {
    "RandomResizedCropAndInterpolation": _resized_crop,
    "RandAugment": _timm_rand_augment,
    "AutoAugment": _timm_auto_augment,
    "RandomErasing": _timm_erasing,
    "MaybeToTensor": lambda step, form: form if form.is_tensor else _to_floats(step, form),
    "MaybePILToTensor": lambda step, form: form if form.is_tensor else _pil_to_tensor(step, form),
}
