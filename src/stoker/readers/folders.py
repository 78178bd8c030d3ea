"""Class folders, such as `<split>/<class>/<sample>`, and files that name numbered classes."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from stoker.core.console import log, say
from stoker.core.errors import UserError, some_of
from stoker.readers.layout import Locations, by_split
from stoker.readers.tables.rows import read_text
from stoker.readers.tree import Tree, is_table
from stoker.samples.hold_out import is_held_out_name, split_named
from stoker.samples.labels import is_integer, one_spelling

# Only one separator follows the number, so that `3 .NET` keeps its dot. `1.5` is a class name with
# no number.
_NUMBERED = re.compile(r"(-?[0-9]+)(?:\t|\s*[,:](?=\s)|[,:]|\.(?![0-9])|\s)\s*(.+)")
_BREAKS = re.compile(r"[\n\r\ud800-\udfff]")

# Usual names for a folder of unlabelled samples that is in the place of a class folder.
_NO_CLASS = {"all", "data", "images", "imgs", "unknown", "unlabeled", "unlabelled"}

# Each class's name and folder. An empty name means no label.
Classes = list[tuple[str, Path]]


def class_file_text(classes: list[str]) -> str:
    """Return the text of a class file that numbers these classes from 0."""
    if odd := [name for name in classes if name != name.strip() or _BREAKS.search(name)]:
        raise UserError(
            f"A class file cannot hold the name {some_of(map(ascii, odd))}: it has a line break, a "
            "space at its edge, or bytes that are not text. Rename the class."
        )
    return "".join(f"{number}\t{name}\n" for number, name in enumerate(classes))


def named_classes(
    labels: list[str], path: Path, encoding: str | None, way_out: str
) -> dict[str, str]:
    """Read a class file, and return the class name of each label in the file's order.

    `labels` are the labels of the training split. `way_out` is an alternative fix to suggest in
    error messages.
    """
    lines = [one_spelling(line.strip()) for line in read_text(path, encoding).split("\n")]
    names = [line for line in lines if line]
    numbered = [_NUMBERED.fullmatch(name) for name in names]
    trailing = [re.fullmatch(r"(.+?)\s*[\t,:]\s*(-?[0-9]+)", name) for name in names]
    if set(labels) <= set(names):
        classes = {name: name for name in names}
    elif all(numbered):
        classes = {match[1]: match[2] for match in numbered if match}
    elif all(trailing):
        classes = {match[2]: match[1] for match in trailing if match}
    else:
        # Map each number to its spelling in the data, such as `1` or `01`.
        spelt = {int(label) if is_integer(label) else -1: label for label in labels}
        starts = [n for n in (0, 1) if spelt.keys() <= set(range(n, n + len(names)))]
        if len(starts) > 1:
            raise UserError(
                f"The labels, {some_of(labels)}, could count the {len(names)} names in {path} from "
                f"0 or from 1. Start each line of that file with its label's number, or {way_out}."
            )
        classes = {spelt.get(n, str(n)): name for at in starts for n, name in enumerate(names, at)}
    if not classes.keys() >= set(labels) or len(set(classes.values())) != len(names):
        raise UserError(
            f"{path} does not give one name to each of the labels {some_of(labels)}. It holds "
            f"{some_of(names)}. Write one name per line, or {way_out}."
        )
    say("classes", f"named by {path}")
    if unused := sorted(classes[label] for label in classes.keys() - set(labels)):
        log.warning(f"These classes have no training sample: {some_of(unused)}.")
    return classes


@dataclass(frozen=True)
class ClassFolders:
    """A finder of splits and classes for datasets that have one file per sample."""

    locations: Locations
    is_sample: Callable[[str], bool]
    # What messages call the samples, such as `images`.
    noun: str
    # A sentence for error messages that suggests another way to give labels.
    advice: str = ""

    @property
    def tree(self) -> Tree:
        return self.locations.tree

    def splits(self) -> dict[str, Path | Classes]:
        """Return each split's path, or its class folders in a `<class>/<split>/` layout."""
        named, root = self.locations.named, self.locations.root
        root = root and self._unwrapped(root)
        if root and not named and (inside := self._splits_inside_classes(root)):
            return {"train": inside["train"], **inside}
        places = (self._split_folders(root) if root else {}) | named
        return {"train": places["train"], **places}

    def to_score(self, folder: Path, known: Collection[str]) -> Path:
        """Return the folder's test split if it has one, and otherwise the folder itself."""
        splits = {split_named(p.name, exactly=True): p for p in self.tree.subfolders(folder)}
        return splits.get("test", folder) if "test" not in known else folder

    def classes_in(
        self, folder: Path, known: Collection[str] = (), without: Collection[Path] = ()
    ) -> Classes:
        """Return the class folders of one split, or an empty list if it has none."""
        folder = self._unwrapped(folder, known)
        classes = [path for path in self.tree.subfolders(folder) if path not in without]
        lone = classes[0].name if len(classes) == 1 and not self._has_loose(folder) else ""
        if lone not in known and (lone.lower() in _NO_CLASS or split_named(lone)):
            return []
        # Some archives contain a second copy of the dataset inside the first.
        for path in classes:
            if len(classes) > 2 and all((path / c.name).is_dir() for c in classes if c != path):
                raise UserError(
                    f"{path} is not a class: it holds the class folders again. Move it out of "
                    f"{folder}, or use it as a split, as in data.test=PATH."
                )
        return [(path.name, path) for path in classes]

    def take(
        self, where: Path, classes: Classes, split: str, without: Collection[Path] = ()
    ) -> list[tuple[str, list[str]]]:
        """Return each class's name and sample files, and mark the files as used.

        Only a test split may lack class folders. Its samples then get an empty class name.
        """
        folders = [folder for _, folder in classes] or [where]
        found = self.tree.take_under(folders, self.is_sample, without)
        if not classes and found[0] and split == "test":
            return [("", found[0])]
        if not classes:
            held = f"{self.noun} but no class folders" if found[0] else f"no {self.noun}"
            raise UserError(
                f"The {split} split, {where}, holds {held}. Put each sample in a folder named "
                f"after its class.{self.advice}"
            )
        empty = [folder for folder, files in zip(folders, found, strict=True) if not files]
        if empty and (split == "train" or not any(found)):
            has_table = any(is_table(p) for f in empty for p in self.tree.files_under(f, 1))
            raise UserError(
                f"These class folders of the {split} split hold no {self.noun}: {some_of(empty)}. "
                "Fill them or remove them. If they are not classes, give the folder that holds "
                f"the classes as data.root.{self.advice if has_table else ''}"
            )
        return [(name, files) for (name, _), files in zip(classes, found, strict=True)]

    def _split_folders(self, root: Path) -> dict[str, Path]:
        """Return the split folders in `root`. If it has class folders, `root` is `train`."""
        named = self.locations.named
        folders = [path for path in self.tree.subfolders(root) if path not in named.values()]
        if "train" in named:
            return by_split(folders, named)
        trains = [folder for folder in folders if split_named(folder.name) == "train"]
        all_splits = all(split_named(folder.name, exactly=True) for folder in folders)
        if folders and all_splits and not trains:
            raise UserError(f"{root} has no training split. Name one with data.train=PATH.")
        # A folder `train` that directly contains samples, beside `car` and `plane`, is a class.
        if not trains or (not all_splits and not any(map(self.tree.subfolders, trains))):
            return {"train": root} | self._splits_among_classes(folders)
        splits = by_split(folders, named)
        others = [
            folder.name
            for folder in folders
            if folder not in splits.values()
            and any(map(self.is_sample, self.tree.files_under(folder)))
        ]
        if others and len(splits | named) == 1:
            raise UserError(
                f"{root} holds {splits['train'].name} and also {some_of(others)}, so it could be a "
                "folder of splits or of classes. In place of data.root, name the folder that holds "
                f"the classes with data.train=PATH.{self.advice}"
            )
        return splits

    def _splits_among_classes(self, folders: list[Path]) -> dict[str, Path]:
        held = [folder for folder in folders if is_held_out_name(folder.name)]
        if not self.locations.sniffer.guesses.splits or len(folders) - len(held) < 2:
            return {}
        return by_split(held, self.locations.named)

    def _splits_inside_classes(self, root: Path) -> dict[str, Classes]:
        splits: dict[str, Classes] = {}
        for folder in self.tree.subfolders(root):
            if split_named(folder.name):
                return {}
            inner = self.tree.subfolders(folder)
            names = [split_named(path.name, exactly=True) for path in inner]
            if "train" not in names or None in names or self._has_loose(folder):
                return {}
            for split, path in by_split(inner).items():
                splits.setdefault(split, []).append((folder.name, path))
        return splits

    def _unwrapped(self, folder: Path, classes: Collection[str] = ()) -> Path:
        """Descend through wrapper folders, such as the one that unpacking an archive adds."""
        while len(inner := self.tree.subfolders(folder)) == 1 and not inner[0].is_symlink():
            if inner[0].name in classes or not self.tree.subfolders(inner[0]):
                break
            if self._has_loose(folder):
                break
            folder = inner[0]
        return folder

    def _has_loose(self, folder: Path) -> bool:
        return any(map(self.is_sample, self.tree.files(folder)))
