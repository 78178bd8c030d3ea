"""The reader of `data=cifar`, and the generated images that are used if the download fails."""

import io
import pickle
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import cv2
import numpy as np

from stoker.core.console import log
from stoker.core.errors import UserError
from stoker.core.hashing import hash_of
from stoker.images.sources import Arrays
from stoker.readers.bucket import Unreachable, download
from stoker.readers.images.find import read_folders
from stoker.readers.images.listing import Found, Listing
from stoker.readers.layout import Locations
from stoker.readers.tree import contents

COUNTS = {"train": 5000, "test": 1000}

_HOME = "https://www.cs.toronto.edu/~kriz"
DOWNLOADS = {
    "cifar10": (f"{_HOME}/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
    "cifar100": (f"{_HOME}/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
}
_BATCHES = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
_SINGLE = {"train": ["train"], "test": ["test"]}
# The dataset's name, its files and their suffix, keyed by the file of class names.
_EDITIONS = {
    "batches.meta": ("cifar10", _BATCHES, ""),
    "batches.meta.txt": ("cifar10", _BATCHES, ".bin"),
    "meta": ("cifar100", _SINGLE, ""),
    "fine_label_names.txt": ("cifar100", _SINGLE, ".bin"),
}
_FILES = {*_EDITIONS} | {
    name + suffix
    for _, splits, suffix in _EDITIONS.values()
    for names in splits.values()
    for name in names
}
# The largest official file is 155 MB.
_MAX_FILE_BYTES = 400_000_000
_BROKEN_FILE = (OSError, EOFError, pickle.UnpicklingError, tarfile.TarError, zlib.error)
_WRONG_CONTENTS = (ValueError, LookupError, TypeError, AttributeError)


def _polygon(corners: int, inner: float | None = None) -> np.ndarray:
    """Return a regular polygon, or a star whose inner corners are at the radius `inner`."""
    radii = np.ones(corners) if inner is None else np.tile([1, inner], corners)
    return radii * np.exp(2j * np.pi * np.arange(len(radii)) / len(radii))


_BAR = np.array([-1 - 0.18j, 1 - 0.18j, 1 + 0.18j, -1 + 0.18j])


# Each shape is a list of polygons to fill and a list to cut out. Points are complex numbers.
_SHAPES: dict[str, tuple[list[np.ndarray], list[np.ndarray]]] = {
    "bar": ([_BAR], []),
    "crescent": ([_polygon(24)], [0.8 * _polygon(24) + 0.5]),
    "cross": ([_BAR, _BAR * 1j], []),
    "disc": ([_polygon(24)], []),
    "dots": ([0.4 * _polygon(12) - 0.65, 0.4 * _polygon(12) + 0.65], []),
    "frame": ([_polygon(4)], [0.6 * _polygon(4)]),
    "ring": ([_polygon(24)], [0.6 * _polygon(24)]),
    "square": ([_polygon(4)], []),
    "star": ([_polygon(5, 0.45)], []),
    "triangle": ([_polygon(3)], []),
}


def generate_sample(note: str) -> Found:
    """Generate images of shapes, to use when the real data is unavailable."""
    rng = np.random.default_rng(0)
    splits = {}
    for split, count in COUNTS.items():
        labels = [*_SHAPES] * (count // len(_SHAPES))
        pixels = np.stack([_draw(label, rng) for label in labels])
        where = f"the generated sample ({split})"
        splits[split] = Listing(where, Arrays(pixels, where, hash_of(pixels.tobytes())), labels)
    return Found("generated_shapes", splits, sample_note=note)


def _draw(shape: str, rng: np.random.Generator) -> np.ndarray:
    turn = rng.uniform(8, 13) * np.exp(1j * rng.uniform(0, 2 * np.pi))
    centre = complex(*rng.uniform(12, 20, 2))
    mask = np.zeros((32, 32), np.uint8)
    for polygons, value in zip(_SHAPES[shape], (255, 0), strict=True):
        for polygon in polygons:
            points = (polygon * turn + centre).view(float).reshape(-1, 2)
            cv2.fillPoly(mask, [np.int32(points * 16)], value, cv2.LINE_AA, shift=4)  # type: ignore
    ground = rng.uniform(0, 255, 3)
    ink = (ground + rng.uniform(70, 185, 3)) % 255
    image = ground + (ink - ground) * (mask[..., None] / 255) + rng.normal(0, 15, (32, 32, 3))
    return image.clip(0, 255).astype(np.uint8)


def find_official(root: Path, preferred: str) -> Path | None:
    """Return the official archive or folder, which is `root` or is inside it, or None.

    torchvision's root folder, for example, has the official data inside it.
    """
    if root.is_file():
        return root
    folders, files = contents(root)
    found = [
        Path(folder)
        for folder in (str(root), *folders)
        if any(Path(folder, name).is_file() for name in _EDITIONS)
    ]
    if not folders:
        found += [Path(path) for path in files if Path(path).match("cifar-10*.tar*")]
    stem = preferred.replace("cifar", "cifar-") + "-"
    return min(found, key=lambda path: not path.name.startswith(stem), default=None)


def read_official(path: Path) -> Found:
    """Read the splits and classes of an official archive, or of its unpacked folder."""
    try:
        files = _read_files(path)
        names_file = next((name for name in _EDITIONS if name in files), None)
        if names_file is None:
            raise ValueError("it holds none of CIFAR's files")
        name, members, suffix = _EDITIONS[names_file]
        classes = _class_names(files[names_file], binary=bool(suffix))
        splits = {}
        for split, stems in members.items():
            if missing := [stem + suffix for stem in stems if stem + suffix not in files]:
                raise ValueError(f"{', '.join(missing)} is missing")
            parts = [_batch(files.pop(stem + suffix), name, binary=bool(suffix)) for stem in stems]
            planes, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
            if len(planes) != len(labels) or not 0 <= labels.min() <= labels.max() < len(classes):
                raise ValueError(f"the labels of its {split} split do not fit")
            where = f"{path} ({split})"
            identity = hash_of(str(path), split, len(planes), zlib.crc32(planes.tobytes()))
            source = Arrays(planes.transpose(0, 2, 3, 1), where, identity)
            splits[split] = Listing(where, source, [classes[label] for label in labels])
    except _BROKEN_FILE + _WRONG_CONTENTS as error:
        cause = str(error).partition("\n")[0] or "it ends early"
        raise UserError(
            f"{path} is not a whole copy of the official CIFAR data: {cause}. "
            "Get it again, or if it is an archive of class folders, unpack it."
        ) from error
    return Found(name, splits, classes)


def _read_files(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in _FILES if (path / name).is_file()}
    files = {}
    # The archive is streamed, so nothing is unpacked to disk.
    with tarfile.open(path, "r|*", bufsize=1 << 16) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if member.size > _MAX_FILE_BYTES:
                raise ValueError(f"{name} is too large to be a CIFAR file")
            if name in _FILES and member.isfile() and (file := archive.extractfile(member)):
                files[name] = file.read()
    return files


def _class_names(data: bytes, binary: bool) -> list[str]:
    if binary:
        return [line.strip() for line in data.decode().strip().splitlines()]
    meta = _unpickle(data)
    return [_text(name) for name in meta.get("fine_label_names") or meta["label_names"]]


def _batch(data: bytes, name: str, binary: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the images of a batch file, as NCHW, and their labels."""
    if binary:
        # CIFAR-100 stores the coarse label before the fine label.
        label_bytes = 2 if name == "cifar100" else 1
        records = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + 3072)
        pixels, labels = records[:, label_bytes:], records[:, label_bytes - 1]
    else:
        batch = _unpickle(data)
        pixels = batch["data"].pixel_rows()
        labels = np.array(batch.get("fine_labels") or batch["labels"], np.int64)
    return pixels.reshape(-1, 3, 32, 32), labels


def _unpickle(data: bytes) -> dict[str, Any]:
    loaded = _InertUnpickler(io.BytesIO(data), encoding="bytes").load()
    return {_text(key): value for key, value in loaded.items()}


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


class _Inert:
    """A placeholder for NumPy's array and dtype, which only keeps the values in the pickle."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.parts = state

    def pixel_rows(self) -> np.ndarray:
        # These parts are the state of an ndarray.
        if len(self.parts) == 5 and isinstance(self.parts[0], int):
            _, shape, _, by_column, data = self.parts
            order: Literal["F", "C"] = "F" if by_column else "C"
        else:
            # These parts are the arguments of `_frombuffer`, from pickle protocol 5.
            data, _, shape, order = self.parts
        return np.frombuffer(data, np.uint8).reshape(shape, order=order)


class _InertUnpickler(pickle.Unpickler):
    """An unpickler that imports and calls nothing that the file names, not even NumPy."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy") and name in (
            "ndarray",
            "dtype",
            "_reconstruct",
            "_frombuffer",
        ):
            return _Inert
        # Python 3 pickles bytes in this way for compatibility with Python 2.
        if (module, name) == ("_codecs", "encode"):
            return lambda text, encoding: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which was refused")


def read_cifar(
    locations: Locations, name: str, url: str | None, md5: str | None, allow_sample: bool
) -> Found:
    """Find CIFAR-10 or CIFAR-100 in the user's folder, or download it if no path was given.

    Args:
        locations: The user's paths. The root may be the official archive, its unpacked folder, or
            class folders.
        name: "cifar10" or "cifar100".
        url: The archive to download. None means the official archive.
        md5: The archive's checksum. None means the checksum of the official archive.
        allow_sample: If True, use generated images when the server cannot be reached. If False,
            raise an error.

    Returns:
        The images and labels of each split.

    Example:
        >>> reader = partial(read_cifar, name="cifar10", url=None, md5=None, allow_sample=False)
        >>> splits = read_images(reader, ImageOptions(image_size=32), ModelInputs(), Context())
    """
    url, md5 = url or DOWNLOADS[name][0], md5 or DOWNLOADS[name][1]
    if locations.root is None and not locations.named:
        try:
            return read_official(download(url, md5, locations.cache.folder / "downloads"))
        except Unreachable as error:
            way_out = f"{error} For the real data, get that file and pass it as data.root=PATH."
            if not allow_sample:
                raise UserError(way_out) from error
            note = f"This run uses a generated sample of shapes, NOT {name}. {way_out}"
            log.warning(f"{note} With data.allow_sample=false this is an error.")
            return generate_sample(note)

    if locations.root and (official := find_official(locations.root, name)):
        if locations.named:
            raise UserError(
                f"{official} has splits of its own, so data.{next(iter(locations.named))} cannot "
                "be combined with it. Remove one of the two."
            )
        return read_official(official)
    found = read_folders(locations)
    classes = len(set(found.splits["train"].labels or ()))
    return replace(found, name=f"cifar{classes}") if classes in (10, 100) else found
