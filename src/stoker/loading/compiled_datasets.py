"""Make whole batches of the Datasets whose transform Stoker can compile.

These are torchvision's folder, CIFAR and MNIST classes and the results of `stoker.cached`, also
inside `Subset` and `ConcatDataset`. The user's Dataset is never changed.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, default_collate

from stoker.core import buffers
from stoker.core.parallel import stage, working_on
from stoker.images.compile import PIL_RGB, Stage, compile, in_form, is_library_transform
from stoker.images.compiled.calls import ImagePointers
from stoker.images.rules import Form
from stoker.loading.sample_transforms import with_parts

# The classes that keep their images in one array, and the attribute that has their labels.
_IN_ARRAYS = dict.fromkeys(("CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST"), "targets")
_IN_ARRAYS |= {"EMNIST": "targets", "QMNIST": "targets", "SVHN": "labels"}
_IN_FOLDERS = ("ImageFolder", "DatasetFolder", "ImageNet")


class Reader(NamedTuple):
    """Describes how the compiled kernel reads the images of one Dataset."""

    # Takes indices. Returns the samples, with 0 in place of each image, and the images in chunks.
    read: Callable[[np.ndarray], tuple[list[Any], Iterator[ImagePointers]]]
    stage: Stage
    # The index or the key of the image in a sample, or None if the sample is only the image.
    image_key: Any = 0
    suits_threads: bool = True


class CompiledDataset:
    """A view of a Dataset that makes a whole batch with a few calls of the compiled kernel."""

    def __init__(self, readers: list[Reader], owners: np.ndarray, indices: np.ndarray) -> None:
        # For each item, the number of the reader that has the item, and the item's index there.
        self.readers, self.owners, self.indices = readers, owners, indices
        self.suits_threads = all(reader.suits_threads for reader in readers)

    def batch(self, items: Sequence[int], seed: int, collate: Callable[[Any], Any] | None) -> Any:
        """Return the collated batch of some items, or a list of samples if `collate` is None."""
        owners, indices = self.owners[items], self.indices[items]
        samples: list[Any] = [None] * len(indices)
        first, made = self.readers[owners[0]], _Images(len(indices))
        for owner in np.unique(owners) if self.readers[1:] else [0]:
            reader, places = self.readers[owner], np.flatnonzero(owners == owner)
            with stage("read"):
                rest, runs = reader.read(indices[places])
            for place, sample in zip(places.tolist(), rest, strict=True):
                samples[place] = sample
            for images in runs:
                with stage("augment"):
                    made.add(reader.stage, images, places[: len(images.table)], seed)
                places = places[len(images.table) :]
        with stage("collate"):
            if collate is default_collate and (stacked := made.stacked()) is not None:
                return _with_image(default_collate(samples), first.image_key, stacked)
            keys = (self.readers[owner].image_key for owner in owners.tolist())
            samples = [*map(_with_image, samples, keys, made.each())]
            return collate(samples) if collate else samples


class _Images:
    """The transformed images of a batch. Images of the same size and format share one array."""

    def __init__(self, count: int) -> None:
        self.count, self.others = count, dict[int, Any]()
        self.array: np.ndarray | None = None

    def add(self, stage: Stage, images: ImagePointers, places: np.ndarray, seed: int) -> None:
        drawn, output = stage.program.draw(images, seed ^ int(places[0])), stage.output
        size = drawn.common_size()
        if size and self.array is None:
            self.array = buffers.empty((self.count, *output.shape(*size)), output.dtype)
            self.size, self.form = size, stage.gives
        if self.array is not None and size == self.size and stage.gives == self.form:
            drawn.write(
                output, self.array.ctypes.data + places * self.array.strides[0], self.array.nbytes
            )
        else:
            made = (in_form(pixels, stage.gives) for pixels in drawn.each(output))
            self.others.update(zip(places.tolist(), made, strict=True))

    def stacked(self) -> torch.Tensor | None:
        """Return the images as `default_collate` would stack them, or None if they differ."""
        if self.others or self.array is None or self.form.container == "PIL image":
            return None
        batch = torch.from_numpy(self.array)
        if self.form.is_tensor and not self.form.is_float:
            return batch.permute(0, 3, 1, 2)[:, : self.form.channels].contiguous()
        return batch

    def each(self) -> Iterator[Any]:
        for place in range(self.count):
            is_apart = place in self.others or self.array is None
            yield self.others[place] if is_apart else in_form(self.array[place], self.form)  # type: ignore[index]


def compiled_view(dataset: Any) -> CompiledDataset | Any:
    """Return a `CompiledDataset`, or else a copy whose transforms are compiled sample by sample.

    A Dataset that has nothing to compile is returned as it is.
    """
    leaves = [*innermost(dataset)]
    readers = [*map(_reader_of, leaves)]
    if all(readers) and readers:
        owners, indices = _items_of(dataset, iter(range(len(leaves))))
        return CompiledDataset([*filter(None, readers)], owners, indices)
    if not any(map(_has_library_transform, leaves)):
        return dataset
    return with_leaves(
        dataset,
        lambda leaf: (
            with_transform(leaf, compile(leaf.transform)) if _has_library_transform(leaf) else leaf
        ),
    )


def python_steps_in(dataset: Any) -> list[str]:
    """Return each step that stays in Python in the transforms of a Dataset, with the reason."""
    compiled = (
        compile(leaf.transform) for leaf in innermost(dataset) if _has_library_transform(leaf)
    )
    return [
        *dict.fromkeys(step for each in compiled for step in each.python_steps(each.usual_input))
    ]


def innermost(dataset: Any) -> Iterator[Any]:
    """Yield the Datasets inside any nesting of `Subset` and `ConcatDataset`."""
    if type(dataset) is Subset:
        yield from innermost(dataset.dataset)
    elif type(dataset) is ConcatDataset:
        for part in dataset.datasets:
            yield from innermost(part)
    else:
        yield dataset


def with_leaves(dataset: Any, change: Callable[[Any], Any]) -> Any:
    """Copy nested `Subset` and `ConcatDataset` objects, applying `change` to each inner Dataset."""
    if type(dataset) is Subset:
        return Subset(with_leaves(dataset.dataset, change), dataset.indices)
    if type(dataset) is ConcatDataset:
        return ConcatDataset([with_leaves(part, change) for part in dataset.datasets])
    return change(dataset)


def with_transform(dataset: Any, transform: Any) -> Any:
    """Return a copy of one of torchvision's Datasets that has another transform."""
    changed = copy.copy(dataset)
    changed.transform = transform
    return changed


def is_torchvisions(dataset: object) -> bool:
    """Return True for an instance of one of torchvision's Dataset classes, but not a subclass."""
    return type(dataset).__module__.startswith("torchvision.datasets.")


def gives_image_and_target(dataset: object) -> bool:
    """Return True if a Dataset is known to return `transform(image)` and a target."""
    return is_torchvisions(dataset) and type(dataset).__name__ in (*_IN_ARRAYS, *_IN_FOLDERS)


def _has_library_transform(dataset: Any) -> bool:
    transform = getattr(dataset, "transform", None) if is_torchvisions(dataset) else None
    return is_library_transform(transform) and not compile(transform).is_albumentations


def _items_of(dataset: Any, numbers: Iterator[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of the innermost Dataset that has each item, and the item's index in it."""
    if type(dataset) is Subset:
        chosen = np.asarray(dataset.indices, np.int64)
        owners, indices = _items_of(dataset.dataset, numbers)
        return owners[chosen], indices[chosen]
    if type(dataset) is ConcatDataset:
        parts = [_items_of(part, numbers) for part in dataset.datasets]
        return np.concatenate([p[0] for p in parts]), np.concatenate([p[1] for p in parts])
    return np.full(len(dataset), next(numbers), np.int32), np.arange(len(dataset))


def _with_image(sample: Any, key: Any, image: Any) -> Any:
    return image if key is None else with_parts(sample, {key: image})


def _reader_of(dataset: Any) -> Reader | None:
    if hasattr(type(dataset), "image_reader"):
        return dataset.image_reader()
    if not gives_image_and_target(dataset) or not _has_library_transform(dataset):
        return None
    is_folder = type(dataset).__name__ in _IN_FOLDERS
    return _folder_reader(dataset) if is_folder else _array_reader(dataset)


def _samples(dataset: Any, targets: list[Any]) -> list[tuple[int, Any]]:
    change = dataset.target_transform
    return [(0, target if change is None else change(target)) for target in targets]


def _array_reader(dataset: Any) -> Reader | None:
    name, data = type(dataset).__name__, np.asarray(dataset.data)
    data = data.transpose(0, 2, 3, 1) if name == "SVHN" else data
    is_grey, labels = data.ndim == 3, getattr(dataset, _IN_ARRAYS[name])
    # CIFAR's array is a transposed view of channels-first data.
    planes = data if is_grey or data.flags.c_contiguous else data.transpose(0, 3, 1, 2)
    is_readable = (
        data.dtype == np.uint8 and data.shape[3:] in ((), (3,)) and planes[0].flags.c_contiguous
    )
    whole = compile(dataset.transform).whole(Form("PIL image", 1 if is_grey else 3))
    if not (whole and is_readable) or not getattr(dataset, "compat", True):
        return None
    if name == "QMNIST":
        labels = labels[:, 0]
    # CIFAR returns its targets unchanged, and the other classes return Python integers.
    targets = labels if name.startswith("CIFAR") else np.asarray(labels).astype(np.int64).tolist()

    def read(indices: np.ndarray) -> tuple[list[Any], Iterator[ImagePointers]]:
        images = ImagePointers.in_array(data, indices, is_planar=planes is not data)
        return _samples(dataset, [targets[index] for index in indices.tolist()]), iter([images])

    return Reader(read, whole, suits_threads=dataset.target_transform is None)


def _folder_reader(dataset: Any) -> Reader | None:
    folder = sys.modules["torchvision.datasets.folder"]
    uses_pillow = sys.modules["torchvision"].get_image_backend() == "PIL"
    whole = compile(dataset.transform).whole(PIL_RGB)
    if (
        not whole
        or not uses_pillow
        or dataset.loader not in (folder.default_loader, folder.pil_loader)
    ):
        return None

    def decoded(path: str) -> ImagePointers:
        working_on(str(path))
        with stage("decode"):
            pixels = _jpeg_pixels(Path(path).read_bytes()) if _is_jpeg(path) else None
            return ImagePointers.of_arrays(
                [np.asarray(dataset.loader(path)) if pixels is None else pixels]
            )

    # One photo is decoded at a time, since a batch of large ones would take gigabytes.
    def read(indices: np.ndarray) -> tuple[list[Any], Iterator[ImagePointers]]:
        paths, targets = zip(*(dataset.samples[index] for index in indices.tolist()), strict=True)
        return _samples(dataset, [*targets]), map(decoded, paths)

    # For other formats, Pillow holds the GIL for much of its time.
    are_jpegs = all(_is_jpeg(path) for path, _ in dataset.samples[:: len(dataset) // 16 + 1])
    return Reader(read, whole, suits_threads=are_jpegs and dataset.target_transform is None)


def _is_jpeg(path: str) -> bool:
    return str(path).lower().endswith((".jpg", ".jpeg"))


def _jpeg_pixels(data: bytes) -> np.ndarray | None:
    """Decode an ordinary JPEG to the pixels that Pillow gives. Any other file is left to Pillow."""
    with suppress(ValueError, KeyError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours in ("YCbCr", "Gray") and height * width <= (Image.MAX_IMAGE_PIXELS or np.inf):
            return simplejpeg.decode_jpeg(data)
    return None
