"""The parts of a task that only classification has."""

from typing import Any

import numpy as np
from lightning.pytorch import LightningModule

from stoker.console import log, say
from stoker.datamodules.base import DataModule
from stoker.labels import is_heavily_imbalanced
from stoker.loading.balance import Weighted
from stoker.models.class_scores import size_groups
from stoker.models.classifier import Classifier
from stoker.reports.classes import ClassReport


def say_balance(datamodule: DataModule, module: LightningModule) -> None:
    sizes = [size for size in datamodule.summary.class_counts if size]
    if not sizes or not isinstance(module, Classifier):
        return
    corrections = ["the sampler"] * isinstance(datamodule.sampler, Weighted) + module.corrections
    spread = f"classes run from {max(sizes):,} samples to {min(sizes):,}"
    if len(corrections) > 1:
        log.warning(
            f"{' and '.join(corrections)} each make up for the imbalance, so together they "
            "overshoot. Keep one: sampler=shuffle turns the sampler's off, and 0 the others."
        )
    elif corrections:
        say("balance", f"{spread}, corrected by {corrections[0]}")
    elif is_heavily_imbalanced(sizes):
        say("balance", f"{spread}, with no correction: try correction=deferred")


def class_report(
    module: Classifier, names: list[str], split: str, counts: dict[str, Any]
) -> ClassReport:
    """`counts` are those of `ClassScores` for the split, or none if no split was scored."""
    sizes, drawn = module.class_counts, module.drawn.tolist()
    names = names or [str(number) for number in range(len(drawn))]
    groups = size_groups(sizes) if len(set(sizes)) > 1 else {}
    # torchmetrics takes the axes off a tensor of one element, also in stored checkpoints.
    arrays = {name: np.atleast_1d(values.numpy()) for name, values in counts.items()}
    return ClassReport(names, sizes, drawn if any(drawn) else [], groups, split, arrays)
