"""Where data lies: the names that people give to splits, and the litter left among them."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import UserError

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "lost+found", "icon\r"}
_LITTER |= {"system volume information", "desktop.ini"}
_LITTER |= {"thumbs.db", "ehthumbs.db", "ethumbs.db", "hthumbs.db"}
_LITTER_STARTS = (".", "~$")
_LITTER_ENDS = ("~", "zone.identifier", ".bak", ".tmp", ".swp")


@dataclass(frozen=True)
class Locations:
    """The paths that a reader is given. Those of the user's data exist, and are absolute."""

    root: Path | None
    named: dict[str, Path]  # From data.train, data.val and data.test.
    cache_dir: Path
    may_write: bool = True  # Into the cache.

    def dataset_name(self) -> str:
        """What to call the data. Refuses if there is no training data to name."""
        if self.root is None and "train" not in self.named:
            raise UserError("Say where the images are, with data.root=PATH or data.train=PATH.")
        path = self.root or self.named["train"].parent
        return path.name if path.is_dir() else path.stem


def split_named(name: str, *, exactly: bool = False) -> str | None:
    """The split that a name stands for. Unless `exactly`, `seg_train` and `val2017` count too."""
    if exactly:
        return _SPLITS.get(name.lower())
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stems = (re.sub(r"^[xy]|(set|list|data)$", "", word) for word in words)
    splits = {_SPLITS[stem] for stem in stems if stem in _SPLITS}
    return splits.pop() if len(splits) == 1 else None


def by_split(paths: Iterable[Path], named: Iterable[str] = ()) -> dict[str, Path]:
    """The files or folders that are named after a split, other than those the user has `named`."""
    candidates: dict[str, list[Path]] = {}
    for path in paths:
        if (split := split_named(path.stem)) and split not in named:
            candidates.setdefault(split, []).append(path)
    splits = {}
    for split, found in candidates.items():
        best = [path for path in found if split_named(path.stem, exactly=True)] or found
        if len(best) > 1:
            raise UserError(
                f"{best[0].parent} holds more than one {split} split: "
                f"{', '.join(path.name for path in best)}. Choose one with data.{split}=PATH."
            )
        splits[split] = best[0]
    return splits


def contents(folder: Path | str) -> tuple[list[str], list[str]]:
    """The paths of a folder's (folders, files), sorted, with no litter."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as scan:
            for entry in scan:
                if not _is_litter(entry.name.lower()):
                    (folders if entry.is_dir() else files).append(entry.path)
    except OSError as error:
        raise UserError(
            f"The folder {folder} cannot be listed: {error.strerror}. Check its permissions."
        ) from error
    return sorted(folders), sorted(files)


def _is_litter(name: str) -> bool:
    return name in _LITTER or name.startswith(_LITTER_STARTS) or name.endswith(_LITTER_ENDS)
