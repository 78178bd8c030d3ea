"""The field of texts: tokenised once, and padded to each batch's longest."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker.console import say
from stoker.errors import UserError
from stoker.fields.field import Field, StoredValues
from stoker.loading.batch import Batch
from stoker.loading.cache import Entry, build_in_memory, entry_name, open_or_build
from stoker.loading.host import Host
from stoker.loading.settings import Workload
from stoker.loading.stages import stage
from stoker.samples.digests import digest_of
from stoker.tables.table import Record
from stoker.text.bpe import scratch_inputs
from stoker.text.collate import PadCollate
from stoker.text.packing import PackedRows, packed
from stoker.text.tokenizer import TextInputs, Tokenizer

TokenizerChoice = Tokenizer | TextInputs | str | os.PathLike[str]


class Text(Field):
    """A string for each sample, and with `pairs` a second one.

    A batch has `input_ids` and `attention_mask`, and `token_type_ids` if the model takes them.
    `tokenizer` is a Hugging Face model's name or folder, or the `tokenizer` of another `Text`.
    With `text_scratch`, one is learnt from these texts. Texts are cut to `max_length` tokens.

    With `pack`, none is cut: the texts are joined, and a sample is a row of so many tokens.
    """

    draws = False
    sources: Sequence[Record]
    entry: Entry

    def __init__(
        self,
        texts: Iterable[str],
        tokenizer: TokenizerChoice,
        pairs: Iterable[str] | None = None,
        max_length: int | None = None,
        pack: int | None = None,
    ) -> None:
        if pack is not None and (pack < 2 or pairs is not None or max_length):
            raise UserError("`pack` is a row's length, 2 or more. It takes no pairs or max_length.")
        self.stands_alone, max_length = pack is not None, pack or max_length
        super().__init__(_records_of(list(texts), None if pairs is None else list(pairs)))
        self.tokenizer = tokenizer = chosen_tokenizer(tokenizer, self.sources, max_length)
        self.collate = PadCollate(tokenizer.pad_id, tokenizer.pad_side)
        self.has_pairs = pairs is not None

    @classmethod
    def tokenised(
        cls,
        records: Sequence[Record],
        tokens: Entry,
        tokenizer: Tokenizer,
        collate: PadCollate,
        has_pairs: bool,
    ) -> Self:
        """The field of texts that a reader has already tokenised."""
        field = cls([], tokenizer, [] if has_pairs else None)
        field.sources, field.entry, field.collate, field.is_stored = records, tokens, collate, True
        return field

    def given(self, items: Any) -> Self:
        items = [items] if isinstance(items, str) else items
        records = [self._record_of(number, item) for number, item in enumerate(items)]
        tokens = build_in_memory(iter(self.tokenizer.encode(records)[0]), {})
        return self.tokenised(records, tokens, self.tokenizer, self.collate, self.has_pairs)

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(True, batch_size * self.tokenizer.max_length * 24, is_cheap=True)

    def read(self, source: Record) -> np.ndarray:
        [tokens], _ = self.tokenizer.encode([source])
        return tokens

    def batch(self, values: StoredValues, rng: np.random.Generator) -> Batch:
        starts = self.entry.offsets.take(values.rows)
        lengths = self.entry.offsets.take(values.rows + 1) - starts
        with stage("collate"):
            return self.collate.gather(self.entry.values, starts, lengths, self.tokenizer.has_types)

    def store(self, cache_dir: Path) -> None:
        if self.stands_alone:
            return self._store_packed(cache_dir)
        super().store(cache_dir)
        limit = self.tokenizer.max_length
        if count := np.count_nonzero(self.lengths() == limit):
            say("tokens", f"{count:,} texts reach max_length={limit}, and any more of them is cut")

    def contents(self) -> object:
        texts = [record.as_input() for record in self.sources]
        return digest_of(texts, self.tokenizer.as_plain_values())

    def documents(self) -> tuple[np.ndarray, np.ndarray] | None:
        if not self.stands_alone:
            return None
        digests, first_rows = self._documents
        sample_of_row = np.full(self.entry.rows + 1, -1)
        sample_of_row[self.source_rows(np.arange(len(self)))] = np.arange(len(self))
        samples = sample_of_row[first_rows]
        return digests[samples >= 0], samples[samples >= 0]

    def lengths(self) -> np.ndarray | None:
        return None if self.stands_alone else self.of_samples(self.entry.shapes[:, 0])

    def for_checkpoint(self) -> dict[str, Any]:
        return self.tokenizer.for_checkpoint()

    def model_facts(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer}

    def name(self, source_row: int) -> str:
        return self.sources[source_row].shown()

    def original(self, source_row: int) -> str | tuple[str, str]:
        return self.sources[source_row].as_input()

    def _store_packed(self, cache_dir: Path) -> None:
        """From here on, the sources are the rows."""
        records, tokenizer = self.sources, self.tokenizer
        texts = np.fromiter(
            (xxh3_64_intdigest(r.text.encode(errors="replace")) for r in records), np.uint64
        )
        name = entry_name("rows", int(texts[0]), digest_of(texts), tokenizer.as_plain_values())

        notes: dict[str, list[int]] = {"starts": []}

        def rows() -> Iterator[np.ndarray]:
            say("cache", f"tokenising {len(records):,} texts, once")
            return packed(records, tokenizer, notes["starts"])

        self.entry = entry = open_or_build(
            cache_dir / name, rows, lambda: sum(len(r.text) for r in records), notes=notes
        )
        self._documents = texts, np.array(entry.notes.pop("starts"), np.int64)
        self.sources = PackedRows(entry, tokenizer)
        self._digests = np.fromiter(
            (xxh3_64_intdigest(entry[row].data) for row in range(entry.rows)), np.uint64
        )

    def _record_of(self, number: int, item: Any) -> Record:
        parts = list(item) if isinstance(item, list | tuple) else [item]
        if not 0 < len(parts) <= 2 or not all(isinstance(p, str) and p.strip() for p in parts):
            raise UserError(f"Input {number} is {item!r:.60}. Give a text, or a pair of texts.")
        check_pairs(self.has_pairs, len(parts) == 2, f"Input {number}")
        return Record(number, parts[0].strip(), parts[1].strip() if parts[1:] else None, "")


def check_pairs(takes_pairs: bool, is_pair: bool, where: str) -> None:
    """Refuse a pair for a model of single texts, and a single text for a model of pairs."""
    if is_pair != takes_pairs:
        expected, given = ("single texts", "a pair") if is_pair else ("pairs", "a single text")
        raise UserError(
            f"{where} gives {given}, and this model was trained on {expected}. "
            "In a table, name the columns with data.text_column and data.pair_column."
        )


def _records_of(texts: list[Any], pairs: list[Any] | None) -> list[Record]:
    if pairs is not None and len(pairs) != len(texts):
        raise UserError(f"Text is given {len(texts):,} texts and {len(pairs):,} pairs. Match them.")
    for column in (texts, pairs or []):
        for row, text in enumerate(column):
            if not isinstance(text, str) or not text.strip():
                raise UserError(f"Text is given {text!r:.60} for sample {row}. Give it some words.")
    return [
        Record(row, text.strip(), pairs[row].strip() if pairs else None, "")
        for row, text in enumerate(texts)
    ]


def chosen_tokenizer(
    tokenizer: TokenizerChoice, records: Sequence[Record], max_length: int | None
) -> Tokenizer:
    """The one that a field is given, or names, for these texts."""

    def spread(count: int) -> list[Record]:
        return list(records[:: len(records) // count + 1])

    if isinstance(tokenizer, Tokenizer):
        return tokenizer.as_inputs().tokenizer(spread, max_length) if max_length else tokenizer
    if not records:
        raise UserError("Text is given no texts, so there is nothing to check its tokenizer on.")
    if tokenizer == "text_scratch":
        tokenizer = scratch_inputs()
    if isinstance(tokenizer, TextInputs):
        return tokenizer.tokenizer(spread, max_length)
    from stoker.pretrained.tokenizers import choose_tokenizer

    return choose_tokenizer(os.fspath(tokenizer), spread, max_length)
