"""The texts as they were read, so that a run's lists hold even if the table is saved meanwhile."""

from collections.abc import Iterator, Sequence

import numpy as np

from stoker.loading.cache import entry_name
from stoker.readers.texts.scan import Scan, Store
from stoker.tables.table import Record

_BETWEEN_PAIR = b"\xff"  # No UTF-8 text holds this byte.


class KeptTexts(Sequence[Record]):
    """A split's texts by row, from the cache."""

    def __init__(self, scan: Scan, store: Store) -> None:
        def arrays() -> Iterator[np.ndarray]:
            for number in range(len(scan.pieces)):
                for _, text, pair, *_ in scan.pieces.read(number):
                    parts = [text] if pair is None else [text, pair]
                    yield np.frombuffer(_BETWEEN_PAIR.join(map(str.encode, parts)), np.uint8)
            scan.pieces.close()

        name = entry_name("texts", scan.where, scan.texts_digest)
        self._entry = store(name, arrays, scan.file_bytes, {})

    def __len__(self) -> int:
        return self._entry.rows

    def __getitem__(self, row: int) -> Record:  # type: ignore[override]
        text, between, pair = self._entry[row].tobytes().partition(_BETWEEN_PAIR)
        return Record(row, text.decode(), pair.decode() if between else None, "")
