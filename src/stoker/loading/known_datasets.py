"""The Datasets that Stoker knows: torchvision's own, and those that `stoker.cached` returns.

A cached sample is the length of a header, that header as JSON, and then the contents of each array.
Nothing is pickled, so reading the cache runs no code.
"""

import json
import math
import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

from stoker.cache.entries import Entry
from stoker.cache.stamps import stamp
from stoker.core.errors import UserError
from stoker.core.hashing import digest_of

_PLAIN = (type(None), bool, int, float, str, Enum, torch.dtype)

_LENGTH_BYTES = 8


class _Unverifiable(Exception):
    """The Dataset runs code, or reads data, whose changes cannot be detected."""


def innermost(dataset: Any) -> Iterator[Any]:
    """Yield the Datasets inside any nest of `Subset` and `ConcatDataset`."""
    if type(dataset) is Subset:
        yield from innermost(dataset.dataset)
    elif type(dataset) is ConcatDataset:
        for part in dataset.datasets:
            yield from innermost(part)
    else:
        yield dataset


def is_torchvisions(dataset: object) -> bool:
    """Return True for an instance of one of torchvision's Dataset classes, but not a subclass."""
    return type(dataset).__module__.startswith("torchvision.datasets.")


def outline(dataset: Any) -> object:
    """Return a Dataset's class and length, and those of any Datasets that it selects from."""
    if type(dataset) is Subset:
        return digest_of(np.asarray(dataset.indices, np.int64)), outline(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return [outline(part) for part in dataset.datasets]
    return type(dataset).__qualname__, len(dataset)


def verified_version(dataset: Any) -> str | None:
    """Return a hash that changes whenever the samples would, or None if there is no such hash.

    There is one for torchvision's folder classes, with their default loader and only torchvision's
    own transforms.
    """
    try:
        folders = [_folder_version(part) for part in innermost(dataset)]
    except _Unverifiable:
        return None
    return digest_of(outline(dataset), folders, version("torchvision"), version("pillow"))


def _folder_version(dataset: Any) -> str:
    if not is_torchvisions(dataset):
        raise _Unverifiable
    folder = sys.modules["torchvision.datasets.folder"]
    is_folder = type(dataset) in (folder.ImageFolder, folder.DatasetFolder)
    if not is_folder or dataset.loader is not folder.default_loader:
        raise _Unverifiable
    transforms = _settings_of([dataset.transform, dataset.target_transform])
    paths, targets = zip(*dataset.samples, strict=True)
    return digest_of(transforms, _settings_of(targets), stamp(paths))


def _settings_of(value: Any) -> object:
    """Describe transforms by all their attributes, as their `repr` leaves some out."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, list | tuple | set):
        return [_settings_of(item) for item in value]
    if isinstance(value, dict):
        return [(str(key), _settings_of(item)) for key, item in value.items()]
    if type(value).__module__.startswith("torchvision.transforms."):
        return type(value).__module__, type(value).__name__, _settings_of(vars(value))
    raise _Unverifiable


class CachedDataset(Dataset):
    """It has the original's other attributes, such as `classes`. A worker is not sent that."""

    def __init__(self, original: Any, entry: Entry, packer: "Packer", transform: Any) -> None:
        self.original, self.entry, self.packer = original, entry, packer
        self.transform = transform

    def __len__(self) -> int:
        return self.entry.rows

    def __getitem__(self, index: int) -> Any:
        sample = self.packer.unpack(self.entry[range(self.entry.rows)[index]])
        return self.transform(sample) if self.transform else sample

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("original", "suits_threads"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"original": None}


class Packer:
    """`tuple_types` are the named tuples that a sample may hold. No file is trusted to name one."""

    def __init__(self) -> None:
        self.tuple_types: dict[str, Any] = {}

    def pack(self, sample: Any) -> np.ndarray:
        contents: list[bytes] = []
        header = json.dumps(self._describe(sample, contents)).encode()
        whole = b"".join([len(header).to_bytes(_LENGTH_BYTES, "little"), header, *contents])
        return np.frombuffer(whole, np.uint8)

    def unpack(self, packed: np.ndarray) -> Any:
        """A new sample, which may be changed in place."""
        start = _LENGTH_BYTES + int.from_bytes(packed[:_LENGTH_BYTES].tobytes(), "little")

        def take(size: int) -> np.ndarray:
            nonlocal start
            start += size
            return packed[start - size : start]

        return self._rebuild(json.loads(packed[_LENGTH_BYTES:start].tobytes()), take)

    def _describe(self, value: Any, contents: list[bytes]) -> Any:
        """A plain value stands for itself. Anything else is a list that starts with its kind."""
        if type(value) in (type(None), bool, int, float, str):
            return value
        if isinstance(value, Mapping):
            parts = [self._describe(part, contents) for item in value.items() for part in item]
            return ["dict", *parts]
        if isinstance(value, list | tuple):
            kind = type(value).__qualname__ if hasattr(value, "_fields") else "tuple"
            self.tuple_types[kind] = type(value) if kind != "tuple" else None
            items = [self._describe(item, contents) for item in value]
            return ["list", *items] if isinstance(value, list) else ["tuple", kind, *items]
        about: list[Any]
        if type(value).__module__.startswith("torchvision.tv_tensors."):
            settings = {k: getattr(v, "name", v) for k, v in vars(value).items()}
            plain = value.as_subclass(torch.Tensor)
            parts = [self._describe(part, contents) for part in (plain, settings)]
            return ["tv_tensor", type(value).__name__, *parts]
        if type(value) is torch.Tensor and value.layout == torch.strided:
            flat = value.detach().cpu().contiguous().view(-1)
            data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
            about = ["tensor", str(value.dtype).removeprefix("torch."), value.shape]
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
            kind = "array" if isinstance(value, np.ndarray) else "number"
            data, about = value.tobytes(), [kind, value.dtype.str, value.shape]
        elif isinstance(value, Image.Image):
            transparency = self._describe(value.info.get("transparency"), contents)
            palette = value.palette and [value.getpalette(None), value.palette.mode]
            data, about = value.tobytes(), ["image", value.mode, value.size, palette, transparency]
        elif isinstance(value, bytes):
            data, about = value, ["bytes"]
        else:
            raise UserError(
                f"A sample holds a {type(value).__name__}, which cannot be cached. Return tensors, "
                "arrays, PIL images, numbers and strings, in tuples, lists and dicts, and make the "
                "rest in `transform`."
            )
        contents.append(data)
        return [*about, len(data)]

    def _rebuild(self, described: Any, take: Any) -> Any:
        if not isinstance(described, list):
            return described
        match described:
            case ["list", *items]:
                return [self._rebuild(item, take) for item in items]
            case ["tuple", kind, *items]:
                parts = [self._rebuild(item, take) for item in items]
                return named(*parts) if (named := self.tuple_types.get(kind)) else tuple(parts)
            case ["dict", *items]:
                parts = [self._rebuild(item, take) for item in items]
                return dict(zip(parts[::2], parts[1::2], strict=True))
            case ["tv_tensor", kind, plain, settings]:
                from torchvision import tv_tensors

                tensor, options = self._rebuild(plain, take), self._rebuild(settings, take)
                return getattr(tv_tensors, kind)(tensor, **options)
            case ["tensor", dtype, shape, size]:
                if not math.prod(shape):
                    return torch.empty(shape, dtype=getattr(torch, dtype))
                return torch.from_numpy(take(size).copy()).view(getattr(torch, dtype)).view(shape)
            case ["array" | "number" as kind, dtype, shape, size]:
                array = np.ndarray(shape, dtype, take(size).copy())
                return array if kind == "array" else array[()]
            case ["image", mode, shape, palette, transparency, size]:
                clear = self._rebuild(transparency, take)
                image = Image.frombytes(mode, shape, take(size).data)
                if palette:
                    image.putpalette(*palette)
                image.info = {} if clear is None else {"transparency": clear}
                return image
        return take(described[-1]).tobytes()
