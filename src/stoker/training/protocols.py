"""What a run asks of a module, a data module, a callback or a loader, beyond Lightning's hooks.

None of it is needed. Each thing that an object has switches on the feature that is named.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from stoker.reports.page import Card


@runtime_checkable
class NamesItsTargets(Protocol):
    """A module whose evaluation steps return logits, or values in their own units.

    It gets the lists of mistakes, and the tables of folds.
    """

    target_kind: str  # `classes`, `tags` or `values`.


@runtime_checkable
class CountsClasses(Protocol):
    """A module that gets the tables and plots by class."""

    class_counts: list[int]  # In the training split.
    latest_counts: dict[str, torch.Tensor]  # From its latest validation or test.
    drawn: torch.Tensor  # How often this rank has trained on each class.


@runtime_checkable
class CorrectsImbalance(Protocol):
    """A module for which the run warns if the imbalance is made up for twice, or not at all."""

    corrections: list[str]  # The keys that are in use.


@runtime_checkable
class ScalesValues(Protocol):
    """A module whose network gives standardised values, and so cannot predict without it."""

    value_mean: torch.Tensor


@runtime_checkable
class RestartsFromBest(Protocol):
    """A callback that is told when a resumed run has scored its best checkpoint anew."""

    def restart_from(self, metrics: dict[str, float]) -> None: ...


@runtime_checkable
class Stateful(Protocol):
    """A loader whose place Lightning stores in each checkpoint."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


@runtime_checkable
class ShowsSamples(Protocol):
    """A data module that hands `report.html` pictures or rows of its own.

    It is given batches of a split, with what the module's step returned, until there are enough.
    """

    def cards(self, split: str, batch: Any, outputs: Any) -> Iterable[Card]: ...


@runtime_checkable
class WritesPredictions(Protocol):
    """A data module that writes the files of `task=predict`, in place of `predictions.csv`.

    It is given each row of the split `test`, in any order, with its part of what `predict_step`
    returned. It returns the file or the folder that it has made in `folder`.
    """

    def write_predictions(
        self, predictions: Iterable[tuple[int, dict[str, Any]]], folder: Path
    ) -> Path: ...


def kind_learnt_by(module: object) -> str | None:
    """`classes`, `tags` or `values`, if the module says which it learns."""
    if isinstance(module, NamesItsTargets):
        return module.target_kind
    return "classes" if isinstance(module, CountsClasses) else None


def latest_counts_of(module: object) -> dict[str, torch.Tensor]:
    """Empty for a module that keeps none."""
    return module.latest_counts if isinstance(module, CountsClasses) else {}
