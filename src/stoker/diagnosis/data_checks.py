"""The doctor's checks of the data."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker.console import progress_bar, size
from stoker.diagnosis import probing
from stoker.diagnosis.findings import Finding
from stoker.errors import some_of
from stoker.loading.batch import Batch, same_tensors, tensors_in
from stoker.loading.pickling import pickled_size
from stoker.private import batch_norm_base
from stoker.samples.labels import is_heavily_imbalanced
from stoker.training.plain_data import Data

LEAK_SHARE = 0.01  # Real datasets repeat a few samples by chance.

Identities = dict[str, np.ndarray]  # For each split, a hash and a row for each sample.


def read_everything(data: Data) -> Identities:
    """Load every sample of every split, and return a hash of each."""
    parts, counts = defaultdict(list), Counter[str]()
    with progress_bar("reading", None, unit=" samples") as bar:
        for split, count, batch in probing.every_batch(data):
            rows = range(counts[split], counts[split] + count)
            parts[split].append(np.array([*identify(batch, rows)], np.int64).reshape(-1, 2))
            counts[split] += count
            bar.update(count)
    # A user's DataLoaders may have no length.
    data.summary.counts = {split: counts[split] for split in data.summary.counts}
    return {split: np.concatenate(found) for split, found in parts.items()}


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
    if not len(identities.get("train", ())):
        return Finding("warn", "not checked, as the batches hold no tensor with a row a sample.")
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
    text = "\n".join([*lines, "They flatter the scores: keep each in one split only."])
    return Finding("fail" if worst > LEAK_SHARE else "warn", text)


def shuffling(data: Data) -> Finding:
    """Fails if training has one order in every epoch."""
    if (rows := probing.first_rows(data, 0)) is None:
        return Finding("warn", "not checked, as the order is not a sampler's.")
    if len(rows) > 1 and rows == probing.first_rows(data, 1):
        fix = _fix(data, "shuffling")
        return Finding("fail", f"training has one order in every epoch. {fix}")
    return Finding("pass", "training is shuffled")


def steady_validation(data: Data) -> Finding:
    """Fails if the same evaluation samples come out differently."""
    first, second = (probing.evaluation_batches(data, seed) for seed in (1, 2))
    for split in first:
        if not same_tensors(first[split], second[split]):
            return Finding(
                "fail",
                f"the same {split} samples come out differently each time, so scores are noisy. "
                + _fix(data, "validation"),
            )
    return Finding("pass", "evaluation is not augmented")


def on_cpu(batches: list[Any]) -> Finding:
    """Fails if the Dataset returns tensors that are on a GPU."""
    if devices := {str(t.device) for t in tensors_in(batches) if t.device.type != "cpu"}:
        fix = "Let the Dataset return CPU tensors: each batch is moved after it leaves the loader."
        return Finding("fail", f"the batches are on {devices.pop()}. {fix}")
    return Finding("pass", "the batches are on the CPU")


def pickles(data: Data) -> Finding:
    """Raises an error that names whatever cannot be sent to a spawned worker."""
    return Finding(
        "pass", f"each worker is sent {size(pickled_size(probing.sent_to_workers(data)))}"
    )


def spawned_worker(data: Data, inline: list[Any]) -> Finding:
    """Fails unless a spawned worker, as Windows and macOS have, gives the right batches."""
    if (spawned := probing.first_batches(data, spawned=True)) is None:
        return Finding("warn", "not checked, as the Dataset is not one of numbered items.")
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


def last_batch(data: Data, module: nn.Module) -> Finding:
    """Fails if batch norm would have to train on one sample."""
    has_batch_norm = any(isinstance(layer, batch_norm_base()) for layer in module.modules())
    if has_batch_norm and probing.smallest_batch(data) == 1:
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
