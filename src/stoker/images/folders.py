"""Read class folders: `<split>/<class>/<image>`, and the variations that datasets come in."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from stoker.console import log, say
from stoker.errors import UserError, some_of
from stoker.images.decode import is_image
from stoker.images.sources import Files, Found, Listing
from stoker.layout import Locations, by_split, contents, split_named

# What a folder of unlabelled images is called when it sits where a class folder would.
_NO_CLASS = {"all", "data", "images", "imgs", "unknown", "unlabeled", "unlabelled"}


def read_folders(locations: Locations) -> Found:
    """The reader of class folders."""
    name = locations.dataset_name()
    for path in (locations.root, *locations.named.values()):
        if path and not path.is_dir():
            raise UserError(
                f"{path} is a file, not a folder. Unpack it if it is an archive, "
                "or pass data=image_list if it lists images."
            )
    root = locations.root and _unwrapped(locations.root)
    if root and not locations.named and (inside := _splits_inside_classes(root)):
        splits = {split: _listing(root, folders, split) for split, folders in inside.items()}
        return Found(name, splits)

    folders = (_split_folders(root, locations.named) if root else {}) | locations.named
    splits = {"train": _read_split(folders.pop("train"), "train", ())}
    known = set(splits["train"].labels or ())
    splits |= {split: _read_split(folder, split, known) for split, folder in folders.items()}
    return Found(name, splits)


def read_alone(folder: Path, known: Collection[str]) -> Listing:
    """Class folders to score: the folder's test split if it has one, and otherwise its own."""
    splits = {split_named(path.name, exactly=True): path for path in _subfolders(folder)}
    return _read_split(splits.get("test", folder) if "test" not in known else folder, "test", known)


def images_under(folder: Path) -> list[str]:
    """The paths of the images in a folder, at any depth."""
    return [path for path in _files_under(str(folder)) if is_image(path)]


def _split_folders(root: Path, named: dict[str, Path]) -> dict[str, Path]:
    """The splits in `root`, or `root` as the training split if its folders are classes."""
    folders = [folder for folder in _subfolders(root) if folder not in named.values()]
    if "train" in named:
        return by_split(folders, named)
    trains = [folder for folder in folders if split_named(folder.name) == "train"]
    all_splits = all(split_named(folder.name, exactly=True) for folder in folders)
    if folders and all_splits and not trains:
        raise UserError(f"{root} has no training split. Name one with data.train=PATH.")
    # A `train` of loose images, beside `car` and `plane`, is a class.
    if not trains or (not all_splits and not any(map(_subfolders, trains))):
        return {"train": root}
    splits = by_split(folders, named)
    others = [
        folder.name
        for folder in folders
        if folder not in splits.values() and any(map(is_image, _files_under(str(folder))))
    ]
    if others and len(splits | named) == 1:
        raise UserError(
            f"{root} holds {splits['train'].name} and also {some_of(others)}, so it could be a "
            "folder of splits or of classes. In place of data.root, name the folder that holds "
            "the classes with data.train=PATH."
        )
    if others:
        log.warning(f"The images in {some_of(others)} are not used: {root} has splits beside them.")
    return splits


def _splits_inside_classes(root: Path) -> dict[str, list[tuple[str, Path]]]:
    """The folders of each split, if the layout is `<class>/<split>/<image>`."""
    splits: dict[str, list[tuple[str, Path]]] = {}
    for folder in _subfolders(root):
        if split_named(folder.name):
            return {}
        inner = _subfolders(folder)
        names = [split_named(path.name, exactly=True) for path in inner]
        if "train" not in names or None in names or _loose_images(folder):
            return {}
        for split, path in by_split(inner).items():
            splits.setdefault(split, []).append((folder.name, path))
    return splits


def _read_split(folder: Path, split: str, known: Collection[str]) -> Listing:
    folder = _unwrapped(folder, known)
    classes, loose = _subfolders(folder), _loose_images(folder)
    lone = classes[0].name if len(classes) == 1 and not loose else ""
    if lone not in known and (lone.lower() in _NO_CLASS or split_named(lone)):
        loose, classes = list(filter(is_image, _files_under(str(classes[0])))), []
    if not classes:
        if loose and split == "test":
            return Listing(str(folder), Files(loose), None)
        found = "images but no class folders" if loose else "no images"
        raise UserError(
            f"The {split} split, {folder}, holds {found}. Put each image in a folder named after "
            "its class, as in cat/1.jpg, or list the labels in a file and pass data=image_list."
        )
    if loose:
        listed = some_of(map(os.path.basename, loose), 5)
        log.warning(f"Not used, as they are in no class folder of {folder}: {listed}.")
    for path in classes:  # Some archives hold a second copy of the dataset inside the first.
        if len(classes) > 2 and all((path / c.name).is_dir() for c in classes if c != path):
            raise UserError(
                f"{path} is not a class: it holds the class folders again. Move it out of "
                f"{folder}, or give it as data.{split}=PATH."
            )
    return _listing(folder, [(path.name, path) for path in classes], split)


def _listing(where: Path, class_folders: list[tuple[str, Path]], split: str) -> Listing:
    paths: list[str] = []
    others: list[str] = []
    labels, empty = [], []
    for name, folder in class_folders:
        before = len(paths)
        for path in _files_under(str(folder)):
            (paths if is_image(path) else others).append(path)
        labels += [name] * (len(paths) - before)
        if len(paths) == before:
            empty.append(folder)
    if empty and (split == "train" or not paths):
        raise UserError(
            f"These class folders of the {split} split hold no images: {some_of(empty)}. "
            "Add images to them or remove them. If they are not classes, give the folder that "
            "holds the classes as data.root."
        )
    if others:
        names = some_of((os.path.relpath(path, where) for path in others), 3)
        say("data", f"passing over files in {where} that are not images: {names}")
    return Listing(str(where), Files(paths), labels)


def _unwrapped(folder: Path, classes: Collection[str] = ()) -> Path:
    """Step inside lone folders of folders, such as the one that unpacking an archive adds."""
    while len(inner := _subfolders(folder)) == 1 and not inner[0].is_symlink():
        if inner[0].name in classes or not _subfolders(inner[0]) or _loose_images(folder):
            break
        folder = inner[0]
    return folder


def _subfolders(folder: Path) -> list[Path]:
    return [Path(path) for path in contents(folder)[0]]


def _loose_images(folder: Path) -> list[str]:
    return list(filter(is_image, contents(folder)[1]))


def _files_under(folder: str, parents: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # A link back up the tree.
        return
    folders, files = contents(folder)
    yield from files
    for inner in folders:
        yield from _files_under(inner, (*parents, real))
