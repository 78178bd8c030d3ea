"""The parts of a task that only classification has."""

from pathlib import Path
from typing import Any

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


def report_classes(
    module: Classifier, names: list[str], split: str, counts: dict[str, Any], folder: Path
) -> dict[str, Any]:
    """Write the class reports of a scored split, and return their part of `result.json`."""
    sizes, drawn = module.class_counts, module.drawn.tolist()
    names = names or [str(number) for number in range(len(drawn))]
    groups = size_groups(sizes) if len(set(sizes)) > 1 else {}
    arrays = {name: values.numpy() for name, values in counts.items()}
    report = ClassReport(names, sizes, drawn if any(drawn) else [], groups, split, arrays)
    report.write(folder)
    scores = {"split": split, "recall": report.recalls()} if counts else {}
    return {
        "per_class": scores
        | ({"drawn": dict(zip(names, drawn, strict=True))} if any(drawn) else {})
    }
