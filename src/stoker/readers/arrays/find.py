"""Find each split's samples and targets from the names of files and arrays."""

import re
from collections.abc import Collection
from pathlib import Path

from stoker.errors import UserError, some_of
from stoker.readers.arrays.files import StoredArray, arrays_in, is_array_file
from stoker.readers.layout import SEARCH_DEPTH, Locations
from stoker.readers.tree import Tree
from stoker.samples.splitter import SPLITS, split_named

_SAMPLES = {"x", "xs", "data", "image", "images", "imgs", "samples", "features", "inputs", "arr0"}
_TARGETS = {"y", "ys", "label", "labels", "target", "targets", "arr1"}

Pair = tuple[StoredArray, StoredArray | None]


def find_arrays(locations: Locations, samples: str | None, targets: str | None) -> dict[str, Pair]:
    """The samples and targets of each split."""
    root, named, tree = locations.root, locations.named, locations.tree
    by_split = _by_split(root, tree, named.values()) if root else {}
    unnamed = by_split.pop("", {})
    if "train" not in by_split and unnamed:
        by_split["train"] = unnamed
    by_split |= {split: _arrays_under(path, tree) for split, path in named.items()}
    if "train" not in by_split:
        raise UserError(
            f"No training arrays were found{f' in {root}' if root else ''}. Give data.root a "
            ".npz or .pt file that holds x and y, or a folder with x_train.npy and y_train.npy."
        )
    splits = filter(by_split.__contains__, SPLITS)
    return {split: _pair(by_split[split], samples, targets, split == "test") for split in splits}


def arrays_to_score(locations: Locations, samples: str | None, targets: str | None) -> Pair:
    """The test split's arrays if there is one, and otherwise the only ones."""
    path, tree = locations.root, locations.tree
    assert path
    return _pair(
        _by_split(path, tree).get("test") or _arrays_under(path, tree), samples, targets, True
    )


def _by_split(
    root: Path, tree: Tree, named: Collection[Path] = ()
) -> dict[str, dict[str, StoredArray]]:
    by_split: dict[str, dict[str, StoredArray]] = {}
    for name, array in _arrays_under(root, tree).items():
        if array.path != root and not {array.path, array.path.parent}.isdisjoint(named):
            continue
        # The innermost name decides: `train_data.npz` may well hold `x_test`.
        splits = filter(None, map(split_named, reversed(name.split("/"))))
        by_split.setdefault(next(splits, ""), {})[name] = array
    return by_split


def _pair(
    arrays: dict[str, StoredArray], samples: str | None, targets: str | None, optional: bool
) -> Pair:
    y = _pick(arrays, targets, _TARGETS, "targets", optional)
    rest = {name: array for name, array in arrays.items() if array is not y}
    x = _pick(rest, samples, _SAMPLES, "samples", optional=False)
    assert x is not None
    return x, y


def _arrays_under(place: Path, tree: Tree) -> dict[str, StoredArray]:
    """Those of a file, or of the nearest folder that has any, and of its folders of splits."""
    files, home = [place], place.parent
    if place.is_dir():
        files = [
            Path(path) for path in tree.files_under(place, SEARCH_DEPTH) if is_array_file(path)
        ]
        homes = {
            p: p.parents[p.parent != place and bool(split_named(p.parent.name))] for p in files
        }
        home = min(homes.values(), key=lambda folder: len(folder.parts), default=place)
        files = [path for path in files if homes[path] == home]
    # torchvision keeps each of MNIST's files twice, and one of the two names stays.
    return {
        "/".join(
            filter(None, (*path.parent.relative_to(home).parts, _stem(path), array.key))
        ): array
        for path in reversed(files)
        for array in arrays_in(path)
    }


def _stem(path: Path) -> str:
    return path.name.removesuffix(".gz") if "ubyte" in path.name else path.stem


def _pick(
    arrays: dict[str, StoredArray], typed: str | None, usual: set[str], role: str, optional: bool
) -> StoredArray | None:
    def fits(name: str) -> bool:
        last_part = name.rpartition("/")[2]
        words = _words(last_part)
        return _words(typed) <= words if typed else bool(usual & words)

    found = [array for name, array in arrays.items() if fits(name)]
    if not found and role == "samples" and not typed:
        found = list(arrays.values())
    if len(found) == 1 or (optional and not found):
        return found[0] if found else None
    raise UserError(
        f"It is not clear which of these arrays holds the {role}: {some_of(arrays.values())}. "
        f"Give a word of its name as data.{role}_key."
    )


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=^[xyXY])(?=train|test|val)", " ", name)
    return set(re.findall(r"[^\W_]+", spaced.lower().replace("arr_", "arr")))
