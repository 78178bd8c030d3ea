"""`data=text_stream`: batches from files that are too large to index.

The files are divided into pieces (byte ranges). Each epoch puts the pieces in a seeded order, and
each rank takes a contiguous shard of that order. Workers read and tokenise the pieces, and a
shuffle buffer mixes their records.
"""

import copy
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count, groupby, islice, repeat
from typing import ClassVar, NamedTuple, Self, cast

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from stoker.cache.entries import Entry
from stoker.core.console import log
from stoker.core.errors import UserError
from stoker.core.hashing import Purpose, seed_for
from stoker.core.host import Host
from stoker.core.parallel import stage
from stoker.loading.context import Context
from stoker.loading.plan import (
    Batches,
    Order,
    Run,
    Sequential,
    Shuffle,
    Step,
    bucketed,
    pool_steps,
    shares_of,
    step_sizes,
)
from stoker.loading.worker import raising
from stoker.readers.labelling import Labelling
from stoker.readers.splits import Splits
from stoker.readers.texts.read import TextOptions, list_texts
from stoker.readers.texts.scan import Piece, Pieces, Scan, changed
from stoker.samples.batch import Batch
from stoker.samples.field import Workload
from stoker.samples.hold_out import HoldOut, Splitter
from stoker.samples.samples import Samples
from stoker.text.collate import PadCollate
from stoker.text.field import Text
from stoker.text.tokenizer import Tokenizer

# Only this many rows at the start of each split are checked for duplicates and overlap.
CHECKED_ROWS = 200_000


class Sample(NamedTuple):
    """A tokenised text from a stream. `cut` is True if the text was truncated."""

    tokens: np.ndarray
    label: int
    row: int
    cut: bool


@dataclass(frozen=True)
class Membership:
    """The rule for which of a scan's records belong to a split, applied one piece at a time."""

    # The cache entry that contains the `columns` of a `Scan`.
    scan: Entry
    ignored: tuple[int, ...] = ()
    # Set if the validation split is held out from the training records.
    splitter: Splitter | None = None
    # True for the held-out records, and False for the rest.
    held: bool = False
    # The scan column whose equal values must stay in the same split, if any.
    unit: int | None = None

    # The folds in the table's fold column that are used for validation.
    table_folds: tuple[int, ...] | None = None
    # The sorted content hashes of the texts that must not be used for validation.
    barred: np.ndarray | None = None

    def of_piece(self, number: int, piece: Piece) -> np.ndarray:
        """Return a mask of the piece's records that belong to this split."""
        columns, splitter = self.scan[number].T, self.splitter
        is_used = ~np.isin(columns[0], self.ignored) if self.ignored else np.ones(piece.rows, bool)
        if self.barred is not None:
            places = self.barred.searchsorted(columns[1])
            is_used &= self.barred.take(places, mode="clip") != columns[1]
        if splitter is None:
            return is_used
        if self.table_folds is not None:
            held = np.isin(columns[-1].view(np.int64), self.table_folds)
        elif self.unit is not None:
            held = splitter.held_by_hash(columns[self.unit])
        else:
            held = splitter.held_in_piece(number, piece.first_row, piece.rows)
        return is_used & (held == self.held)


@dataclass(frozen=True)
class PieceFetcher:
    """A fetcher that reads and tokenises one split's records in a piece."""

    suits_threads: ClassVar[bool] = True

    pieces: Pieces
    members: Membership
    tokenizer: Tokenizer
    labelling: Labelling

    def places(self, number: int) -> np.ndarray:
        """Return the indices of the split's records within a piece."""
        return np.flatnonzero(self.members.of_piece(number, self.pieces.pieces[number]))

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of the split's records in each piece."""
        return np.array([len(self.places(number)) for number in range(len(self.pieces))])

    def __call__(self, rows: np.ndarray, seed: int) -> list[Sample]:
        number, start, stop = rows.tolist()
        with stage("read"):
            piece, records = self.pieces.pieces[number], self.pieces.read(number)
        places = self.places(number)[start:stop].tolist()
        records = [records[place] for place in places]
        if any(record.label not in self.labelling.indices for record in records):
            raise changed(self.pieces.tables[piece.table])
        with stage("tokenise"):
            encoded = self.tokenizer.encode(records)
        return [
            Sample(tokens, self.labelling.indices[record.label], piece.first_row + place, cut)
            for place, record, tokens, cut in zip(places, records, *encoded, strict=True)
        ]


@dataclass
class TextStream(IterableDataset):
    """The schedule of batches for a loader of streamed texts.

    In a plain `DataLoader` with `batch_size=None`, it yields one pass over the data.
    """

    fetcher: PieceFetcher
    collate: PadCollate
    batch_size: int
    seed: int
    train: bool
    drop_last: bool = False
    # The size of the shuffle buffer, in records. With 0, records come in file order.
    buffer: int = 0
    bucket: bool = False
    # None makes an epoch one pass over the data.
    steps_per_epoch: int | None = None
    rank: int = 0
    ranks: int = 1
    _rest: tuple[int, Iterator[tuple[int, Batch]]] | None = field(
        default=None, init=False, repr=False
    )

    def __len__(self) -> int:
        whole, tail = self._batch_sizes(self.rank)
        return self.steps_per_epoch or whole + len(tail)

    def __iter__(self) -> Iterator[Batch]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        mine = replace(self, rank=self.rank * workers + worker, ranks=self.ranks * workers)
        batches = mine._one_pass(lambda steps, _: (self.fetcher(s.rows, s.seed) for s in steps), 0)
        return (batch for _, batch in batches)

    def batches(self, run: Run, epoch: int, start: int) -> Batches:
        """Yield the batches of an epoch, from step `start` on.

        To start in the middle of a pass, the earlier records are read again, because the shuffle
        buffer depends on them.
        """
        if not self.steps_per_epoch:
            with closing(self._one_pass(run, epoch if self.train else 0)) as batches:
                yield from islice(batches, start, None)
            return
        # Each epoch continues the stream from where the previous epoch stopped.
        start, stop = epoch * self.steps_per_epoch + start, (epoch + 1) * self.steps_per_epoch
        if start >= stop:  # Seeking with nothing to yield would lose the place in the stream.
            return
        if self._rest is None or self._rest[0] > start:
            steps = len(replace(self, steps_per_epoch=None))
            passes = (self._one_pass(run, number) for number in count(start // steps))
            self._rest = start - start % steps, chain.from_iterable(passes)
        at, rest = self._rest
        for step, item in enumerate(islice(rest, start - at, stop - at), start + 1):
            self._rest = step, rest
            yield item

    def in_order(self) -> "TextStream":
        return replace(self, bucket=False)

    def close(self) -> None:
        """Drop the current pass, because its workers are about to stop."""
        self._rest = None
        self.fetcher.pieces.close()

    def _one_pass(self, run: Run, number: int) -> Batches:
        rng = np.random.default_rng(seed_for(Purpose.BATCH, self.seed, number, self.rank))
        whole, tail = self._batch_sizes(self.rank)
        pool = pool_steps(whole) if self.bucket else 1
        with closing(raising(run(self.steps(number), None))) as pieces:
            samples = _shuffled(chain.from_iterable(pieces), self.buffer, rng)
            for done in range(0, whole, pool):
                pooled = list(islice(samples, min(pool, whole - done) * self.batch_size))
                order: Sequence[int] = range(len(pooled))
                if self.bucket:
                    lengths = np.array([len(sample.tokens) for sample in pooled])
                    order = bucketed(lengths, self.batch_size, rng).tolist()
                for at in range(0, len(pooled), self.batch_size):
                    yield self._batch([pooled[n] for n in order[at : at + self.batch_size]])
            for size in tail:
                yield self._batch(list(islice(samples, size)))

    def _batch(self, samples: list[Sample]) -> tuple[int, Batch]:
        tokens, labels, rows, cut = zip(*samples, strict=True)
        with stage("collate"):
            batch = self.collate.stack(tokens, self.fetcher.tokenizer.has_types)
        field = self.fetcher.labelling.field
        batch["label"] = torch.from_numpy(field.values_of(field.sources[[*labels]]))
        batch["index"] = torch.tensor(rows)
        batch.truncated = sum(cut)
        return len(samples), batch

    def steps(self, epoch: int) -> Iterator[Step]:
        """Yield (piece, start, stop) for each piece that has records in this rank's shard."""
        shares = [
            w * self.batch_size + sum(t) for w, t in map(self._batch_sizes, range(self.ranks))
        ]
        start, stop = sum(shares[: self.rank]), sum(shares[: self.rank + 1])
        counts = self.fetcher.counts.tolist()
        for piece in self._piece_order(epoch):
            if max(start, 0) < min(stop, counts[piece]):
                yield Step(np.array([piece, max(start, 0), stop]), 0)
            start, stop = start - counts[piece], stop - counts[piece]

    def _piece_order(self, number: int) -> list[int]:
        pieces = self.fetcher.pieces.pieces
        # The pieces of a file that is not seekable stay together.
        keys = [-1 - p.table if p.position is None else at for at, p in enumerate(pieces)]
        runs = [list(run) for _, run in groupby(range(len(pieces)), keys.__getitem__)]
        if self.buffer:
            np.random.default_rng(seed_for(Purpose.ORDER, self.seed, number)).shuffle(runs)
        return [piece for run in runs for piece in run]

    def _batch_sizes(self, rank: int) -> tuple[int, list[int]]:
        """Return a rank's number of full batches in a pass, and the sizes of its last batches."""
        total = int(self.fetcher.counts.sum())
        whole, tail = step_sizes(total, self.batch_size, self.ranks, self.train, self.drop_last)
        return whole, shares_of(tail, rank, self.ranks)


def _shuffled(samples: Iterable[Sample], size: int, rng: np.random.Generator) -> Iterator[Sample]:
    samples = iter(samples)
    if not size:
        yield from samples
        return
    buffer = list(islice(samples, size))
    places = chain.from_iterable(rng.integers(size, size=4096).tolist() for _ in repeat(None))
    for sample, place in zip(samples, places, strict=False):
        buffer[place], sample = sample, buffer[place]
        yield sample
    yield from (buffer[place] for place in rng.permutation(len(buffer)))


def stream_texts(
    options: TextOptions, context: Context, shuffle_buffer: int, steps_per_epoch: int | None
) -> Splits:
    """Read texts like `read_texts`, but stream them so that memory use stays constant.

    New input for a trained model is not streamed.

    Args:
        options: Where the texts are, and how to read them.
        context: The run's context.
        shuffle_buffer: The number of records in the shuffle buffer.
        steps_per_epoch: The number of training batches in an epoch. None means one pass over the
            files.

    Returns:
        The splits, each with the fields `text` and `label`.

    Example:
        >>> options = TextOptions(root="reviews/*.jsonl")
        >>> splits = stream_texts(options, Context(), shuffle_buffer=20_000, steps_per_epoch=None)
    """
    if context.new_input:
        return list_texts(options, context, limit=None)[0]
    if options.feature_columns:
        raise UserError("data=text_stream does not support data.feature_columns. Pass data=text.")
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
    """The samples of one split of a stream.

    `members` says which records of the files belong to the split. A sample's index is its record's
    position in the files. The fields and the origin come from `start`, which lists only the first
    records. `counts` has the number of records for each label that is not ignored.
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
        """Divide the stream into training and validation. The split is seeded, not stratified."""
        splitter, ids, nothing = hold_out.splitter, self.origin.ids, np.empty(0, int)
        has_repeats = hold_out.seen.guesses.copies and len(np.unique(ids)) < len(ids)
        # Choose the scan column whose equal values must stay in the same split.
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
        """Return True if the record at this index in the files belongs to this split."""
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
        """Return the number of samples with each label. After a hold-out, these are estimates."""
        field, indices, _ = self.labelling
        counts = np.zeros(len(self.classes if field.table is None else field.table), np.int64)
        for label, size in self.counts.items():
            counts[field.sources[indices[label]]] += max(1, round(size * self.share))
        return counts

    def fetcher(self) -> PieceFetcher:
        return PieceFetcher(self.scan.pieces, self.members, self.tokenizer, self.labelling)

    def plan(self, order: Order) -> TextStream:
        if type(order.sampler) not in (Shuffle, Sequential):
            raise UserError(
                "data=text_stream keeps no index of rows, so it cannot sample them by weight. "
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
        """Warn if a file seems sorted by label and is not seekable.

        Only the shuffle buffer mixes the records of such a file.
        """
        scan = self.scan
        first = scan.columns[0, : min(buffer, len(scan) // 2)]
        is_stuck = scan.pieces.pieces[0].position is None and len(scan) > 2 * buffer > 0
        if is_stuck and len(set(first.tolist())) <= len(scan.counts) // 2:
            log.warning(
                f"{scan.where} seems sorted by label, and a gzip or Parquet file is read in order, "
                "so batches will be poorly shuffled. Unpack it to plain text, shuffle it once, or "
                "raise data.shuffle_buffer."
            )
