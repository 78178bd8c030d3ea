"""From files to a corpus: a scan of each split, and the class number of each label."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from stoker.classfile import named_classes
from stoker.console import log, say
from stoker.errors import UserError, some_of
from stoker.labels import NO_LABEL, label_numbers, order_classes
from stoker.text.scan import Scan, Store
from stoker.text.sniff import Sniffer
from stoker.text.table import Table


@dataclass
class Corpus:
    """A scan of each split."""

    scans: dict[str, Scan]

    @property
    def unlabelled(self) -> list[str]:
        return [split for split, scan in self.scans.items() if scan.names == [""]]

    def number_labels(
        self, class_file: Path | None, encoding: str | None
    ) -> tuple[list[str], dict[str, int]]:
        """The class names, and the class number of every label in every split."""
        train = self.scans["train"]
        labels = order_classes(train.names, train.where, "Check data.label_column.")
        lone = [repr(label) for label, count in train.counts.items() if count == 1]
        if lone and median(train.counts.values()) >= 5:
            log.warning(f"These labels occur only once, and may be slips: {some_of(lone)}.")
        names = (
            named_classes(labels, class_file, encoding, "pass data.class_file=null")
            if class_file
            else {}
        )
        numbers = {"": NO_LABEL}
        for split, scan in self.scans.items():
            found = filter(None, scan.names)
            numbers |= label_numbers(found, list(names or labels), split, scan.where)
        return list(names.values()) or labels, numbers


def read_corpus(files: dict[str, list[Path]], sniffer: Sniffer, store: Store) -> Corpus:
    """Find the form of each split's files, and scan them."""
    tables = _tables(files["train"], sniffer)
    first = tables[0]
    # One file may hold every split, with a column that says which is which.
    by_column = first.columns.split is not None
    scans = {"train": Scan([_only(table, "train") for table in tables], store)}
    for split in ("val", "test"):
        labels = set(scans["train"].names) if split == "test" else None
        if split in files:
            own = _tables(files[split], replace(sniffer, like=first, labels=labels), first)
            scan = Scan(own, store)
        elif by_column:
            scan = Scan([_only(table, split) for table in tables], store)
        else:
            continue
        # Benchmarks hide their test labels by leaving them empty, or by writing -1.
        hidden = (not len(scan) and scan.unlabelled) or scan.names == ["-1"]
        if labels is not None and hidden and not labels & set(scan.names):
            blind = [replace(t, columns=t.columns._replace(label=None)) for t in scan.tables]
            scan = Scan(blind, store)
        if len(scan) or scan.fault_count:
            scans[split] = scan
    return Corpus(scans)


def _tables(paths: list[Path], sniffer: Sniffer, train: Table | None = None) -> list[Table]:
    first = sniffer.table(paths[0])
    more = f" (and {len(paths) - 1:,} more files)" if len(paths) > 1 else ""
    say("file", first.describe() + more)
    tables = [first, *map(replace(sniffer, like=first).table, paths[1:])]
    model = train or first
    for table in tables:
        if (table.columns.pair is None) != (model.columns.pair is None):
            raise UserError(
                f"Only one of {model.path} and {table.path} holds pairs of texts. "
                "Name the columns with data.text_column and data.pair_column."
            )
        if (table.columns.label is None) != (first.columns.label is None):
            raise UserError(
                f"Only one of {first.path} and {table.path} has labels. Leave the other out."
            )
    return tables


def _only(table: Table, split: str) -> Table:
    return table if table.columns.split is None else replace(table, only=split)
