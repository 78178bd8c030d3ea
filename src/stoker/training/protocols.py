"""Optional interfaces for modules, data modules, callbacks and loaders, beyond Lightning's hooks.

An object does not have to implement any of these protocols. Each protocol that it implements
enables the feature that the protocol's docstring describes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch

from stoker.reports.page import Card
from stoker.samples.samples import Samples


@runtime_checkable
class NamesItsTargets(Protocol):
    """A module that declares its kind of target.

    Its evaluation steps must return logits, or regression values in their original units. The run
    then writes the lists of mistakes and the cross-validation tables.
    """

    # "classes", "tags" (multi-label classification) or "values" (regression).
    target_kind: str


@runtime_checkable
class CountsClasses(Protocol):
    """A module that keeps counts per class. The run then writes per-class tables and plots."""

    # The number of training samples in each class.
    class_counts: list[int]
    # The counts per class from the latest validation or test.
    latest_counts: dict[str, torch.Tensor]
    # How often this rank has trained on each class.
    drawn: torch.Tensor


@runtime_checkable
class ScoresClasses(Protocol):
    """A module that computes its own scores per class. The run then writes them as a table."""

    # The scores from the latest validation or test. Each tensor has one entry per class.
    class_scores: dict[str, torch.Tensor]
    # The name of each entry. If this is empty, the entries are the classes of the data.
    scored_classes: Sequence[str]


@runtime_checkable
class CorrectsImbalance(Protocol):
    """A module that lists its corrections for class imbalance.

    The run then warns if the imbalance is corrected twice, or not at all.
    """

    # The config keys of the corrections that are in use.
    corrections: list[str]


@runtime_checkable
class ScalesValues(Protocol):
    """A module whose network outputs standardised regression values.

    The network cannot predict without the module, which restores the original units.
    """

    value_mean: torch.Tensor


@runtime_checkable
class RestartsFromBest(Protocol):
    """A callback that is notified when a resumed run has scored its best checkpoint again."""

    def restart_from(self, metrics: dict[str, float]) -> None: ...


@runtime_checkable
class Stateful(Protocol):
    """A loader whose position Lightning stores in each checkpoint."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


@runtime_checkable
class ShowsSamples(Protocol):
    """A data module that supplies its own pictures or rows for `report.html`.

    `cards` is called with each batch of a split and the output of the module's step, until the
    report has enough cards.
    """

    def cards(self, split: str, batch: Any, outputs: Any) -> Iterable[Card]: ...


@runtime_checkable
class WritesPredictions(Protocol):
    """A data module that writes the output of `task=predict`, in place of `predictions.csv`.

    `write_predictions` receives one pair for each sample of the test split, in any order. A pair
    contains the sample's index and its part of the output of `predict_step`. The method returns the
    file or folder that it has created in `folder`.
    """

    def write_predictions(
        self, predictions: Iterable[tuple[int, dict[str, Any]]], folder: Path
    ) -> Path: ...


@runtime_checkable
class ShowsPredictions(Protocol):
    """A data module that supplies pictures or rows for the `report.html` of `task=predict`.

    `prediction_cards` receives a sample's index and its part of the output of `predict_step`.
    """

    def prediction_cards(
        self, samples: Samples, index: int, outputs: dict[str, Any]
    ) -> Iterable[Card]: ...


@runtime_checkable
class AnswersInputs(Protocol):
    """A data module that decides what a call of `stoker.load(RUN)` returns.

    `answers` receives the samples that were made from the user's inputs, and the same pairs as
    `WritesPredictions.write_predictions`. It returns one result for each input.
    """

    def answers(
        self, samples: Samples, predictions: Iterable[tuple[int, dict[str, Any]]]
    ) -> Any: ...


class ImageTask(NamedTuple):
    """The description of a segmentation, detection or embedding model for `task=export`.

    Args:
        targets: "masks", "boxes" or "embeddings".
        outputs: A function from a batch of images to the named outputs of the ONNX model. Those are
            `logits` for masks, `boxes` and `scores` for boxes, and `embedding` for embeddings.
        settings: Further entries for `model.json`.

    Example:
        >>> task = ImageTask("masks", lambda images: {"logits": network(images)})
    """

    targets: Literal["masks", "boxes", "embeddings"]
    outputs: Callable[[torch.Tensor], dict[str, torch.Tensor]]
    settings: Mapping[str, Any] = {}


@runtime_checkable
class ExportsImageTask(Protocol):
    """A module for images that `task=export` is not to treat as a classifier."""

    def for_export(self) -> ImageTask: ...


def kind_learnt_by(module: object) -> str | None:
    """Return the module's kind of target ("classes", "tags" or "values"), or None if unknown."""
    if isinstance(module, NamesItsTargets):
        return module.target_kind
    return "classes" if isinstance(module, CountsClasses) else None


def latest_counts_of(module: object) -> dict[str, torch.Tensor]:
    """Return the module's latest counts or scores per class, or an empty dict if it has none."""
    if isinstance(module, ScoresClasses):
        return module.class_scores
    return module.latest_counts if isinstance(module, CountsClasses) else {}
