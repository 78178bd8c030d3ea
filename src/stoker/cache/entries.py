"""The do-it-once cache: arrays of any shape in one flat file, read through a memory map.

An entry is a folder that is named by a fingerprint, never changes, and appears by one rename:

    values.bin      every array's values, end to end
    shapes.npy      one shape a row; offsets follow from these
    manifest.json   the format version, the dtype, each file's size and time, and the maker's notes

Until then it is a draft. A draft's `progress.bin` lists the shapes whose values are safely on the
disk, after one line of JSON, so that a build that was interrupted can go on.
"""

import io
import json
import os
import shutil
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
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
SAVE_EVERY_S = 2.0  # How much of a build a kill can cost.
_DAMAGED = (OSError, ValueError, KeyError, TypeError, EOFError)


class CacheUnavailable(UserError):
    """The cache folder is full or cannot be written."""

    def __init__(self, folder: Path, cause: str) -> None:
        self.cause = f"The cache folder {folder} cannot be used: {cause}."
        super().__init__(f"{self.cause} Set data.cache_dir to another, or pass data.cache=none.")


class Mappable(Protocol):
    """Data that is mapped from disk until it is asked into memory."""

    @property
    def nbytes(self) -> int: ...

    def load_into_memory(self, limit: int | None = None) -> int: ...


class Entry:
    """Arrays by row, stored end to end."""

    values: np.ndarray
    folder: Path | None = None
    hot: np.ndarray | None = None  # The start of `values`, in RAM, when all would not fit.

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

    @property
    def rows(self) -> int:
        return len(self.shapes)

    def load_into_memory(self, limit: int | None = None) -> int:
        """Hold up to so many bytes of the values in RAM, and return how many that newly took."""
        return 0

    def empty_rows(self) -> list[int]:
        return np.flatnonzero(np.diff(self.offsets) == 0).tolist()

    def __getitem__(self, row: int) -> np.ndarray:
        start, stop = self.offsets[row], self.offsets[row + 1]
        values = self.values if self.hot is None or stop > len(self.hot) else self.hot
        return values[start:stop].reshape(self.shapes[row])

    def take(self, rows: np.ndarray) -> np.ndarray | list[np.ndarray]:
        """These rows: stacked by one call if all have one shape, and otherwise as views."""
        if self.common_shape is None or self.hot is not None:
            return [self[row] for row in rows]
        stacked = self.values.reshape(-1, *self.common_shape)
        return stacked.take(self.offsets[rows] // stacked[0].size, axis=0)


class MappedEntry(Entry):
    """An entry on disk. It pickles as its path, and each process maps the file for itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = json.loads((folder / "manifest.json").read_bytes())
        shapes = np.load(folder / "shapes.npy")
        super().__init__(manifest["dtype"], shapes, manifest.get("notes", {}))
        # Mapped at once, the values stay those of these shapes, whatever happens to the folder.
        self.values = np.empty(0, self.dtype)  # An empty file cannot be mapped.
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
    """In a spawned worker, open the very entry that the run opened."""
    with suppress(*_DAMAGED):
        if (entry := kind(folder)).stamps == stamps:
            return entry
    raise UserError(f"{folder} was deleted or changed while this run used it. Start it again.")


def build_in_memory(arrays: Iterator[np.ndarray], notes: dict[str, Any]) -> Entry:
    """An entry that is never written down."""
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
    """Open the entry in `folder`, first building it from `arrays` if it is missing or damaged.

    `notes` is stored as it stands when the last array has been made. With a `budget` of bytes,
    which may be infinite, the entry ends early where that or the disk runs out.

    With `rest`, an interrupted build leaves its draft. `rest` is later given what that holds, and
    returns the arrays that are still missing, or None to start again.
    """
    if entry := _open(folder, still_valid):
        return entry
    draft = folder.with_suffix(".draft")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            if entry := _open(folder, still_valid):  # Another run built it while this one waited.
                return entry
            # An entry that no longer holds may still be serving a run, so it is left to that run.
            names = (folder.with_name(f"{folder.name}+{n}") if n else folder for n in count())
            folder = next(name for name in names if not is_in_use(name))
            if folder.exists():
                shutil.rmtree(folder)
            done, missing = _resumed(draft, rest) if rest else (None, None)
            if done is None:
                shutil.rmtree(draft, ignore_errors=True)
            else:
                os.utime(draft)  # Or it could be taken for one that was abandoned.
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
                if not rest or isinstance(error, OSError):  # Such as a full disk.
                    shutil.rmtree(draft, ignore_errors=True)
                raise
            return mark_in_use(MappedEntry(folder), folder)
    except OSError as error:
        raise CacheUnavailable(folder.parent, error.strerror or str(error)) from error


def disk_room(folder: Path) -> int:
    """The bytes that a cache may take on a folder's disk."""
    return int(0.9 * shutil.disk_usage(folder).free)


def locked(path: Path) -> Any:
    """A context that holds the lock on `path`, and says so if it has to wait for it."""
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
    """What a draft holds, and the arrays that it lacks. Both are None if it is of no use."""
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
    del done.values  # Windows cannot shorten or delete a mapped file.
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
    """Writes arrays' values end to end, after those that are `done`, and notes their shapes."""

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
        """A `limit` of bytes allows an early end. `save` is called when all so far is written."""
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
            self._shorten(int(0.8 * self.file.tell()))  # Something else filled the disk.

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
