"""The parts of a task that only classification has."""

from typing import Any

import numpy as np

from stoker.console import log, say
from stoker.loading.balance import Weighted
from stoker.loading.data import Data
from stoker.reports.classes import ClassReport
from stoker.samples.labels import is_heavily_imbalanced
from stoker.training.class_scores import size_groups


def say_balance(data: Data, module: Any) -> None:
    """Say what makes up for classes of unequal size, for a module that lists its `corrections`."""
    sizes = [size for size in data.summary.class_counts if size]
    if not sizes or not hasattr(module, "corrections"):
        return
    corrections = list(module.corrections)
    if isinstance(data.sampler, Weighted):
        corrections.insert(0, "the sampler")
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
    module: Any, names: list[str], split: str, counts: dict[str, Any]
) -> ClassReport | None:
    """For a module that keeps `latest_counts`. `counts` are the split's, if it was scored."""
    if not hasattr(module, "latest_counts"):
        return None
    sizes, drawn = module.class_counts, module.drawn.tolist()
    names = names or [str(number) for number in range(len(drawn))]
    groups = size_groups(sizes) if len(set(sizes)) > 1 else {}
    # torchmetrics takes the axes off a tensor of one element, also in stored checkpoints.
    arrays = {name: np.atleast_1d(values.numpy()) for name, values in counts.items()}
    return ClassReport(names, sizes, drawn if any(drawn) else [], groups, split, arrays)
