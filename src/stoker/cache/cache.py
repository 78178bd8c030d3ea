"""`Cache`, through which every reader and field stores its arrays."""

import copy
import inspect
import math
import multiprocessing
import os
import socket
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import platformdirs
import torch.distributed as dist

from stoker.cache.entries import (
    FORMAT_VERSION,
    CacheUnavailable,
    Entry,
    Mappable,
    MappedEntry,
    build_in_memory,
    open_or_build,
    reopened,
)
from stoker.cache.eviction import TEMPORARY, is_in_use, mark, mark_in_use, remove_if_unused
from stoker.core.console import log, size
from stoker.core.hashing import hash_of
from stoker.core.host import Host, detect_host, node_cores
from stoker.core.patches import call_at_exit
from stoker.core.paths import CACHE_VARIABLE, NAME, absolute

CacheMode = Literal["auto", "memory", "disk", "device", "none"]
Arrays = Callable[[], Iterator[np.ndarray]]

# The number of times that this process has requested each temporary entry, which lasts for one run.
# The data may have been edited between requests, so each request gets a new entry. Ranks share the
# entry of their n-th request.
_requests: Counter[str] = Counter()


class Key(NamedTuple):
    """The identity of a cache entry.

    Entries with the same kind and place are versions of each other. Only the latest few are kept.
    """

    kind: str
    place: object
    # Everything that decides the entry's contents. With None, the entry lasts for this run.
    version: object

    @property
    def name(self) -> str:
        """The name of the entry's folder."""
        return f"{self.kind}-{hash_of(self.place)[:8]}-{hash_of(FORMAT_VERSION, self.version)}"


def cache_folder(chosen: str | os.PathLike[str] | None) -> Path:
    """Return the chosen folder, or else `$STOKER_CACHE`, or else the user's cache folder."""
    default = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir(NAME, False)
    return absolute(os.fspath(chosen) if chosen else default)


class Cache:
    """The cache folder and the cache settings for one dataset.

    Args:
        mode: The value of `data.cache`. With "auto", an unusable folder turns the cache off.
        folder: The cache folder.
        disk_gb: A budget for decoded images. Images beyond it are decoded in every epoch.
        ram_gb: How many gigabytes of the cache to keep in RAM.
        preferred: The mode that the loader preset prefers in place of "auto".
        host: This machine's resources. By default they are detected.
        workers: The loader's number of workers. A build uses at least this many threads, because
            slow storage needs them.
    """

    def __init__(
        self,
        mode: CacheMode = "auto",
        folder: str | os.PathLike[str] | None = None,
        disk_gb: float | None = None,
        ram_gb: float | None = None,
        preferred: CacheMode = "auto",
        host: Host | None = None,
        workers: int = 0,
    ) -> None:
        self._is_optional = mode == "auto"
        self.mode: str = ("memory" if ram_gb else preferred) if mode == "auto" else mode
        self.folder, self.host = cache_folder(folder), host or detect_host()
        self.disk_left, self._ram_budget = ((gb or math.inf) * 1e9 for gb in (disk_gb, ram_gb))
        # One rank builds an entry while the others wait, so that rank may use every core.
        self.threads = max(node_cores() if self.is_on else self.host.cores, workers)
        self.nbytes = 0

    @property
    def is_on(self) -> bool:
        """True if entries are written to the cache folder."""
        return self.mode != "none"

    def has_any(self, kind: str, place: object) -> bool:
        """Return True if the folder holds a finished entry of this kind and place."""
        family = Key(kind, place, None).name.rpartition("-")[0]
        return any(not folder.suffix for folder in self.folder.glob(f"{family}-*"))

    def open(
        self,
        key: Key,
        arrays: Arrays,
        size: int = 0,
        notes: dict[str, Any] | None = None,
        **options: Any,
    ) -> Entry:
        """Open an entry of about `size` bytes, and first build it from `arrays` if it is missing.

        With the cache off, the entry is built in memory. `options` are passed to `open_or_build`.
        """
        notes = {} if notes is None else notes
        blank_notes, instead = copy.deepcopy(notes), f"Holding the {key.kind} in memory"
        if entry := self.open_on_disk(key, arrays, lambda: size, instead, notes=notes, **options):
            return entry
        notes.update(blank_notes)
        return build_in_memory(arrays(), notes)

    def open_small(self, key: Key, arrays: Arrays, size: int = 0, **options: Any) -> Entry:
        """Open a small entry, which is built in memory if the folder cannot be written."""
        if self.is_on and key.version is not None:
            with suppress(CacheUnavailable):
                return open_or_build(self.folder / key.name, arrays, lambda: size, **options)
        return build_in_memory(arrays(), {})

    def open_on_disk(
        self, key: Key, arrays: Arrays, size: Callable[[], int], instead: str, **options: Any
    ) -> Entry | None:
        """Open an entry as `open` does, but return None if the cache is off or cannot be used.

        `instead` describes the caller's fallback, for the warning.
        """
        if not self.is_on:
            return None
        try:
            if key.version is None:
                return self._open_for_this_run(key, arrays, size, options.get("notes"))
            return open_or_build(self.folder / key.name, arrays, size, **options)
        except CacheUnavailable as error:
            if not self._is_optional:
                raise
            log.warning(f"{error.cause} {instead} instead; see data.cache_dir.")
            self.mode = "none"
            return None

    def generated(self, write: Callable[[Path], None]) -> Path:
        """Return a folder of sample data that `write` has filled.

        `write` runs again only when its source file changes.
        """
        source = Path(inspect.getfile(write)).read_bytes()
        name = Key("sample", write.__name__, source).name
        try:
            folder = _written_once(self.folder / name, write)
        except OSError:
            folder = _written_once(Path(tempfile.gettempdir(), name), write)
        mark_in_use(self, folder)
        return folder / "sample"

    def settle(self, entries: Sequence[Mappable]) -> int:
        """Record the size of a dataset's entries, and load them into RAM in "memory" mode.

        Returns the number of bytes that were loaded.
        """
        self.nbytes, held = sum(entry.nbytes for entry in entries), 0
        room = min(self._ram_budget, self.host.spare_ram)
        if self.mode == "memory":
            for entry in entries:
                held += entry.load_into_memory(int(room) - held)
            if self.nbytes > room:
                tell = log.info if room == self._ram_budget else log.warning
                tell(
                    f"RAM holds {size(held)} of the cache's {size(self.nbytes)}; the rest is "
                    "mapped."
                )
                self.mode = "disk"
        self.mode = "disk" if self.mode == "auto" else self.mode
        return held

    def _open_for_this_run(
        self, key: Key, arrays: Arrays, size: Callable[[], int], notes: dict[str, Any] | None
    ) -> Entry:
        """Build an entry that the run's workers and ranks share, and that the last one deletes."""
        _requests[key.name] += 1
        version = key.name, _requests[key.name]
        keys = (
            Key(TEMPORARY, (socket.gethostname(), run), version) for run in _names_of_this_run()
        )
        folders = [self.folder / each.name for each in keys]
        folder = next(filter(is_in_use, folders), folders[0])

        def is_of_a_live_run(entry: Entry) -> bool:
            return entry.folder is not None and is_in_use(entry.folder)

        built = open_or_build(folder, arrays, size, is_of_a_live_run, notes)
        assert built.folder
        return _TemporaryEntry(built.folder)


class _TemporaryEntry(MappedEntry):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        call_at_exit(partial(_release, vars(self), folder, mark(folder)), owner=self)

    def __reduce__(self) -> tuple[Any, ...]:
        return reopened, (type(self), self.folder, self.stamps)


def _release(attributes: dict[str, Any], folder: Path, process_mark: Path) -> None:
    # Windows cannot delete a mapped file.
    del attributes["values"]
    process_mark.unlink(missing_ok=True)
    remove_if_unused(folder)


def _names_of_this_run() -> list[object]:
    """Return the names that identify this run among the live runs on this machine."""
    is_initialised = dist.is_available() and dist.is_initialized()
    ranks = dist.get_world_size() if is_initialised else int(os.environ.get("WORLD_SIZE") or 1)
    if ranks == 1 or "MASTER_PORT" not in os.environ:
        return [os.getpid()]
    address = os.environ.get("MASTER_ADDR"), os.environ["MASTER_PORT"]
    # Under Lightning, rank 0 first runs the script alone, and then launches the other ranks as its
    # children. They therefore also look for entries under their parent's process id.
    return [address] if multiprocessing.parent_process() else [address, os.getppid()]


def _written_once(folder: Path, write: Callable[[Path], None]) -> Path:
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft", "sample")).mkdir(parents=True)
            write(draft)
            # Another rank may have created the folder first.
            with suppress(OSError):
                os.rename(draft.parent, folder)
    return folder
