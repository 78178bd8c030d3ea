"""Read texts for a trained model, with the columns and labels that it was trained on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker.console import say
from stoker.errors import UserError
from stoker.labels import label_numbers, one_spelling
from stoker.loading.data import Trained, no_labels
from stoker.text.files import files_to_score
from stoker.text.scan import Scan
from stoker.text.sniff import Sniffer
from stoker.text.table import Columns, Record, Table


def tables_in(place: str, sniffer: Sniffer, trained: Trained, labelled: bool) -> list[Table]:
    """The tables at `place`. With no column named, one that looks like training's is read alike."""
    known = trained.preprocessing
    sniffer = replace(sniffer, labels=_class_numbers(trained).keys() - {""})
    if sniffer.text_column is sniffer.pair_column is sniffer.label_column is None:
        names, columns = tuple(known["column_names"]), Columns(*known["columns"])
        sniffer = replace(sniffer, like=Table(Path(), "delimited", names, columns))
    tables = []
    for table in map(sniffer.table, files_to_score(place)):
        if labelled and table.columns.label is None:
            raise no_labels(place)
        _check_pairs(trained, table.columns.pair is not None, str(table.path))
        if not labelled:
            table = replace(table, columns=table.columns._replace(label=None, split=None))
        tables.append(table if table.columns.split is None else replace(table, only="test"))
    say("file", tables[0].describe())
    return tables


def labels_in(scan: Scan, trained: Trained) -> np.ndarray:
    """The class number of each row."""
    numbers = _class_numbers(trained)
    strange = [name for name in scan.names if one_spelling(name) not in numbers]
    label_numbers(strange, trained.classes, "test", scan.where)  # It refuses them by name.
    labels = np.array([numbers[one_spelling(name)] for name in scan.names], np.int64)
    return labels[scan.entry.values]


def records_of(items: Any, trained: Trained) -> list[Record]:
    """Texts, or pairs of texts, that were given in Python."""
    records = []
    for number, item in enumerate(items):
        parts = list(item) if isinstance(item, list | tuple) else [item]
        if not 0 < len(parts) <= 2 or not all(isinstance(p, str) and p.strip() for p in parts):
            raise UserError(f"Input {number} is {item!r:.60}. Give a text, or a pair of texts.")
        _check_pairs(trained, len(parts) == 2, f"Input {number}")
        pair = parts[1].strip() if len(parts) == 2 else None
        records.append(Record(number, parts[0].strip(), pair, ""))
    return records


def _class_numbers(trained: Trained) -> dict[str, int]:
    """A label may be written as it was in training, or as the name that a class file gave it."""
    by_name = {name: number for number, name in enumerate(trained.classes)}
    return by_name | trained.preprocessing["label_numbers"]


def _check_pairs(trained: Trained, is_pair: bool, where: str) -> None:
    if is_pair != (Columns(*trained.preprocessing["columns"]).pair is not None):
        expected, given = ("single texts", "a pair") if is_pair else ("pairs", "a single text")
        raise UserError(
            f"{where} gives {given}, and this model was trained on {expected}. "
            "In a table, name the columns with data.text_column and data.pair_column."
        )
