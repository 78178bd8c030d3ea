"""Find each split's texts, in tables or in class folders."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.readers.folders import Classes, ClassFolders
from stoker.readers.layout import SEARCH_DEPTH, Form, Locations, files_by_split, files_to_score
from stoker.readers.tables.dialect import DelimitedFile
from stoker.readers.tables.rows import Dialect
from stoker.readers.tables.sniff import read_input, read_splits
from stoker.readers.tables.table import Columns, Table
from stoker.readers.texts.scan import Scan
from stoker.readers.tree import is_table
from stoker.samples.hold_out import split_named

TABLES = Form(
    "table, such as train.csv, train.jsonl or train.parquet",
    is_table,
    lambda path: path.suffix.lower() in (".xlsx", ".lst", ".list"),
)


def class_files_in(folder: Path, locations: Locations) -> list[Table]:
    """Return a table for each class, if the folder has one text file per class.

    Return an empty list if the folder contains anything that looks more like the data.
    """
    keys, tree = locations.sniffer, locations.tree
    if not folder.is_dir() or keys.typed() or keys.delimiter:
        return []
    paths = [Path(path) for path in tree.files(folder) if is_table(path)]
    # The names of shards differ only in a number.
    stems = {re.sub(r"[0-9]+", "", path.stem) for path in paths}
    are_named = all(path.suffix.lower() == ".txt" and not split_named(path.stem) for path in paths)
    if len(paths) < 2 or len(stems) < len(paths) or not are_named:
        return []
    if any(_has_labels(path, keys.encoding) for path in paths):
        return []
    say("file", f"{folder.name}: a file for each class, with a text on each line")
    tree.take(paths)
    lines = Table(folder, "delimited", (), Columns(0, None, 1, None), keys.encoding, Dialect("", 1))
    return [replace(lines, path=p, label=p.stem, usual_labels=(p.stem,)) for p in paths]


def _has_labels(path: Path, encoding: str | None) -> bool:
    file = DelimitedFile(path, encoding, '"')
    try:
        reading = file.of_texts("labels", (), ())
    except UserError:
        # No delimiter splits the lines into a text and a label.
        return False
    if reading.dialect.delimiter != " ":
        return reading.even > 0.9
    # Sentences often start with the same word. Unlike a label, that word also occurs later in the
    # lines.
    firsts = {row.cells[0].lower() for row in reading.rows}
    others = {word for row in reading.rows for word in row.cells[1].lower().split()}
    return 2 * len(firsts & others) < len(firsts)


def scan_splits(locations: Locations) -> dict[str, Scan]:
    """Find and scan the texts of each split."""
    locations.dataset_name()
    folders = ClassFolders(locations, _is_text, "texts")
    in_folders: dict[str, Path | Classes] = {
        split: path
        for split, path in locations.named.items()
        if _has_class_folders(locations, path)
    }
    root = locations.root
    if root and "train" not in locations.named and _has_class_folders(locations, root):
        places = folders.splits()
        in_folders |= {s: place for s, place in places.items() if s not in locations.named}
    held = [
        path for split, path in in_folders.items() if split != "train" and isinstance(path, Path)
    ]
    scans = {
        split: Scan(
            _folder_tables(folders, place, split, held if split == "train" else ()), locations.cache
        )
        for split, place in in_folders.items()
    }
    scans |= {
        split: Scan(tables, locations.cache)
        for split, tables in _class_files(locations).items()
        if split not in scans
    }
    named = {split: path for split, path in locations.named.items() if split not in scans}
    sniffer = locations.sniffer
    if "train" in scans:
        sniffer = replace(sniffer, labels=scans["train"].label_names())
        files = {
            split: files_to_score(path, TABLES, locations.tree, f"data.{split}")
            for split, path in named.items()
        }
        locations.tree.take(path for paths in files.values() for path in paths)
    else:
        files = files_by_split(replace(locations, named=named), TABLES)
        files = {split: paths for split, paths in files.items() if split not in scans}
    scans |= read_splits(
        files, sniffer, lambda tables, _: Scan(tables, locations.cache), list(scans)
    )
    first = scans["train"].tables[0]
    for table in (table for scan in scans.values() for table in scan.tables):
        if (table.columns.pair is None) != (first.columns.pair is None):
            raise UserError(
                f"Only one of {first.path} and {table.path} holds pairs of texts. "
                "Name the columns with data.text_column and data.pair_column."
            )
    return {"train": scans["train"], **scans}


def scan_new(locations: Locations) -> Scan:
    """Scan the texts at `locations.root`, as input for a trained model."""
    path, sniffer = locations.root, locations.sniffer
    assert path
    if _has_class_folders(locations, path):
        folders = ClassFolders(locations, _is_text, "texts")
        place = folders.to_score(path, sniffer.labels) if sniffer.needs == "maybe" else [("", path)]
        return Scan(_folder_tables(folders, place, "test", ()), locations.cache)
    if sniffer.needs == "maybe":
        found = _class_files(replace(locations, named={}))
        if tables := found.get("test") or (found.get("train") if len(found) == 1 else None):
            return Scan(tables, locations.cache)
    files = files_to_score(path, TABLES, locations.tree)
    locations.tree.take(files)
    return read_input(files, sniffer, lambda tables, _: Scan(tables, locations.cache))


def _class_files(locations: Locations) -> dict[str, list[Table]]:
    """Return the splits that are folders with one file of plain lines per class."""
    root, places = locations.root, dict(locations.named)
    if root and root.is_dir():
        folders = locations.tree.subfolders(root)
        inside = {split_named(path.name, exactly=True): path for path in folders}
        places = (
            {s: p for s, p in inside.items() if s} if "train" in inside else {"train": root}
        ) | places
    found = {split: class_files_in(place, locations) for split, place in places.items()}
    return {split: tables for split, tables in found.items() if tables}


def _has_class_folders(locations: Locations, folder: Path) -> bool:
    """Return True if the folder has class folders of `.txt` files, and no likelier table."""
    if not folder.is_dir():
        return False
    files = [
        Path(path) for path in locations.tree.files_under(folder, SEARCH_DEPTH) if is_table(path)
    ]
    nested = [
        p
        for p in files
        if _is_text(p.name) and p.parent != folder and not split_named(p.parent.name, exactly=True)
    ]
    others = set(files) - set(nested)
    if any(split_named(path.name) == "train" for path in others):
        return False
    is_many = len(nested) > 3 * len(others) and len({path.parent for path in nested}) > 1
    return is_many and sum(bool(split_named(path.stem)) for path in nested) < 0.3 * len(nested)


def _folder_tables(
    folders: ClassFolders, place: Path | Classes, split: str, without: Collection[Path]
) -> list[Table]:
    where = place if isinstance(place, Path) else place[0][1].parent
    classes = folders.classes_in(place, (), without) if isinstance(place, Path) else place
    say("file", f"{where.name}: a text in each .txt file")
    return [
        Table(
            where / (name or "*"),
            "folder",
            (),
            Columns(0, None, 1 if name else None, None),
            folders.locations.sniffer.encoding,
            files=tuple(files),
            label=name,
            usual_labels=(name,),
            every_row=folders.locations.sniffer.needs == "nothing",
        )
        for name, files in folders.take(where, classes, split, without)
        if files
    ]


def _is_text(path: str) -> bool:
    return path.lower().endswith(".txt")
