"""Texts that are too many to index: read and tokenised anew in each pass, in flat memory."""

from bisect import bisect_right
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from stoker.console import log
from stoker.data.text import TextData
from stoker.errors import UserError
from stoker.loading.loader import Loader
from stoker.loading.plan import Sequential, Shuffle
from stoker.loading.settings import Positive
from stoker.samples.hold_out import nothing_left_to_validate
from stoker.samples.left_out import Reason
from stoker.samples.manifest import Part, Selection
from stoker.samples.table import Record
from stoker.text.scan import Scan
from stoker.text.stream import Membership, PieceFetcher, TextStream

CHECKED_ROWS = 200_000  # Repeats and overlap are looked for among the first so many of a split.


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
        self.read(CHECKED_ROWS)
        self.choose_hold_out()
        members = self._members()
        scan, starts = self.scans["train"], [p.first_row for p in self.scans["train"].pieces.pieces]
        trained = lru_cache(1)(lambda n: members["train"][1].of_piece(n, scan.pieces.pieces[n]))

        def in_training(row: int) -> bool:
            number = bisect_right(starts, row) - 1
            return trained(number)[row - starts[number]]

        self.choose_tokenizer(in_training)
        self._warn_if_sorted(scan)
        fetchers = {
            split: PieceFetcher(self.scans[source].pieces, own, self.tokenizer, self.targets)
            for split, (source, own) in members.items()
        }
        self._sources = {split: source for split, (source, _) in members.items()}
        if "val" in fetchers and self.seen.inherited is not None:
            fetchers["val"] = self._without_inherited(fetchers["val"], self.seen.inherited)
        self.account_for({s: self._first_rows(self._sources[s], f) for s, f in fetchers.items()})

        request = self.request
        for split, fetcher in fetchers.items():
            train = split == "train"
            self.summary.counts[split] = int(fetcher.counts.sum())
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
        self.summary.cache, table = "stream", self.targets.table
        counts = np.zeros(len(self.classes if table is None else table), np.int64)
        share = 1 if members["train"][1].splitter is None else 1 - self.splitter.share()
        for label, count in self.manifest.parts["train"].counts().items():
            counts[self.targets.numbers[label]] += max(1, round(count * share))
        self.count_targets(counts)
        self.serve(self.streams, fetchers, self.batch_bytes())

    def plain_loader(self, split: str) -> Loader:
        stream = replace(self.streams[split], train=False, buffer=0, steps_per_epoch=None)
        return self._loader_without_processes(stream.in_order(), stream.fetcher)

    def own_folds(self, train: Part) -> list[int]:
        return self.scans["train"].folds

    def source_row(self, split: str, row: int) -> int:
        return row

    def declared_split(self, source: str) -> Any:
        raise UserError("data=text_stream keeps nothing for each text. Use data=text.")

    def truncated_share(self) -> float:
        return self.tally["truncated"] / max(1, self.tally["texts"])

    def close(self, error: BaseException | None = None) -> None:
        for split in self.streams.keys() & self.plans.keys():
            self.plans[split].close()  # type: ignore[attr-defined]
        super().close(error)

    def sample_name(self, split: str, row: int) -> str:
        return self._record(split, row).shown()

    def raw_sample(self, split: str, row: int) -> str | tuple[str, str]:
        return self._record(split, row).as_input()

    def _record(self, split: str, row: int) -> Record:
        return self.scans[self._sources[split]].pieces.record(row)

    def _members(self) -> dict[str, tuple[str, Membership]]:
        """Each split's scan, and which of its records are that split's."""
        members = {}
        for split in self.manifest.parts:
            scan = self.scans[split]
            ignored = tuple(at for at, label in enumerate(scan.counts) if label in self.ignored)
            members[split] = split, Membership(scan.entry, ignored)
        if "val" not in members and self.splitter.share():
            keys, hold_out = self.manifest.parts["train"].keys, self.hold_out
            has_repeats = self.seen.began_with > 1 and len(np.unique(keys)) < len(keys)
            unit = 2 if hold_out.is_grouped else 1 if has_repeats or self.splitter.folds else None
            kept = replace(
                members["train"][1],
                splitter=hold_out.splitter,
                unit=unit,
                own_folds=hold_out.own_folds,
            )
            members |= {"train": ("train", kept), "val": ("train", replace(kept, held=True))}
        return members

    def _without_inherited(self, val: PieceFetcher, inherited: np.ndarray) -> PieceFetcher:
        """Leave out of validation what the starting checkpoint was trained on."""
        rest = replace(val, members=replace(val.members, barred=np.sort(inherited)))
        if lost := int(val.counts.sum() - rest.counts.sum()):
            if not rest.counts.any():
                raise nothing_left_to_validate()
            self.manifest.left_out.add(self.scans[self._sources["val"]].where, Reason.TRAINED_ON)
            self.manifest.left_out.counts[Reason.TRAINED_ON.value] += lost - 1
        return rest

    def _first_rows(self, source: str, fetcher: PieceFetcher) -> Selection:
        """Those of a split's records that the manifest holds."""
        pieces = [piece for piece in fetcher.pieces.pieces if piece.first_row < CHECKED_ROWS]
        rows = np.concatenate([p.first_row + fetcher.places(n) for n, p in enumerate(pieces)])
        return Selection(source, rows[rows < CHECKED_ROWS], np.empty(0))

    def _warn_if_sorted(self, scan: Scan) -> None:
        """Files that cannot be entered in the middle are mixed only by the buffer."""
        first = scan.columns[0, : min(self.buffer, len(scan) // 2)]
        stuck = scan.pieces.pieces[0].position is None and len(scan) > 2 * self.buffer > 0
        if stuck and len(set(first.tolist())) <= len(scan.counts) // 2:
            log.warning(
                f"{scan.where} seems sorted by label, and a gzip or Parquet file is read in order. "
                "Unpack it to plain text, shuffle it once, or raise data.shuffle_buffer."
            )
