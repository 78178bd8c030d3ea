"""Checks on users' paths, and atomic file writes."""

import errno
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from stoker.core.errors import UserError, did_you_mean

NAME = "stoker"
CACHE_VARIABLE = "STOKER_CACHE"

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PLACE_KEYS: tuple[str, ...] = ("data.root", "data.train", "data.val", "data.test", "input")
PLACE_KEYS += ("data.image_dir", "data.mask_dir")
_URL = re.compile(r"([a-z][\w+-]+::)*[a-z][\w+.-]+://", re.IGNORECASE)
# Matches a URL that has a password, a token before the host, or a query such as a signature.
_SECRET = re.compile(r"://[^/:@]*:(?!\d+(/|$))[^@]*@|https?://[^/]*@|://.*\?.*=", re.IGNORECASE)


def is_url(text: object) -> bool:
    """Return True if `text` is a URL, such as `s3://bucket/photos`, and not a local path."""
    return isinstance(text, str) and bool(_URL.match(text))


def refuse_secret(key: str, text: object) -> None:
    """Raise a `UserError` if `text` is a URL that contains a password, a token or a signature.

    Call this before other checks, because settings are written to logs, configs and checkpoints.
    The message does not quote the URL.
    """
    if isinstance(text, str) and _SECRET.search(text):
        raise UserError(
            f"The URL in {key} holds a password, a token or a signature, which would be stored "
            "with the run. Leave it out, and give credentials through the environment, as with "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. See docs/reference/data.md."
        )


def absolute(text: str | Path) -> Path:
    """Return the absolute path, resolved from the current folder and with `~` expanded."""
    text = str(text)
    # A name such as `~old` is an ordinary file name, not a home folder.
    from_home = text == "~" or text.startswith(("~/", "~\\"))
    return Path(os.path.abspath(os.path.expanduser(text) if from_home else text))


def data_path(key: str, text: str) -> Path:
    """Return the absolute path for the setting `key`, or raise a `UserError` if it is missing."""
    if not text:
        raise UserError(f"{key} is empty. Give it a path, or leave it out.")
    path = absolute(text)
    if not os.path.exists(path):
        beside = []
        with suppress(OSError):
            beside = os.listdir(path.parent)
        hint = did_you_mean(path.name, beside, f"{path.parent}{os.sep}") or " Check the path."
        raise UserError(f"{key}={text} does not exist (looked for {path}).{hint}")
    return path


def pattern_path(key: str, text: str) -> Path:
    """Return an absolute path as `data_path` does, but also accept a pattern.

    A pattern such as `*.tar` or `{00..09}.tar` is not checked here. The caller matches it later.
    """
    return absolute(text) if re.search(r"[*?{[]", text) else data_path(key, text)


def refuse_inside_data(key: str, folder: Path, data: Iterable[object]) -> None:
    """Raise a `UserError` if the output `folder` is inside one of the user's data folders."""
    for root in (absolute(str(text)) for text in data if text):
        if os.path.isdir(root) and folder.resolve().is_relative_to(root.resolve()):
            raise UserError(
                f"{folder} would be written inside the data folder {root}. "
                f"Set {key} to a folder outside it."
            )


class WriteError(UserError, OSError):
    """A failure to write a file, because the disk is full or another program has the file open."""


def reason(error: OSError) -> str:
    """Return the operating system's message for an error, such as "No space left on device"."""
    first = error.__cause__ if isinstance(error, WriteError) else error
    return getattr(first, "strerror", None) or str(first)


@contextmanager
def write_whole(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is complete and flushed to disk."""
    # The temporary file is in the same folder, because a rename cannot cross file systems.
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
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


@contextmanager
def write_all_or_none(folder: Path, what: str) -> Iterator[Path]:
    """Yield an empty folder, whose contents move into `folder` only once all are written."""
    try:
        with tempfile.TemporaryDirectory(".draft", ".", folder) as draft:
            yield Path(draft)
            for path in [*Path(draft).iterdir()]:
                if (folder / path.name).is_dir():
                    shutil.rmtree(folder / path.name)
                rename(path, folder / path.name)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise WriteError(
            f"The {what} cannot be written into {folder}: {reason(error)}. Make room on its disk, "
            "or choose another place."
        ) from error


def write_text(path: Path, text: str) -> None:
    """Write text to a UTF-8 file atomically."""
    with write_whole(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def rename(source: Path, target: Path) -> None:
    """Call `os.replace`, and retry because a virus scanner on Windows briefly locks new files."""
    for wait in (0.1, 0.3, 1, 3):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(wait)
    os.replace(source, target)
