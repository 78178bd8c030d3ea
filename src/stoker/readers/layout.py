"""Locate the data: the paths that the user gave, and the files that belong to each split."""

import glob
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from stoker.cache.cache import Cache
from stoker.core.errors import UserError, some_of
from stoker.readers.tables.sniff import Sniffer
from stoker.readers.tree import Tree, is_note
from stoker.samples.hold_out import SPLITS, split_named

Name = TypeVar("Name")

# Tables and stores are searched for up to this many folders below data.root.
SEARCH_DEPTH = 3
# Matches a shard's number or hash. A fold or split number is captured separately, because it marks
# an alternative table and not another shard.
_SHARD_NUMBER = re.compile(
    r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){4}[0-9a-f]{8}|-[0-9a-f]{16}(?=\.)"
    r"|((?:fold|split)[-_]?[0-9]+)|[0-9]+",
    re.I,
)
_SPLIT_PARTITION = re.compile(r"(split|set|subset|partition|dataset|phase)=", re.I)


@dataclass(frozen=True)
class Locations:
    """The paths and settings that a reader receives.

    The user's paths are absolute. They exist, unless they are glob patterns.

    Args:
        root: The path from `data.root`, or the new input for a trained model.
        named: The paths from `data.train`, `data.val` and `data.test`, by split.
        cache: The dataset's cache.
        sniffer: The `data.*` keys that describe a table.
        image_dir: The folder that the paths in a list of images are relative to.
        tree: The listing of the user's folders. Files that a reader does not take from it are
            reported as left out.
        mirrors: The local copies of data that was given by URL.

    Example:
        >>> def my_reader(locations: Locations) -> Found:
        ...     paths = locations.tree.take_under([locations.root], is_image)[0]
        ...     labels = [Path(path).name.split("_")[0] for path in paths]
        ...     return Found("pets", {"train": Listing("pets", Files(paths), labels)})
    """

    root: Path | None
    named: dict[str, Path]
    cache: Cache
    sniffer: Sniffer = field(default_factory=Sniffer)
    image_dir: Path | None = None
    tree: Tree = field(default_factory=Tree)
    mirrors: list[Any] = field(default_factory=list)

    def dataset_name(self) -> str:
        """Return a name for the dataset. Raise `UserError` if no training data was given."""
        if self.root is None and "train" not in self.named:
            raise UserError("Say where the data is, with data.root=PATH or data.train=PATH.")
        path = self.root or self.named["train"].parent
        # A glob pattern does not exist as a path, so use its nearest existing parent.
        while not path.exists():
            path = path.parent
        return path.name if path.is_dir() else path.name.partition(".")[0]

    def given(self) -> list[Path]:
        return [*filter(None, [self.root]), *self.named.values()]


def _globbed(pattern: Path) -> list[Path]:
    found = sorted(glob.glob(str(pattern), recursive=True))
    # A pattern such as `*` also matches files such as README.txt, which only look like tables.
    files = (path for path in found if not is_note(Path(path).name))
    return [Path(path) for path in files if Path(path).is_file()]


@dataclass(frozen=True)
class Form:
    """A kind of file that holds many samples, such as a table or a shard."""

    name: str
    fits: Callable[[str], bool]
    # If a split has two files, such as train.csv and train.xlsx, the file of lower rank is used.
    rank: Callable[[Path], int] = lambda path: 0
    # If True, all files of a split are joined, whatever the rest of their names.
    joins_all: bool = False
    expand: Callable[[Path], list[Path]] = _globbed


def files_by_split(locations: Locations, form: Form) -> dict[str, list[Path]]:
    """Return the files of each split, starting with the training split.

    Files of the validation and test splits are excluded from the training split.
    """
    locations.dataset_name()
    root, tree = locations.root, locations.tree
    splits = {s: files_of(path, f"data.{s}", form, tree) for s, path in locations.named.items()}
    named = {tree.real(str(path)) for paths in splits.values() for path in paths}

    def unnamed(paths: Iterable[Path]) -> list[Path]:
        return [path for path in paths if tree.real(str(path)) not in named]

    if root and root.is_dir():
        splits = _in_folder(root, unnamed(_under(root, form, tree)), form, splits.keys()) | splits
    elif root and "train" in splits:
        raise UserError("data.root and data.train both name the training split. Remove one.")
    elif root:
        matches = files_of(root, "data.root", form, tree)
        found = _by_name(unnamed(matches) or matches, lambda path: split_named(_stem(path)))
        train = [path for path in matches if path in found.get("train", []) + found.get(None, [])]
        others = {s: found[s] for s in ("val", "test") if s in found and train}
        splits = {"train": train or matches} | others | splits
    if "train" not in splits:
        raise UserError(
            f"{root} holds no {form.name} to train on. Check the path and the choice of data=, "
            "or name the file with data.train=FILE."
        )
    held = {tree.real(str(path)) for s in ("val", "test") for path in splits.get(s, ())}
    # One table may be named for every split, if a column says which rows are which.
    splits["train"] = [p for p in splits["train"] if tree.real(str(p)) not in held] or splits[
        "train"
    ]
    tree.take(path for paths in splits.values() for path in paths)
    return {split: splits[split] for split in SPLITS if split in splits}


def files_of(place: Path, key: str, form: Form, tree: Tree) -> list[Path]:
    """Return one split's files, from the file, folder or pattern that was given as `key`."""
    if place.is_file():
        return [place]
    if not place.exists():
        if files := form.expand(place):
            return files
        raise UserError(f"{key}={place} matches no file. Check the pattern.")
    if not (files := _under(place, form, tree)):
        raise UserError(f"{place} holds no {form.name}. Check the path, and the choice of data=.")
    return files if form.joins_all else _one_table(_nearest(files, form), place, key)


def files_to_score(place: Path, form: Form, tree: Tree, key: str = "input") -> list[Path]:
    """Return the files of `input=`. For a folder of splits, return the test split's files."""
    if place.is_dir():
        found = _by_name(_under(place, form, tree), lambda path: split_in(place, path)[0])
        if "test" in found and key != "data.val":
            return _one_split(place, found["test"], form, "test")
    return files_of(place, key, form, tree)


def by_split(paths: Iterable[Path], named: Iterable[str] = ()) -> dict[str, Path]:
    """Return the file or folder that is named after each split, except the splits in `named`."""
    splits = {}
    for split, found in _by_name(paths, lambda path: split_named(_stem(path))).items():
        if split is None or split in named:
            continue
        best = [path for path in found if split_named(_stem(path), exactly=True)] or found
        if len(best) > 1:
            shown = some_of(Path(*path.parts[-2:]) for path in best)
            raise UserError(
                f"There is more than one {split} split: {shown}. Choose one with data.{split}=PATH."
            )
        splits[split] = best[0]
    return splits


def _in_folder(
    root: Path, files: list[Path], form: Form, named: Iterable[str]
) -> dict[str, list[Path]]:
    found = _by_name(files, lambda path: split_in(root, path)[0])
    unnamed = found.pop(None, [])
    if form.joins_all:
        if unnamed and "train" in found:
            raise UserError(
                f"{some_of(unnamed, 3)} is not named after a split, such as train, val or test. "
                "Name each split's path, as in data.train=PATH."
            )
        return {str(s): paths for s, paths in found.items()} | (
            {"train": unnamed} if unnamed else {}
        )

    def level(path: Path) -> int:
        return len(split_in(root, path)[1].parts)

    # All splits must be at the same depth: that of the shallowest file that could be trained on.
    trainable = [] if "train" in named else found.get("train", []) + unnamed
    top = min(map(level, trainable or files), default=0)
    near = {str(s): [path for path in paths if level(path) == top] for s, paths in found.items()}
    splits = {
        s: _one_split(root, paths, form, s) for s, paths in near.items() if paths and s not in named
    }
    if trainable and "train" not in splits:
        splits["train"] = _one_table(_nearest(unnamed, form), root, "data.train")
    return splits


def _one_split(root: Path, files: list[Path], form: Form, split: str) -> list[Path]:
    """Choose a split's files among those whose file or folder name refers to the split."""
    in_folders = _by_name(files, lambda path: split_in(root, path)[1])
    loose = [path for path in files if path in in_folders]
    rivals = {
        folder: _nearest(paths, form) for folder, paths in in_folders.items() if folder not in paths
    }
    rivals |= {shards[0]: shards for shards in _shards(loose)}
    best = min(form.rank(paths[0]) for paths in rivals.values())
    # With both train.csv and train.csv.gz, either will do.
    titles = [t for t, paths in rivals.items() if form.rank(paths[0]) == best]
    titles = [t for t in titles if t.suffix != ".gz" or t.with_suffix("") not in titles]
    return rivals[by_split(titles)[split]]


def _one_table(files: list[Path], place: Path, key: str) -> list[Path]:
    if len(tables := _shards(files)) > 1:
        raise UserError(
            f"{place} holds several tables: {some_of(t[0].relative_to(place) for t in tables)}. "
            f"Name one with {key}=FILE, or several with a pattern, as in {key}='{place}/*.csv'."
        )
    return files


def _under(folder: Path, form: Form, tree: Tree) -> list[Path]:
    return [Path(path) for path in tree.files_under(folder, SEARCH_DEPTH) if form.fits(path)]


def _nearest(files: list[Path], form: Form) -> list[Path]:
    best = min((len(path.parts), form.rank(path)) for path in files)
    return [path for path in files if (len(path.parts), form.rank(path)) == best]


def _shards(paths: list[Path]) -> list[list[Path]]:
    """Group files into tables. Files whose names differ only in numbers are shards of one table.

    The shards must be in one folder, or in its partitions, such as `label=cat` and `label=dog`.
    """

    def pattern(path: Path) -> Path:
        folder = path.parent
        while _is_partition(folder) and path.suffix == ".parquet":
            folder = folder.parent
        return folder / _SHARD_NUMBER.sub(lambda match: match[1] or "#", path.name)

    return list(_by_name(paths, pattern).values())


def split_in(root: Path, path: Path) -> tuple[str | None, Path]:
    """Return a file's split, and the outermost folder or file whose name gives that split."""
    for place in reversed([path, *path.parents[: len(path.parts) - len(root.parts) - 1]]):
        if not _is_partition(place) and (split := split_named(_stem(place))):
            return split, place
    return None, path


def _is_partition(folder: Path) -> bool:
    """Return True for a partition folder such as `label=cat`, but not `split=train`."""
    return "=" in folder.name and not _SPLIT_PARTITION.match(folder.name)


def _stem(path: Path) -> str:
    """Return the part of a name that may give a split, as in `train.csv.gz` or `news.train`."""
    plain = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    return plain.name if split_named(plain.suffix) else plain.stem


def _by_name(paths: Iterable[Path], name_of: Callable[[Path], Name]) -> dict[Name, list[Path]]:
    groups: dict[Name, list[Path]] = {}
    for path in paths:
        groups.setdefault(name_of(path), []).append(path)
    return groups
