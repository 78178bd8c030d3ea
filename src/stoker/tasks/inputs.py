"""Read what a checkpoint is to score or label, in the way that its own data was read."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from omegaconf import DictConfig

from stoker.arrays.find import arrays_to_score
from stoker.arrays.targets import read_targets
from stoker.config.plain import from_plain
from stoker.console import say
from stoker.datamodules import unseen
from stoker.errors import UserError
from stoker.images.decode import is_image
from stoker.images.folders import images_under, read_alone
from stoker.images.listfile import ListFormat
from stoker.images.lists import read_list
from stoker.images.pixels import Pixels
from stoker.images.sources import Files, Listing
from stoker.labels import NO_LABEL, label_numbers, one_spelling
from stoker.loading.cache import build_in_memory
from stoker.loading.host import detect_host
from stoker.paths import data_path
from stoker.tasks.parts import build
from stoker.tasks.stored import StoredRun
from stoker.text.files import files_to_score
from stoker.text.scan import PIECE_RECORDS, Scan
from stoker.text.sniff import Sniffer
from stoker.text.table import Columns, Record, Table
from stoker.training.trainer import device_type


def read_input(stored: StoredRun, cfg: DictConfig, place: str, labelled: bool) -> unseen.UnseenData:
    """A file, folder or table."""
    readers = {"images": _image_files, "text": _text_files}
    samples = readers.get(stored.kind, _array_files)(stored, cfg, place, labelled)
    return _served(stored, cfg, Path(place).name or place, samples)


def given_input(stored: StoredRun, cfg: DictConfig, items: Any) -> unseen.UnseenData:
    """Paths, texts or an array, from Python."""
    if isinstance(items, str | os.PathLike):
        items = [items]
    if stored.kind == "images":
        files = Files([str(data_path("input", os.fspath(item))) for item in items])
        samples = _images(stored, cfg, Listing("the input", files, None), skip=False)
    elif stored.kind == "text":
        samples = _texts(stored, list(items))
    else:
        samples = _arrays(stored, SimpleNamespace(values=np.asarray(items)), None)
    return _served(stored, cfg, "the input", samples)


def _served(
    stored: StoredRun, cfg: DictConfig, name: str, samples: unseen.Samples
) -> unseen.UnseenData:
    host = detect_host(device_type(cfg.trainer.accelerator))
    return unseen.UnseenData(
        name, samples, stored.classes, stored.inputs(), build(cfg, "loader"), host
    )


def _image_files(stored: StoredRun, cfg: DictConfig, place: str, labelled: bool) -> unseen.Samples:
    path, data = data_path("input", place), cfg.data
    if path.is_dir() and labelled:
        listing = read_alone(path, stored.classes)
    elif path.is_dir() or is_image(str(path)):
        listing = Listing(
            str(path), Files(images_under(path) if path.is_dir() else [str(path)]), None
        )
    else:
        folder = data.get("image_dir") and data_path("data.image_dir", data.image_dir)
        listing = read_list(
            path, ListFormat(data.get("encoding"), data.get("label_column")), folder, labelled
        )
    if labelled and listing.labels is None:
        raise _no_labels(place)
    return _images(stored, cfg, listing, skip=data.on_error == "skip")


def _images(stored: StoredRun, cfg: DictConfig, listing: Listing, skip: bool) -> unseen.Samples:
    transform = build(from_plain({"val": stored.node("augment", "val")}), "val")
    pixels = Pixels(listing.source, stored.preprocessing["store_size"], cfg.data.max_megapixels)
    return unseen.image_samples(listing, pixels, transform, stored.classes, skip)


def _text_files(stored: StoredRun, cfg: DictConfig, place: str, labelled: bool) -> unseen.Samples:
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
            raise _no_labels(place)
        _check_pairs(stored, table.columns.pair is not None, str(table.path))
        if not labelled:
            table = replace(table, columns=table.columns._replace(label=None, split=None))
        tables.append(table if table.columns.split is None else replace(table, only="test"))
    say("file", tables[0].describe())
    scan = Scan(tables, lambda name, arrays, size, notes: build_in_memory(arrays(), notes))
    unseen.report_faults(scan.faults, scan.fault_count, skip=cfg.data.on_error == "skip")
    strange = [name for name in scan.names if one_spelling(name) not in numbers]
    label_numbers(strange, stored.classes, "test", scan.where)  # It refuses them by name.
    labels = np.array([numbers[one_spelling(name)] for name in scan.names], np.int64)
    samples = unseen.text_samples(
        scan.pieces.read,
        len(scan.pieces),
        labels[scan.entry.values],
        stored.tokenizer(),
        lambda row: scan.pieces.record(row).shown(),
    )
    return replace(samples, faults=scan.faults)


def _texts(stored: StoredRun, items: Sequence[Any]) -> unseen.Samples:
    records = []
    for number, item in enumerate(items):
        parts = list(item) if isinstance(item, list | tuple) else [item]
        if not 0 < len(parts) <= 2 or not all(isinstance(p, str) and p.strip() for p in parts):
            raise UserError(f"Input {number} is {item!r:.60}. Give a text, or a pair of texts.")
        _check_pairs(stored, len(parts) == 2, f"Input {number}")
        text, pair, *_ = [*(part.strip() for part in parts), None]
        records.append(Record(number, str(text), pair, ""))
    return unseen.text_samples(
        lambda chunk: records[chunk * PIECE_RECORDS : (chunk + 1) * PIECE_RECORDS],
        -(-len(records) // PIECE_RECORDS),
        np.full(len(records), NO_LABEL),
        stored.tokenizer(),
        lambda row: records[row].shown(),
    )


def _check_pairs(stored: StoredRun, is_pair: bool, where: str) -> None:
    if is_pair != (Columns(*stored.preprocessing["columns"]).pair is not None):
        trained, given = ("single texts", "a pair") if is_pair else ("pairs", "a single text")
        raise UserError(
            f"{where} gives {given}, and this model was trained on {trained}. "
            "In a table, name the columns with data.text_column and data.pair_column."
        )


def _array_files(stored: StoredRun, cfg: DictConfig, place: str, labelled: bool) -> unseen.Samples:
    keys = cfg.data.get("samples_key"), cfg.data.get("targets_key")
    samples, targets = arrays_to_score(data_path("input", place), *keys)
    if not labelled:
        return _arrays(stored, samples, None)
    if targets is None or len(targets.values) != len(samples.values):
        raise _no_labels(place)
    kind: Any = "classes" if stored.classes else "values"
    return _arrays(
        stored, samples, read_targets({"test": targets}, kind, stored.classes)[1]["test"]
    )


def _arrays(stored: StoredRun, array: Any, targets: np.ndarray | None) -> unseen.Samples:
    expected, shape = stored.facts().get("input_shape"), None
    if array.values.ndim and len(array.values) and array.values.dtype.kind in "biuf":
        samples = unseen.array_samples(array, targets)
        batch = samples.fetcher(np.arange(1), 0)
        shape = list(batch["image" if "image" in batch else "input"].shape[1:])
    if shape is None or shape != expected:
        raise UserError(
            f"This model takes an array of samples of the shape {expected}, and the input is "
            f"{array.values.dtype} {array.values.shape}. Its first axis must count the samples."
        )
    return samples


def _no_labels(place: str) -> UserError:
    return UserError(f"{place} does not give each sample a label to score. Try task=predict.")
