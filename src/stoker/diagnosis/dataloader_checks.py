"""The doctor's checks of an ordinary data module, which it can see only through its DataLoaders."""

from itertools import islice
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import SequentialSampler

from stoker.console import progress_bar, size
from stoker.diagnosis.data_checks import Identities, batch_norm_finding, identify
from stoker.diagnosis.findings import Finding
from stoker.loading.batch import same_tensors, samples_in
from stoker.loading.pickling import pickle_for_workers
from stoker.loading.worker import seeded_globals
from stoker.training.plain_data import PlainData, in_order, is_map_style

MAX_STREAMED_BATCHES = 1000  # A stream may have no end.


def read_everything(data: PlainData) -> Identities:
    """Load every sample of every split, and return a hash of each."""
    found = {}
    for split in ("test", "train", "val"):
        if split == "test" and data.can_score("test"):
            data.datamodule.setup("test")
        if split == "train" and data.can_score("test"):
            data.datamodule.setup("fit")
        rows: list[tuple[int, int]] = []
        count = 0
        for loader in data.loaders.of(split):
            batches: Any = islice(loader, MAX_STREAMED_BATCHES)
            if is_map_style(loader):
                batches = in_order(loader, batch_size=data.loaders.request.batch_size)
            with progress_bar(f"reading {split}", None) as bar:
                for batch in batches:
                    before, count = count, count + samples_in(batch)
                    rows += identify(batch, range(before, count))
                    bar.update()
        data.summary.counts[split] = count
        found[split] = np.array(rows, np.int64).reshape(-1, 2)
    return found


def first_batches(data: PlainData) -> list[Any]:
    """A few training batches, made with no workers if that can be done."""
    loader, *others = data.loaders.of("train")
    if is_map_style(loader) and not others:
        return list(islice(in_order(loader, batch_sampler=loader.batch_sampler), 3))
    return [batch for _, batch in islice(data.loaders.training_batches(0), 3)]


def shuffling(data: PlainData) -> Finding:
    """Fails if training has one order in every epoch."""
    loaders = [loader for loader in data.loaders.of("train") if is_map_style(loader)]
    if not loaders:
        return Finding("warn", "not checked, as the order is not a sampler's.")
    for loader in loaders:
        sampler = getattr(loader.batch_sampler, "sampler", None)
        if isinstance(sampler, SequentialSampler) and len(loader) > 1:
            return Finding("fail", "training has one order. Give its DataLoader shuffle=True.")
    return Finding("pass", "training is shuffled")


def steady_validation(data: PlainData) -> Finding:
    """Fails if the same validation samples come out differently."""
    for loader in filter(is_map_style, data.loaders.of("val")):
        twice = []
        for seed in (1, 2):
            with seeded_globals(seed):
                twice.append(next(iter(in_order(loader, batch_size=8)), None))
        if not same_tensors(*twice):
            return Finding(
                "fail",
                "the same val samples come out differently each time, so scores are noisy. "
                "Give validation a Dataset with no random transforms.",
            )
    return Finding("pass", "validation is not augmented")


def pickles(data: PlainData) -> Finding:
    """Raises an error that names whatever cannot be sent to a spawned worker."""
    loaders = [*data.loaders.of("train"), *data.loaders.of("val")]
    sent = [(own.dataset, own.collate_fn) for own in loaders if hasattr(own, "collate_fn")]
    return Finding("pass", f"each worker is sent {size(len(pickle_for_workers(sent)))}")


def spawned_worker(data: PlainData) -> Finding:
    """Fails unless a spawned worker can make a batch."""
    loader = data.loaders.of("train")[0]
    if not is_map_style(loader):
        return Finding("warn", "not checked, as the Dataset is not one of numbered items.")
    next(iter(in_order(loader, batch_size=2, num_workers=1, multiprocessing_context="spawn")))
    return Finding("pass", "a spawned worker gives batches")


def last_batch(data: PlainData, module: nn.Module) -> Finding:
    """Fails if batch norm would have to train on one sample."""
    loaders = filter(is_map_style, data.loaders.of("train"))
    smallest = min((len(rows) for loader in loaders for rows in loader.batch_sampler), default=2)
    return batch_norm_finding(module, smallest, "Give the DataLoader drop_last=True.")
