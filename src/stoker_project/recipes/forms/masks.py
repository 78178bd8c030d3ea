"""Pair images with the masks of the same stem."""

import re
from pathlib import Path

from stoker import UserError
from stoker.images import is_image
from stoker.readers import DataFiles
from stoker_project.recipes.forms.voc_lists import listed_splits

# These words in a folder's name say what it holds. The rest of a path pairs the two.
MASKS = re.compile(r"masks?|annot(ations?)?|ann_dir|labels?|trimaps|segmentationclass$", re.I)
IMAGES = re.compile(r"(jpeg)?images?|img_dir|imgs?", re.I)


def images_with_masks(
    files: DataFiles, image_dir: str | None, mask_dir: str | None
) -> dict[str, tuple[list[Path], list[Path | None]]]:
    """Each split's images, and their masks if any are needed. One that is missing is None."""
    everything = files.under()
    image_top, images = _images_in(files, image_dir, "data.image_dir")
    mask_top, masks = image_top, images
    if mask_dir != image_dir:
        mask_top, masks = _images_in(files, mask_dir, "data.mask_dir")
    if not mask_dir:
        masks = [path for path in masks if MASKS.search(str(path.parent.relative_to(mask_top)))]
    images = sorted({*images} - {*masks})
    if not masks and files.needs_labels:
        raise UserError(
            f"{mask_top} has no folder of masks, such as masks/ or trainannot/. Name the two "
            "folders with data.image_dir=PATH and data.mask_dir=PATH."
        )

    by_key: dict[tuple[str, ...], Path] = {}
    for mask in masks if files.needs_labels else ():
        if (other := by_key.setdefault(_key(mask, mask_top), mask)) != mask:
            raise UserError(f"{other} and {mask} are masks of one image. Pass data.mask_dir=PATH.")
    if listed := listed_splits(files, everything, "Segmentation") if files.needs_labels else {}:
        images = [p for p in images if p.stem in listed and IMAGES.fullmatch(p.parent.name)]

    def split_of(image: Path) -> str | None:
        return listed.get(image.stem) or files.split_of(image.parent, image_top)

    splits = {}
    for split, own in files.by_split(images, split_of, "images").items():
        found = [by_key.get(_key(image, image_top)) for image in own] if by_key else []
        files.take(filter(None, found))
        if split == "test" and not files.model and not any(found):
            files.leave_out(own[0].parent, "Its images have no masks, so there is no test score.")
        else:
            splits[split] = own, found
    return splits


def _images_in(files: DataFiles, folder: str | None, key: str) -> tuple[Path, list[Path]]:
    top = files.place(folder, key)
    return top.parent if top.is_file() else top, [p for p in files.under(top) if is_image(str(p))]


def _key(path: Path, top: Path) -> tuple[str, ...]:
    """`train/1.jpg`, `images/train/1.jpg` and `trainannot/1.png` all come to ("train", "1")."""
    folders = path.parent.relative_to(top).parts
    rest = (IMAGES.sub("", MASKS.sub("", name)).strip("_- ").lower() for name in folders)
    return *filter(None, rest), path.stem
