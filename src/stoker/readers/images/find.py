"""Find each split's images, in class folders or in lists. One dataset may have some of each."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from stoker.core.errors import UserError
from stoker.images.decode import is_image
from stoker.images.sources import Files
from stoker.readers.folders import Classes, ClassFolders
from stoker.readers.images.listing import Found, Listing
from stoker.readers.images.lists import LISTS, Lists
from stoker.readers.layout import Locations, files_by_split, files_of, files_to_score
from stoker.readers.tables.sniff import read_input, read_splits
from stoker.readers.tree import is_table
from stoker.samples.hold_out import SPLITS

_ADVICE = " If a table gives the labels, pass data=image_list."


def read_folders(locations: Locations) -> Found:
    """Find images that are sorted into one folder per class. This reads `data=image_folder`.

    Args:
        locations: The user's paths. The root may contain class folders, or split folders that
            contain class folders.

    Returns:
        The images and labels of each split.

    Example:
        >>> options = ImageOptions(root="photos")
        >>> splits = read_images(read_folders, options, ModelInputs(), Context())
    """
    name, folders = locations.dataset_name(), _class_folders(locations)
    for path in locations.given():
        if not path.is_dir() and (path == locations.root or not is_table(str(path))):
            raise UserError(
                f"{path} is a file, not a folder. Unpack it if it is an archive, "
                "or pass data=image_list if it lists images."
                if path.exists()
                else f"{path} does not exist. Name one folder: this data takes no pattern."
            )
    places = folders.splits()
    held = [
        place for split, place in places.items() if split != "train" and isinstance(place, Path)
    ]
    lists, splits = Lists(locations), dict[str, Listing]()
    for split, place in places.items():
        known = set(splits["train"].label_names()) if splits else set()
        without = [path for path in held if path != place] if split == "train" else []
        splits |= _read_split(folders, lists, split, place, known, without, places.keys())
    return Found(name, splits)


def read_lists(locations: Locations) -> Found:
    """Find images that a table lists with their labels. This reads `data=image_list`.

    Args:
        locations: The user's paths. The root may be a table, or a folder that contains tables.

    Returns:
        The images and labels of each split.

    Example:
        >>> options = ImageOptions(root="labels.csv", image_dir="photos")
        >>> splits = read_images(read_lists, options, ModelInputs(), Context())
    """
    name, folders, lists = locations.dataset_name(), _class_folders(locations), Lists(locations)
    in_folders = {
        split: path
        for split, path in locations.named.items()
        if path.is_dir() and not any(map(is_table, locations.tree.files(path)))
    }
    if "train" in in_folders:
        return read_folders(replace(locations, root=None))
    named = {split: path for split, path in locations.named.items() if split not in in_folders}
    files = files_by_split(replace(locations, named=named), LISTS)
    files = {split: paths for split, paths in files.items() if split not in in_folders}
    sniffer = lists.sniffer(files["train"][0], lists_all_splits=len(files) == 1 and not named)
    splits = read_splits(files, sniffer, lists.read, in_folders)
    for split, folder in in_folders.items():
        splits |= _read_split(
            folders, lists, split, folder, splits["train"].label_names(), (), SPLITS
        )
    return Found(name, splits, class_names=lists.class_names)


def read_new(locations: Locations, known: Collection[str], labelled: bool) -> Listing:
    """List the image, folder or table at `locations.root`, as input for a trained model."""
    path, tree, lists = locations.root, locations.tree, Lists(locations)
    assert path
    folders = _class_folders(locations)
    if path.is_dir() and labelled:
        place = folders.to_score(path, known)
        if folders.classes_in(place, known) or not any(map(is_table, tree.files(place))):
            return _read_split(folders, lists, "test", place, known, (), SPLITS)["test"]
    elif path.is_dir() and (found := tree.take_under([path], is_image)[0]):
        return Listing(str(path), Files(found), None)
    elif path.is_file() and is_image(str(path)):
        return Listing(str(path), Files([str(path)]), None)
    tables = files_to_score(path, LISTS, tree)
    tree.take(tables)
    needs = "maybe" if labelled else "nothing"
    return read_input(tables, lists.sniffer(tables[0], needs=needs, labels=known), lists.read)


def _read_split(
    folders: ClassFolders,
    lists: Lists,
    split: str,
    place: Path | Classes,
    known: Collection[str],
    without: Collection[Path],
    others: Collection[str],
) -> dict[str, Listing]:
    """Read a split from its class folders or its list. `others` are the splits with a path."""
    if not isinstance(place, Path):
        return {split: _listing(folders, place[0][1].parent.parent, place, split, ())}
    tree = folders.tree
    classes = folders.classes_in(place, known, without) if place.is_dir() else []
    # A split without class folders may have a list beside its images, as in Tiny ImageNet.
    has_list = not place.is_dir() or (not classes and sum(map(is_table, tree.files(place))) == 1)
    is_typed = place in folders.locations.named.values()
    if has_list and (split == "val" or (is_typed and place.is_file())):
        tables = files_of(place, f"data.{split}", LISTS, tree)
        tree.take(tables)
        elsewhere = set(others) - {split}
        return read_splits(
            {split: tables}, lists.sniffer(tables[0], labels=known), lists.read, elsewhere
        )
    return {split: _listing(folders, place, classes, split, without)}


def _listing(
    folders: ClassFolders, where: Path, classes: Classes, split: str, without: Collection[Path]
) -> Listing:
    paths: list[str] = []
    labels: list[str] = []
    for name, class_paths in folders.take(where, classes, split, without):
        paths += class_paths
        labels += [name] * len(class_paths)
    return Listing(str(where), Files(paths), labels if classes else None, has_class_folders=True)


def _class_folders(locations: Locations) -> ClassFolders:
    return ClassFolders(locations, is_image, "images", _ADVICE)
