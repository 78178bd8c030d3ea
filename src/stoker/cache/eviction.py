"""Keep the cache from piling up, without taking an entry from a run that is using it.

A process that opens an entry leaves a mark in its `users` folder, whose time is its latest use.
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

VERSIONS_KEPT = 4  # Of one split: other sizes, other tokenizers, or the files before an edit.
DAYS_KEPT = 30
DRAFT_DAYS = 1  # For a build that was interrupted, and has not been taken up again.
# The kind of the entries that last for one run. One that a killed run has left is soon removed.
TEMPORARY = "run"
_TEMPORARY_DAYS = 1 / (24 * 60)
_OURS = re.compile(r"[a-z]+-([0-9a-f]{8}-)?[0-9a-f]{32}(\+\d+|\.draft)?")
_DAY = 24 * 3600

T = TypeVar("T")


def mark_in_use(entry: T, folder: Path) -> T:
    """Keep an entry from being removed for as long as the object that serves it lives."""
    weakref.finalize(entry, _unmark, mark(folder), os.getpid())
    return entry


def mark(folder: Path) -> Path:
    """Leave a new mark of this process in an entry, and return the mark's path."""
    path = folder / "users" / f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}"
    # A cache may be shared read-only.
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    return path


def remove_if_unused(folder: Path) -> None:
    """Delete an entry and its lock file, unless a run is using the entry."""
    # Another run may be at the same work.
    with suppress(OSError):
        if not is_in_use(folder):
            shutil.rmtree(folder)
            Path(f"{folder}.lock").unlink(missing_ok=True)


def is_in_use(folder: Path) -> bool:
    """Whether a run is using the entry in this folder."""
    return any(map(_is_alive, folder.glob("users/* * *")))


def remove_stale(coming: Path) -> None:
    """Make way for the entry that is about to be built."""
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
    """Another host's processes cannot be seen, so its marks hold until they are old."""
    host, pid, _ = mark.name.rsplit(" ", 2)
    try:
        marked = mark.stat().st_mtime
        if host != socket.gethostname():
            return time.time() - marked < DAYS_KEPT * _DAY
        # A process that started after the mark was made has only been given the same id.
        process = psutil.Process(int(pid))
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < marked + 2
    except psutil.AccessDenied:
        return True
    except (OSError, psutil.NoSuchProcess):
        return False


def _unmark(mark: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked worker.
        with suppress(OSError):
            mark.unlink()
