"""Data for a trained model to score or label: one split, and no training data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.arrays.fetcher import ArrayFetcher
from stoker.console import log
from stoker.datamodules.base import DataModule, DataSummary, list_faults, refuse_faults
from stoker.errors import UserError
from stoker.images.augment import ImageFetcher, Transform
from stoker.images.device import with_normalized_image
from stoker.images.pixels import Pixels
from stoker.images.sources import Listing
from stoker.images.splits import Split, number_labels
from stoker.labels import NO_LABEL
from stoker.loading.batch import tensor_bytes
from stoker.loading.cache import build_in_memory
from stoker.loading.host import Host, usable_cores
from stoker.loading.parallel import in_parallel
from stoker.loading.plan import Sequential
from stoker.loading.settings import LoaderRequest
from stoker.loading.worker import Fetcher, fetch_here
from stoker.text.collate import PadCollate
from stoker.text.table import Record
from stoker.text.tokenizer import Tokenizer
from stoker.text.tokens import TextFetcher


@dataclass
class Samples:
    fetcher: Fetcher
    labels: np.ndarray
    name_of: Callable[[int], str]
    faults: list[str] = field(default_factory=list)
    lengths: np.ndarray | None = None


class UnseenData(DataModule):
    def __init__(
        self,
        name: str,
        samples: Samples,
        classes: list[str],
        inputs: Any,
        loader: LoaderRequest,
        host: Host,
    ) -> None:
        super().__init__(loader, Sequential(), 0, host)
        if not len(samples.labels):
            raise UserError(f"{name} holds nothing that this model takes. Check the path.")
        self.samples, self.inputs = samples, inputs
        self.summary = DataSummary(
            name, classes, skipped=len(samples.faults), skipped_samples=samples.faults
        )
        plan = self.plan("test", samples.labels, samples.lengths)
        batch_bytes = tensor_bytes(fetch_here(samples.fetcher, np.arange(1))) * loader.batch_size
        nearly_free = not isinstance(samples.fetcher, ImageFetcher)
        self.serve({"test": plan}, {"test": samples.fetcher}, batch_bytes, nearly_free)

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        return with_normalized_image(batch, self.inputs)

    def sample_name(self, split: str, row: int) -> str:
        return self.samples.name_of(row)


def image_samples(
    listing: Listing, pixels: Pixels, transform: Transform, classes: list[str], skip: bool
) -> Samples:
    labels = number_labels(listing, classes, "test")
    split, faults = Split(pixels, np.arange(len(labels)), labels), list(listing.bad_lines)
    if skip:
        unreadable = pixels.unreadable(usable_cores())
        faults += [f"{pixels.source.name(row)}: {cause}" for row, cause in unreadable.items()]
        split = split.only(~np.isin(split.rows, list(unreadable)))
    report_faults(faults, len(faults), skip)
    return Samples(ImageFetcher(split, transform), split.labels, split.name, faults)


def text_samples(
    chunk: Callable[[int], Sequence[Record]],
    chunks: int,
    labels: np.ndarray,
    tokenizer: Tokenizer,
    name_of: Callable[[int], str],
) -> Samples:
    """`chunk` gives the records a few hundred at a time."""
    encoded = in_parallel(
        lambda n: tokenizer.encode(chunk(n))[0],
        chunks,
        threads=usable_cores(),
        chunk=1,
        label="tokenising",
    )
    tokens = build_in_memory((row for rows in encoded for row in rows), {})
    collate, lengths = PadCollate(tokenizer.pad_id, tokenizer.pad_side), tokens.shapes[:, 0]
    fetcher = TextFetcher(
        tokens, np.arange(len(labels)), labels, lengths, collate, tokenizer.has_types
    )
    return Samples(fetcher, labels, name_of, lengths=lengths)


def array_samples(stored: Any, targets: np.ndarray | None) -> Samples:
    count = len(stored.values)
    labels = np.full(count, NO_LABEL) if targets is None else targets
    return Samples(ArrayFetcher(stored, np.arange(count), labels), labels, str)


def report_faults(faults: list[str], count: int, skip: bool) -> None:
    if not skip:
        refuse_faults(faults, count)
    elif faults:
        log.warning(f"Skipping {list_faults(faults, count)}")
