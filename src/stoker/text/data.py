"""Text classification data: files -> scan -> tokenizer -> cached tokens -> plans -> loaders."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Lt

from stoker.console import log
from stoker.errors import UserError
from stoker.labels import NO_LABEL
from stoker.loading import cache as caching
from stoker.loading.data import Data, DataSummary, Trained, report_faults
from stoker.loading.host import Host, node_cores
from stoker.loading.plan import Sampler, hold_out
from stoker.loading.settings import LoaderRequest, Positive
from stoker.paths import absolute, data_path, refuse_inside_data
from stoker.text import sample
from stoker.text.collate import PadCollate
from stoker.text.columns import Choice
from stoker.text.corpus import Corpus, read_corpus
from stoker.text.files import CLASS_FILES, find_files
from stoker.text.new_texts import labels_in, records_of, tables_in
from stoker.text.scan import PIECE_RECORDS, Scan
from stoker.text.sniff import Sniffer
from stoker.text.table import Record
from stoker.text.tokenizer import TextInputs, Tokenizer
from stoker.text.tokens import TextFetcher, token_rows, tokenise


class TextData(Data):
    """Labelled texts: read from tables, tokenised once into the cache, split, and padded.

    The arguments are the `data.*` keys.
    """

    data_option = "text"

    def __init__(
        self,
        *,
        sampler: Sampler,
        loader: LoaderRequest,
        inputs: TextInputs,
        root: str | None = None,
        train: str | None = None,
        val: str | None = None,
        test: str | None = None,
        val_share: Annotated[float, Ge(0), Lt(1)] = 0.1,
        text_column: Choice = None,
        pair_column: Choice = None,
        label_column: Choice = None,
        header: bool | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        class_file: str | None = "auto",
        max_length: Annotated[int, Ge(8)] | None = None,
        padding: Literal["longest", "max_length"] = "longest",
        pad_multiple: Positive = 1,
        bucket: bool = True,
        cache: caching.CacheMode = "auto",
        cache_dir: str | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        seed: int = 0,
        host: Host | None = None,
    ) -> None:
        super().__init__(loader, sampler, seed, host, cache)
        if not isinstance(inputs, TextInputs):
            raise UserError(
                "This model has no tokenizer. Pass model=transformer or model=text_scratch, or "
                "give your own model the `inputs` that conf/model/text_scratch.yaml has."
            )
        named = {"train": train, "val": val, "test": test}
        self.root, self.named = root, {k: v for k, v in named.items() if v is not None}
        self.cache_dir = caching.cache_folder(cache_dir)
        if cache != "none":
            refuse_inside_data("data.cache_dir", self.cache_dir, [root, *named.values()])
        self.sniffer = Sniffer(text_column, pair_column, label_column, header, delimiter, encoding)
        self.inputs, self.class_file = inputs, class_file
        self.max_length, self.padding, self.pad_multiple = max_length, padding, pad_multiple
        self.val_share, self.on_error, self.bucket = val_share, on_error, bucket
        self.origins: dict[str, tuple[Scan, np.ndarray | None]] = {}  # A scan, and its rows.
        self.seen = {"texts": 0, "truncated": 0, "real_tokens": 0, "tokens": 0}  # In training.

    def setup(self, stage: str | None = None) -> None:
        if self.loaders:
            return
        corpus, numbers = self.read()
        labels = {
            split: np.array([numbers[name] for name in scan.names], np.int64)[scan.entry.values]
            for split, scan in corpus.scans.items()
            if len(scan)
        }
        # For each split: the scan that its texts are in, and which of that scan's rows they are.
        parts = {split: (split, np.arange(len(labels[split]))) for split in labels}
        in_training = np.ones(len(labels["train"]), bool)
        if "val" not in parts:
            kept, held = hold_out(labels["train"], self.val_share, self.seed)
            parts |= {"train": ("train", kept), "val": ("train", held)}
            in_training[held] = False

        self.choose_tokenizer(corpus, lambda row: in_training[row])
        # With a cache, one rank tokenises while the others wait.
        threads = self.host.cores if self.cache == "none" else node_cores()
        tokens = {
            split: tokenise(corpus.scans[split], self.tokenizer, self.store, threads)
            for split in labels
        }
        self.summary.cache_bytes = self.settle_cache(list(tokens.values()))
        self.summary.cache = self.cache
        self._truncated_share = tokens["train"].notes["truncated"] / len(labels["train"])

        parts = {split: part for split, part in parts.items() if len(part[1])}
        self.origins = {split: (corpus.scans[of], rows) for split, (of, rows) in parts.items()}
        self._serve_tokens({s: (tokens[of], labels[of], rows) for s, (of, rows) in parts.items()})

    def setup_from_file(self, place: str, trained: Trained, labelled: bool) -> None:
        scan = Scan(tables_in(place, self.sniffer, trained, labelled), self.store)
        report_faults(scan.faults, self.on_error == "skip", scan.fault_count)
        self.origins = {"test": (scan, None)}
        faults = {"skipped": scan.fault_count, "skipped_samples": scan.faults}
        self.summary = DataSummary(Path(place).name or place, trained.classes, **faults)  # type: ignore[arg-type]
        self._serve_new(scan.pieces.read, len(scan.pieces), labels_in(scan, trained), trained)

    def setup_from_memory(self, items: Any, trained: Trained) -> None:
        records = records_of(items, trained)
        pieces = [records[at : at + PIECE_RECORDS] for at in range(0, len(records), PIECE_RECORDS)]
        self.summary = DataSummary("the input", trained.classes)
        self._serve_new(pieces.__getitem__, len(pieces), np.full(len(records), NO_LABEL), trained)

    def read(self) -> tuple[Corpus, dict[str, int]]:
        """Scan the files and start the summary. Also returns the class number of each label."""
        is_sample = self.root is None and not self.named
        if is_sample:
            log.warning(sample.NOTE)
        files = find_files(self._sample_folder() if is_sample else self.root, self.named)
        corpus = read_corpus(files, self.sniffer, self.store)
        faults = [fault for scan in corpus.scans.values() for fault in scan.faults]
        fault_count = sum(scan.fault_count for scan in corpus.scans.values())
        report_faults(faults, self.on_error == "skip", fault_count)
        first = files["train"][0]
        classes, numbers = corpus.number_labels(self._class_file(first), self.sniffer.encoding)
        self.numbers = numbers
        is_one_file = self.root is not None and os.path.isfile(absolute(self.root))
        name = first.name.partition(".")[0] if is_one_file else self._folder(first).name
        self.summary = DataSummary(
            name="generated_requests" if is_sample else name,
            classes=classes,
            is_sample=is_sample,
            sample_note=sample.NOTE if is_sample else None,
            skipped=fault_count,
            skipped_samples=faults,
            unlabelled=corpus.unlabelled,
        )
        return corpus, numbers

    def choose_tokenizer(self, corpus: Corpus, in_training: Callable[[int], Any]) -> None:
        def training_records(count: int) -> list[Record]:
            spread = corpus.scans["train"].pieces.spread(count)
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

    def store(
        self,
        name: str,
        arrays: Callable[[], Iterator[np.ndarray]],
        size: int,
        notes: dict[str, Any],
    ) -> caching.Entry:
        if self.cache != "none":
            empty = copy.deepcopy(notes)
            try:
                folder = self.cache_dir / name
                return caching.open_or_build(folder, arrays, lambda: size, notes=notes)
            except caching.CacheUnavailable as error:
                self.cache_failed(error, "Holding the tokens in memory")
                notes.update(empty)
        return caching.build_in_memory(arrays(), notes)

    def batch_bytes(self) -> int:
        return self.request.batch_size * self.tokenizer.max_length * 24

    def model_facts(self) -> dict[str, Any]:
        return super().model_facts() | {"tokenizer": self.tokenizer}

    def preprocessing(self) -> dict[str, Any]:
        table = self.origins["train"][0].tables[0]
        return {
            "kind": "text",
            "model": self.tokenizer.name,
            "tokenizer": self.tokenizer.as_plain_values(),
            "label_numbers": self.numbers,
            "column_names": list(table.names),
            "columns": list(table.columns),
        }

    def fingerprint(self) -> str:
        return self.origins["train"][0].key

    def version(self) -> str:
        return caching.fingerprint([scan.version for scan, _ in self.origins.values()])

    def sample_name(self, split: str, row: int) -> str:
        scan, rows = self.origins[split]
        return scan.pieces.record(row if rows is None else rows[row]).shown()

    def count_tokens(self, batch: Any) -> None:
        """Note how much of a training batch is padding, and how many of its texts were cut."""
        mask = batch["attention_mask"].numpy()
        self.seen["texts"] += len(mask)
        self.seen["truncated"] += getattr(batch, "truncated", 0)
        self.seen["real_tokens"] += int(mask.sum())
        self.seen["tokens"] += mask.size

    def truncated_share(self) -> float:
        return self._truncated_share

    def report(self) -> dict[str, Any]:
        text = {
            "model": self.tokenizer.name,
            "max_length": self.tokenizer.max_length,
            "real_token_share": self.seen["real_tokens"] / max(1, self.seen["tokens"]),
            "truncated_share": self.truncated_share(),
        }
        return {"text": text}

    def _serve_new(
        self, read: Callable[[int], list[Record]], pieces: int, labels: np.ndarray, trained: Trained
    ) -> None:
        self._use_tokenizer(trained.facts["tokenizer"])
        rows = token_rows(read, pieces, self.tokenizer, self.host.cores, {"truncated": 0})
        test = caching.build_in_memory(rows, {}), labels, np.arange(len(labels))
        self._serve_tokens({"test": test} if len(labels) else {})

    def _serve_tokens(self, parts: dict[str, tuple[caching.Entry, np.ndarray, np.ndarray]]) -> None:
        """Each split is some rows of a scan's tokens and labels."""
        plans, fetchers, has_types = {}, {}, self.tokenizer.has_types
        for split, (tokens, labels, rows) in parts.items():
            own, lengths = labels[rows], tokens.shapes[rows, 0]
            plans[split] = self.plan(split, own, lengths if self.bucket else None)
            fetchers[split] = TextFetcher(tokens, rows, own, lengths, self.collate, has_types)
        self.serve(plans, fetchers, self.batch_bytes(), is_cheap=True)

    def _sample_folder(self) -> str:
        with suppress(OSError):
            return str(sample.write_sample(self.cache_dir))
        return str(sample.write_sample(None))

    def _class_file(self, train: Path) -> Path | None:
        if self.class_file != "auto":
            return data_path("data.class_file", self.class_file) if self.class_file else None
        beside = (self._folder(train) / name for name in CLASS_FILES)
        return next(filter(Path.is_file, beside), None)

    def _folder(self, train: Path) -> Path:
        root = absolute(self.root or train.parent)
        return root if os.path.isdir(root) else train.parent
