"""The parts of a task that only classification has."""

from typing import Any

from stoker.console import log, say
from stoker.loading.balance import Weighted
from stoker.loading.data import Data
from stoker.samples.labels import is_heavily_imbalanced


def say_balance(data: Data, module: Any) -> None:
    """Say what makes up for classes of unequal size, for a module that lists its `corrections`."""
    sizes = [size for size in data.summary.class_counts if size]
    if not sizes or not hasattr(module, "corrections"):
        return
    corrections = list(module.corrections)
    if isinstance(data.sampler, Weighted):
        corrections.insert(0, "the sampler")
    spread = (
        f"{data.summary.targets or 'classes'} run from {max(sizes):,} samples to {min(sizes):,}"
    )
    if len(corrections) > 1:
        log.warning(
            f"{' and '.join(corrections)} each make up for the imbalance, so together they "
            "overshoot. Keep one: sampler=shuffle turns the sampler's off, and 0 the others."
        )
    elif corrections:
        say("balance", f"{spread}, corrected by {corrections[0]}")
    elif is_heavily_imbalanced(sizes):
        advice = "sqrt" if data.summary.targets == "tags" else "deferred"
        say("balance", f"{spread}, with no correction: try correction={advice}")
