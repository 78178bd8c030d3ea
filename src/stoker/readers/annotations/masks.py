"""Find each image's segmentation mask, which is either a file or the outlines of its objects."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from stoker.core.console import say
from stoker.core.errors import Unreadable, UserError, some_of
from stoker.images.mask_coding import IGNORE, Colour, decoded, unpacked
from stoker.images.shapes import Outline, Shapes
from stoker.readers.annotations.boxes import BoxFiles
from stoker.readers.annotations.class_lists import declared_classes
from stoker.readers.annotations.formats import IGNORED
from stoker.readers.annotations.mask_files import MaskFiles
from stoker.readers.annotations.objects import Annotated, Format, Instance, as_points
from stoker.readers.data_files import DataFiles

# This many masks are decoded to see whether they have the colours that a class list declares.
_SAMPLED_MASKS = 8


class MaskSplits(dict[str, tuple[list[Path], list[Any]]]):
    """The images and the masks of each split, with what is known about their classes."""

    # The names of the classes, from class 0 on. The list is empty if they are unknown.
    classes: list[str]
    # The `palette` to pass to `fields.Mask`, or None to infer it from the masks.
    palette: list[Colour] | Literal["numbers"] | None = None


def images_with_masks(
    files: DataFiles, image_dir: str | None, mask_dir: str | None, classes: Sequence[str] = ()
) -> MaskSplits:
    """Find each split's images, and pair each image with its segmentation mask.

    If there are no mask files, the masks are the polygons or RLE of COCO, LabelMe or YOLO.

    Args:
        files: The files under `data.root`.
        image_dir: The folder of the images, or None to search under the root.
        mask_dir: The folder of the masks, or None to recognise masks by their folder or file names.
        classes: The names of the classes, from class 0 on. By default, the names are those that the
            dataset declares. A trained model's classes take precedence.

    Returns:
        A dict of the image paths and the masks of each split, with the attributes `classes` and
            `palette`. A missing mask is None. The list of masks is empty in prediction.

    Example:
        >>> found = images_with_masks(files, image_dir=None, mask_dir=None)
        >>> images, masks = found["train"]
        >>> field = fields.Mask(masks, found.palette)
    """
    names = [*(files.model.classes if files.model else classes)]
    pairs = MaskFiles(files, image_dir, mask_dir)
    if pairs.mask_of or not files.needs_labels:
        splits = MaskSplits(pairs.splits())
        splits.classes = names
        if files.needs_labels:
            _apply_class_list(files, splits, [*pairs.mask_of.values()])
        return splits
    if not mask_dir and (recognised := BoxFiles(files, image_dir).recognised(needs_outlines=True)):
        return _from_outlines(*recognised, names)
    if pairs.masks and pairs.images:
        problem = (
            f"No mask in {pairs.mask_top}, such as {pairs.masks[0].name}, has the name of an "
            f"image, such as {pairs.images[0].name}."
        )
    else:
        problem = f"{pairs.mask_top} has no folder of masks beside images, and no polygons."
    advice = pairs.advice() or "Name the folders with data.image_dir=PATH and data.mask_dir=PATH."
    raise UserError(
        f"{problem} {files.root} contains {files.contents()}.\n"
        "The supported formats are:\n"
        "  Mask files  masks/1.png for images/1.jpg, or 1_mask.png beside 1.jpg\n"
        "  COCO        a JSON file for each split, with polygons or RLE\n"
        "  LabelMe     a JSON file for each image, with `shapes`\n"
        f"  YOLO        data.yaml, and polygons in labels/1.txt for images/1.jpg\n{advice}"
    )


def _apply_class_list(files: DataFiles, splits: MaskSplits, masks: list[Path]) -> None:
    """Set the class names and the palette from a file such as `class_dict.csv`."""
    splits.palette = files.recorded.get("palette")
    declared = declared_classes(files)
    # A checkpoint's classes must not change. One without `index_colours` never read a class list.
    if not declared or files.model or (files.recorded and "index_colours" not in files.recorded):
        return
    path, value_of = declared
    if {*splits.classes} == value_of.keys():
        value_of = {name: value_of[name] for name in splits.classes}
    values, (shown, are_indexed) = [*value_of.values()], _sampled_values(masks)
    has_colours = any(isinstance(value, list) for value in shown)
    palette: list[Colour] | None = None
    if isinstance(values[0], list):
        # The masks may contain class numbers, for which the colours are only a legend.
        if has_colours or all([grey] * 3 in values for grey in shown):
            palette = [*values]
    elif has_colours and not are_indexed:
        say("classes", f"{path.name} is not used, because it does not list the masks' colours")
        return
    elif values != [*range(len(values))]:
        palette = [*values]
    if palette is None and [*value_of] != [*declared[1]]:
        raise UserError(
            f"data.classes lists the classes of {path} in another order, and the masks contain "
            "class numbers. Leave data.classes out."
        )
    say(
        "classes", f"read from {path.name}" + (f": {some_of(value_of.items(), 32)}" * bool(palette))
    )
    splits.classes, splits.palette = splits.classes or [*value_of], splits.palette or palette


def _sampled_values(masks: list[Path]) -> tuple[list[Colour], bool]:
    """Return the grey levels and colours in a few masks, and whether all of them have a palette."""
    values, are_indexed = set[int](), True
    for path in masks[:: len(masks) // _SAMPLED_MASKS + 1]:
        with suppress(Unreadable):
            mask = decoded(str(path))[0]
            values.update(mask.census()[:, 1].tolist())
            are_indexed &= mask.palette is not None
    return [*map(unpacked, values)], are_indexed


def _from_outlines(reader: Format, found: list[Path], names: list[str]) -> MaskSplits:
    """Read polygons and RLE, and number their classes in the order of `names`."""
    files, annotated = reader.files, reader.splits(found)
    objects = [each for own in annotated.values() for sample in own for each in sample.objects]
    if not any(each.outline for each in objects):
        raise UserError(
            f"The annotations in {files.root} have no polygons and no RLE. For boxes, pass "
            "experiment=detection. For mask files, pass data.image_dir=PATH data.mask_dir=PATH."
        )
    used = {each.name for each in objects} - {IGNORED}
    declared = names or [*dict.fromkeys([*reader.category_ids, *sorted(used)])]
    backgrounds = [name for name in declared if _is_background(name)]
    if not names:
        names = [
            *(backgrounds or ["background"])[:1],
            *(n for n in declared if n not in backgrounds),
        ]
    elif names[0] in used and not _is_background(names[0]):
        raise UserError(
            f"Class 0 is {names[0]}, but with polygons it is the background. Start data.classes "
            "with `background`."
        )
    numbers = {name: 0 for name in used if _is_background(name)}
    numbers |= {name: number for number, name in enumerate(names)} | {IGNORED: IGNORE}
    if unknown := sorted(used - numbers.keys()):
        owner = "the model's classes" if files.model else "data.classes"
        raise UserError(
            f"The annotations have the classes {some_of(unknown)}, which are not among {owner}: "
            f"{some_of(names)}. Make the names agree."
        )
    if len(names) > IGNORE:
        raise UserError(
            f"The annotations have {len(names):,} classes, and a mask has at most {IGNORE}. Merge "
            "or remove some classes."
        )
    splits = MaskSplits()
    splits.classes, splits.palette = names, "numbers"
    for split, own in annotated.items():
        splits[split] = [each.image for each in own], [_shapes(reader, s, numbers) for s in own]
    return splits


def _is_background(name: str) -> bool:
    return name.strip("_").lower() == "background"


def _shapes(reader: Format, sample: Annotated, numbers: dict[str, int]) -> Shapes:
    """Return a sample's mask. Unless the format has an order, small objects cover large ones."""
    ignored: list[tuple[int, Outline]] = []
    outlined: list[tuple[int, Outline]] = []
    objects = sample.objects
    for each in objects if reader.has_depth_order else sorted(objects, key=_area, reverse=True):
        if each.outline:
            outlined.append((numbers[each.name], each.outline))
        else:
            why = "It has no outline, so the pixels in its box are ignored."
            reader.files.leave_out(f"{sample.image}, box {each.box}", why)
            x1, y1, x2, y2 = each.box
            ignored.append((IGNORE, [as_points([x1, y1, x2, y1, x2, y2, x1, y2])]))
    return Shapes(str(sample.image), ignored + outlined, sample.size)


def _area(instance: Instance) -> float:
    x1, y1, x2, y2 = instance.box
    return (x2 - x1) * (y2 - y1)
