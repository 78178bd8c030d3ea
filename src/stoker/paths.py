"""Checks on the paths that users give."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from stoker.errors import UserError, did_you_mean


def absolute(text: str | Path) -> Path:
    text = str(text)
    from_home = text == "~" or text.startswith(("~/", "~\\"))  # `~old` is an ordinary name.
    return Path(os.path.abspath(os.path.expanduser(text) if from_home else text))


def data_path(key: str, text: str) -> Path:
    """The absolute form of a path that has to exist."""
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
    """The same, but a pattern such as `*.tar` or `{00..09}.tar` is left to be matched later."""
    return absolute(text) if re.search(r"[*?{]", text) else data_path(key, text)


def refuse_inside_data(key: str, folder: Path, data: Iterable[object]) -> None:
    """Nothing is ever written into a user's data folder."""
    for root in (absolute(str(text)) for text in data if text):
        if os.path.isdir(root) and folder.resolve().is_relative_to(root.resolve()):
            raise UserError(
                f"{folder} would be written inside the data folder {root}. "
                f"Set {key} to a folder outside it."
            )
