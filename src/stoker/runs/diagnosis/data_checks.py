"""The doctor's checks of the data, its loaders, and whether the model can learn one batch."""

import hashlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.utils.data import IterableDataset

from stoker.core.console import progress_bar, size
from stoker.core.errors import some_of
from stoker.core.patches import batch_norm_base
from stoker.core.spawning import pickled_size
from stoker.loading.loader import DataLoader
from stoker.loading.plan import Step
from stoker.loading.samplers import SamplerPlan
from stoker.loading.served import Served
from stoker.loading.worker import fetch_here, raising
from stoker.runs.diagnosis.host_checks import Finding
from stoker.runs.diagnosis.trials import TrialRunner, replay
from stoker.samples.batch import Batch, same_tensors, samples_in, tensors_in
from stoker.samples.labels import is_heavily_imbalanced
from stoker.training.plain_data import Data, as_stokers

# A user's stream may have no end.
MAX_STREAMED_BATCHES = 1000
_FIRST_BATCHES, _FIRST_STEPS = 3, 20

# The overlap between splits above which the check fails. Real datasets repeat a few samples by
# chance.
LEAK_SHARE = 0.01

# Maps each split to an array with the hash and the index of each sample.
Identities = dict[str, np.ndarray]

STEPS, SECONDS = 200, 90
# The fraction of the first loss to reach. Label smoothing keeps the loss from reaching zero.
ENOUGH = 0.5


def every_batch(data: Data) -> Iterator[tuple[str, int, Any]]:
    """Yield `(split, batch size, batch)` for one pass over each split, in order."""
    for split, loader in data.loaders_in_order():
        is_endless = not isinstance(loader, DataLoader) or isinstance(
            loader.dataset, IterableDataset
        )
        for batch in islice(loader, MAX_STREAMED_BATCHES if is_endless else None):
            yield split, getattr(loader, "last_count", 0) or samples_in(batch), batch


def first_batches(data: Data, spawned: bool) -> list[Any] | None:
    """Return a few training batches, made in this process or in a spawned worker.

    This returns None if a worker is asked for, and the training loader cannot be given one.
    """
    loaders = indexed_loaders(data, "train")
    if not loaders or (len(data.loaders_of("train")) > 1 and not spawned):
        batches = (batch for _, batch in data.training_batches(0))
        return None if spawned else list(islice(batches, _FIRST_BATCHES))
    settings: dict[str, Any] = {"pin_memory": False, "num_workers": 0}
    if spawned:
        settings |= {"engine": "processes", "num_workers": 1, "start_method": "spawn"}
    loader, split = loaders[0], _split_in_pool(loaders[0])
    with closing(loader.pool.with_settings(**settings)) as pool, closing(loader.plan) as plan:
        made = plan.batches(lambda steps, seed: raising(pool.run(split, steps, seed)), 0, 0)
        return [batch for _, batch in islice(made, _FIRST_BATCHES)]


def first_rows(data: Data, epoch: int) -> list[Any] | None:
    """Return the indices of an epoch's first training batches, or None if they are unknown."""
    if not (loaders := indexed_loaders(data, "train")):
        return None
    # A stream shuffles its samples after its steps have run.
    if isinstance(loaders[0].plan, IterableDataset):
        with closing(loaders[0].one_pass(epoch)) as batches:
            return [batch["index"].tolist() for batch in islice(batches, _FIRST_STEPS)]
    steps = islice(_steps(loaders[0], epoch), _FIRST_STEPS)
    return [np.asarray(step.rows).tolist() for step in steps]


def evaluation_batches(data: Data, seed: int) -> dict[str, Any]:
    """Return the first validation batch and the first test batch, made with this seed."""
    return {
        split: [
            fetch_here(loader.pool.fetchers[_split_in_pool(loader)], step.rows, seed)
            for loader in indexed_loaders(data, split)
            for step in islice(_steps(loader, 0), 1)
        ]
        for split in ("val", "test")
        # A user's data module has made its test split only if it was set up for testing.
        if split in data.splits or split == "val"
    }


def sent_to_workers(data: Data) -> object:
    """Return everything that a spawned worker has to unpickle."""
    loaders = [each for split in ("train", "val") for each in data.loaders_of(split)]
    ours = [each.pool.fetchers for each in loaders if isinstance(each, DataLoader)]
    others = [each for each in loaders if not isinstance(each, DataLoader)]
    return ours, [(each.dataset, each.collate_fn) for each in others if hasattr(each, "collate_fn")]


def smallest_batch(data: Data) -> int:
    """Return the size of the smallest training batch, as far as that can be known."""
    # The steps of a stream are pieces of its files, and not batches.
    planned = (each for each in indexed_loaders(data, "train") if each.batch_sampler is not None)
    planned = (each for each in planned if not isinstance(each.plan, IterableDataset))
    return min((len(step.rows) for loader in planned for step in _steps(loader, 0)), default=2)


def indexed_loaders(data: Data, split: str) -> list[DataLoader[Any]]:
    """Return a split's loaders of map-style Datasets, each as a `stoker.DataLoader`."""
    loaders = (
        as_stokers(each, data.context.seed, even_subclass=True) for each in data.loaders_of(split)
    )
    ours = (each for each in loaders if isinstance(each, DataLoader))
    return [each for each in ours if not isinstance(each.dataset, IterableDataset)]


def _steps(loader: DataLoader[Any], epoch: int) -> Iterator[Step]:
    plan = loader.plan
    return (replace(plan, sets_epoch=True) if isinstance(plan, SamplerPlan) else plan).steps(epoch)


def _split_in_pool(loader: DataLoader[Any]) -> str:
    return loader.collate_fn.split if isinstance(loader.collate_fn, Served) else ""


def read_everything(data: Data) -> Identities:
    """Load every sample of every split, and return a hash of each."""
    parts, counts = defaultdict(list), Counter[str]()
    with progress_bar("reading", None, unit=" samples") as bar:
        for split, count, batch in every_batch(data):
            rows = range(counts[split], counts[split] + count)
            parts[split].append(np.array([*identify(batch, rows)], np.int64).reshape(-1, 2))
            counts[split] += count
            bar.update(count)
    # A user's DataLoaders may have no length.
    data.summary.counts = {split: counts[split] for split in data.summary.counts}
    return {split: np.concatenate(found) for split, found in parts.items()}


def readable(data: Data) -> Finding:
    """Warn if any samples were skipped."""
    if skipped := data.summary.skipped:
        first = data.summary.skipped_samples[0]
        return Finding("warn", f"{skipped:,} are skipped, such as {first}. Fix them to use them.")
    return Finding("pass", f"all {sum(filter(None, data.summary.counts.values())):,} samples")


def of_manifest(data: Data, name: str) -> Finding:
    """Report the result of a check that was made while the data was read."""
    if warnings := data.splits.findings[name]:
        return Finding("warn", "\n".join(warnings))
    unused = data.splits.left_out.counts.total()
    passed = {
        "labels": "they look like what they are taken for",
        "splits": "no sample or group is on both sides",
        "pixels": "no band, page or range of values is left out",
        "files": f"all are used, but for {unused:,} that hold no sample",
    }
    return Finding("pass", passed[name])


def class_counts(data: Data, corrected: bool) -> Finding:
    """Fail if a class has no training samples, and warn of heavy imbalance with no correction."""
    sizes = data.summary.class_counts
    if not sizes:
        return Finding("pass", "the data does not list its classes")
    if empty := [name for name, count in zip(data.classes, sizes, strict=True) if not count]:
        return Finding("fail", f"nothing to train on for {some_of(empty)}. Add some, or drop them.")
    found = f"{len(sizes):,} classes, from {max(sizes):,} samples to {min(sizes):,}"
    if is_heavily_imbalanced(sizes) and not corrected:
        return Finding("warn", f"{found}. Try correction=deferred.")
    return Finding("pass", found)


def overlap(data: Data, identities: Identities) -> Finding:
    """Check that no sample is in two splits."""
    if not len(identities.get("train", ())):
        return Finding("warn", "not checked, as no tensor in the batches has one row per sample.")
    lines, worst = [], 0.0
    for split, other in (("val", "train"), ("test", "train"), ("test", "val")):
        if split in identities and other in identities:
            hashes, others = identities[split], identities[other]
            if len(shared := hashes[np.isin(hashes[:, 0], others[:, 0])]):
                twin = others[others[:, 0] == shared[0, 0]][0, 1]
                names = _name_of(data, split, shared[0, 1]), _name_of(data, other, twin)
                example = " = ".join(dict.fromkeys(name[-200:] for name in names))
                lines.append(f"{len(shared):,} of {split} also in {other}, such as {example}")
                worst = max(worst, len(shared) / len(hashes))
    if not lines:
        return Finding("pass", "no sample is in two splits")
    text = "\n".join([*lines, "These inflate the scores. Keep each sample in one split only."])
    return Finding("fail" if worst > LEAK_SHARE else "warn", text)


def shuffling(data: Data) -> Finding:
    """Fail if the training samples have the same order in every epoch."""
    if (rows := first_rows(data, 0)) is None:
        return Finding("warn", "not checked, as the training order does not come from a sampler.")
    if len(rows) > 1 and rows == first_rows(data, 1):
        fix = _fix(data, "shuffling")
        return Finding("fail", f"training has the same order in every epoch. {fix}")
    return Finding("pass", "training is shuffled")


def steady_validation(data: Data) -> Finding:
    """Fail if evaluation batches depend on the random seed."""
    first, second = (evaluation_batches(data, seed) for seed in (1, 2))
    for split in first:
        if not same_tensors(first[split], second[split]):
            return Finding(
                "fail",
                f"the same {split} samples come out differently each time, so scores are noisy. "
                + _fix(data, "validation"),
            )
    return Finding("pass", "evaluation is not augmented")


def on_cpu(batches: list[Any]) -> Finding:
    """Fail if the Dataset returns tensors that are on a GPU."""
    if devices := {str(t.device) for t in tensors_in(batches) if t.device.type != "cpu"}:
        fix = "Let the Dataset return CPU tensors: each batch is moved after it leaves the loader."
        return Finding("fail", f"the batches are on {devices.pop()}. {fix}")
    return Finding("pass", "the batches are on the CPU")


def pickles(data: Data) -> Finding:
    """Check that the data can be pickled for a spawned worker. The error names what cannot be."""
    return Finding("pass", f"each worker is sent {size(pickled_size(sent_to_workers(data)))}")


def spawned_worker(data: Data, inline: list[Any]) -> Finding:
    """Fail unless a spawned worker, as on Windows and macOS, reproduces the `inline` batches."""
    if (spawned := first_batches(data, spawned=True)) is None:
        return Finding("warn", "not checked, as the Dataset is not a map-style Dataset.")
    if not data.splits:
        return Finding("pass", "a spawned worker gives batches")
    if same_tensors(spawned, inline):
        return Finding("pass", "a spawned worker gives the same samples as inline loading")
    return Finding(
        "fail",
        "a spawned worker gives other samples than inline loading. The Dataset keeps state, such "
        "as its own random generator or a global that was set after import. Use the global "
        "generators, which are seeded for each batch, and pass other state to its constructor.",
    )


def value_range(prepared: Any) -> Finding:
    """Check that the inputs are finite and normalised."""
    values = next((t.float() for t in tensors_in(_inputs(prepared)) if t.is_floating_point()), None)
    if values is None:
        return Finding("pass", "the inputs are whole numbers, such as tokens")
    if not values.isfinite().all():
        return Finding("fail", "the inputs hold NaN or infinity. Fill those values in.")
    mean, deviation = values.mean().item(), values.std().item()
    found = f"mean {mean:.2f}, deviation {deviation:.2f}, {values.min():.2f} to {values.max():.2f}"
    if abs(mean) < 4 and 0.02 < deviation < 10:
        return Finding("pass", found)
    if values.ndim == 4:
        fix = "Normalise only once. inputs.mean and inputs.std assume pixel values from 0 to 1."
        return Finding("fail", f"{found}. {fix}")
    return Finding("warn", f"{found}. Scale the inputs to about 1, unless the network does.")


def last_batch(data: Data, module: nn.Module) -> Finding:
    """Fail if batch norm would have to train on a batch of one sample."""
    has_batch_norm = any(isinstance(layer, batch_norm_base()) for layer in module.modules())
    if has_batch_norm and smallest_batch(data) == 1:
        fault = "a training batch has one sample, on which batch norm cannot train."
        return Finding("fail", f"{fault} {_fix(data, 'last batch')}")
    return Finding("pass", "no batch is too small for batch norm")


def _name_of(data: Data, split: str, row: int) -> str:
    return data.splits[split].name(row) if split in data.splits else f"{split} sample {row}"


def _inputs(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {k: v for k, v in batch.items() if k not in ("label", "labels", "target", "index")}
    return batch[0] if isinstance(batch, list | tuple) else batch


def identify(batch: Any, rows: Any) -> Iterator[tuple[int, int]]:
    """Yield a hash of each sample's inputs, and the sample's index."""
    inputs = _inputs(batch)
    named = batch if isinstance(batch, Mapping) else {}
    tensors = [t for t in tensors_in(inputs) if t.ndim and len(t) == len(rows)]
    arrays = [
        t.detach().cpu().contiguous().reshape(len(t), -1).view(torch.uint8).numpy() for t in tensors
    ]
    # Hash only the real tokens, because padding differs from batch to batch.
    if "input_ids" in named and "attention_mask" in named:
        ids, real = named["input_ids"].numpy(), named["attention_mask"].numpy() > 0
        arrays = [[row[mask] for row, mask in zip(ids, real, strict=True)]]  # type: ignore[list-item]
    if isinstance(batch, Batch):
        rows = batch["index"].tolist()
    for at, row in enumerate(rows if arrays else ()):
        digest = hashlib.blake2b(b"".join(array[at].tobytes() for array in arrays), digest_size=8)
        yield int.from_bytes(digest.digest(), signed=True), row


# What to do about each check that fails: with Stoker's data modules, and with a user's own loaders.
_FIXES = {
    "shuffling": ("Pass sampler=shuffle.", "Give its DataLoader shuffle=True."),
    "validation": (
        "Take the random transforms out of augment.val, or give data.val its own Dataset.",
        "Give validation a Dataset with no random transforms.",
    ),
    "last batch": (
        "Raise loader.batch_size, or let the batch sampler drop that batch.",
        "Give the DataLoader drop_last=True.",
    ),
}


def _fix(data: Data, check: str) -> str:
    return _FIXES[check][0 if data.splits else 1]


class _Losses(Callback):
    def __init__(self) -> None:
        self.seen: list[float] = []
        self.deadline = time.monotonic() + SECONDS

    def learned(self) -> bool:
        first = self.seen[0]
        return len(self.seen) > 3 and max(self.seen[-3:]) < first - (1 - ENOUGH) * abs(first)

    def is_over(self) -> bool:
        if len(self.seen) >= STEPS or time.monotonic() > self.deadline:
            return bool(self.seen)
        return bool(self.seen) and (self.learned() or not math.isfinite(self.seen[-1]))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *others: Any
    ) -> None:
        self.seen.append(float(outputs["loss"]))


def overfits(runner: TrialRunner, batch: Any) -> Finding:
    """Fail unless training on one batch halves its loss."""
    runner.options = runner.options | {"accumulate_grad_batches": 1}
    batches = (batch for _, batch in replay((0, batch)))
    if not runner.module.automatic_optimization:
        return _moves_weights(runner, islice(batches, 10))
    losses = _Losses()
    runner.fit(takewhile(lambda _: not losses.is_over(), batches), [losses], STEPS + 1)
    seen = losses.seen
    found = f"on one batch, the loss went from {seen[0]:.3g} to {seen[-1]:.3g} in {len(seen)} steps"
    if losses.learned():
        return Finding("pass", found)
    if math.isfinite(seen[-1]) and len(seen) < STEPS:
        return Finding("warn", f"{found}, and time ran out. Try a smaller loader.batch_size.")
    return Finding("fail", f"{found}. Check optim.lr, frozen weights, the loss and the labels.")


def _moves_weights(runner: TrialRunner, batches: Iterable[Any]) -> Finding:
    """Check that training changes the weights and keeps them finite.

    This is for manual optimisation, as in a GAN, where there is no single loss that must fall.
    """
    before = {name: weight.detach().clone() for name, weight in runner.module.named_parameters()}
    runner.fit(batches, [], STEPS + 1)
    after = {name: weight.detach().cpu() for name, weight in runner.module.named_parameters()}
    if not all(weight.isfinite().all() for weight in after.values()):
        return Finding("fail", "the weights turned NaN or infinite. Lower the learning rates.")
    if all(name in before and weight.equal(before[name].cpu()) for name, weight in after.items()):
        return Finding(
            "fail", "no weight changed. Check the learning rates, and each optimiser's `step`."
        )
    return Finding("pass", "the weights change and stay finite; the module steps its optimisers")
