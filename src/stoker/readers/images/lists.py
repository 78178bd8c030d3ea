"""Read images that a table lists: by path, by id, or as bytes in Parquet."""

import functools
import os
import re
import unicodedata
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker.cache.cache import Key
from stoker.cache.stamps import stamp
from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.core.hashing import hash_of
from stoker.images.decode import SUFFIXES, suffix_of
from stoker.images.sources import Encoded, Files, Source
from stoker.readers.images.listing import Listing
from stoker.readers.labelling import feature_cells
from stoker.readers.layout import SEARCH_DEPTH, Form, Locations
from stoker.readers.tables.columnar import columnar_rows
from stoker.readers.tables.sniff import ImageNames, Sniffer
from stoker.readers.tables.table import Reader, Table, class_names_in
from stoker.readers.tree import is_table
from stoker.samples.hold_out import split_named
from stoker.samples.info import NO_ROWS, Reason, Record

_SUFFIX = rf"(?i:{'|'.join(map(re.escape, sorted(SUFFIXES)))})"
_HOLDS_IMAGES = re.compile("image|img|photo|picture|jpe?g", re.IGNORECASE)
_HOLDS_LISTS = re.compile(r"annotations?|meta(data)?|labels?|lists?|splits?|imagesets|csvs?", re.I)


def _rank(path: Path) -> int:
    # Hugging Face and Roboflow give their lists these names.
    if path.stem.lower() in ("metadata", "_classes"):
        return 0
    return 1 if path.suffix.lower() in (".txt", ".csv", ".tsv", ".lst", ".list") else 2


LISTS = Form("list of images", is_table, _rank)


class Lists:
    """A reader that matches the records of tables to images."""

    def __init__(self, locations: Locations) -> None:
        self.locations, self.tree = locations, locations.tree
        # The class names that a Parquet file stores for its numbered labels.
        self.class_names: dict[str, str] = {}
        # The training classes, if the labels come from the folders in the paths.
        self._folder_classes: set[str] = set()
        self._indexes: dict[Path, _Index] = {}

    def sniffer(self, first: Path, **known: object) -> Sniffer:
        """Return a `Sniffer` for the tables that are in the same place as `first`."""
        names = ImageNames(_SUFFIX, lambda cell: any(self._index(first).matches(cell)))
        return replace(self.locations.sniffer, images=names, **known)  # type: ignore[arg-type]

    def read(self, tables: list[Table], split: str) -> Listing:
        """Read one split from the tables that list its images."""
        more = f" and {len(tables) - 1:,} more files" if tables[1:] else ""
        listing = Listing(f"{tables[0].path}{more}", Files([]), [], is_list=True)
        labels: list[str] = []
        paths: list[str] = []
        groups: list[str] = []
        folds: list[str] = []
        features: list[tuple[str, ...]] = []
        rows, start = array("q"), 0
        for table in tables:
            records = list(Reader(table).records)
            found = (
                [""] * len(records)
                if table.holds == "images"
                else self._paths(table, records, split)
            )
            records = self._labelled(table, records, split)
            for record, path in zip(records, found, strict=True):
                problem = record.problem
                if path is None and record.text.startswith("#") and problem not in NO_ROWS:
                    problem = Reason.COMMENT
                elif path is None and not problem:
                    problem = f"there is no file {record.text!r}"
                if problem:
                    listing.left_out.add_row(table.where(record.line), problem)
                else:
                    labels.append(record.label)
                    groups.append(record.group)
                    folds.append(record.fold)
                    features.append(record.features)
                    paths.append(path or "")
                    rows.append(start + record.line - 1)
                if table.every_row and problem not in NO_ROWS:
                    listing.input_rows.append((table, record._replace(problem=problem)))
            start += records[-1].line if records and table.holds == "images" else 0

        first = tables[0]
        if first.holds == "images":
            listing.source, listing.rows = self._stored(tables), np.array(rows, np.int64)
        else:
            listing.source, listing.paths = Files(paths), paths
            self.tree.take(paths if any(map(Path.is_dir, self.locations.given())) else ())
        has_labels = first.columns.label is not None or any(labels)
        listing.labels = labels if has_labels else None
        listing.label_columns = first.label_columns()
        listing.features = feature_cells(first.feature_columns(), features)
        if first.columns.group is not None:
            listing.groups, listing.group_column = groups, first.column_key(first.columns.group)
        if first.columns.fold is not None:
            listing.folds, listing.fold_column = folds, first.column_key(first.columns.fold)
        if split == "train":
            self.class_names = class_names_in(tables)
        return listing

    def _labelled(self, table: Table, records: list[Record], split: str) -> list[Record]:
        """Label each record by its image's folder, if the list has no labels, as in Food-101."""
        if table.columns.label is not None or table.every_row:
            return records
        folders = [os.path.basename(os.path.dirname(r.text.replace("\\", "/"))) for r in records]
        named = {name for name, record in zip(folders, records, strict=True) if not record.problem}
        if split == "train" and len(named) > 1 and "" not in named:
            self._folder_classes = named
            say("", f"{table.path.name} has no labels, so each image's folder is its class")
        if named.isdisjoint(self._folder_classes):
            return records
        return [record._replace(label=name) for record, name in zip(records, folders, strict=True)]

    def _paths(self, table: Table, records: list[Record], split: str) -> list[str | None]:
        """Return each record's image file, or None where the file is missing.

        Paths are taken relative to the candidate folder in which most of them exist.
        """
        some = records[:: max(1, len(records) // 50)]
        probes = [record for record in some if record.text and record.problem not in NO_ROWS]
        if not (probes := probes or [r for r in records if r.text and not r.problem][:50]):
            return [None] * len(records)
        path, root, home = table.path, self.locations.root, table.path.parent
        likely = [home, *([root] if root and root.is_dir() else [])]
        likely += [home / path.stem, home / "images", home / f"{path.stem}_images"]
        likely = [*filter(None, [self.locations.image_dir])] or [*likely, home.parent, Path.cwd()]
        hits = {folder: sum(bool(_locate(folder, r.text)) for r in probes) for folder in likely}
        if hits[folder := max(hits, key=hits.__getitem__)]:
            found, starts = self._in_folder(folder, records), [str(folder)]
        else:
            found, starts = self._index(path).search([record.text for record in records], split)
        if not starts:
            raise UserError(
                f"The images that {path} lists are not in {likely[0]}: line {probes[0].line} names "
                f"{probes[0].text}. Set data.image_dir to the folder that these paths are relative "
                "to."
            )
        if starts != [str(home)]:
            more = f" and {len(starts) - 1:,} more folders" if starts[1:] else ""
            say("", f"the images of {path.name} are in {starts[0]}{more}")
        return found

    def _in_folder(self, start: Path, records: list[Record]) -> list[str | None]:
        """Find each record's file under `start`.

        Listing each folder once is faster than checking each file.
        """

        @functools.cache
        def listed(inner: str) -> tuple[str, list[str]]:
            folder = os.path.normpath(os.path.join(start, inner))
            return os.path.join(folder, ""), list(self.tree.files_under(folder, 0))

        def locate(text: str) -> str | None:
            inner, slash, name = text.rpartition("/")
            folder, files = listed(inner + slash)
            at = bisect_left(files, path := folder + name)
            return files[at] if at < len(files) and files[at] == path else _locate(start, text)

        return [locate(record.text) for record in records]

    def _index(self, table: Path) -> "_Index":
        root, home = self.locations.root, table.parent
        top = home.parent if _HOLDS_LISTS.fullmatch(home.name) else home
        top = self.locations.image_dir or (root if root and root in table.parents else top)
        return self._indexes.setdefault(top, _Index(self.locations, top))

    def _stored(self, tables: list[Table]) -> Source:
        """Copy the images that Parquet files store into the cache, and return them as a source.

        Parquet is read a row group at a time, so single images cannot be read from it directly.
        """

        def images() -> Iterator[np.ndarray]:
            for table in tables:
                for row in columnar_rows(table.path, [table.names[table.columns.text]]):
                    yield np.frombuffer(self._contents(row.cells[0], table), np.uint8)

        paths, locations = [table.path for table in tables], self.locations
        identity = hash_of(stamp(paths), tables[0].columns.text, locations.image_dir)
        key, size = Key("shards", paths[0], identity), sum(path.stat().st_size for path in paths)
        return Encoded(locations.cache.open_small(key, images, size), paths, identity)

    def _contents(self, cell: Any, table: Table) -> bytes:
        """Return an image's bytes. Hugging Face may store only a path for some of the images."""
        if not isinstance(cell, dict):
            return cell or b""
        if cell["bytes"] or not cell["path"]:
            return cell["bytes"] or b""
        starts = filter(None, (self.locations.image_dir, table.path.parent, self.locations.root))
        if path := next(filter(None, (_locate(start, cell["path"]) for start in starts)), None):
            return Path(path).read_bytes()
        return b""


class _Index:
    """The images in the folders beside a table, by their names without the suffix."""

    def __init__(self, locations: Locations, top: Path) -> None:
        self.locations, self.top = locations, top

    @functools.cached_property
    def by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in self.locations.tree.files_under(self.top, SEARCH_DEPTH):
            stem, suffix = os.path.splitext(os.path.basename(path))
            if suffix.lower() in SUFFIXES:
                found[unicodedata.normalize("NFC", stem)].append(path)
        return dict(found)

    def matches(self, cell: str) -> Iterator[tuple[str, str]]:
        """Yield (base folder, path) for each image that a cell could refer to."""
        listed = unicodedata.normalize("NFC", cell.replace("\\", "/")).removeprefix("./")
        has_suffix = suffix_of(listed) in SUFFIXES
        name = listed.rpartition("/")[2]
        for path in self.by_stem.get(os.path.splitext(name)[0] if has_suffix else name, ()):
            candidate = unicodedata.normalize(
                "NFC", path if has_suffix else os.path.splitext(path)[0]
            )
            if candidate.replace(os.sep, "/").endswith(f"/{listed}"):
                yield (
                    str(Path(path).parents[listed.count("/")])
                    if "/" in listed
                    else os.path.dirname(path),
                    path,
                )

    def search(self, cells: list[str], split: str) -> tuple[list[str | None], list[str]]:
        """Return each cell's image, and the folders that contain the images.

        Folders with no file name in common are parts of one dataset. Folders that share names, such
        as images and masks, are alternatives, and only the best is used.
        """
        by_folder: dict[str, dict[str, str]] = defaultdict(dict)
        for cell in dict.fromkeys(cells):
            for folder, path in self.matches(cell):
                if (other := by_folder[folder].setdefault(cell, path)) != path:
                    raise UserError(f"{cell} could be {other} or {path}. List it with its suffix.")
        most = max(map(len, by_folder.values()), default=0)

        def merit(folder: str) -> tuple[int, bool, bool, int]:
            inside = os.path.relpath(folder, self.top)
            named, count = Counter(map(split_named, Path(inside).parts)), len(by_folder[folder])
            of_split = 1 if named[split] else -any(named.keys() - {None})
            return of_split, 2 * count > most, bool(_HOLDS_IMAGES.search(inside)), count

        found: dict[str, str] = {}
        taken, merits = [], set()
        for folder in sorted(by_folder, key=merit, reverse=True):
            located = by_folder[folder]
            if not (common := [cell for cell in located if cell in found]):
                found |= located
                taken.append(folder)
                merits.add(merit(folder))
            elif (
                merit(folder) in merits
                and len({os.path.getsize(p[common[0]]) for p in (located, found)}) > 1
            ):
                raise UserError(
                    f"{common[0]} could be {found[common[0]]} or {located[common[0]]}. Name the "
                    "folder that holds the images with data.image_dir=PATH."
                )
        return [found.get(cell) for cell in cells], taken


def _locate(folder: Path, listed: str) -> str | None:
    """Return the file that a listed path refers to, even if written on Windows or macOS."""
    portable = listed.replace("\\", "/")
    respelled = (unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))
    for spelling in (listed, *respelled):
        if os.path.isfile(path := os.path.join(folder, spelling)):
            return os.path.normpath(path)
    return None
