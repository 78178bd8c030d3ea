"""Write a file whole or not at all."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from stoker.errors import UserError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(UserError, OSError):
    """A file cannot be written, as the disk is full or another program holds the file."""


def reason(error: OSError) -> str:
    """The system's own words, such as "No space left on device"."""
    first = error.__cause__ if isinstance(error, WriteError) else error
    return getattr(first, "strerror", None) or str(first)


@contextmanager
def write_whole(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")  # A rename cannot cross disks.
    try:
        with open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(draft, path)
    except OSError as error:
        fix = "Make room on its disk, or choose another place."
        if isinstance(error, PermissionError):
            fix = "Close any program that has it open, and check its permissions."
        raise WriteError(f"{path} cannot be written: {reason(error)}. {fix}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with write_whole(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def rename(source: Path, target: Path) -> None:
    """`os.replace`, with some patience: on Windows, a virus scanner holds new files a moment."""
    for wait in (0.1, 0.3, 1, 3):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(wait)
    os.replace(source, target)
