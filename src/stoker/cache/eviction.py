"""Evict old cache entries, but never an entry that a run is using.

A process that opens an entry creates a marker file in the entry's `users` folder. The mtime of that
folder is therefore the time when the entry was last used.
"""

import os
import re
import shutil
import socket
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

# How many versions of one split are kept. Versions differ in image size, tokenizer or file edits.
VERSIONS_KEPT = 4
DAYS_KEPT = 30
# How many days the draft of an interrupted build is kept if no run resumes it.
DRAFT_DAYS = 1
# The kind of the entries that last for one run. A killed run's entries are removed soon after.
TEMPORARY = "run"
_TEMPORARY_DAYS = 1 / (24 * 60)
_OURS = re.compile(r"[a-z]+-([0-9a-f]{8}-)?[0-9a-f]{32}(\+\d+|\.draft)?")
_DAY = 24 * 3600

T = TypeVar("T")


def mark_in_use(entry: T, folder: Path) -> T:
    """Protect the entry in `folder` from eviction for as long as the object `entry` is alive."""
    weakref.finalize(entry, _unmark, mark(folder), os.getpid())
    return entry


def mark(folder: Path) -> Path:
    """Create a marker file for this process in an entry, and return the marker's path."""
    path = folder / "users" / f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}"
    # A shared cache may be read-only.
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    return path


def remove_if_unused(folder: Path) -> None:
    """Delete an entry and its lock file, unless a run is using the entry."""
    # Another run may be deleting the same entry.
    with suppress(OSError):
        if not is_in_use(folder):
            shutil.rmtree(folder)
            Path(f"{folder}.lock").unlink(missing_ok=True)


def is_in_use(folder: Path) -> bool:
    """Return True if a run is using the entry in this folder."""
    return any(map(_is_alive, folder.glob("users/* * *")))


def remove_stale(coming: Path) -> None:
    """Delete expired entries, and the oldest versions of the entry that is about to be built."""
    last_used = {}
    for folder in coming.parent.iterdir():
        with suppress(OSError):
            if _OURS.fullmatch(folder.name):
                last_used[folder] = max(
                    path.stat().st_mtime for path in (folder, *folder.iterdir())
                )
    family = coming.name.rpartition("-")[0] + "-"
    versions = [f for f in last_used if f.name.startswith(family) and not f.suffix]
    surplus = set(sorted(versions, key=last_used.__getitem__, reverse=True)[VERSIONS_KEPT - 1 :])
    for folder, used in last_used.items():
        days = (time.time() - used) / _DAY
        kept = _TEMPORARY_DAYS if folder.name.startswith(f"{TEMPORARY}-") else DAYS_KEPT
        if folder in surplus or days > (DRAFT_DAYS if folder.suffix else kept):
            remove_if_unused(folder)


def _is_alive(mark: Path) -> bool:
    """Return True if the process that created a marker file may still be running.

    Processes on other hosts cannot be checked, so their markers count for `DAYS_KEPT` days.
    """
    host, pid, _ = mark.name.rsplit(" ", 2)
    try:
        marked = mark.stat().st_mtime
        if host != socket.gethostname():
            return time.time() - marked < DAYS_KEPT * _DAY
        # A process that started after the marker was created is only reusing the same pid.
        process = psutil.Process(int(pid))
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < marked + 2
    except psutil.AccessDenied:
        return True
    except (OSError, psutil.NoSuchProcess):
        return False


def _unmark(mark: Path, owner: int) -> None:
    # A forked worker must not remove its parent's marker.
    if os.getpid() == owner:
        with suppress(OSError):
            mark.unlink()
