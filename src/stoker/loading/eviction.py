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
_OURS = re.compile(
    r"(digests|features|images|labels|texts|tokens|tokenizer|shards|remote|values)"
    r"-([0-9a-f]{8}-)?[0-9a-f]{32}(\+\d+|\.draft)?"
)
_DAY = 24 * 3600

T = TypeVar("T")


def mark_in_use(entry: T, folder: Path) -> T:
    """Keep an entry from being removed for as long as the object that serves it lives."""
    with suppress(OSError):  # A cache may be shared read-only.
        mark = folder / "users" / f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}"
        mark.parent.mkdir(exist_ok=True)
        mark.touch()
        weakref.finalize(entry, _unmark, mark, os.getpid())
    return entry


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
        if folder in surplus or days > (DRAFT_DAYS if folder.suffix else DAYS_KEPT):
            with suppress(OSError):  # Another run may be at the same work.
                if not is_in_use(folder):
                    shutil.rmtree(folder)
                    Path(f"{folder}.lock").unlink(missing_ok=True)


def _is_alive(mark: Path) -> bool:
    """Another host's processes cannot be seen, so its marks hold until they are old."""
    host, pid, _ = mark.name.rsplit(" ", 2)
    if host == socket.gethostname():
        return psutil.pid_exists(int(pid))
    return time.time() - mark.stat().st_mtime < DAYS_KEPT * _DAY


def _unmark(mark: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked worker.
        with suppress(OSError):
            mark.unlink()
