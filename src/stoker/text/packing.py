"""Texts joined into full rows of tokens, for a language model."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from stoker.loading.cache import Entry
from stoker.tables.table import Record
from stoker.text.tokenizer import Tokenizer

# Tokenising takes over 100 bytes of memory for each character, so it is done in chunks.
_CHUNK = 100_000
# A chunk is tokenised with this much of the text on each side, so that its tokens are the same as
# if the text were tokenised whole.
_CONTEXT = 2_000


def packed(
    records: Sequence[Record], tokenizer: Tokenizer, starts: list[int]
) -> Iterator[np.ndarray]:
    """Yield rows of the tokenizer's `max_length`, of which only the last may be shorter.

    The row in which each text starts is appended to `starts`.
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
    """Stored rows as the texts that they stand for."""

    entry: Entry
    tokenizer: Tokenizer

    def __len__(self) -> int:
        return self.entry.rows

    def __getitem__(self, row: Any) -> Any:
        return Record(row, self.tokenizer.decode(self.entry[row].tolist()), None, "")
