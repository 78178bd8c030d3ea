"""A file of plain lines for each class, such as `pos.txt` beside `neg.txt`."""

import re
from dataclasses import replace
from pathlib import Path

from stoker.console import say
from stoker.errors import UserError
from stoker.readers.layout import Locations
from stoker.readers.tree import is_table
from stoker.samples.splitter import split_named
from stoker.tables.delimiter import DelimitedFile
from stoker.tables.rows import Dialect
from stoker.tables.table import Columns, Table


def class_files_in(folder: Path, locations: Locations) -> list[Table]:
    """A table for each class. It is empty if the folder holds anything that is more like data."""
    keys, tree = locations.sniffer, locations.tree
    if not folder.is_dir() or keys.typed() or keys.delimiter:
        return []
    paths = [Path(path) for path in tree.files(folder) if is_table(path)]
    stems = {re.sub(r"[0-9]+", "", path.stem) for path in paths}  # Shards differ only in a number.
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
    except UserError:  # Nothing divides its lines into a text and a label.
        return False
    if reading.dialect.delimiter != " ":
        return reading.even > 0.9
    # Sentences often start alike, but unlike a label, their first word comes elsewhere too.
    firsts = {row.cells[0].lower() for row in reading.rows}
    others = {word for row in reading.rows for word in row.cells[1].lower().split()}
    return 2 * len(firsts & others) < len(firsts)
