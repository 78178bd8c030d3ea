"""Text classification data: files -> scan -> manifest -> cached tokens -> plans -> loaders."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from annotated_types import Ge

from stoker.console import log
from stoker.data.base import DataSummary, InputRow, Trained, no_labels
from stoker.data.listed import TableData
from stoker.errors import UserError
from stoker.fields.samples import Samples
from stoker.fields.text import Text
from stoker.loading import cache as caching
from stoker.loading.batch import Batch
from stoker.loading.host import node_cores
from stoker.loading.settings import Positive
from stoker.paths import data_path, pattern_path
from stoker.samples.classfile import named_classes
from stoker.samples.columns import Choice
from stoker.samples.labels import NO_LABEL
from stoker.samples.left_out import NO_ROWS
from stoker.samples.manifest import Manifest, Selection
from stoker.samples.table import Columns, Reader, Record, Table, class_names_in
from stoker.samples.tree import CLASS_FILES
from stoker.text import sample
from stoker.text.collate import PadCollate
from stoker.text.kept import KeptTexts
from stoker.text.readers import read_new, read_texts
from stoker.text.scan import Scan, changed, digests_of
from stoker.text.tokenizer import TextInputs, Tokenizer
from stoker.text.tokens import token_rows, tokenise


class TextData(TableData):
    """Labelled texts: read from tables, tokenised once into the cache, split, and padded.

    The arguments are the `data.*` keys.
    """

    data_option = "text"

    def __init__(
        self,
        *,
        inputs: TextInputs,
        text_column: Choice = None,
        pair_column: Choice = None,
        class_file: str | None = "auto",
        max_length: Annotated[int, Ge(8)] | None = None,
        padding: Literal["longest", "max_length"] = "longest",
        pad_multiple: Positive = 1,
        bucket: bool = True,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        if not isinstance(inputs, TextInputs):
            raise UserError(
                "This model has no tokenizer. Pass model=transformer or model=text_scratch, or "
                "give your own model the `inputs` that conf/model/text_scratch.yaml has."
            )
        self.locations = self.with_keys(text_column=text_column, pair_column=pair_column)
        self.inputs, self.class_file, self.bucket = inputs, class_file, bucket
        self.max_length, self.padding, self.pad_multiple = max_length, padding, pad_multiple
        self.scans: dict[str, Scan] = {}  # Of each declared split.
        self.tally = {"texts": 0, "truncated": 0, "real_tokens": 0, "tokens": 0}  # In training.

    def setup(self, stage: str | None = None) -> None:
        if self.loaders:
            return
        self.read()
        splits = self.split()
        in_training = np.zeros(len(self.scans["train"]), bool)
        in_training[splits["train"].rows] = True
        self.choose_tokenizer(lambda row: in_training[row])
        # With a cache, one rank tokenises while the others wait.
        threads = self.host.cores if self.cache == "none" else node_cores()
        tokens = {
            source: tokenise(self.scans[source], self.tokenizer, self.store, threads)
            for source in self.manifest.parts
        }
        self.summary.cache_bytes = self.settle_cache(list(tokens.values()))
        self.summary.cache = self.cache
        self._truncated_share = tokens["train"].notes["truncated"] / len(in_training)
        self._serve_tokens(tokens, splits)

    def setup_from_file(self, place: str, trained: Trained, labelled: bool) -> None:
        self.read_for(trained, labelled)
        self.read_from(place, pattern_path)
        known, keys = trained.preprocessing, self.locations.sniffer
        like = None
        if keys.text_column is keys.pair_column is keys.label_column is None:
            like = Table(
                Path(), "delimited", tuple(known["column_names"]), Columns(*known["columns"])
            )
        needs, labels = "maybe" if labelled else "nothing", trained.label_numbers().keys() - {""}
        scan = read_new(self.with_keys(like=like, needs=needs, labels=labels), self.store)
        for table in scan.tables:
            if labelled and table.columns.label is None:
                raise no_labels(place)
            _check_pairs(trained, table.columns.pair is not None, str(table.path))
        self._list({"test": scan})
        self.summary = DataSummary(Path(place).name or place, trained.classes)
        splits = self.split()
        self._use_tokenizer(trained.facts["tokenizer"])
        tokens = token_rows(scan.pieces, self.tokenizer, self.host.cores, {"truncated": 0})
        self._input_rows = [] if labelled else _input_rows(scan)
        self._serve_tokens({"test": caching.build_in_memory(tokens, {})} if splits else {}, splits)

    def batches_of(self, items: Any, trained: Trained) -> Iterator[Batch]:
        self._use_tokenizer(trained.facts["tokenizer"])
        records = _records_of([items] if isinstance(items, str) else items, trained)
        order = np.argsort([len(record.shown()) for record in records], kind="stable")
        for start in range(0, len(order), self.request.batch_size):
            rows = order[start : start + self.request.batch_size]
            tokens, _ = self.tokenizer.encode([records[row] for row in rows])
            batch = self.collate.stack(tokens, self.tokenizer.has_types)
            batch["index"] = torch.from_numpy(rows)
            batch["label"] = torch.full((len(rows),), NO_LABEL)
            yield batch

    def read(self, limit: int | None = None) -> None:
        """Scan the files, and start the manifest and the summary. A stream has a `limit`."""
        self.fetch_urls()
        is_sample = not self.locations.given()
        if is_sample:
            log.warning(sample.NOTE)
            self.locations = replace(self.locations, root=self._sample_folder())
        self._list(read_texts(self.with_keys(), self.store), limit)
        self.summary = DataSummary(
            name="generated_requests" if is_sample else self.locations.dataset_name(),
            classes=self.targets.classes,
            is_sample=is_sample,
            sample_note=sample.NOTE if is_sample else None,
        )

    def _list(self, scans: dict[str, Scan], limit: int | None = None) -> None:
        self.scans = {split: scan for split, scan in scans.items() if len(scan) or split == "train"}
        class_file = None if self.trained else self._class_file()
        self.locations.tree.take(filter(None, [class_file]))
        parts = {split: scan.samples(limit) for split, scan in self.scans.items()}
        self.manifest = manifest = Manifest(parts, self.unused_files(lambda path: False))
        for scan in scans.values():
            manifest.left_out.extend(scan.left_out)
            manifest.doubts += scan.doubts
        self.report_faults(manifest.left_out)
        has_names = not self.trained and self.seen.began_with > 1
        stored = class_names_in(scans["train"].tables) if has_names else {}
        self.ignored |= {"-1"} if stored else set()  # It is Hugging Face's mark for no label.
        manifest.ignore(self.ignored)
        encoding, way_out = self.locations.sniffer.encoding, "pass data.class_file=null"
        self.read_labels(
            lambda labels: (
                named_classes(labels, class_file, encoding, way_out) if class_file else stored
            ),
            are_named=bool(class_file or stored),
        )
        if class_file:
            self._refuse_other_numbering(class_file)

    def _refuse_other_numbering(self, class_file: Path) -> None:
        numbers = self.targets.tag_numbers or self.targets.numbers
        places = {name: number for number, name in enumerate(self.targets.classes)}
        for table in (table for scan in self.scans.values() for table in scan.tables):
            for label, name in table.class_names:
                if name in places and numbers.get(label, places[name]) != places[name]:
                    raise UserError(
                        f"{table.path} calls the label {label} {name!r}, and {class_file} gives "
                        "that name to another. Correct the file, or pass data.class_file=null."
                    )

    def choose_tokenizer(self, in_training: Callable[[int], Any]) -> None:
        def training_records(count: int) -> list[Record]:
            spread = self.scans["train"].pieces.spread(count)
            return [record for row, record in spread if in_training(row)]

        self._use_tokenizer(self.inputs.tokenizer(training_records, self.max_length))

    def _use_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.collate = PadCollate(
            tokenizer.pad_id,
            tokenizer.pad_side,
            self.pad_multiple,
            min_length=tokenizer.max_length if self.padding == "max_length" else 0,
            max_length=tokenizer.max_length,
        )

    def batch_bytes(self) -> int:
        return self.request.batch_size * self.tokenizer.max_length * 24

    def model_facts(self) -> dict[str, Any]:
        return super().model_facts() | {"tokenizer": self.tokenizer}

    def preprocessing(self) -> dict[str, Any]:
        table = self.scans["train"].tables[0]
        return {
            "kind": "text",
            "model": self.tokenizer.name,
            "tokenizer": self.tokenizer.as_plain_values(),
            **self.labels_for_checkpoint(),
            "column_names": list(table.names),
            "columns": list(table.columns),
        }

    def declared_split(self, source: str) -> tuple[str, np.ndarray, Samples]:
        rows, text = self.manifest.parts[source].rows(), self._texts[source]
        rows = rows[np.argsort(text.lengths()[rows], kind="stable")]  # For the least padding.
        known = self.scans[source].texts_digest, self.tokenizer.as_plain_values(), rows.tobytes()
        return caching.fingerprint(*known), rows, Samples(text=text.only(rows))

    def input_rows(self, split: str) -> Iterator[InputRow]:
        return iter(self._input_rows)

    def count_tokens(self, batch: Any) -> None:
        """Note how much of a training batch is padding, and how many of its texts were cut."""
        if self.gives_features:
            return
        mask = batch["attention_mask"].numpy()
        self.tally["texts"] += len(mask)
        self.tally["truncated"] += getattr(batch, "truncated", 0)
        self.tally["real_tokens"] += int(mask.sum())
        self.tally["tokens"] += mask.size

    def truncated_share(self) -> float:
        return self._truncated_share

    def report(self) -> dict[str, Any]:
        real, tokens = self.tally["real_tokens"], self.tally["tokens"]
        text = {
            "model": self.tokenizer.name,
            "max_length": self.tokenizer.max_length,
            "real_token_share": real / tokens if tokens else None,  # A probe trains on no tokens.
            "truncated_share": self.truncated_share(),
        }
        return {"text": text}

    def _serve_tokens(self, tokens: dict[str, caching.Entry], splits: dict[str, Selection]) -> None:
        """`tokens` are those of each split as it was declared."""
        self._texts = {
            source: Text.tokenised(
                KeptTexts(self.scans[source], self.store), entry, self.tokenizer, self.collate
            )
            for source, entry in tokens.items()
        }
        samples = {
            split: self.labelled(chosen, text=self._texts[chosen.source].only(chosen.rows))
            for split, chosen in splits.items()
        }
        self.serve_samples(samples, self.batch_bytes(), self.bucket, is_cheap=True)

    def _sample_folder(self) -> Path:
        with suppress(OSError):
            return sample.write_sample(self.cache_dir)
        return sample.write_sample(None)

    def _class_file(self) -> Path | None:
        if self.class_file != "auto":
            return data_path("data.class_file", self.class_file) if self.class_file else None
        root, first = self.locations.root, self.scans["train"].tables[0]
        folder = root if root and root.is_dir() else first.path.parent
        return next(filter(Path.is_file, (folder / name for name in CLASS_FILES)), None)


def _input_rows(scan: Scan) -> list[InputRow]:
    """Every row of the tables to predict on, read before the model starts on them."""
    rows, count = list[InputRow](), 0
    for table in scan.tables:
        file = {"file": table.path.name} if scan.tables[1:] else {}
        with closing(Reader(table)) as reader:
            records = [record for record in reader.records if record.problem not in NO_ROWS]
        digests = digests_of([record for record in records if not record.problem])
        if not np.array_equal(digests, scan.columns[1, count : count + len(digests)]):
            raise changed(table)
        for record in records:
            place, keys = None if record.problem else count, file | table.keys_of(record)
            rows.append(InputRow(record.shown(), place, keys, record.problem or ""))
            count += not record.problem
    return rows


def _records_of(items: Any, trained: Trained) -> list[Record]:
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


def _check_pairs(trained: Trained, is_pair: bool, where: str) -> None:
    if is_pair != (Columns(*trained.preprocessing["columns"]).pair is not None):
        expected, given = ("single texts", "a pair") if is_pair else ("pairs", "a single text")
        raise UserError(
            f"{where} gives {given}, and this model was trained on {expected}. "
            "In a table, name the columns with data.text_column and data.pair_column."
        )
