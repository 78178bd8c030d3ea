"""Take the folders out of absolute paths, which name a machine's users and their clients."""

import re

_START = r"(?<![\w.:/\\~*)\]}-])(?:[A-Za-z]:[\\/]|\\\\|/(?=[^\s/]))|(?<=://)/"
# A name may hold spaces, so a path ends only at a comma or at a command's next word.
_FOLDERS = re.compile(rf"(?:{_START})(?:(?:[^\s,]| (?!\S*=))*[\\/](?=[^\s,'\"]))?")


def without_folders(text: object) -> str:
    """The text, with only the last name of each absolute path."""
    return _FOLDERS.sub(".../", str(text))
