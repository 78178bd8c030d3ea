"""Open files of arrays, and find each split's samples and targets in them."""

import gzip
import pickle
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from stoker.core.errors import UserError, some_of
from stoker.readers.layout import SEARCH_DEPTH, Locations
from stoker.readers.tree import Tree
from stoker.samples.hold_out import SPLITS, split_named

SUFFIXES = (".npy", ".npz", ".pt", ".pth")
# MNIST is published in the IDX format.
_IDX = re.compile(r".*idx[0-9]-ubyte(\.gz)?")

_SAMPLES = {"x", "xs", "data", "image", "images", "imgs", "samples", "features", "inputs", "arr0"}
_TARGETS = {"y", "ys", "label", "labels", "target", "targets", "arr1"}


@dataclass
class StoredArray:
    """An array in a file, which is opened on first use.

    Only the path and the key are pickled, because pickling a memory map would send all its data to
    each worker.
    """

    path: Path
    # The array's name in the file, or None if the file contains a single array.
    key: str | None

    def __str__(self) -> str:
        return f"{self.path}" if self.key is None else f"{self.path}[{self.key}]"

    def __reduce__(self) -> tuple[type["StoredArray"], tuple[Path, str | None]]:
        return StoredArray, (self.path, self.key)

    @cached_property
    def values(self) -> np.ndarray:
        with _reading(self.path):
            if _IDX.fullmatch(self.path.name):
                return _idx_values(self.path)
            if self.path.suffix.lower() == ".npy":
                return np.asarray(np.load(self.path, mmap_mode="r"))
            # A zip file cannot be memory-mapped.
            if self.path.suffix.lower() == ".npz":
                with np.load(self.path) as archive:
                    return archive[self.key]
            tensor = _tensors(self.path)[self.key].detach()
            return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()

    def load_into_memory(self, limit: int | None = None) -> int:
        if limit is not None and self.nbytes > limit:
            return 0
        self.values = np.array(self.values)
        return self.nbytes

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


def is_array_file(path: str) -> bool:
    """Return True if the path has the name of an array file."""
    return path.lower().endswith(SUFFIXES) or _IDX.fullmatch(path) is not None


def arrays_in(path: Path) -> list[StoredArray]:
    """List the arrays in a file."""
    suffix = path.suffix.lower()
    if _IDX.fullmatch(path.name):
        return [StoredArray(path, None)]
    if suffix not in SUFFIXES:
        raise UserError(f"{path} is not an array file. Give one of {', '.join(SUFFIXES)}.")
    with _reading(path):
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return [StoredArray(path, name.removesuffix(".npy")) for name in archive.namelist()]
        return [StoredArray(path, key) for key in ([None] if suffix == ".npy" else _tensors(path))]


def _idx_values(path: Path) -> np.ndarray:
    """Read an IDX file of uint8 values.

    The format is two zero bytes, the type code, the number of axes, the size of each axis, and then
    the values.
    """
    data = path.read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    if data[:3] != b"\0\0\x08" or len(data) < 4:
        raise ValueError("it is not an IDX file of uint8 values")
    shape = np.frombuffer(data, ">u4", data[3], 4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _tensors(path: Path) -> dict[str | None, torch.Tensor]:
    stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {key or None: tensor for key, tensor in _flat(stored, "")}


def _flat(value: object, key: str) -> Iterator[tuple[str, torch.Tensor]]:
    # Name the items as `numpy.savez` would.
    if isinstance(value, list | tuple):
        value = {f"arr_{at}": item for at, item in enumerate(value)}
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(item, f"{key}/{name}".lstrip("/"))
    elif isinstance(value, torch.Tensor):
        yield key, value


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        ValueError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        pickle.UnpicklingError,
    ) as error:
        cause = str(error).partition("\n")[0][:200]
        if isinstance(error, pickle.UnpicklingError) or "pickle" in cause or "objects" in cause:
            cause = "it holds pickled objects, which could run code, or is not an array file"
        raise UserError(
            f"{path} cannot be read: {cause}. Save it again, as plain arrays or tensors."
        ) from error


Pair = tuple[StoredArray, StoredArray | None]


def find_arrays(locations: Locations, samples: str | None, targets: str | None) -> dict[str, Pair]:
    """Find the array of samples and the array of targets for each split."""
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
    """Return the test split's arrays, or the only arrays if there is no test split."""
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
        # The innermost name decides the split, because `train_data.npz` may contain `x_test`.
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
    """Return the arrays in a file or under a folder, by name.

    Under a folder, only the nearest folder that has array files is used, together with its split
    folders such as `train/`.
    """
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
    # torchvision keeps a compressed and a plain copy of each MNIST file. Both get the same key
    # here, so only one copy is kept.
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
        f"Set data.{role}_key to a word in the right array's name."
    )


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=^[xyXY])(?=train|test|val)", " ", name)
    return set(re.findall(r"[^\W_]+", spaced.lower().replace("arr_", "arr")))
