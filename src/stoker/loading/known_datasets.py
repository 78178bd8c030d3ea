"""The Datasets that Stoker knows: torchvision's own, and those that `stoker.cached` returns.

A cached sample consists of the length of a header, that header as JSON, and then the contents of
each array. Nothing is pickled, so reading the cache runs no code.
"""

import io
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import lru_cache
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
from stoker.images.compile import compile, is_library_transform
from stoker.images.compiled.calls import ImagePointers
from stoker.images.compiled.instructions import PLANES
from stoker.images.rules import Form
from stoker.loading.compiled_datasets import Reader, compiled_view, innermost, is_torchvisions
from stoker.loading.sample_transforms import for_whole_samples, has_only_an_image, image_key

_PLAIN = (type(None), bool, int, float, str, Enum, torch.dtype)

_LENGTH_BYTES = 8
SPOT_CHECKS = 16


class _Unverifiable(Exception):
    """The Dataset runs code, or reads data, whose changes cannot be detected."""


def outline(dataset: Any) -> object:
    """Return a Dataset's class and length, and those of any Datasets that it selects from."""
    if type(dataset) is Subset:
        return digest_of(np.asarray(dataset.indices, np.int64)), outline(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return [outline(part) for part in dataset.datasets]
    return type(dataset).__qualname__, len(dataset)


def verified_version(dataset: Any) -> str | None:
    """Return a hash that changes whenever the samples change, or None if changes are undetectable.

    Changes can be detected for torchvision's folder classes, if they use the default loader and
    only torchvision's own transforms.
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
    """The result of `stoker.cached`. It also has the original's attributes, such as `classes`.

    Args:
        original: The Dataset that was cached. It is not sent to workers.
        entry: The packed samples. Its note `forms` lists the types of their images.
        packer: The `Packer` that packed the samples.
        image_only: Whether `transform` was taken out of the Dataset, and so takes only the image.
        resize: The resize step that was applied to the images before they were stored, or None.
    """

    def __init__(
        self, original: Any, entry: Entry, packer: "Packer", image_only: bool, resize: Any
    ) -> None:
        self.original, self.entry, self.packer = original, entry, packer
        self._image_only, self._resize = image_only, resize
        self.transform = None

    @property
    def transform(self) -> Any:
        """The transform that is applied on every read. It may be replaced."""
        return self._transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        compiled = compile(transform) if is_library_transform(transform) else None
        if (
            transform
            and self._resize
            and repr(compiled and compiled.steps[0]) != repr(self._resize)
        ):
            raise UserError(
                f"The cache holds the images after {self._resize}, and the new transform does not "
                "start with that step. Call stoker.cached again with the new transform."
            )
        examples = [self._stored(row) for row in spread_over(len(self))]
        applied = for_whole_samples(compiled or transform, examples, self._image_only)
        self._transform, self._compiled, self._applied = transform, compiled, applied
        self._takes_batches = compiled and all(map(has_only_an_image, examples))
        self._view: Any = None
        self._settings = repr(transform) if compiled else None

    def __len__(self) -> int:
        return self.entry.rows

    def __getitem__(self, index: int) -> Any:
        sample = self._stored(range(self.entry.rows)[index])
        return self._applied(sample) if self._applied else sample

    def __getitems__(self, indices: list[int]) -> list[Any]:
        """Return some samples. torch's DataLoader calls this in place of `__getitem__`."""
        self._follow_changes()
        self._view = self._view or compiled_view(self)
        if self._view is self or not len(indices):
            return [self[index] for index in indices]
        seed = int(torch.randint(2**62, ())) if self._view.readers[0].stage.is_random else 0
        return self._view.batch(indices, seed, None)

    def image_reader(self) -> Reader | None:
        """Return a `Reader` of the stored images, or None unless the whole transform compiles."""
        self._follow_changes()
        forms = self.entry.notes.get("forms", ())
        if not self._takes_batches or not self._compiled or len(forms) != 1 or not forms[0]:
            return None
        form = Form(*forms[0])
        if not (whole := self._compiled.whole(form)):
            return None
        example, entry = self._stored(0), self.entry
        key = image_key(example) if isinstance(example, Mapping | list | tuple) else None
        channels = PLANES if form.is_tensor and form.channels == 3 else form.channels

        def read(indices: np.ndarray) -> tuple[list[Any], Iterator[ImagePointers]]:
            stored = ImagePointers.in_cache(entry, indices)
            assert stored
            samples, places = zip(
                *(self.packer.around_image(entry[row]) for row in indices.tolist()), strict=True
            )
            table = np.array(places, np.int64)
            table[:, 0] += stored.table[:, 0]
            return [*samples], iter([ImagePointers(table, stored.owner, channels)])

        return Reader(read, whole, key)

    def _follow_changes(self) -> None:
        """Compile the transform again if it has been changed in place."""
        if self._compiled and repr(self._transform) != self._settings:
            self.transform = self._transform

    def _stored(self, row: int) -> Any:
        return self.packer.unpack(self.entry[row])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("original", "suits_threads"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"original": None, "_view": None}


def spread_over(count: int) -> list[int]:
    """Return the indices of the samples to spot-check, evenly spaced over a Dataset."""
    return sorted({*np.linspace(0, count - 1, SPOT_CHECKS).round().astype(int).tolist()})


class Packer:
    """Converts samples to bytes and back, without pickle.

    `tuple_types` lists the named tuple classes seen while packing. Only those are rebuilt, so a
    cache file cannot name a class to import.
    """

    def __init__(self) -> None:
        self.tuple_types: dict[str, Any] = {}

    def pack(self, sample: Any) -> np.ndarray:
        contents: list[bytes] = []
        header = json.dumps(self._describe(sample, contents)).encode()
        whole = b"".join([len(header).to_bytes(_LENGTH_BYTES, "little"), header, *contents])
        return np.frombuffer(whole, np.uint8)

    def unpack(self, packed: np.ndarray) -> Any:
        """Rebuild a sample from its bytes. The result is a copy, so it may be changed in place."""
        start = _LENGTH_BYTES + int.from_bytes(packed[:_LENGTH_BYTES].tobytes(), "little")

        def take(size: int) -> np.ndarray:
            nonlocal start
            start += size
            return packed[start - size : start]

        return self._rebuild(json.loads(packed[_LENGTH_BYTES:start].tobytes()), take)

    def around_image(self, packed: np.ndarray) -> tuple[Any, tuple[int, int, int]]:
        """Unpack a sample that has one image, without copying that image.

        Returns:
            The sample with 0 for its image, and the image's offset in `packed`, height and width.
        """
        start = _LENGTH_BYTES + int.from_bytes(packed[:_LENGTH_BYTES], "little")
        described, before, (height, width, size), is_plain = _without_image(
            packed[_LENGTH_BYTES:start].tobytes()
        )
        place = start + before
        if is_plain:
            return is_plain, (place, height, width)
        rest = io.BytesIO(packed[start:place].tobytes() + packed[place + size :].tobytes())
        sample = self._rebuild(described, lambda size: np.frombuffer(rest.read(size), np.uint8))
        return sample, (place, height, width)

    def _describe(self, value: Any, contents: list[bytes]) -> Any:
        """Describe a value as JSON, and append the bytes of its arrays to `contents`.

        A plain value describes itself. Any other value becomes a list that starts with its kind.
        """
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

    def _rebuild(self, described: Any, take: Callable[[int], np.ndarray]) -> Any:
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


@lru_cache(maxsize=4096)
def _without_image(header: bytes) -> tuple[Any, int, tuple[int, int, int], tuple[Any, ...] | None]:
    """Remove the image from a sample's header.

    Returns:
        Four values: the header with 0 in place of the image; the number of bytes before the image;
        the image's height, width and size in bytes; and the sample itself if it is a tuple of plain
        values.
    """
    described, before = json.loads(header), 0
    holder = described if described[0] in ("tuple", "list", "dict") else [described]
    at = {"tuple": 2, "list": 1}.get(described[0], 0)
    if described[0] == "dict":
        at = 2 + 2 * described[1::2].index("image")
        before = sum(map(_content_bytes, described[1:at]))
    image, holder[at] = holder[at], 0
    kind, _, shape, *_, size = image[2] if image[0] == "tv_tensor" else image
    height, width = shape[::-1] if kind == "image" else shape[:2] if kind == "array" else shape[1:]
    is_plain = described[:2] == ["tuple", "tuple"] and not any(
        isinstance(p, list) for p in described
    )
    return (
        holder if holder is described else 0,
        before,
        (height, width, size),
        (*described[2:],) if is_plain else None,
    )


def _content_bytes(described: Any) -> int:
    if not isinstance(described, list):
        return 0
    if described[0] in ("list", "tuple", "dict", "tv_tensor"):
        return sum(map(_content_bytes, described[1:]))
    return described[-1]
