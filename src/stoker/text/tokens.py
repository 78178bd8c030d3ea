"""Tokenise a split once, and make batches from the cached tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tokenizers
import torch

from stoker.console import say
from stoker.loading.batch import Batch
from stoker.loading.cache import Entry, entry_name
from stoker.loading.parallel import in_parallel
from stoker.loading.stages import stage
from stoker.samples.tags import TagTable
from stoker.samples.values import ValueTable
from stoker.text.collate import PadCollate
from stoker.text.scan import Pieces, Scan, Store
from stoker.text.tokenizer import Tokenizer


def tokenise(scan: Scan, tokenizer: Tokenizer, store: Store, threads: int) -> Entry:
    """Each row's tokens. The entry's note `truncated` counts the texts that were cut."""
    notes: dict[str, Any] = {"truncated": 0}

    def arrays() -> Iterator[np.ndarray]:
        say("cache", f"tokenising {len(scan):,} texts of {scan.where}")
        yield from token_rows(scan.pieces, tokenizer, threads, notes)
        scan.pieces.close()

    contents = tokenizer.definition.encode(), tokenizer.max_length, tokenizer.has_types
    name = entry_name("tokens", scan.where, scan.texts_digest, *contents, tokenizers.__version__)
    expected = min(2 * scan.file_bytes, 4 * tokenizer.max_length * len(scan))
    return store(name, arrays, expected, notes)


def token_rows(
    pieces: Pieces,
    tokenizer: Tokenizer,
    threads: int,
    notes: dict[str, Any],
) -> Iterator[np.ndarray]:
    """The tokens of each record of each piece, in order. Those that are cut count in `notes`."""
    encoded = in_parallel(
        lambda piece: tokenizer.encode(pieces.read(piece)),
        len(pieces),
        threads=threads,
        chunk=1,
        label="tokenising",
    )
    for rows, cut in encoded:
        notes["truncated"] += sum(cut)
        yield from rows


@dataclass(frozen=True)
class TextFetcher:
    """Row `i` of a split is text `rows[i]` of `tokens`, and has the label `labels[i]`."""

    suits_threads: ClassVar[bool] = True

    tokens: Entry
    rows: np.ndarray
    labels: np.ndarray
    lengths: np.ndarray
    collate: PadCollate
    has_types: bool
    targets: TagTable | ValueTable | None = None  # A label is then one of its rows.

    def __len__(self) -> int:
        return len(self.rows)

    def __call__(self, rows: np.ndarray, seed: int) -> Batch:
        starts = self.tokens.offsets.take(self.rows.take(rows))
        lengths = self.lengths.take(rows)
        with stage("collate"):
            batch = self.collate.gather(self.tokens.values, starts, lengths, self.has_types)
        labels = self.labels.take(rows)
        batch["label"] = torch.from_numpy(labels if self.targets is None else self.targets[labels])
        batch["index"] = torch.from_numpy(rows.astype(np.int64))
        return batch
