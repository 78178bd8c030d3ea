"""Find each split's samples and targets from the names of files and arrays."""

import re
from pathlib import Path

from stoker.arrays.files import SUFFIXES, StoredArray, arrays_in
from stoker.errors import UserError, some_of
from stoker.layout import contents, split_named

_SAMPLES = {"x", "xs", "data", "image", "images", "imgs", "samples", "features", "inputs", "arr0"}
_TARGETS = {"y", "ys", "label", "labels", "target", "targets", "arr1"}

Pair = tuple[StoredArray, StoredArray | None]


def find_arrays(
    root: Path | None, named: dict[str, Path], samples: str | None, targets: str | None
) -> dict[str, Pair]:
    """The samples and targets of each split."""
    by_split = _by_split(root) if root else {}
    unnamed = by_split.pop("", {})
    if "train" not in by_split and unnamed:
        by_split["train"] = unnamed
    by_split |= {split: _arrays_under(path) for split, path in named.items()}
    if "train" not in by_split:
        raise UserError(
            f"No training arrays were found{f' in {root}' if root else ''}. Give data.root a "
            ".npz or .pt file that holds x and y, or a folder with x_train.npy and y_train.npy."
        )
    splits = filter(by_split.__contains__, ("train", "val", "test"))
    return {split: _pair(by_split[split], samples, targets, split == "test") for split in splits}


def arrays_to_score(path: Path, samples: str | None, targets: str | None) -> Pair:
    """The test split's arrays if there is one, and otherwise the only ones."""
    return _pair(_by_split(path).get("test") or _arrays_under(path), samples, targets, True)


def _by_split(root: Path) -> dict[str, dict[str, StoredArray]]:
    by_split: dict[str, dict[str, StoredArray]] = {}
    for name, array in _arrays_under(root).items():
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


def _arrays_under(path: Path, above: str = "") -> dict[str, StoredArray]:
    if not path.is_dir():
        return {"/".join(filter(None, (above, path.stem, a.key))): a for a in arrays_in(path)}
    folders, files = ([Path(item) for item in items] for items in contents(path))
    found: dict[str, StoredArray] = {}
    for file in files:
        if file.suffix.lower() in SUFFIXES:
            found |= _arrays_under(file, above)
    for folder in folders:
        if not above and split_named(folder.name):
            found |= _arrays_under(folder, folder.name)
    return found


def _pick(
    arrays: dict[str, StoredArray], typed: str | None, usual: set[str], role: str, optional: bool
) -> StoredArray | None:
    def fits(name: str) -> bool:
        own = name.rpartition("/")[2]
        words = _words(own)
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
