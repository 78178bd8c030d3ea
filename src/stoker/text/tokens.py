"""Tokenise a split once, a piece of its files at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers

from stoker.console import say
from stoker.loading.cache import Entry, entry_name
from stoker.loading.parallel import in_parallel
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
