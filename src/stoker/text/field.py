"""The `Text` field. Texts are tokenised once, and then padded or packed into full-length rows."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import tokenizers
import torch
from xxhash import xxh3_64_intdigest

from stoker.cache.cache import Cache, Key
from stoker.cache.entries import Entry, build_in_memory
from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.core.hashing import hash_of
from stoker.core.host import Host
from stoker.core.parallel import in_parallel, stage
from stoker.samples.batch import Batch
from stoker.samples.field import Field, StoredValues, Workload
from stoker.samples.info import Record
from stoker.text.collate import PadCollate
from stoker.text.tokenizer import TextInputs, Tokenizer, scratch_inputs

# Tokenising takes over 100 bytes of memory for each character, so it is done in chunks.
_CHUNK = 100_000
# A chunk is tokenised with this much of the text on each side, so that its tokens are the same as
# if the text were tokenised whole.
_CONTEXT = 2_000

TokenizerChoice = Tokenizer | TextInputs | str | os.PathLike[str]


def packed(
    records: Sequence[Record], tokenizer: Tokenizer, starts: list[int]
) -> Iterator[np.ndarray]:
    """Join the texts, and yield rows of `max_length` tokens. The last row may be shorter.

    The index of the row in which each text starts is appended to `starts`.
    """
    length, end = tokenizer.max_length, tokenizer.end_id
    left, count = np.empty(0, np.int32), 0
    for chunks in _tokens_of_each(records, replace(tokenizer, max_length=sys.maxsize)):
        starts.append(count // length)
        last = None
        for tokens in chain(chunks, [None]):
            if tokens is None:
                tokens = np.array([] if end in (None, last) else [end], np.int32)
            last, count = tokens[-1] if len(tokens) else last, count + len(tokens)
            joined = np.concatenate([left, tokens])
            whole, left = np.split(joined, [len(joined) - len(joined) % length])
            yield from whole.reshape(-1, length)
    if len(left):
        yield left


def _tokens_of_each(
    records: Sequence[Record], tokenizer: Tokenizer
) -> Iterator[Iterable[np.ndarray]]:
    """Yield each text's tokens in chunks. Short texts are tokenised many at a time."""
    waiting, size = list[Record](), 0
    for record in records:
        # A tokenizer that exists only as Python code gives no offsets to cut at.
        is_long = len(record.text) > _CHUNK and type(tokenizer) is Tokenizer
        if waiting and (is_long or size > _CHUNK):
            yield from ([tokens] for tokens in tokenizer.encode(waiting)[0])
            waiting, size = [], 0
        if is_long:
            yield _chunks_of(record.text, tokenizer)
        else:
            waiting.append(record)
            size += len(record.text)
    if waiting:
        yield from ([tokens] for tokens in tokenizer.encode(waiting)[0])


def _chunks_of(text: str, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    for start in range(0, len(text), _CHUNK):
        first, stop = max(0, start - _CONTEXT), start + _CHUNK
        encoding = tokenizer.backend.encode(text[first : stop + _CONTEXT])
        is_text = np.array([owner is not None for owner in encoding.sequence_ids], bool)
        places = first + np.array(encoding.offsets, np.int64).reshape(-1, 2)[:, 0]
        # Tokens that the tokenizer adds belong at the text's very start and end.
        is_before = ~is_text & (is_text.cumsum() == 0)
        places = np.where(is_text, places, np.where(is_before, 0, len(text))).clip(0, len(text) - 1)
        yield np.array(encoding.ids, np.int32)[(start <= places) & (places < stop)]


@dataclass(frozen=True)
class PackedRows(Sequence[Record]):
    """A view of packed rows of tokens, which decodes each row back into text."""

    entry: Entry
    tokenizer: Tokenizer

    def __len__(self) -> int:
        return self.entry.rows

    def __getitem__(self, row: Any) -> Any:
        return Record(row, self.tokenizer.decode(self.entry[row].tolist()), None, "")


class Texts(Sequence[Record]):
    """The texts of a field, which are tokenised a piece at a time."""

    where: str
    has_pairs: bool

    def piece_count(self) -> int:
        raise NotImplementedError

    def piece(self, number: int) -> Sequence[Record]:
        raise NotImplementedError

    def texts_digest(self) -> str:
        raise NotImplementedError

    def size(self) -> int:
        """Return roughly how many bytes the texts have."""
        raise NotImplementedError


class TextList(Texts):
    """Texts from a Python list."""

    where, _PIECE = "a list in memory", 512

    def __init__(self, records: list[Record], has_pairs: bool) -> None:
        self.records, self.has_pairs = records, has_pairs

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, row: Any) -> Any:
        return self.records[row]

    def piece_count(self) -> int:
        return -(-len(self) // self._PIECE)

    def piece(self, number: int) -> Sequence[Record]:
        return self.records[number * self._PIECE : (number + 1) * self._PIECE]

    def texts_digest(self) -> str:
        parts = (part for record in self.records for part in (record.text, record.pair or ""))
        return hash_of(*(part.encode(errors="replace") for part in parts))

    def size(self) -> int:
        return sum(len(record.text) + len(record.pair or "") for record in self.records)


class Text(Field):
    """A field of texts, which are tokenised once and padded to the longest text of each batch.

    A batch has `input_ids` and `attention_mask`, and `token_type_ids` if the model takes them.

    Args:
        texts: A string for each sample.
        tokenizer: The name or folder of a Hugging Face model, or the `tokenizer` of another
            `Text`. With "text_scratch", a tokenizer is learnt from these texts. With None, the
            texts are not tokenised until `with_tokenizer` is called.
        pairs: A second string for each sample.
        max_length: Longer texts are truncated to this many tokens.
        pack: Join the texts and cut them into samples of this many tokens, for language modelling.

    Example:
        >>> train = fields.Text(["a fine film", "dull"], "distilbert-base-uncased")
        >>> val = fields.Text(["superb"], train.tokenizer)
    """

    draws = False
    sources: Sequence[Record]
    entry: Entry
    tokenizer: Tokenizer
    collate: PadCollate

    def __init__(
        self,
        texts: Iterable[str] | Texts,
        tokenizer: TokenizerChoice | None,
        pairs: Iterable[str] | None = None,
        max_length: int | None = None,
        pack: int | None = None,
    ) -> None:
        if pack is not None and (pack < 2 or pairs is not None or max_length):
            raise UserError(
                "`pack` is the number of tokens in a sample, and must be 2 or more. It cannot be "
                "combined with `pairs` or `max_length`."
            )
        if not isinstance(texts, Texts):
            records = _records_of(list(texts), None if pairs is None else list(pairs))
            texts = TextList(records, pairs is not None)
        super().__init__(texts)
        self.texts, self.stands_alone = texts, pack is not None
        # There is nothing to store until there is a tokenizer.
        self.is_stored = tokenizer is None
        if tokenizer is not None:
            self.tokenizer = chosen_tokenizer(tokenizer, texts, pack or max_length)
            self.collate = PadCollate(self.tokenizer.pad_id, self.tokenizer.pad_side)

    def with_tokenizer(self, tokenizer: Tokenizer, collate: PadCollate) -> Self:
        """Return a new field of all the sources with this tokenizer. It is not yet stored."""
        field = type(self)(self.texts, tokenizer)
        field.collate = collate
        return field

    def from_inputs(self, items: Any) -> Self:
        items = [items] if isinstance(items, str) else items
        records = [self._record_of(number, item) for number, item in enumerate(items)]
        field = type(self)(TextList(records, self.texts.has_pairs), self.tokenizer)
        field.entry = build_in_memory(iter(self.tokenizer.encode(records)[0]), {})
        field.collate, field.is_stored = self.collate, True
        return field

    def show(self, batch: Any, name: str) -> list[str]:
        return decoded(self.tokenizer, batch)

    def for_export(self, inputs: Mapping[str, torch.Tensor]) -> tuple[str, dict[str, Any]]:
        names = [name for name in inputs if name != "features"]
        return "text", {"inputs": names, "pairs": self.texts.has_pairs}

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

    def store(self, cache: Cache) -> None:
        """Tokenise the texts. The entry's note `truncated` counts those that were too long."""
        texts, tokenizer, notes = self.texts, self.tokenizer, {"truncated": 0}
        place = texts.where, texts[0].text[:100] if isinstance(texts, TextList) else ""
        version = texts.texts_digest(), tokenizer.as_plain_values(), tokenizers.__version__
        if self.stands_alone:
            return self._store_packed(cache, Key("rows", place, version))

        def encode(piece: int) -> tuple[list[np.ndarray], list[bool]]:
            return tokenizer.encode(texts.piece(piece))

        def arrays() -> Iterator[np.ndarray]:
            if cache.is_on:
                say("cache", f"tokenising {len(texts):,} texts of {texts.where}")
            options: dict[str, Any] = {"threads": cache.threads, "chunk": 1, "label": "tokenising"}
            for rows, are_cut in in_parallel(encode, texts.piece_count(), **options):
                notes["truncated"] += sum(are_cut)
                yield from rows

        size = min(2 * texts.size(), 4 * tokenizer.max_length * len(texts))
        self.entry = cache.open(Key("tokens", place, version), arrays, size, notes)
        # A reader has already hashed its texts, and reports their truncation itself.
        if isinstance(texts, TextList):
            self._store_digests(cache, Key("digests", place, version))
            if count := self.entry.notes["truncated"]:
                say("tokens", f"{count:,} texts are cut to max_length={tokenizer.max_length}")

    def documents(self) -> tuple[np.ndarray, np.ndarray] | None:
        if not self.stands_alone:
            return None
        digests, first_rows = self._documents
        sample_of_row = np.full(self.entry.rows + 1, -1)
        sample_of_row[self.source_rows(np.arange(len(self)))] = np.arange(len(self))
        samples = sample_of_row[first_rows]
        return digests[samples >= 0], samples[samples >= 0]

    def lengths(self) -> np.ndarray | None:
        if self.stands_alone or self.entry is None:
            return None
        return self.of_samples(self.entry.shapes[:, 0])

    def for_checkpoint(self) -> dict[str, Any]:
        return self.tokenizer.for_checkpoint() if "tokenizer" in vars(self) else {}

    def model_facts(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer} if "tokenizer" in vars(self) else {}

    def name(self, source_row: int) -> str:
        return self.sources[source_row].shown()

    def original(self, source_row: int) -> str | tuple[str, str]:
        return self.sources[source_row].as_input()

    def _store_digests(self, cache: Cache, key: Key) -> None:
        def digests() -> Iterator[np.ndarray]:
            each = (xxh3_64_intdigest(self.entry[row].data) for row in range(self.entry.rows))
            yield np.fromiter(each, np.uint64, self.entry.rows)

        self._digests = cache.open_small(key, digests, 8 * self.entry.rows).values

    def _store_packed(self, cache: Cache, key: Key) -> None:
        """Pack the texts into cached rows of tokens, which then replace the texts as sources."""
        records, tokenizer = self.sources, self.tokenizer
        texts = np.fromiter(
            (xxh3_64_intdigest(r.text.encode(errors="replace")) for r in records), np.uint64
        )

        notes: dict[str, list[int]] = {"starts": []}

        def rows() -> Iterator[np.ndarray]:
            say("cache", f"tokenising {len(records):,} texts, once")
            return packed(records, tokenizer, notes["starts"])

        self.entry = entry = cache.open(key, rows, self.texts.size(), notes)
        self._documents = texts, np.array(entry.notes.pop("starts"), np.int64)
        self.sources, self.texts = PackedRows(entry, tokenizer), TextList([], False)
        self._store_digests(cache, key._replace(kind="digests"))

    def _record_of(self, number: int, item: Any) -> Record:
        parts = list(item) if isinstance(item, list | tuple) else [item]
        if not 0 < len(parts) <= 2 or not all(isinstance(p, str) and p.strip() for p in parts):
            raise UserError(f"Input {number} is {item!r:.60}. Give a text, or a pair of texts.")
        check_pairs(self.texts.has_pairs, len(parts) == 2, f"Input {number}")
        return Record(number, parts[0].strip(), parts[1].strip() if parts[1:] else None, "")


def decoded(tokenizer: Tokenizer, batch: Mapping[str, torch.Tensor]) -> list[str]:
    """Return the texts of a batch as the model sees them, without their padding."""
    pairs = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    return [tokenizer.decode(ids[mask.bool()].tolist()) for ids, mask in pairs]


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
        raise UserError(
            f"Text is given {len(texts):,} texts and {len(pairs):,} pairs. Give `pairs` one "
            "string for each text."
        )
    for column in (texts, pairs or []):
        for row, text in enumerate(column):
            if not isinstance(text, str) or not text.strip():
                raise UserError(
                    f"Text is given {text!r:.60} for sample {row}. Give a non-empty string."
                )
    return [
        Record(row, text.strip(), pairs[row].strip() if pairs else None, "")
        for row, text in enumerate(texts)
    ]


def chosen_tokenizer(
    tokenizer: TokenizerChoice, records: Sequence[Record], max_length: int | None
) -> Tokenizer:
    """Resolve a field's `tokenizer` argument, loading or training a tokenizer if necessary."""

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
    from stoker.text.pretrained import choose_tokenizer

    return choose_tokenizer(os.fspath(tokenizer), spread, max_length)
