"""Images and labels as two datasets of an HDF5 file."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from stoker.core.errors import UserError, library, some_of
from stoker.core.hashing import hash_of
from stoker.core.parallel import stage
from stoker.images.decode import AS_VIEWED, Unreadable, reduced
from stoker.images.depth import PixelFormat
from stoker.images.sources import Source
from stoker.readers.images.listing import Found, Listing
from stoker.readers.layout import Form, Locations, files_by_split
from stoker.readers.stores.shared import Handle, found_in, only_store, with_columns
from stoker.samples.hold_out import split_named
from stoker.samples.labels import label_of_value, tag_set

# With a smaller cache, a compressed chunk is decompressed again for each of its images.
CHUNK_CACHE_BYTES = 128_000_000
_FILES = Form("HDF5 file", lambda path: path.lower().endswith((".h5", ".hdf5")), joins_all=True)


@dataclass(frozen=True)
class Hdf5Reader:
    """The reader of `data=hdf5`, which finds each split's images and labels in HDF5 files.

    Args:
        images: The name of the dataset of images. Names that add a split, such as `train/images`
            and `train_images`, are found too.
        labels: The name of the dataset of labels.

    Example:
        >>> reader = Hdf5Reader(images="x", labels="y")
        >>> splits = read_images(reader, ImageOptions(root="pets.h5"), ModelInputs(), Context())
    """

    images: str = "images"
    labels: str = "labels"

    def __call__(self, locations: Locations) -> Found:
        files = files_by_split(locations, _FILES)
        labels = str(locations.sniffer.label_column or self.labels)
        splits: dict[str, Listing] = {}
        for split, paths in files.items():
            handle = Handle(only_store(paths, split), _OpenFile)
            found = self._datasets(handle)
            # One file may hold every split: `train/images`, or `train_images`.
            by_split = (
                found
                if split == "train" and "train" in found
                else {split: found.get(split) or found.get("")}
            )
            for name, key in by_split.items():
                if name:
                    column = partial(self._column, handle, key)
                    listing = self._listing(handle, key, labels, locations.sniffer.targets)
                    splits |= with_columns(listing, name, column, locations, [*files, *by_split])
        return found_in(locations, splits, files["train"][0].parent)

    def _datasets(self, handle: Handle) -> dict[str, str]:
        """Return the name of each split's image dataset. The key is "" if no split is named."""
        if self.images in handle.get().file:
            return {"": self.images}
        fitting = (name for name in _names(handle) if self.images in name)
        return {
            split: name
            for name in fitting
            if (split := split_named(name.replace(self.images, " ")))
        }

    def _column(self, handle: Handle, key: str | None, name: str) -> list[str]:
        return list(self._listing(handle, key, name).labels or ())

    def _listing(
        self, handle: Handle, key: str | None, labels_name: str, kind: str = "classes"
    ) -> Listing:
        file, names = handle.get().file, _names(handle)
        if key is None:
            raise _missing(handle, "images", self.images)
        images, label_key = file[key], key.replace(self.images, labels_name)
        is_encoded = images.ndim == 1 and images.dtype.kind == "O"
        is_pixels = images.dtype == np.uint8 and (
            images.ndim == 3 or (images.ndim == 4 and {1, 3} & {images.shape[1], images.shape[3]})
        )
        if not is_encoded and not is_pixels:
            raise UserError(
                f"{handle.path}[{key}] is {images.dtype} {images.shape}. It must be uint8 images, "
                "grey or RGB, or image files as rows of bytes."
            )
        _check_filters(handle, key)
        source = Dataset(handle, key, len(images), not is_encoded)
        if label_key not in names:
            if "test" in (split_named(key), split_named(handle.path.stem)):
                return Listing(f"{handle.path}[{key}]", source, None)
            raise _missing(handle, "labels", label_key)
        _check_filters(handle, label_key)
        labels = file[label_key][()]
        if labels.shape[:1] != (len(images),) or labels[:1].size != labels[:1].shape[-1]:
            raise UserError(
                f"{handle.path}[{label_key}] has the shape {labels.shape}. "
                f"It needs a label, or a row of them, for each of the {len(images):,} images."
            )
        if kind != "values" and labels[0:1].size > 1 and np.isin(labels, (-1, 1)).all():
            labels = labels > 0
        rows = labels.reshape(len(images), -1).tolist() if len(images) else []
        return Listing(f"{handle.path}[{key}]", source, [_label(row, kind) for row in rows])


@dataclass(frozen=True)
class Dataset(Source):
    """The images of one HDF5 dataset, by row."""

    handle: Handle
    key: str
    count: int
    holds_pixels: bool = False

    def __len__(self) -> int:
        return self.count

    def name(self, row: int) -> str:
        return f"{self.handle.path}[{self.key}], row {row}"

    def encoded(self, row: int) -> bytes:
        return self._row(row).tobytes()

    def read(
        self,
        row: int,
        store_size: int | None,
        max_megapixels: float,
        levels: PixelFormat = AS_VIEWED,
    ) -> np.ndarray:
        if not self.holds_pixels:
            return super().read(row, store_size, max_megapixels, levels)
        values = self._row(row)
        if values.ndim == 3 and values.shape[2] not in (1, 3):
            values = values.transpose(1, 2, 0)
        image = Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)
        return reduced(np.asarray(image.convert("RGB")), store_size)

    def fingerprint(self) -> str:
        return hash_of(self.handle.version, self.key)

    def _row(self, row: int) -> np.ndarray:
        try:
            with stage("read"):
                value = self.handle.get().dataset(self.key)[row]
        except OSError as error:
            raise Unreadable(f"its chunk is damaged ({error})") from error
        return np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value


class _OpenFile:
    """An HDF5 file that keeps its datasets open, because closing one drops its chunk cache."""

    def __init__(self, path: Path) -> None:
        h5py = library("h5py", "hdf5")
        with suppress(ImportError):
            # The import registers Blosc, Zstandard, LZ4 and other filters.
            import_module("hdf5plugin")
        try:
            self.file = h5py.File(path, "r", locking=False, rdcc_nbytes=CHUNK_CACHE_BYTES)
        except OSError as error:
            raise UserError(f"{path} cannot be opened as HDF5: {error}. Copy it again.") from error
        self.dataset, self.close = cache(self.file.__getitem__), self.file.close


def _check_filters(handle: Handle, key: str) -> None:
    settings = handle.get().file[key].id.get_create_plist()
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not library("h5py", "hdf5").h5z.filter_avail(code):
            raise UserError(
                f"{handle.path}[{key}] is compressed with the filter {code} "
                f"{name.decode(errors='replace')[:40]}, which h5py lacks. Most are in a plugin: "
                "python -m pip install hdf5plugin"
            )


def _names(handle: Handle) -> list[str]:
    names: list[str] = []
    handle.get().file.visititems(
        lambda name, item: names.append(name) if hasattr(item, "shape") else None
    )
    return names


def _missing(handle: Handle, role: str, name: str) -> UserError:
    return UserError(
        f"{handle.path} has no dataset {name}. It has {some_of(_names(handle))}. "
        f"Name the {role} with data.reader.{role}."
    )


def _label(row: list[Any], kind: str) -> str:
    """Convert one row of the label dataset to a label.

    A row of several entries contains either regression targets, or a 0 or 1 for each class or tag.
    """
    if len(row) == 1:
        return _text(row[0])
    if kind == "values":
        return tag_set(map(_text, row))
    if not set(row) <= {0, 1}:
        raise UserError(
            f"A row of the labels is {some_of(row, 5)}, but each class or tag must be marked with "
            "0 or 1. For regression targets, pass data.targets=values."
        )
    marked = [str(number) for number, mark in enumerate(row) if mark]
    return marked[0] if len(marked) == 1 else tag_set(marked)


def _text(label: Any) -> str:
    """Convert a value to a label. NaN means no label, and fixed-width strings are stripped."""
    return "" if label != label else label_of_value(label).strip()
