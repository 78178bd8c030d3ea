"""What the stores of images share: finding their splits and class names."""

import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.classfile import named_classes
from stoker.errors import UserError, some_of
from stoker.images.sources import Found, Listing
from stoker.labels import one_spelling, order_classes
from stoker.layout import Locations, contents, split_named


def library(name: str, extra: str) -> Any:
    """An optional package, or an error that says which extra installs it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f'This needs {name}: python -m pip install -e ".[{extra}]"') from error


def stores_by_split(
    locations: Locations, is_store: Callable[[Path], bool], kind: str
) -> dict[str, list[Path]]:
    """The stores under each given path. Those in data.root go by the split in their names."""

    def under(path: Path, depth: int = 2) -> list[Path]:
        if is_store(path):
            return [path]
        inside = (
            [Path(item) for part in contents(path) for item in part]
            if depth and path.is_dir()
            else []
        )
        return [store for item in inside for store in under(item, depth - 1)]

    def stores(path: Path) -> list[Path]:
        if found := [path] if path.is_file() else under(path):
            return found
        raise UserError(f"{path} holds no {kind}. Check the path, and the choice of data=.")

    locations.dataset_name()
    splits: dict[str, list[Path]] = {}
    if root := locations.root:
        for store in stores(root):
            names = (re.sub(r"\.\w+$", "", part) for part in store.relative_to(root).parts)
            splits.setdefault(next(filter(None, map(split_named, names)), ""), []).append(store)
    unnamed = splits.pop("", [])
    if unnamed and "train" in splits:
        raise UserError(
            f"{some_of(unnamed, 3)} is named after no split. Name each, as in data.train=PATH."
        )
    splits |= {"train": unnamed} if unnamed else {}
    splits |= {split: stores(path) for split, path in locations.named.items()}
    if "train" not in splits:
        raise UserError(f"{root} has no training split. Name one with data.train=PATH.")
    return {split: splits[split] for split in ("train", "val", "test") if split in splits}


def only_store(paths: list[Path], split: str) -> Path:
    """The one store at a place, or an error if there are several."""
    if len(paths) > 1:
        raise UserError(
            f"Each of {some_of(paths)} could be the {split} split. Name it with data.{split}=PATH."
        )
    return paths[0]


def found_in(locations: Locations, splits: dict[str, Listing], beside: Path) -> Found:
    """With the names from `classes.txt`, if that is in data.root or `beside` the stores."""
    name = (
        locations.dataset_name() if not locations.root or locations.root.exists() else beside.name
    )
    for split, listing in splits.items():
        if split == "test" and set(listing.labels or ()) <= {"", "-1"} - set(
            splits["train"].labels or ()
        ):
            listing.labels = None
        elif listing.labels and "" in listing.labels:
            sample = listing.source.name(listing.labels.index(""))
            raise UserError(
                f"{sample} has no label. Give it one, or check the keys of data.reader."
            )
    files = [folder / "classes.txt" for folder in (locations.root, beside) if folder]
    if not (class_file := next(filter(os.path.isfile, files), None)):
        return Found(name, splits)
    labels = order_classes(splits["train"].labels or (), splits["train"].where, "Check the labels.")
    names = named_classes(labels, class_file, None, "remove that file")
    for listing in splits.values():
        if listing.labels is not None:
            listing.labels = [names.get(one_spelling(label), label) for label in listing.labels]
    return Found(name, splits, list(names.values()))
