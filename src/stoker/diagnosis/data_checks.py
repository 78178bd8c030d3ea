"""The doctor's checks of the data."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset

from stoker.console import progress_bar
from stoker.diagnosis.findings import Finding
from stoker.errors import some_of
from stoker.loading.batch import Batch, same_tensors, tensors_in
from stoker.loading.plan import Step
from stoker.loading.worker import fetch_here
from stoker.private import batch_norm_base
from stoker.samples.labels import is_heavily_imbalanced
from stoker.training.datamodule import DataModule
from stoker.training.plain_data import Data

LEAK_SHARE = 0.01  # Real datasets repeat a few samples by chance.

Identities = dict[str, np.ndarray]  # For each split, a hash and a row for each sample.


def read_everything(data: DataModule) -> Identities:
    """Load every sample of every split, and return a hash of each."""
    found = {}
    for split, samples in data.splits.items():
        loader, parts = data.loaders.in_order(samples), [np.empty((0, 2), np.int64)]
        with closing(loader.engine), progress_bar(f"reading {split}", len(loader)) as bar:
            before = 0
            for batch in loader:
                rows, before = range(before, loader.samples), loader.samples
                parts.append(np.array([*identify(batch, rows)], np.int64).reshape(-1, 2))
                bar.update()
        found[split] = np.concatenate(parts)
    return found


def readable(data: Data) -> Finding:
    """Warns of samples that were skipped."""
    if skipped := data.summary.skipped:
        first = data.summary.skipped_samples[0]
        return Finding("warn", f"{skipped:,} are skipped, such as {first}. Mend them to use them.")
    return Finding("pass", f"all {sum(filter(None, data.summary.counts.values())):,} samples")


def of_manifest(data: Data, name: str) -> Finding:
    """What one of the manifest's own checks has found."""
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
    """Fails on an empty class, and warns of rare ones that nothing makes up for."""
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
    """Looks for the same sample in two splits."""
    if not len(identities["train"]):
        return Finding("warn", "not checked, as the batches hold no tensor with a row a sample.")
    lines, worst = [], 0.0
    for split, other in (("val", "train"), ("test", "train"), ("test", "val")):
        if split in identities and other in identities:
            own, others = identities[split], identities[other]
            if len(shared := own[np.isin(own[:, 0], others[:, 0])]):
                twin = others[others[:, 0] == shared[0, 0]][0, 1]
                names = _name_of(data, split, shared[0, 1]), _name_of(data, other, twin)
                example = " = ".join(dict.fromkeys(name[-200:] for name in names))
                lines.append(f"{len(shared):,} of {split} also in {other}, such as {example}")
                worst = max(worst, len(shared) / len(own))
    if not lines:
        return Finding("pass", "no sample is in two splits")
    text = "\n".join([*lines, "They flatter the scores: keep each in one split only."])
    return Finding("fail" if worst > LEAK_SHARE else "warn", text)


def shuffling(data: DataModule) -> Finding:
    """Fails unless training changes its order, and evaluation keeps its own."""
    for split in data.loaders.plans:
        same = _first_rows(data, split, 0) == _first_rows(data, split, 1)
        if split == "train" and same and len(data.loaders.plans[split]) > 1:
            return Finding("fail", "training has one order in every epoch. Pass sampler=shuffle.")
        if split != "train" and not same:
            return Finding("fail", f"{split} changes its order. Give it a plan with train=False.")
    return Finding("pass", "training is shuffled, and evaluation is not")


def steady_validation(data: DataModule) -> Finding:
    """Fails if the same evaluation samples come out differently."""
    for split in data.loaders.plans.keys() - {"train"}:
        rows = _first_steps(data, split, 0)[0].rows
        first, second = (fetch_here(data.loaders.fetchers[split], rows, seed) for seed in (1, 2))
        if not same_tensors(first, second):
            return Finding(
                "fail",
                f"the same {split} samples come out differently each time, so scores are noisy. "
                "Take the random transforms out of augment.val, or give data.val its own Dataset.",
            )
    return Finding("pass", "validation and test are not augmented")


def value_range(prepared: Any) -> Finding:
    """Looks for inputs that are not normalised, or not finite."""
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
        return Finding("fail", f"{found}. Normalise once; inputs.mean and .std are for 0 to 1.")
    return Finding("warn", f"{found}. Scale the inputs to about 1, unless the network does.")


def last_batch(data: DataModule, module: nn.Module) -> Finding:
    """Fails if batch norm would have to train on one sample."""
    plan = data.loaders.plans["train"]
    is_stream = isinstance(plan, IterableDataset)  # Its steps are pieces, not batches.
    smallest = (
        data.loaders.request.batch_size if is_stream else min(len(s.rows) for s in plan.steps(0))
    )
    fix = "Raise loader.batch_size, or let the batch sampler drop that batch."
    return batch_norm_finding(module, smallest, fix)


def batch_norm_finding(module: nn.Module, smallest: int, fix: str) -> Finding:
    """`smallest` is the number of samples in the smallest training batch."""
    if smallest == 1 and any(isinstance(layer, batch_norm_base()) for layer in module.modules()):
        return Finding(
            "fail", f"a training batch has one sample, on which batch norm cannot train. {fix}"
        )
    return Finding("pass", "no batch is too small for batch norm")


def _name_of(data: Data, split: str, row: int) -> str:
    return data.splits[split].name(row) if split in data.splits else f"{split} sample {row}"


def _inputs(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {k: v for k, v in batch.items() if k not in ("label", "labels", "target", "index")}
    return batch[0] if isinstance(batch, list | tuple) else batch


def identify(batch: Any, rows: Any) -> Iterator[tuple[int, int]]:
    """A hash of each sample's inputs, and its row."""
    inputs = _inputs(batch)
    named = batch if isinstance(batch, Mapping) else {}
    tensors = [t for t in tensors_in(inputs) if t.ndim and len(t) == len(rows)]
    arrays = [
        t.detach().cpu().contiguous().reshape(len(t), -1).view(torch.uint8).numpy() for t in tensors
    ]
    if "input_ids" in named and "attention_mask" in named:  # Padding differs from batch to batch.
        ids, real = named["input_ids"].numpy(), named["attention_mask"].numpy() > 0
        arrays = [[row[mask] for row, mask in zip(ids, real, strict=True)]]  # type: ignore[list-item]
    if isinstance(batch, Batch):
        rows = batch["index"].tolist()
    for at, row in enumerate(rows if arrays else ()):
        digest = hashlib.blake2b(b"".join(array[at].tobytes() for array in arrays), digest_size=8)
        yield int.from_bytes(digest.digest(), signed=True), row


def _first_steps(data: DataModule, split: str, epoch: int) -> list[Step]:
    return list(islice(data.loaders.plans[split].steps(epoch), 20))


def _first_rows(data: DataModule, split: str, epoch: int) -> list[Any]:
    if isinstance(
        data.loaders.plans[split], IterableDataset
    ):  # It shuffles after its steps are run.
        with closing(iter(replace(data.loaders[split], epoch=epoch))) as batches:  # type: ignore[type-var]
            return [batch["index"].tolist() for batch in islice(batches, 20)]
    return [step.rows.tolist() for step in _first_steps(data, split, epoch)]
