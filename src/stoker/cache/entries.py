"""Cache entries: arrays of varying shape in one flat file, read through a memory map.

An entry is a folder that is named by a hash. It is created by one atomic rename and never changes:

    values.bin      the values of all arrays, concatenated
    shapes.npy      the shape of each array, from which the offsets are computed
    manifest.json   the format version, the dtype, each file's size and mtime, and any notes

Before the rename, the folder is a draft. A draft's `progress.bin` has one line of JSON, and then
the shapes of the arrays that are safely on disk. An interrupted build resumes from there.
"""

import io
import json
import os
import shutil
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from filelock import FileLock, Timeout

from stoker.cache.eviction import is_in_use, mark_in_use, remove_stale
from stoker.core.console import say, size
from stoker.core.errors import UserError
from stoker.core.paths import DISK_FULL, WriteError, rename, write_whole

FORMAT_VERSION = 1
# A build saves its progress this often, so a kill loses at most this many seconds of work.
SAVE_EVERY_S = 2.0
_DAMAGED = (OSError, ValueError, KeyError, TypeError, EOFError)


class CacheUnavailable(UserError):
    """An error for a cache folder that is full or cannot be written."""

    def __init__(self, folder: Path, cause: str) -> None:
        self.cause = f"The cache folder {folder} cannot be used: {cause}."
        super().__init__(
            f"{self.cause} Set data.cache_dir to another folder, or pass data.cache=none."
        )


class Mappable(Protocol):
    """Data that is memory-mapped from disk, and can be loaded into RAM on request."""

    @property
    def nbytes(self) -> int: ...

    def load_into_memory(self, limit: int | None = None) -> int: ...


class Entry:
    """A sequence of arrays, concatenated in one flat array and accessed by index."""

    values: np.ndarray
    folder: Path | None = None
    # A copy in RAM of the first part of `values`, used when the whole array does not fit.
    hot: np.ndarray | None = None

    def __init__(self, dtype: str, shapes: np.ndarray, notes: dict[str, Any]) -> None:
        self.dtype, self.shapes, self.notes = np.dtype(dtype), shapes, notes
        self.offsets = np.zeros(len(shapes) + 1, np.int64)
        np.cumsum(shapes.prod(axis=1, dtype=np.int64), out=self.offsets[1:])
        self.nbytes = int(self.offsets[-1]) * self.dtype.itemsize

    @cached_property
    def common_shape(self) -> tuple[int, ...] | None:
        """The shape that all non-empty arrays share, or None if their shapes differ."""
        shapes = self.shapes[self.shapes.all(axis=1)]
        return tuple(shapes[0].tolist()) if len(shapes) and (shapes == shapes[0]).all() else None

    @property
    def rows(self) -> int:
        return len(self.shapes)

    def load_into_memory(self, limit: int | None = None) -> int:
        """Load up to `limit` bytes of the values into RAM, and return how many were loaded."""
        return 0

    def empty_rows(self) -> list[int]:
        return np.flatnonzero(np.diff(self.offsets) == 0).tolist()

    def __getitem__(self, row: int) -> np.ndarray:
        start, stop = self.offsets[row], self.offsets[row + 1]
        values = self.values if self.hot is None or stop > len(self.hot) else self.hot
        return values[start:stop].reshape(self.shapes[row])

    def take(self, rows: np.ndarray) -> np.ndarray | list[np.ndarray]:
        """Return the arrays at these indices.

        They are stacked if all arrays have the same shape. If the shapes differ, or the entry is
        only partly in RAM, the result is a list of views.
        """
        if self.common_shape is None or self.hot is not None:
            return [self[row] for row in rows]
        stacked = self.values.reshape(-1, *self.common_shape)
        return stacked.take(self.offsets[rows] // stacked[0].size, axis=0)


class MappedEntry(Entry):
    """An entry on disk. It is pickled as its path, and each process maps the file separately."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = json.loads((folder / "manifest.json").read_bytes())
        shapes = np.load(folder / "shapes.npy")
        super().__init__(manifest["dtype"], shapes, manifest.get("notes", {}))
        # Map the values now, so that they still match the shapes if the folder changes later.
        # An empty file cannot be mapped.
        self.values = np.empty(0, self.dtype)
        if self.nbytes:
            self.values = np.asarray(np.memmap(folder / "values.bin", self.dtype, "r"))
        self.stamps = _stamps(folder)
        if manifest["files"] != self.stamps or self.values.nbytes != self.nbytes:
            raise ValueError("a file changed after it was written")

    def __reduce__(self) -> tuple[Any, ...]:
        return reopened, (MappedEntry, self.folder, self.stamps)

    def load_into_memory(self, limit: int | None = None) -> int:
        taken = self.nbytes if limit is None else min(limit, self.nbytes)
        held = self.values[: taken // self.dtype.itemsize].copy()
        held.flags.writeable = False
        if taken == self.nbytes:
            self.values = held
        else:
            self.hot = held
        return taken


def reopened(kind: type[MappedEntry], folder: Path, stamps: dict[str, list[int]]) -> Entry:
    """Reopen an entry in a spawned worker, and check that it is the entry that the run opened."""
    with suppress(*_DAMAGED):
        if (entry := kind(folder)).stamps == stamps:
            return entry
    raise UserError(f"{folder} was deleted or changed while this run used it. Start the run again.")


def build_in_memory(arrays: Iterator[np.ndarray], notes: dict[str, Any]) -> Entry:
    """Build an entry in RAM, without writing to disk."""
    buffer = io.BytesIO()
    packer = _Packer(buffer)
    packer.pack(arrays)
    entry = Entry(packer.dtype.name, packer.table(), notes)
    entry.values = np.frombuffer(buffer.getbuffer(), entry.dtype)
    return entry


def open_or_build(
    folder: Path,
    arrays: Callable[[], Iterator[np.ndarray]],
    expected_bytes: Callable[[], int],
    still_valid: Callable[[Entry], bool] = lambda entry: True,
    notes: dict[str, Any] | None = None,
    budget: float | None = None,
    rest: Callable[[Entry], Iterator[np.ndarray] | None] | None = None,
) -> Entry:
    """Open the entry in `folder`, and first build it if it is missing or damaged.

    Args:
        folder: The entry's folder.
        arrays: Returns an iterator over the arrays to store.
        expected_bytes: Returns the estimated size, which is checked against the free disk space.
        still_valid: Returns False for an existing entry that is out of date.
        notes: JSON values to store with the entry. They are saved after the last array is made.
        budget: A limit in bytes, which may be infinite. With a budget, the entry ends early when
            the budget or the disk runs out.
        rest: Makes the build resumable, so that an interrupted build keeps its draft. `rest` later
            receives the draft's arrays, and returns the missing arrays or None to start again.
    """
    if entry := _open(folder, still_valid):
        return entry
    draft = folder.with_suffix(".draft")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            # Another run may have built the entry while this run waited for the lock.
            if entry := _open(folder, still_valid):
                return entry
            # Another run may still be using an outdated entry, so build under an unused name.
            names = (folder.with_name(f"{folder.name}+{n}") if n else folder for n in count())
            folder = next(name for name in names if not is_in_use(name))
            if folder.exists():
                shutil.rmtree(folder)
            done, missing = _resumed(draft, rest) if rest else (None, None)
            if done is None:
                shutil.rmtree(draft, ignore_errors=True)
            else:
                # Touch the draft, or `remove_stale` could delete it as abandoned.
                os.utime(draft)
            remove_stale(folder)
            needed, room = expected_bytes(), disk_room(folder.parent) + (done.nbytes if done else 0)
            if budget is None and needed > room:
                cause = f"about {size(needed)} is needed, and there is room for {size(room)}"
                raise CacheUnavailable(folder.parent, cause)
            try:
                limit = None if budget is None else min(budget, room)
                notes = {} if notes is None else notes
                _write(draft, missing or arrays(), notes, limit, done, keeps_progress=bool(rest))
                rename(draft, folder)
            except BaseException as error:
                # A resumable build keeps its draft, except after an OSError such as a full disk.
                if not rest or isinstance(error, OSError):
                    shutil.rmtree(draft, ignore_errors=True)
                raise
            return mark_in_use(MappedEntry(folder), folder)
    except OSError as error:
        raise CacheUnavailable(folder.parent, error.strerror or str(error)) from error


def disk_room(folder: Path) -> int:
    """Return how many bytes the cache may use on a folder's disk."""
    return int(0.9 * shutil.disk_usage(folder).free)


def locked(path: Path) -> AbstractContextManager[object]:
    """Lock `path`, and return a context manager that unlocks it. A long wait is logged."""
    lock = FileLock(f"{path}.lock")
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        say("cache", f"waiting for another run to finish {path}")
        return lock.acquire()


def _open(folder: Path, still_valid: Callable[[Entry], bool]) -> Entry | None:
    for build in (folder, *folder.parent.glob(f"{folder.name}+*")):
        try:
            entry = MappedEntry(build)
        except _DAMAGED:
            continue
        if still_valid(entry):
            return mark_in_use(entry, build)
    return None


def _resumed(
    draft: Path, rest: Callable[[Entry], Iterator[np.ndarray] | None]
) -> tuple[Entry | None, Iterator[np.ndarray] | None]:
    """Return a draft's finished arrays and its missing arrays, or two Nones if it is unusable."""
    try:
        line, _, listed = (draft / "progress.bin").read_bytes().partition(b"\n")
        head = json.loads(line)
        rows = len(listed) // (4 * head["ndim"])
        shapes = np.frombuffer(listed, np.int32, rows * head["ndim"]).reshape(rows, head["ndim"])
        done = Entry(head["dtype"], shapes, head["notes"])
        done.values = np.memmap(draft / "values.bin", done.dtype, "r")
    except _DAMAGED:
        return None, None
    missing = rest(done) if rows and done.values.nbytes >= done.nbytes else None
    # Windows cannot truncate or delete a mapped file.
    del done.values
    return (None, None) if missing is None else (done, missing)


def _write(
    folder: Path,
    arrays: Iterator[np.ndarray],
    notes: dict[str, Any],
    limit: float | None,
    done: Entry | None,
    keeps_progress: bool,
) -> None:
    folder.mkdir(exist_ok=True)
    progress = folder / "progress.bin"
    with open(folder / "values.bin", "r+b" if done else "wb", buffering=0) as file:
        packer, saved = _Packer(file, done), 0

        def save_progress() -> None:
            nonlocal saved
            os.fsync(file.fileno())
            if saved:
                with open(progress, "ab") as listed:
                    listed.write(packer.shapes[saved:].tobytes())
            else:
                head = {"dtype": packer.dtype.name, "ndim": packer.ndim, "notes": notes}
                with write_whole(progress) as listed:
                    listed.write(f"{json.dumps(head)}\n".encode() + packer.shapes.tobytes())
            saved = len(packer.shapes)

        packer.pack(arrays, limit, save_progress if keeps_progress else None)
        os.fsync(file.fileno())
    np.save(folder / "shapes.npy", packer.table())
    manifest = {"format_version": FORMAT_VERSION, "dtype": packer.dtype.name, "notes": notes}
    text = json.dumps(manifest | {"files": _stamps(folder)})
    (folder / "manifest.json").write_text(text, encoding="utf-8")
    progress.unlink(missing_ok=True)


class _Packer:
    """A writer that appends arrays to a file, after those in `done`, and records their shapes."""

    def __init__(self, file: BinaryIO, done: Entry | None = None) -> None:
        self.file, self._waiting = file, bytearray()
        self.shapes = array("i", done.shapes.tobytes() if done else b"")
        self.dtype = done.dtype if done else np.dtype(np.uint8)
        self.ndim = done.shapes.shape[1] if done else 1
        file.truncate(file.seek(done.nbytes if done else 0))

    def table(self) -> np.ndarray:
        return np.array(self.shapes, np.int32).reshape(-1, self.ndim)

    def pack(
        self,
        arrays: Iterator[np.ndarray],
        limit: float | None = None,
        save: Callable[[], None] | None = None,
    ) -> None:
        """Write the arrays to the file.

        With a `limit` in bytes, writing stops early at the limit or when the disk is full. `save`
        is called periodically, after all arrays so far have been written.
        """
        total, due = self.file.tell(), time.monotonic() + SAVE_EVERY_S
        try:
            for values in arrays:
                self.dtype, self.ndim = values.dtype, values.ndim
                if limit is not None and (total := total + values.nbytes) > limit:
                    break
                self._waiting += values.tobytes()
                self.shapes.extend(values.shape)
                if save and time.monotonic() >= due:
                    self._flush()
                    save()
                    due = time.monotonic() + SAVE_EVERY_S
                elif len(self._waiting) > 1 << 20:
                    self._flush()
            self._flush()
        except OSError as error:
            cause: Any = error.__cause__ if isinstance(error, WriteError) else error
            if limit is None or cause.errno not in DISK_FULL:
                raise
            # Another program filled the disk, so free some space and end the entry early.
            self._shorten(int(0.8 * self.file.tell()))

    def _flush(self) -> None:
        while self._waiting:
            del self._waiting[: self.file.write(self._waiting)]

    def _shorten(self, nbytes: int) -> None:
        ends = self.table().prod(axis=1, dtype=np.int64).cumsum() * self.dtype.itemsize
        rows = int((ends <= nbytes).sum())
        del self.shapes[rows * self.ndim :]
        self.file.truncate(int(ends[rows - 1]) if rows else 0)


def _stamps(folder: Path) -> dict[str, list[int]]:
    stats = {name: (folder / name).stat() for name in ("values.bin", "shapes.npy")}
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}
