"""Texts that are too many to index, as `Samples`: read and tokenised anew in each pass."""

import copy
from bisect import bisect_right
from dataclasses import replace
from typing import Self, cast

import numpy as np

from stoker.console import log
from stoker.data.context import Context
from stoker.data.splits import Splits
from stoker.errors import UserError
from stoker.fields.samples import Samples
from stoker.fields.text import Text
from stoker.loading.host import Host
from stoker.loading.plan import Order, Sequential, Shuffle
from stoker.loading.settings import Workload
from stoker.readers.labelling import Labelling
from stoker.readers.texts.read import TextOptions, list_texts
from stoker.readers.texts.scan import Scan
from stoker.readers.texts.stream import Membership, PieceFetcher, TextStream
from stoker.samples.hold_out import HoldOut
from stoker.text.collate import PadCollate
from stoker.text.tokenizer import Tokenizer

CHECKED_ROWS = 200_000  # Repeats and overlap are looked for among the first so many of a split.


def stream_texts(
    options: TextOptions, context: Context, shuffle_buffer: int, steps_per_epoch: int | None
) -> Splits:
    """As `read_texts`, in flat memory. New input for a trained model is read whole."""
    if context.new_input:
        return list_texts(options, context, limit=None)[0]
    if options.feature_columns:
        raise UserError("A stream takes no data.feature_columns. Pass data=text.")
    splits, manifest, scans = list_texts(options, context, CHECKED_ROWS)
    for split, part in manifest.parts.items():
        if counts := part.counts():
            texts = Text(scans[split], None).only(np.arange(len(part.codes)))
            start = Samples(part.origin(), text=texts, label=manifest.label_field(split))
            splits[split] = StreamedSamples(
                start, scans[split], manifest.labelling, counts, shuffle_buffer, steps_per_epoch
            )
    return splits


class StreamedSamples(Samples):
    """`members` says which records of the files these are. A row is a record's place in them.

    Its fields and its origin are those of `start`, which lists the first records only. `counts`
    says how many records have each of the labels that are not ignored.
    """

    tokenizer: Tokenizer
    collate: PadCollate

    def __init__(
        self,
        start: Samples,
        scan: Scan,
        labelling: Labelling,
        counts: dict[str, int],
        shuffle_buffer: int,
        steps_per_epoch: int | None,
    ) -> None:
        super().__init__(start.origin, **start.fields)  # type: ignore[arg-type]
        self.start, self.scan, self.labelling, self.counts = start, scan, labelling, counts
        self.shuffle_buffer, self.steps_per_epoch = shuffle_buffer, steps_per_epoch
        ignored = tuple(code for code, label in enumerate(scan.counts) if label not in counts)
        self.members, self.share = Membership(scan.entry, ignored), 1.0
        self.count = sum(counts.values())

    def __len__(self) -> int:
        return self.count

    def divided(self, hold_out: HoldOut) -> tuple[Self, Self, np.ndarray]:
        """The hold-out is seeded, but not stratified."""
        splitter, ids, nothing = hold_out.splitter, self.origin.ids, np.empty(0, int)
        has_repeats = hold_out.seen.guesses.copies and len(np.unique(ids)) < len(ids)
        # The column of the scan whose equal values stay on one side.
        unit = 2 if hold_out.is_grouped else 1 if has_repeats or splitter.folds else None
        if not splitter.share():
            unit = None
        kept = replace(self.members, splitter=splitter, unit=unit, table_folds=hold_out.table_folds)
        train, val = self._of(kept), self._of(replace(kept, held=True))
        train.share = 1 - splitter.share()
        return train, val, nothing

    def without(self, ids: np.ndarray) -> tuple[Self, list[str]]:
        rest = self._of(replace(self.members, barred=np.sort(ids)))
        return rest, [self.scan.where] if len(rest) < len(self) else []

    def with_tokenizer(self, tokenizer: Tokenizer, collate: PadCollate) -> Self:
        changed = copy.copy(self)
        changed.tokenizer, changed.collate = tokenizer, collate
        text = cast(Text, self.fields["text"]).with_tokenizer(tokenizer, collate)
        changed.fields = self.fields | {"text": text.only(np.arange(len(self.start)))}
        return changed

    def has_row(self, row: int) -> bool:
        """Whether this record of the files is one of the samples."""
        pieces = self.scan.pieces.pieces
        number = bisect_right(pieces, row, key=lambda piece: piece.first_row) - 1
        return self.members.of_piece(number, pieces[number])[row - pieces[number].first_row]

    def ids(self) -> None:
        return None

    def comparable(self) -> Samples:
        pieces = [piece for piece in self.scan.pieces.pieces if piece.first_row < CHECKED_ROWS]
        are_members = [self.members.of_piece(number, piece) for number, piece in enumerate(pieces)]
        return self.start.only(np.concatenate(are_members)[:CHECKED_ROWS])

    def name(self, row: int) -> str:
        return self.scan.pieces.record(row).shown()

    def original(self, row: int) -> str | tuple[str, str]:
        return self.scan.pieces.record(row).as_input()

    def label_counts(self) -> np.ndarray:
        """With a hold-out, these are estimates."""
        field, indices, _ = self.labelling
        counts = np.zeros(len(self.classes if field.table is None else field.table), np.int64)
        for label, count in self.counts.items():
            counts[field.sources[indices[label]]] += max(1, round(count * self.share))
        return counts

    def fetcher(self) -> PieceFetcher:
        return PieceFetcher(self.scan.pieces, self.members, self.tokenizer, self.labelling)

    def plan(self, order: Order) -> TextStream:
        if type(order.sampler) not in (Shuffle, Sequential):
            raise UserError(
                "data=text_stream keeps no index of rows, so it cannot draw them by weight. "
                "Pass sampler=shuffle, or use data=text."
            )
        buffer = self.shuffle_buffer if type(order.sampler) is Shuffle else 0
        self._warn_if_sorted(buffer)
        return TextStream(
            self.fetcher(),
            self.collate,
            order.batch_size,
            order.seed,
            order.train,
            order.drop_last,
            buffer,
            order.bucket,
            self.steps_per_epoch if order.train else None,
        )

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(True, batch_size * self.tokenizer.max_length * 24)

    def _of(self, members: Membership) -> Self:
        changed, pieces = copy.copy(self), enumerate(self.scan.pieces.pieces)
        changed.members = members
        changed.count = sum(int(members.of_piece(*piece).sum()) for piece in pieces)
        return changed

    def _warn_if_sorted(self, buffer: int) -> None:
        """Files that cannot be entered in the middle are mixed only by the buffer."""
        scan = self.scan
        first = scan.columns[0, : min(buffer, len(scan) // 2)]
        is_stuck = scan.pieces.pieces[0].position is None and len(scan) > 2 * buffer > 0
        if is_stuck and len(set(first.tolist())) <= len(scan.counts) // 2:
            log.warning(
                f"{scan.where} seems sorted by label, and a gzip or Parquet file is read in order. "
                "Unpack it to plain text, shuffle it once, or raise data.shuffle_buffer."
            )
