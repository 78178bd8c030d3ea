"""Texts for a trained model: a table, plain lines or a list."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig

from stoker.console import say
from stoker.datamodules.base import report_faults
from stoker.datamodules.unseen import Samples
from stoker.errors import UserError
from stoker.labels import NO_LABEL, label_numbers, one_spelling
from stoker.loading.cache import build_in_memory
from stoker.loading.host import usable_cores
from stoker.loading.parallel import in_parallel
from stoker.models.transformer import stored_tokenizer
from stoker.tasks.inputs import no_labels
from stoker.tasks.stored import StoredRun
from stoker.text.collate import PadCollate
from stoker.text.files import files_to_score
from stoker.text.scan import PIECE_RECORDS, Scan
from stoker.text.sniff import Sniffer
from stoker.text.table import Columns, Record, Table
from stoker.text.tokenizer import TextInputs, Tokenizer
from stoker.text.tokens import TextFetcher


def tokenizer(stored: StoredRun) -> Tokenizer:
    return stored_tokenizer(stored.preprocessing["tokenizer"])


def expected(stored: StoredRun) -> TextInputs:
    own = stored.tokenizer()
    return TextInputs(lambda _, limit: replace(own, max_length=limit or own.max_length))


def from_files(stored: StoredRun, cfg: DictConfig, place: str, labelled: bool) -> Samples:
    known = stored.preprocessing
    # A label may be written as it was in training, or as the name that a class file gave it.
    numbers = {name: at for at, name in enumerate(stored.classes)} | known["label_numbers"]
    keys = ("text_column", "pair_column", "label_column", "header", "delimiter", "encoding")
    sniffer = Sniffer(**{key: cfg.data[key] for key in keys}, labels=numbers.keys() - {""})
    if all(cfg.data[key] is None for key in keys[:3]):
        names, columns = tuple(known["column_names"]), Columns(*known["columns"])
        sniffer = replace(sniffer, like=Table(Path(), "delimited", names, columns))
    tables = []
    for table in map(sniffer.table, files_to_score(place)):
        if labelled and table.columns.label is None:
            raise no_labels(place)
        _check_pairs(stored, table.columns.pair is not None, str(table.path))
        if not labelled:
            table = replace(table, columns=table.columns._replace(label=None, split=None))
        tables.append(table if table.columns.split is None else replace(table, only="test"))
    say("file", tables[0].describe())
    scan = Scan(tables, lambda name, arrays, size, notes: build_in_memory(arrays(), notes))
    report_faults(scan.faults, cfg.data.on_error == "skip", scan.fault_count)
    strange = [name for name in scan.names if one_spelling(name) not in numbers]
    label_numbers(strange, stored.classes, "test", scan.where)  # It refuses them by name.
    labels = np.array([numbers[one_spelling(name)] for name in scan.names], np.int64)
    samples = _samples(
        stored,
        scan.pieces.read,
        len(scan.pieces),
        labels[scan.entry.values],
        lambda row: scan.pieces.record(row).shown(),
    )
    return replace(samples, faults=scan.faults)


def from_python(stored: StoredRun, cfg: DictConfig, items: Any) -> Samples:
    records = []
    for number, item in enumerate(items):
        parts = list(item) if isinstance(item, list | tuple) else [item]
        if not 0 < len(parts) <= 2 or not all(isinstance(p, str) and p.strip() for p in parts):
            raise UserError(f"Input {number} is {item!r:.60}. Give a text, or a pair of texts.")
        _check_pairs(stored, len(parts) == 2, f"Input {number}")
        text, pair, *_ = [*(part.strip() for part in parts), None]
        records.append(Record(number, str(text), pair, ""))
    return _samples(
        stored,
        lambda piece: records[piece * PIECE_RECORDS : (piece + 1) * PIECE_RECORDS],
        -(-len(records) // PIECE_RECORDS),
        np.full(len(records), NO_LABEL),
        lambda row: records[row].shown(),
    )


def _samples(
    stored: StoredRun,
    read_piece: Callable[[int], Sequence[Record]],
    pieces: int,
    labels: np.ndarray,
    name_of: Callable[[int], str],
) -> Samples:
    own = stored.tokenizer()
    encoded = in_parallel(
        lambda piece: own.encode(read_piece(piece))[0],
        pieces,
        threads=usable_cores(),
        chunk=1,
        label="tokenising",
    )
    tokens = build_in_memory((row for rows in encoded for row in rows), {})
    collate, lengths = PadCollate(own.pad_id, own.pad_side), tokens.shapes[:, 0]
    fetcher = TextFetcher(tokens, np.arange(len(labels)), labels, lengths, collate, own.has_types)
    return Samples(fetcher, labels, name_of, lengths=lengths)


def _check_pairs(stored: StoredRun, is_pair: bool, where: str) -> None:
    if is_pair != (Columns(*stored.preprocessing["columns"]).pair is not None):
        trained, given = ("single texts", "a pair") if is_pair else ("pairs", "a single text")
        raise UserError(
            f"{where} gives {given}, and this model was trained on {trained}. "
            "In a table, name the columns with data.text_column and data.pair_column."
        )
