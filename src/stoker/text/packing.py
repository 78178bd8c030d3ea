"""Texts joined into full rows of tokens, for a language model."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.loading.cache import Entry
from stoker.tables.table import Record
from stoker.text.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 256


def packed(records: Sequence[Record], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Rows of the tokenizer's `max_length`, of which only the last may be shorter."""
    length, end = tokenizer.max_length, tokenizer.end_id
    uncut, left = replace(tokenizer, max_length=sys.maxsize), np.empty(0, np.int32)
    for start in range(0, len(records), _TEXTS_AT_ONCE):
        parts: list[Any] = [left]
        for tokens in uncut.encode(records[start : start + _TEXTS_AT_ONCE])[0]:
            is_ended = end is None or end in tokens[-1:]
            parts += [tokens] if is_ended else [tokens, np.array([end], np.int32)]
        joined = np.concatenate(parts)
        whole, left = np.split(joined, [len(joined) - len(joined) % length])
        yield from whole.reshape(-1, length)
    if len(left):
        yield left


@dataclass(frozen=True)
class PackedRows(Sequence[Record]):
    """Stored rows as the texts that they stand for."""

    entry: Entry
    tokenizer: Tokenizer

    def __len__(self) -> int:
        return self.entry.rows

    def __getitem__(self, row: Any) -> Any:
        return Record(row, self.tokenizer.decode(self.entry[row].tolist()), None, "")
