"""Pair each image with its segmentation mask, by the names of their folders and files."""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.images.decode import is_image
from stoker.readers.annotations.image_index import listed_splits
from stoker.readers.data_files import DataFiles

# These words in a folder's name say whether it contains masks or images. The rest of the path pairs
# each mask with its image.
MASKS = re.compile(r"masks?|annot(ations?)?|ann_dir|labels?|trimaps|segmentationclass$", re.I)
IMAGES = re.compile(r"(jpeg)?images?|img_dir|imgs?", re.I)


# A word at the end or the start of a file's name that marks a mask among images.
_WORDS = "mask|annot|annotation|label|gt|seg|segmentation|trimap"
_MASK_NAME = re.compile(rf".*[_. -]({_WORDS})s?|({_WORDS})s?[_. -].*", re.I)


class MaskSplits(dict[str, tuple[list[Path], list[Any]]]):
    """The images and the masks of each split, with what is known about the classes."""

    classes: list[str]
    palette: Any = None


def images_with_masks(
    files: DataFiles, image_dir: str | None, mask_dir: str | None, classes: Sequence[str] = ()
) -> MaskSplits:
    """Find each split's images, and pair each image with its segmentation mask.

    Args:
        files: The files under `data.root`.
        image_dir: The folder of the images, or None to search under the root.
        mask_dir: The folder of the masks, or None to recognise masks by their folder or file names.

    Returns:
        The image paths and the mask paths of each split. A missing mask is None. The list of masks
            is empty if no labels are needed, as in prediction.

    Example:
        >>> images, masks = images_with_masks(files, image_dir=None, mask_dir=None)["train"]
    """
    everything = files.under()
    image_top, images = _images_in(files, image_dir, "data.image_dir")
    mask_top, masks = image_top, images
    if mask_dir != image_dir:
        mask_top, masks = _images_in(files, mask_dir, "data.mask_dir")
    if not mask_dir or mask_dir == image_dir:
        masks = _masks_among(masks, mask_top, files.needs_labels)
    images = sorted({*images} - {*masks})
    if not masks and files.needs_labels:
        raise UserError(
            f"{mask_top} has no folder of masks, such as masks/ or trainannot/, and no files such "
            "as 7_mask.png. Name the two folders with data.image_dir=PATH and data.mask_dir=PATH."
        )
    mask_of = _paired(images, image_top, masks, mask_top) if files.needs_labels else {}
    if listed := listed_splits(files, everything, "Segmentation") if files.needs_labels else {}:
        images = [p for p in images if p.stem in listed and IMAGES.fullmatch(p.parent.name)]

    def split_of(image: Path) -> str | None:
        return listed.get(image.stem) or files.split_of(image.parent, image_top)

    splits = MaskSplits()
    splits.classes = [*(files.model.classes if files.model else classes)]
    for split, split_images in files.by_split(images, split_of, "images").items():
        found = [mask_of.get(image) for image in split_images] if files.needs_labels else []
        files.take(filter(None, found))
        if split == "test" and not files.model and not any(found):
            files.leave_out(
                split_images[0].parent, "Its images have no masks, so there is no test score."
            )
        else:
            splits[split] = split_images, found
    return splits


def _images_in(files: DataFiles, folder: str | None, key: str) -> tuple[Path, list[Path]]:
    top = files.place(folder, key)
    return top.parent if top.is_file() else top, [p for p in files.under(top) if is_image(str(p))]


def _masks_among(paths: list[Path], top: Path, must_exist: bool) -> list[Path]:
    """Recognise masks by their folder, or else by their name, or else as a PNG beside a photo."""
    if masks := [path for path in paths if MASKS.search(str(path.parent.relative_to(top)))]:
        return masks
    if (masks := [path for path in paths if _MASK_NAME.fullmatch(path.stem)]) and masks != paths:
        return masks
    # In new input, `7.png` beside `7.jpg` may be just another image.
    photos = {path.with_suffix("") for path in paths if path.suffix.lower() != ".png"}
    pngs = (path for path in paths if must_exist and path.suffix.lower() == ".png")
    return [path for path in pngs if path.with_suffix("") in photos]


def _paired(
    images: list[Path], image_top: Path, masks: list[Path], mask_top: Path
) -> dict[Path, Path]:
    """Return each image's mask, by whichever way of comparing names pairs the most."""
    ways = [(str, str), (str, _core_of(masks)), (_core_of(images), _core_of(masks))]
    best: dict[Path, Path] = {}
    for of_image, of_mask in ways:
        by_key: dict[tuple[str, ...], Path] = {}
        for mask in masks:
            other = by_key.setdefault((*_place(mask, mask_top), of_mask(mask.stem)), mask)
            if other != mask:
                raise UserError(
                    f"{other} and {mask} are masks of one image. Pass data.mask_dir=PATH."
                )
        keys = {image: (*_place(image, image_top), of_image(image.stem)) for image in images}
        pairs = {image: by_key[key] for image, key in keys.items() if key in by_key}
        best = max(best, pairs, key=len)
        if len(best) == len(masks):
            break
    for image, mask in [*best.items()][:1]:
        if image.stem != mask.stem or image.parent == mask.parent:
            say("masks", f"paired by their names, as {image.name} is with {mask.name}")
    return best


def _core_of(paths: list[Path]) -> Callable[[str], str]:
    """Return a function that strips the words which all these files' names start and end with."""
    stems = [path.stem for path in paths]
    ending = _common_start([stem[::-1] for stem in stems])[::-1]
    suffix = found[0] if (found := re.search(r"[_. -][a-zA-Z].*", ending)) else ""
    start = _common_start(stems)
    is_role = re.match(rf"({_WORDS}|image|img)s?[_. -]?(?![a-z])", start, re.I)
    return lambda stem: stem.removesuffix(suffix).removeprefix(is_role[0] if is_role else "")


def _common_start(names: list[str]) -> str:
    letters = takewhile(lambda column: len({*column}) == 1, zip(*names, strict=False))
    return "".join(column[0] for column in letters)


def _place(path: Path, top: Path) -> tuple[str, ...]:
    """Return a path's folders without the words that mean images or masks.

    `train/1.jpg`, `images/train/1.jpg` and `trainannot/1.png` all give `("train",)`.
    """
    folders = path.parent.relative_to(top).parts
    rest = (IMAGES.sub("", MASKS.sub("", name)).strip("_- ").lower() for name in folders)
    return tuple(filter(None, rest))
