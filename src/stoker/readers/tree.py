"""List the files under the user's folders, and track which of them the readers use."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from stoker.core.errors import UserError
from stoker.samples.info import LeftOut, Reason

MAX_DEPTH = 100
CLASS_FILES = ("class.txt", "classes.txt", "class_names.txt", "label_names.txt", "labels.txt")
_TABLE = re.compile(
    r"\.(csv|tsv|tab|txt|lst|list|jsonl?|ndjson|parquet|arrow|xlsx|train|valid|dev|test)(\.gz)?$",
    re.I,
)
_NOTES = re.compile(
    r"(readme|licen[cs]e|changelog|citation|dataset[_-](infos?|dict|metadata)|.*submission)(\b|_).*"
    # Hugging Face's `save_to_disk` writes these two kinds of file.
    r"|state\.json|cache-\w+\.arrow",
    re.I,
)
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "lost+found", "icon\r"}
_LITTER |= {"system volume information", "desktop.ini"}
_LITTER |= {"thumbs.db", "ehthumbs.db", "ethumbs.db", "hthumbs.db"}
_LITTER_STARTS = (".", "~$")
_LITTER_ENDS = ("~", "zone.identifier", ".bak", ".tmp", ".swp")

Place = Path | str


@dataclass
class _Folder:
    folders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    litter: list[str] = field(default_factory=list)
    links_up: list[str] = field(default_factory=list)
    error: str | None = None


class Tree:
    """A cached listing of folders, with a record of the files that are used.

    Each folder is listed once. Each link is followed once, and never to a parent folder.
    """

    def __init__(self) -> None:
        self.real = cache(os.path.realpath)
        self._listed: dict[str, _Folder] = {}
        self._entered: set[str] = set()
        # Both dicts are keyed by a folder's real path. The first has the names of used files. The
        # second has the only unused names, for folders that were taken as a whole.
        self._taken: dict[str, set[str]] = defaultdict(set)
        self._not_taken: dict[str, set[str]] = {}

    def subfolders(self, folder: Place) -> list[Path]:
        return [Path(path) for path in self._readable(folder).folders]

    def files(self, folder: Place) -> list[str]:
        return self._readable(folder).files

    def files_under(self, folder: Place, depth: int = MAX_DEPTH) -> Iterator[str]:
        """Yield the files up to `depth` folders below `folder`, without marking them as used."""
        for _, inner in self._walk([str(folder)], depth=depth):
            yield from self._list(inner).files

    def take(self, paths: Iterable[Place]) -> None:
        """Mark these files as used."""
        for path in paths:
            folder, _, name = str(path).rpartition(os.sep)
            self._taken[self.real(folder)].add(name)

    def take_under(
        self, starts: Sequence[Place], wanted: Callable[[str], bool], without: Collection[Path] = ()
    ) -> list[list[str]]:
        """Return the wanted files under each of these folders, and mark them as used."""
        found: list[list[str]] = [[] for _ in starts]
        for number, folder in self._walk([*map(str, starts)], without):
            others = self._not_taken[self.real(folder)] = set()
            wanted_files = list(filter(wanted, files := self._readable(folder).files))
            found[number] += wanted_files
            if len(wanted_files) < len(files):
                others.update(map(os.path.basename, set(files) - set(wanted_files)))
        return found

    def rest(self, roots: Iterable[Path], is_sample: Callable[[str], bool]) -> LeftOut:
        """Return everything under these folders that no reader has marked as used."""
        left_out, passed = LeftOut(), list[str]()
        # The reader found its files without this tree, so the unused files are unknown.
        if not self._taken and not self._not_taken:
            return left_out
        starts = [str(root) for root in roots if root.is_dir()]
        for _, folder in self._walk(starts, passed=passed):
            listed, real = self._list(folder), self.real(folder)
            if listed.error:
                left_out.add(folder, Reason.CLOSED_FOLDER)
            for path in listed.litter:
                left_out.add(path, Reason.HIDDEN)
            for path in listed.links_up:
                left_out.add(path, Reason.REPEATED_LINK)
            taken, others = self._taken.get(real, ()), self._not_taken.get(real)
            for path in listed.files if others is None or others else ():
                name = os.path.basename(path)
                if name not in taken and (others is None or name in others):
                    left_out.add(path, _reason(path, is_sample, among_samples=bool(others)))
        for path in passed:
            if path not in self._entered and self.real(path) not in self._taken:
                left_out.add(path, Reason.REPEATED_LINK)
        return left_out

    def forget(self) -> None:
        """Clear all listings and the record of used files."""
        for known in (self._listed, self._entered, self._taken, self._not_taken):
            known.clear()
        self.real.cache_clear()

    def __reduce__(self) -> tuple[type["Tree"], tuple[()]]:
        return Tree, ()

    def _walk(
        self,
        starts: list[str],
        without: Collection[Path] = (),
        passed: list[str] | None = None,
        depth: int = MAX_DEPTH + 1,
    ) -> Iterator[tuple[int, str]]:
        """Yield (index of the start, folder) for each folder under each start, sorted by name.

        Links that are not followed are appended to `passed`.
        """
        tops, seen = set(map(self.real, starts)), {self.real(str(path)) for path in without}
        for number, start in enumerate(starts):
            waiting = [(start, 0)]
            while waiting:
                folder, level = waiting.pop()
                if level > MAX_DEPTH:
                    raise UserError(f"{start} is over {MAX_DEPTH} folders deep. Flatten it.")
                real = self.real(folder)
                is_link = level > 0 and self._is_link(folder)
                # Skip a link into one of the starts, because its target is read under its real
                # name.
                if real in seen or (is_link and not tops.isdisjoint(_with_parents(real))):
                    if is_link and passed is not None:
                        passed.append(folder)
                    continue
                seen.add(real)
                yield number, folder
                if level < depth:
                    waiting += [(path, level + 1) for path in reversed(self._list(folder).folders)]

    def _readable(self, folder: Place) -> _Folder:
        self._entered.add(str(folder))
        if (listed := self._list(str(folder))).error:
            raise UserError(
                f"The folder {folder} cannot be listed: {listed.error}. Check its permissions."
            )
        return listed

    def _list(self, folder: str) -> _Folder:
        if folder in self._listed:
            return self._listed[folder]
        listed = self._listed[folder] = _Folder()
        try:
            with os.scandir(folder) as scan:
                for entry in scan:
                    name = entry.name.lower()
                    if (
                        name in _LITTER
                        or name.startswith(_LITTER_STARTS)
                        or name.endswith(_LITTER_ENDS)
                    ):
                        listed.litter.append(entry.path)
                    elif not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                        listed.files.append(entry.path)
                    elif self._leads_up(entry.path):
                        listed.links_up.append(entry.path)
                    else:
                        listed.folders.append(entry.path)
        except OSError as error:
            listed.error = error.strerror
        listed.folders.sort()
        listed.files.sort()
        return listed

    def _is_link(self, folder: str) -> bool:
        """Return True for a link. Unlike `os.path.islink`, this detects Windows junctions too."""
        parent, name = os.path.split(folder)
        return self.real(folder) != os.path.join(self.real(parent), name)

    def _leads_up(self, folder: str) -> bool:
        if not self._is_link(folder):
            return False
        above = (self.real(parent) for parent in _with_parents(os.path.dirname(folder)))
        return any(self.real(folder) in _with_parents(path) for path in above)


def contents(folder: Place) -> tuple[list[str], list[str]]:
    """Return a folder's sorted subfolders and files, without hidden and system files."""
    tree = Tree()
    return [*map(str, tree.subfolders(folder))], tree.files(folder)


def is_table(path: str) -> bool:
    """Return True if the path has the name of a table."""
    return bool(_TABLE.search(path)) and not is_note(os.path.basename(path))


def is_note(name: str) -> bool:
    """Return True for a README, class list or similar file, which may only look like a table."""
    return name.lower() in CLASS_FILES or bool(_NOTES.fullmatch(name))


def _reason(path: str, is_sample: Callable[[str], bool], among_samples: bool) -> Reason:
    if not os.path.exists(path):
        return Reason.BROKEN_LINK
    if is_sample(path):
        return Reason.UNUSED_SAMPLE
    return Reason.UNREAD_TABLE if is_table(path) and not among_samples else Reason.NO_SAMPLE


def _with_parents(path: str) -> list[str]:
    return [path, *map(str, Path(path).parents)]
