"""Apply a library's transform to a whole sample, so that masks and boxes move with the image."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.core.errors import UserError
from stoker.images.compile import CompiledTransform, form_of

Transform = Callable[[Any], Any]
_ANNOTATION_NAME = re.compile(r"mask|box|keypoint|landmark|segmentation|polygon", re.IGNORECASE)
# The torchvision transforms that do not move pixels.
_KEEPS_PLACES = re.compile(
    r"ColorJitter|ConvertImageDtype|Gaussian\w+|Grayscale|Identity|JPEG|Normalize|PILToTensor|RGB"
    r"|To[A-Z]\w+|Random(AdjustSharpness|Autocontrast|ChannelPermutation|Equalize|Erasing|Grayscale"
    r"|Invert|PhotometricDistort|Posterize|Solarize)"
)


def for_whole_samples(
    transform: Transform | None, examples: Iterable[Any], image_only: bool = False
) -> Transform | None:
    """Return a function that applies `transform` to samples such as these `examples`.

    Raises:
        UserError: If the transform would move an image and leave its mask or boxes behind.
    """
    if image_only and transform:
        return _OnImage(transform)
    original = transform.transform if isinstance(transform, CompiledTransform) else transform
    home, applied = type(original).__module__, transform
    if home.startswith("albumentations."):
        applied = _Albumentations(transform, original)
    elif home.startswith(("torchvision.", "timm.")) and ".v2" not in home:
        applied = _OnImage(transform)
    elif not home.startswith("torchvision."):
        return transform
    if _moves_pixels(original):
        for sample in examples:
            _refuse_parts_left_behind(applied, sample)
    return applied


def has_only_an_image(sample: Any) -> bool:
    """Return True if a sample has one image, and nothing that a transform might move or change."""
    parts = parts_of(sample)
    if form_of(parts.pop(image_key(sample, required=False), None)) is None:
        return False
    return all(
        isinstance(part, str | bytes | int | float | np.generic | None)
        or (
            type(part) in (torch.Tensor, np.ndarray, list, tuple)
            and np.ndim(part) <= 1
            and not _ANNOTATION_NAME.search(name)
        )
        for name, part in _leaves("sample", parts)
    )


@dataclass
class _OnImage:
    """Applies a transform, such as one of torchvision v1, to only the image of a sample."""

    transform: Any

    def __call__(self, sample: Any) -> Any:
        key = image_key(sample)
        return with_parts(sample, {key: self.transform(parts_of(sample)[key])})


@dataclass
class _Albumentations:
    """Applies an albumentations transform, which takes the image, masks and boxes as keywords."""

    transform: Any
    original: Any

    def __call__(self, sample: Any) -> Any:
        parts, keywords = parts_of(sample), self.keywords_for(sample)
        given = {keyword: parts[key] for key, keyword in keywords.items()}
        result = self.transform(**{keyword: _as_array(part) for keyword, part in given.items()})
        return with_parts(sample, {key: result[keyword] for key, keyword in keywords.items()})

    def keywords_for(self, sample: Any) -> dict[Any, str]:
        """Return the keyword under which each part of a sample is passed, if it is passed."""
        parts, key_of_image = parts_of(sample), image_key(sample)
        if not isinstance(sample, Mapping):
            size = _size_of(parts[key_of_image])
            has_mask = len(parts) > 1 and _size_of(parts[1]) == size
            return {key_of_image: "image"} | ({1: "mask"} if has_mask else {})
        known = {"image", "mask", "masks", *getattr(self.original, "additional_targets", ())}
        for name, processor in getattr(self.original, "processors", {}).items():
            known |= {name, *(processor.params.label_fields or ())}
        return {key: key for key in parts if key in known}


def _refuse_parts_left_behind(applied: Any, sample: Any) -> None:
    """Raise an error if a part of the sample lies on the image, and would not move with it."""
    parts, key_of_image = parts_of(sample), image_key(sample, required=False)
    size = _size_of(parts.get(key_of_image))
    moved: Iterable[Any] = [key_of_image]
    fix = "Pass a torchvision v2 transform and wrap the part in one of torchvision.tv_tensors"
    if isinstance(applied, _Albumentations):
        moved = applied.keywords_for(sample)
        fix = "Return a dict with albumentations' own keys, such as `mask` or `bboxes` with its "
        fix += "`bbox_params`"
    takes_tv_tensors = not isinstance(applied, _Albumentations | _OnImage)
    others = {key: part for key, part in parts.items() if key not in moved}
    for name, part in _leaves("sample", others):
        is_tv_tensor = type(part).__module__.startswith("torchvision.tv_tensors")
        if takes_tv_tensors and (is_tv_tensor or isinstance(part, Image.Image)):
            continue
        is_array = isinstance(part, np.ndarray | torch.Tensor | Image.Image)
        is_named_so = _ANNOTATION_NAME.search(name) and not re.search("attention|label", name)
        is_boxes = is_array and np.ndim(part) == 2 and np.shape(part)[1] == 4
        has_places = isinstance(part, list | tuple) or (is_array and np.ndim(part))
        is_image_sized = size is not None and _size_of(part) == size
        if is_tv_tensor or is_boxes or is_image_sized or (is_named_so and has_places):
            raise UserError(
                f"The transform moves the image's pixels, but {name}, which looks like a mask or "
                f"boxes, would stay where it is. {fix}, or pass a function that transforms the "
                "whole sample."
            )


def _moves_pixels(transform: Any) -> bool:
    if (steps := getattr(transform, "transforms", None)) is not None:
        return any(map(_moves_pixels, steps))
    if type(transform).__module__.startswith("albumentations."):
        return any(base.__name__ == "DualTransform" for base in type(transform).__mro__)
    return not _KEEPS_PLACES.fullmatch(type(transform).__name__)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield every value in nested dicts and lists, with a name such as `sample[1]['boxes']`."""
    is_nest = isinstance(value, Mapping) or (
        isinstance(value, list | tuple) and not all(isinstance(n, int | float) for n in value)
    )
    if not is_nest:
        yield name, value
        return
    for key, part in parts_of(value).items():
        yield from _leaves(f"{name}[{key!r}]", part)


def parts_of(sample: Any) -> dict[Any, Any]:
    """Return the parts of a sample by their keys or indices. A lone value has the index 0."""
    if isinstance(sample, Mapping):
        return dict(sample)
    return dict(enumerate(sample)) if isinstance(sample, list | tuple) else {0: sample}


def with_parts(sample: Any, changed: dict[Any, Any]) -> Any:
    """Return a copy of a sample in which some parts are replaced."""
    parts = parts_of(sample) | changed
    if isinstance(sample, Mapping):
        return parts
    if isinstance(sample, list | tuple):
        return getattr(sample, "_make", type(sample))(parts.values())
    return parts[0]


def image_key(sample: Any, required: bool = True) -> Any:
    """Return the key or the index of the image among the parts of a sample."""
    if not isinstance(sample, Mapping):
        return 0
    if required and "image" not in sample:
        raise UserError(
            f"The transform takes an image, and the sample has the keys {list(sample)}. Name the "
            "image `image`, or pass a function that transforms the whole sample."
        )
    return "image" if "image" in sample else next(iter(sample), None)


def _size_of(part: Any) -> tuple[int, ...] | None:
    """Return the height and width of an image or a mask. Tensors have their channels first."""
    if isinstance(part, Image.Image):
        return part.height, part.width
    if not isinstance(part, np.ndarray | torch.Tensor) or part.ndim < 2:
        return None
    is_channels_last = isinstance(part, np.ndarray) and (part.ndim == 2 or part.shape[-1] <= 4)
    return tuple(part.shape[:2] if is_channels_last else part.shape[-2:])


def _as_array(part: Any) -> Any:
    return np.array(part) if isinstance(part, Image.Image | torch.Tensor) else part
