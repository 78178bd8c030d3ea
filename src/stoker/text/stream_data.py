"""Texts that are too many to index: read and tokenised anew in each pass, in flat memory."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from stoker.console import log
from stoker.errors import UserError
from stoker.loading.loader import Loader
from stoker.loading.plan import Sequential, Shuffle
from stoker.loading.settings import Positive
from stoker.text.data import TextData
from stoker.text.scan import Scan
from stoker.text.stream import PieceFetcher, TextStream, held_out


class TextStreamData(TextData):
    """Labelled texts that are read and tokenised anew in each pass, through a shuffle buffer."""

    def __init__(
        self,
        shuffle_buffer: Positive = 20_000,
        steps_per_epoch: Positive | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        if type(self.sampler) not in (Shuffle, Sequential):
            raise UserError(
                "data=text_stream keeps no index of rows, so it cannot draw them by weight. "
                "Pass sampler=shuffle, or use data=text."
            )
        self.buffer = shuffle_buffer if type(self.sampler) is Shuffle else 0
        self.steps_per_epoch = steps_per_epoch
        self.streams: dict[str, TextStream] = {}

    def setup(self, stage: str | None = None) -> None:
        if self.loaders:
            return
        corpus, numbers = self.read()
        pieces, share = corpus.scans["train"].pieces, 0 if "val" in corpus.scans else self.val_share
        starts = np.array([piece.first_row for piece in pieces.pieces])
        held = lru_cache(1)(lambda number: held_out(pieces, number, share, self.seed))

        def in_training(row: int) -> bool:
            number = int(starts.searchsorted(row, "right")) - 1
            return not held(number)[row - starts[number]]

        self.choose_tokenizer(corpus, in_training)
        self._warn_if_sorted(corpus.scans["train"])
        fetchers = {
            split: PieceFetcher(scan.pieces, self.tokenizer, numbers)
            for split, scan in corpus.scans.items()
        }
        if share:
            fetchers["train"] = replace(fetchers["train"], held_share=share, seed=self.seed)
            fetchers["val"] = replace(fetchers["train"], held=True)

        request = self.request
        for split, fetcher in fetchers.items():
            train = split == "train"
            self.origins[split] = corpus.scans.get(split, corpus.scans["train"]), None
            self.summary.counts[split] = int(fetcher.counts().sum())
            if self.summary.counts[split]:
                self.streams[split] = TextStream(
                    fetcher,
                    self.collate,
                    request.batch_size,
                    self.seed,
                    train,
                    request.drop_last,
                    buffer=self.buffer if train else 0,
                    bucket=self.bucket,
                    steps_per_epoch=self.steps_per_epoch if train else None,
                )
        self.summary.cache, self.summary.class_counts = "stream", [0] * len(self.classes)
        for label, count in corpus.scans["train"].counts.items():
            self.summary.class_counts[numbers[label]] += round(count * (1 - share))
        self.serve(self.streams, fetchers, self.batch_bytes())

    def plain_loader(self, split: str) -> Loader:
        stream = replace(self.streams[split], train=False, buffer=0, steps_per_epoch=None)
        return self._loader_without_processes(stream.in_order(), stream.fetcher)

    def truncated_share(self) -> float:
        return self.seen["truncated"] / max(1, self.seen["texts"])

    def close(self, error: BaseException | None = None) -> None:
        for split in self.streams.keys() & self.plans.keys():
            self.plans[split].close()  # type: ignore[attr-defined]
        super().close(error)

    def _warn_if_sorted(self, scan: Scan) -> None:
        """Files that cannot be entered in the middle are mixed only by the buffer."""
        first = scan.entry.values[: min(self.buffer, len(scan) // 2)]
        stuck = scan.pieces.pieces[0].position is None and len(scan) > 2 * self.buffer > 0
        if stuck and len(set(first.tolist())) <= len(scan.names) // 2:
            log.warning(
                f"{scan.where} seems sorted by label, and a gzip or Parquet file is read in order. "
                "Unpack it to plain text, shuffle it once, or raise data.shuffle_buffer."
            )
