"""Pair each image with its mask file, by the names of their folders and files."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import combinations, takewhile
from pathlib import Path

from stoker.core.console import as_command, say
from stoker.core.errors import Ambiguous, Unreadable
from stoker.images.mask_coding import decoded
from stoker.readers.annotations.image_index import images_under, listed_splits
from stoker.readers.data_files import DataFiles

# These words in a folder's name say whether it contains masks or images. The rest of the path pairs
# each mask with its image.
MASKS = re.compile(
    r"masks?|annot(ations?)?|ann_dir|labels?|trimaps|segmentationclass$|ground[_ -]?truths?"
    r"|(?<![a-z])(gt(fine)?|gts)(?![a-z])|^seg(s|mentations?)?$",
    re.I,
)
IMAGES = re.compile(r"(jpeg)?images?|img_dir|leftimg8bit|imgs?", re.I)
# A word at the end or the start of a file's name that marks a mask among images.
_WORDS = "mask|annot|annotation|label|gt|seg|segmentation|trimap"
_MASK_NAME = re.compile(rf".*[_. -]({_WORDS})s?|({_WORDS})s?[_. -].*", re.I)
# Cityscapes has several files for each image. The first of these that exists is used.
_CITYSCAPES = ("_gtFine_labelTrainIds", "_gtFine_labelIds")


class MaskFiles:
    """The images and the mask files of a dataset. `mask_of` has the mask of each image."""

    def __init__(self, files: DataFiles, image_dir: str | None, mask_dir: str | None) -> None:
        self.files = files
        self.image_top, images = self._images_in(image_dir, "data.image_dir")
        self.mask_top, masks = self.image_top, images
        if mask_dir != image_dir:
            self.mask_top, masks = self._images_in(mask_dir, "data.mask_dir")
        if not mask_dir or mask_dir == image_dir:
            masks = _masks_among(masks, files.needs_labels)
        elif not image_dir:
            # Any other folder of masks does not contain images either.
            images = sorted({*images} - {*_in_mask_folders(images)})
        self.images, self.masks = sorted({*images} - {*masks}), masks
        kinds = ([mask for mask in masks if mask.stem.endswith(end)] for end in _CITYSCAPES)
        self._of_cityscapes = next(filter(None, kinds), [])
        self.mask_of = self._paired(self._of_cityscapes or masks) if files.needs_labels else {}

    def splits(self) -> dict[str, tuple[list[Path], list[Path | None]]]:
        """Return the images and the masks of each split. A missing mask is None."""
        files, images, listed = self.files, self.images, {}
        if files.needs_labels:
            images = self._without_previews(images)
            listed = listed_splits(files, {image.stem for image in images}, "Segmentation")
            images = [image for image in images if not listed or image.stem in listed]
        if self._of_cityscapes:
            files.take(self.masks)

        def split_of(image: Path) -> str | None:
            return listed.get(image.stem) or files.split_of(image.parent, self.image_top)

        splits = {}
        for split, own in files.by_split(images, split_of, "images").items():
            masks = [self.mask_of.get(image) for image in own] if files.needs_labels else []
            files.take(filter(None, masks))
            # The test masks that Cityscapes publishes are blank.
            if split == "test" and not files.model and (self._of_cityscapes or not any(masks)):
                why = "Its images have no masks, so there is no test score."
                files.leave_out(own[0].parent, why)
            else:
                splits[split] = own, masks
        return splits

    def advice(self) -> str | None:
        """Return the fix for a dataset that has two folders whose files have matching names."""
        root, inside = self.files.root, defaultdict[Path, list[Path]](list)
        for path in images_under(self.files, root):
            for folder in takewhile(root.__ne__, path.parents):
                inside[folder].append(path)
        largest = sorted(inside, key=lambda folder: -len(inside[folder]))[:12]
        cores = {f: {*map(_core_of(inside[f]), (p.stem for p in inside[f]))} for f in largest}
        counts = {
            (one, other): len(cores[one] & cores[other])
            for one, other in combinations(largest, 2)
            if not one.is_relative_to(other) and not other.is_relative_to(one)
            if self.files.split_of(one) == self.files.split_of(other)
        }
        if not any(counts.values()):
            return None
        # A mask has fewer colours than a photo.
        pair = max(counts, key=counts.__getitem__)
        masks, images = sorted(pair, key=lambda folder: _count_colours(inside[folder][0]))
        found = f"The names in {images.relative_to(root)} match those in {masks.relative_to(root)}."
        if self.files.split_of(masks):
            return f"{found} If the latter are masks, rename that folder to `masks` in each split."
        return f"{found} If the latter are masks, pass {as_command(self._keys(images, masks))}"

    def _keys(self, images: Path | None, masks: Path) -> list[str]:
        """Return the overrides that name these folders."""
        root, folders = self.files.root, {"data.image_dir": images, "data.mask_dir": masks}
        keys = []
        for key, folder in folders.items():
            if folder and folder != root:
                # A relative path would be found in the working directory first.
                short = folder.relative_to(root) if folder.is_relative_to(root) else folder
                keys.append(f"{key}={folder if short.exists() else short}")
        return keys

    def _images_in(self, folder: str | None, key: str) -> tuple[Path, list[Path]]:
        top = self.files.place(folder, key)
        return top.parent if top.is_file() else top, images_under(self.files, top)

    def _without_previews(self, images: list[Path]) -> list[Path]:
        """Drop the folders that have neither photos nor masks, such as `SegmentationObject`."""
        paired = {image.parent for image in self.mask_of}
        named = {
            folder
            for folder in {image.parent for image in images}
            if IMAGES.search(str(folder.relative_to(self.image_top)))
        }
        if not paired <= named:
            return images
        return [
            image
            for image in images
            if image.parent in named or self.files.split_of(image.parent, self.image_top)
        ]

    def _paired(self, masks: list[Path]) -> dict[Path, Path]:
        """Return each image's mask, by whichever way of comparing names pairs the most."""
        images, best = self.images, dict[Path, Path]()
        ways = [(str, str), (str, _core_of(masks)), (_core_of(images), _core_of(masks))]
        # If no folders correspond, the files are paired by their splits and names alone.
        for place_of in (_place, self._split):
            for of_image, of_mask in ways:
                by_key: dict[tuple[str | None, ...], Path] = {}
                for mask in masks:
                    key = *place_of(mask, self.mask_top), of_mask(mask.stem)
                    if by_key.setdefault(key, mask) != mask:
                        raise self._two_masks(by_key[key], mask)
                keys = {p: (*place_of(p, self.image_top), of_image(p.stem)) for p in images}
                pairs = {image: by_key[key] for image, key in keys.items() if key in by_key}
                if place_of is _place or len({*pairs.values()}) == len(pairs):
                    best = max(best, pairs, key=len)
                if len(best) == len(masks):
                    break
            if best or len({(self._split(m, self.mask_top), m.stem) for m in masks}) < len(masks):
                break
        for image, mask in [*best.items()][:1]:
            if image.stem != mask.stem or image.parent == mask.parent:
                say("masks", f"paired by their names, as {image.name} is with {mask.name}")
        return best

    def _split(self, path: Path, top: Path) -> tuple[str | None]:
        root = self.files.root
        return (self.files.split_of(path.parent, root if top.is_relative_to(root) else top),)

    def _two_masks(self, one: Path, other: Path) -> Ambiguous:
        found = f"{one} and {other} are masks of one image."
        if one.parent == other.parent:
            return Ambiguous(f"{found} Remove either.")
        depth = len(_common_folder([one, other]).parts) + 1
        folders, images = (Path(*mask.parts[:depth]) for mask in (one, other)), None
        if self.images and self.image_top == self.files.root:
            images = _common_folder(self.images)
        return Ambiguous(found, {f"To use {f.name}": self._keys(images, f) for f in folders})


def _common_folder(paths: Iterable[Path]) -> Path:
    return Path(os.path.commonpath([*{path.parent for path in paths}]))


def _count_colours(path: Path) -> int:
    with suppress(Unreadable):
        return len(decoded(str(path))[0].census())
    return 0


def _in_mask_folders(paths: list[Path]) -> list[Path]:
    """Return the files in folders that are named as masks."""
    # The name of a folder that contains every file, such as `face-masks`, says nothing.
    top = _common_folder(paths) if paths else Path()
    folders = {path.parent for path in paths}
    named = {f for f in folders if any(map(MASKS.search, f.relative_to(top).parts))}
    return [path for path in paths if path.parent in named]


def _masks_among(paths: list[Path], must_exist: bool) -> list[Path]:
    """Recognise masks by their folder, or else by their name, or else as a PNG beside a photo."""
    if masks := _in_mask_folders(paths):
        return masks
    if (masks := [path for path in paths if _MASK_NAME.fullmatch(path.stem)]) and masks != paths:
        return masks
    # In new input, `7.png` beside `7.jpg` may be just another image.
    photos = {path.with_suffix("") for path in paths if path.suffix.lower() != ".png"}
    pngs = (path for path in paths if must_exist and path.suffix.lower() == ".png")
    return [path for path in pngs if path.with_suffix("") in photos]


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
