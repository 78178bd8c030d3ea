"""Read texts: scan their tables once, and return each split's `Samples`, not yet tokenised."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stoker.core.console import log
from stoker.core.errors import UserError
from stoker.core.paths import data_path, write_text
from stoker.loading.context import Context, NewInput
from stoker.readers.folders import named_classes
from stoker.readers.manifest import Manifest, no_labels
from stoker.readers.options import TableOptions
from stoker.readers.splits import InputRow, Splits
from stoker.readers.tables.columns import Choice
from stoker.readers.tables.table import Columns, Reader, Table, class_names_in
from stoker.readers.texts.find import scan_new, scan_splits
from stoker.readers.texts.scan import Scan, changed, digests_of
from stoker.readers.tree import CLASS_FILES
from stoker.samples.info import NO_ROWS
from stoker.samples.samples import Samples
from stoker.text.field import Text, check_pairs

NOTE = (
    "This run uses a generated sample of help-desk requests, NOT real data. "
    "For your own, pass data.root=FILE."
)
_THINGS = {
    "account": ["password", "login", "profile", "user name", "email address"],
    "billing": ["invoice", "payment", "refund", "card", "subscription"],
    "delivery": ["parcel", "order", "courier", "tracking number", "shipment"],
    "hardware": ["screen", "battery", "keyboard", "charger", "printer"],
    "network": ["router", "connection", "signal", "modem", "wifi"],
    "software": ["app", "update", "installer", "browser", "plugin"],
}
_OPENINGS = ["", "Hello. ", "Sorry to bother you again, but ", "Quick question: ", "Please help! "]
# Some requests mention a second topic, so that spotting a keyword is not enough.
_REQUESTS = [
    "there is a problem with my {0}",
    "who can I ask about the {0}?",
    "something is wrong with the {0}, and it has been for days",
    "the {1} is fine now, but I still need help with my {0}",
    "I am writing about my {0}, not about the {1}",
]


def write_sample(folder: Path) -> None:
    """Write a training and a test table into an empty folder."""
    rng = np.random.default_rng(0)
    for split, count in {"train": 1500, "test": 300}.items():
        lines = "".join(_line(rng) for _ in range(count))
        write_text(folder / f"{split}.csv", "text,label\n" + lines)


def _line(rng: np.random.Generator) -> str:
    topics = rng.choice(list(_THINGS), 2, replace=False)
    request = rng.choice(_REQUESTS).format(*(rng.choice(_THINGS[topic]) for topic in topics))
    return f'"{rng.choice(_OPENINGS)}{request}",{topics[0]}\n'


@dataclass(kw_only=True)
class TextOptions(TableOptions):
    """The `data.*` keys that say where texts are, and how to read them.

    The keys in `conf/data/_splits.yaml` and `conf/data/_table.yaml`, such as `root` and
    `label_column`, are accepted too, as are `cache` and `cache_dir`. The hold-out keys, such as
    `val_share`, are arguments of `hold_out` instead.

    Args:
        text_column: The name or index of the column of texts. By default, it is detected.
        pair_column: The column of the second text, for pairs of texts.
        class_file: A file with one class name per line. "auto" looks for `classes.txt` and similar
            names, and None uses no file.

    Example:
        >>> options = TextOptions(root="reviews.csv", text_column="body", label_column="stars")
    """

    text_column: Choice = None
    pair_column: Choice = None
    class_file: str | None = "auto"


def read_texts(options: TextOptions, context: Context) -> Splits:
    """Read labelled texts from tables or class folders, without tokenising them.

    Args:
        options: Where the texts are, and how to read them. If no path is given, a small generated
            dataset is used.
        context: The run's context. If it has new input for a trained model, that input is returned
            as the `test` split.

    Returns:
        The splits, each with the fields `text` and `label`.

    Example:
        >>> splits = read_texts(TextOptions(root="reviews.csv"), Context())
    """
    return list_texts(options, context, limit=None)[0]


def list_texts(
    options: TextOptions, context: Context, limit: int | None
) -> tuple[Splits, Manifest, dict[str, Scan]]:
    """Read texts like `read_texts`, and also return the manifest and the scans.

    With a `limit`, only that many rows at the start of each split are listed.
    """
    manifest, new = Manifest(options, context), context.new_input
    if is_sample := not manifest.locations.given() and not new:
        log.warning(NOTE)
        root = manifest.cache.generated(write_sample)
        manifest.locations = replace(manifest.locations, root=root)
    locations = manifest.locations
    if new:
        scans = {"test": _scan_new(manifest, new)} if new.place else {}
        name = Path(new.place or "").name or str(new.place)
    else:
        scans = scan_splits(locations)
        name = "generated_requests" if is_sample else locations.dataset_name()
    _list(scans, manifest, options, limit)

    samples = {}
    for split, part in manifest.parts.items():
        text = Text(scans[split], tokenizer=None)
        listed = text if len(text) == len(part.codes) else text.only(np.arange(len(part.codes)))
        samples[split] = manifest.split_samples(split, {"text": listed})
    if new and new.place is None:
        has_pairs = Columns(*new.model.preprocessing["columns"]).pair is not None
        samples["test"] = Samples(text=Text([], None, [] if has_pairs else None))
    if new:
        preprocessing = dict(new.model.preprocessing)
    else:
        table = scans["train"].tables[0]
        columns = {"column_names": list(table.names), "columns": list(table.columns)}
        preprocessing = {"kind": "text", **manifest.labels_for_checkpoint(), **columns}
    splits = manifest.splits(name, samples, preprocessing=preprocessing)
    splits.sample_note = NOTE if is_sample else None
    splits.doubts = [doubt for scan in scans.values() for doubt in scan.doubts]
    if new and new.place and not new.needs_labels:
        splits.listed_input = list(_input_rows(scans["test"]))
    return splits, manifest, scans


def _scan_new(manifest: Manifest, new: NewInput) -> Scan:
    """Scan new input. It is read like the training table, unless the user names its columns."""
    known, locations = new.model.preprocessing, manifest.locations
    keys, columns, like = locations.sniffer, Columns(*known["columns"]), None
    if keys.text_column is keys.pair_column is keys.label_column is None:
        like = Table(Path(), "delimited", tuple(known["column_names"]), columns)
    labels = new.model.label_numbers().keys() - {""}
    keys = replace(keys, like=like, needs="maybe" if new.needs_labels else "nothing", labels=labels)
    scan = scan_new(replace(locations, sniffer=keys))
    for table in scan.tables:
        if new.needs_labels and table.columns.label is None:
            raise no_labels(new.place)
        check_pairs(columns.pair is not None, table.columns.pair is not None, str(table.path))
    return scan


def _list(
    scans: dict[str, Scan], manifest: Manifest, options: TextOptions, limit: int | None
) -> None:
    """Enter the texts in the manifest, and read their labels."""
    locations, class_file, stored_names = manifest.locations, None, {}
    if "train" in scans:
        class_file = _class_file(options, locations.root, scans["train"])
        locations.tree.take(filter(None, [class_file]))
        if manifest.context.history.guesses.class_names:
            stored_names = class_names_in(scans["train"].tables)
    manifest.count_unused_files(lambda path: False)
    for split, scan in scans.items():
        manifest.left_out.extend(scan.left_out)
        if len(scan) or split == "train":
            manifest.parts[split] = scan.part(limit)
    manifest.report_faults()
    # Hugging Face marks a sample that has no label with -1.
    manifest.ignore(["-1"] if stored_names else [])
    if not class_file:
        manifest.read_labels((lambda labels: stored_names) if stored_names else None)
        return
    way_out = "pass data.class_file=null"
    manifest.read_labels(
        lambda labels: named_classes(labels, class_file, options.encoding, way_out)
    )

    numbers = manifest.labelling.numbers
    places = {name: number for number, name in enumerate(manifest.labelling.field.classes)}
    for table in (table for split in manifest.parts for table in scans[split].tables):
        for label, name in table.class_names:
            if name in places and numbers.get(label, places[name]) != places[name]:
                raise UserError(
                    f"{table.path} calls the label {label} {name!r}, but {class_file} gives that "
                    f"name to another label. Correct the file, or {way_out}."
                )


def _class_file(options: TextOptions, root: Path | None, train: Scan) -> Path | None:
    if options.class_file != "auto":
        return data_path("data.class_file", options.class_file) if options.class_file else None
    folder = root if root and root.is_dir() else train.tables[0].path.parent
    return next(filter(Path.is_file, (folder / name for name in CLASS_FILES)), None)


def _input_rows(scan: Scan) -> Iterator[InputRow]:
    """Yield every row of the tables to predict on. They are read before prediction starts."""
    count = 0
    for table in scan.tables:
        file = {"file": table.path.name} if scan.tables[1:] else {}
        with closing(Reader(table)) as reader:
            records = [record for record in reader.records if record.problem not in NO_ROWS]
        digests = digests_of([record for record in records if not record.problem])
        if not np.array_equal(digests, scan.columns[1, count : count + len(digests)]):
            raise changed(table)
        for record in records:
            place, keys = None if record.problem else count, file | table.keys_of(record)
            yield InputRow(record.shown(), place, keys, record.problem or "")
            count += not record.problem
