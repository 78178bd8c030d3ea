"""The do-it-once cache: arrays of any shape in one flat file, read through a memory map.

An entry is a folder that is named by a fingerprint, never changes, and appears by one rename:

    values.bin      every array's values, end to end
    shapes.npy      one shape a row; offsets follow from these
    manifest.json   the format version, the dtype, each file's size and time, and the maker's notes
"""

import hashlib
import io
import json
import os
import shutil
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol

import numpy as np
import platformdirs
from filelock import FileLock, Timeout

from stoker.console import progress_bar, say, size
from stoker.errors import UserError
from stoker.paths import absolute

FORMAT_VERSION = 1
CacheMode = Literal["auto", "memory", "disk", "none"]


class CacheUnavailable(UserError):
    """The cache folder is full or cannot be written."""

    def __init__(self, folder: Path, cause: str) -> None:
        self.cause = f"The cache folder {folder} cannot be used: {cause}."
        super().__init__(f"{self.cause} Set data.cache_dir to another, or pass data.cache=none.")


def cache_folder(chosen: str | None) -> Path:
    default = os.environ.get("STOKER_CACHE") or platformdirs.user_cache_dir("stoker", False)
    return absolute(chosen or default)


def fingerprint(*parts: object) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for part in (FORMAT_VERSION, *parts):
        data = part if isinstance(part, bytes) else ascii(part).encode()
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()


class Mappable(Protocol):
    """Data that is mapped from disk until it is asked into memory."""

    @property
    def nbytes(self) -> int: ...

    def load_into_memory(self) -> None: ...


class Entry:
    """Arrays by row, stored end to end."""

    values: np.ndarray

    def __init__(self, dtype: str, shapes: np.ndarray, notes: dict[str, Any]) -> None:
        self.dtype, self.shapes, self.notes = np.dtype(dtype), shapes, notes
        self.offsets = np.zeros(len(shapes) + 1, np.int64)
        np.cumsum(shapes.prod(axis=1, dtype=np.int64), out=self.offsets[1:])
        self.nbytes = int(self.offsets[-1]) * self.dtype.itemsize

    @cached_property
    def common_shape(self) -> tuple[int, ...] | None:
        """The shape of every array that is not empty, if they have only one."""
        shapes = self.shapes[self.shapes.all(axis=1)]
        return tuple(shapes[0].tolist()) if len(shapes) and (shapes == shapes[0]).all() else None

    def load_into_memory(self) -> None:
        """Hold the values in RAM, if they are not there yet."""

    def empty_rows(self) -> list[int]:
        return np.flatnonzero(np.diff(self.offsets) == 0).tolist()

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]].reshape(self.shapes[row])

    def take(self, rows: np.ndarray) -> np.ndarray | list[np.ndarray]:
        """These rows: stacked by one call if all have one shape, and otherwise as views."""
        if self.common_shape is None:
            return [self[row] for row in rows]
        stacked = self.values.reshape(-1, *self.common_shape)
        return stacked.take(self.offsets[rows] // stacked[0].size, axis=0)


class _Published(Entry):
    """An entry on disk. It pickles as its path, and each process maps the file for itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["files"] != _stamps(folder):
            raise ValueError("a file changed after it was written")
        shapes = np.load(folder / "shapes.npy")
        super().__init__(manifest["dtype"], shapes, manifest.get("notes", {}))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Published, (self.folder,)

    @cached_property
    def values(self) -> np.ndarray:  # type: ignore[override]
        if not self.nbytes:
            return np.empty(0, self.dtype)  # An empty file cannot be mapped.
        return np.asarray(np.memmap(self.folder / "values.bin", self.dtype, "r"))

    def load_into_memory(self) -> None:
        self.values = np.fromfile(self.folder / "values.bin", self.dtype)
        self.values.flags.writeable = False


def build_in_memory(arrays: Iterator[np.ndarray], notes: dict[str, Any]) -> Entry:
    """An entry that is never written down."""
    buffer = io.BytesIO()
    entry = Entry(*_pack(arrays, buffer), notes)
    entry.values = np.frombuffer(buffer.getbuffer(), entry.dtype)
    return entry


def open_or_build(
    folder: Path,
    arrays: Callable[[], Iterator[np.ndarray]],
    expected_bytes: Callable[[], int],
    still_valid: Callable[[Entry], bool] = lambda entry: True,
    notes: dict[str, Any] | None = None,
) -> Entry:
    """Open the entry in `folder`, first building it from `arrays` if it is missing or damaged.

    `notes` is stored as it stands when the last array has been made.
    """
    if entry := _open(folder, still_valid):
        return entry
    draft = folder.with_suffix(".draft")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            if entry := _open(folder, still_valid):  # Another run built it while this one waited.
                return entry
            for leftover in (folder, draft):
                if leftover.exists():
                    shutil.rmtree(leftover)
            needed, free = expected_bytes(), shutil.disk_usage(folder.parent).free
            if needed > 0.9 * free:
                cause = f"about {size(needed)} is needed and {size(free)} is free"
                raise CacheUnavailable(folder.parent, cause)
            try:
                _write(draft, arrays(), {} if notes is None else notes)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            return _Published(folder)
    except OSError as error:
        raise CacheUnavailable(folder.parent, error.strerror or str(error)) from error


def locked(path: Path) -> Any:
    """A context that holds the lock on `path`, and says so if it has to wait for it."""
    lock = FileLock(f"{path}.lock")
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        say("cache", f"waiting for another run to finish {path}")
        return lock.acquire()


def in_parallel(
    make: Callable[[int], Any], count: int, *, threads: int, chunk: int, label: str
) -> Iterator[Any]:
    """`make(0)`, `make(1)` and so on in order, with a progress bar and few results held at once."""
    pending: deque[Future[list[Any]]] = deque()
    starts = deque(range(0, count, chunk))

    def make_chunk(start: int) -> list[Any]:
        return [make(row) for row in range(start, min(start + chunk, count))]

    with ThreadPoolExecutor(threads) as pool, progress_bar(label, count) as bar:
        while starts or pending:
            while starts and len(pending) < 2 * threads:
                pending.append(pool.submit(make_chunk, starts.popleft()))
            results = pending.popleft().result()
            bar.update(len(results))
            yield from results


def _open(folder: Path, still_valid: Callable[[Entry], bool]) -> Entry | None:
    try:
        entry = _Published(folder)
    except (OSError, ValueError, KeyError, TypeError, EOFError):
        return None
    return entry if still_valid(entry) else None


def _write(folder: Path, arrays: Iterator[np.ndarray], notes: dict[str, Any]) -> None:
    folder.mkdir()
    with open(folder / "values.bin", "wb", buffering=1 << 20) as file:
        dtype, shapes = _pack(arrays, file)
        file.flush()
        os.fsync(file.fileno())
    np.save(folder / "shapes.npy", shapes)
    manifest = {"format_version": FORMAT_VERSION, "dtype": dtype, "files": _stamps(folder)}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"notes": notes}), encoding="utf-8")


def _pack(arrays: Iterator[np.ndarray], file: BinaryIO) -> tuple[str, np.ndarray]:
    """Write the values, and return their dtype and the shapes."""
    shapes, last = array("i"), np.empty(0, np.uint8)
    for last in arrays:
        file.write(last.tobytes())
        shapes.extend(last.shape)
    return last.dtype.name, np.frombuffer(shapes, np.int32).reshape(-1, last.ndim)


def _stamps(folder: Path) -> dict[str, list[int]]:
    stats = {name: (folder / name).stat() for name in ("values.bin", "shapes.npy")}
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}
