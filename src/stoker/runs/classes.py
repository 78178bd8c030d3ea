"""Checks and messages that apply only to classification."""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

from lightning.pytorch import LightningModule

from stoker.core.console import log, say
from stoker.core.errors import Ambiguous, some_of
from stoker.images.field import Image
from stoker.images.libraries import Library
from stoker.loading.compiled_datasets import python_steps_in
from stoker.loading.dataset_samples import DatasetSamples
from stoker.loading.plan import Weighted
from stoker.samples.labels import is_heavily_imbalanced
from stoker.samples.samples import Samples
from stoker.training.plain_data import Data
from stoker.training.protocols import (
    CorrectsImbalance,
)

_MIRRORS = re.compile("Flip$|^Transpose$|^D4$|^SquareSymmetry$")
_SIDE = re.compile("left|right|左|右|counter-?(?=clockwise)|anti-?(?=clockwise)")


def check_flip(data: Data, typed: Collection[str]) -> None:
    """Report random flips, and raise `Ambiguous` if they would turn one class into another.

    Such classes are recognised by their names, such as "left" and "right". A flip whose probability
    the command sets is not checked.
    """
    if not data.splits.preprocessing or not isinstance(image := data.splits["train"].inputs, Image):
        return
    flips = dict(_flips_in(image.augment.train, "augment.train"))
    if not (flips := {key: p for key, p in flips.items() if p and key.lstrip("+") not in typed}):
        return
    off = [f"{key}=0" for key in flips]
    alike: dict[str, list[str]] = {}
    for name in data.classes:
        alike.setdefault(_SIDE.sub("", name.lower()), []).append(name)
    sided = (names for names in alike.values() if len({name.lower() for name in names}) > 1)
    if data.context.history.is_new_run and (pair := next(sided, None)):
        raise Ambiguous(
            f"Training mirrors images at random, which would turn {pair[0]!r} into {pair[1]!r}.",
            {
                "To leave the flip off": off,
                "If a mirror does not change them": [f"{key}={p}" for key, p in flips.items()],
            },
        )
    say("augment", f"training mirrors images at random; {' '.join(off)} stops that")


def python_steps(data: Data) -> list[str]:
    """Return each step of the data's transforms that is not compiled, with the reason."""
    steps = []
    for dataset in (
        each.dataset
        for split in ("train", "val")
        for each in data.loaders_of(split)
        if hasattr(each, "dataset")
    ):
        if isinstance(dataset, DatasetSamples) or not isinstance(dataset, Samples):
            steps += python_steps_in(
                dataset.dataset if isinstance(dataset, DatasetSamples) else dataset
            )
        elif isinstance(image := dataset.inputs, Image) and isinstance(image.transform, Library):
            has_boxes = any(getattr(field, "is_boxes", False) for field in dataset.fields.values())
            steps += image.transform.python_steps(has_boxes)
    return [*dict.fromkeys(steps)]


def _flips_in(transform: Any, key: str) -> Iterator[tuple[str, float]]:
    """Yield the override's key and the probability of each step that mirrors an image."""
    if hasattr(transform, "flip"):
        yield f"{key}.flip", transform.flip
    elif _MIRRORS.search(type(transform).__name__) and hasattr(transform, "p"):
        # `++` sets a key whether or not the config file has it.
        yield f"++{key}.p", transform.p
    steps = getattr(transform, "transforms", ())
    for place, step in enumerate(steps):
        yield from _flips_in(step, f"{key}.transforms.{place}")


def refuse_unordered_grades(data: Data, module: LightningModule, typed_classes: object) -> None:
    """Raise `Ambiguous` if a weighted kappa would use classes that are only sorted by name.

    A weighted kappa needs the classes in the order of their grades. If the classes can no longer be
    reordered, this only warns.
    """
    classes = data.classes
    kappas = (metric for metric in module.modules() if "Kappa" in type(metric).__name__)
    if len(classes) < 3 or not any(getattr(kappa, "weights", None) for kappa in kappas):
        return
    is_by_name = any(classes == sorted(classes, key=key) for key in (str, str.casefold))
    # A user's Dataset has already numbered its classes.
    can_reorder = bool(data.splits.preprocessing)
    if not is_by_name or (can_reorder and typed_classes) or _are_numbered(classes):
        return
    found = (
        f"Kappa weighs a mistake by the order of the classes, which is by name: {some_of(classes)}."
    )
    if not can_reorder or not data.context.history.is_new_run:
        log.warning(f"{found} Its scores mean nothing unless that is the order of the grades.")
        return
    listed = f"data.classes=[{','.join(map(repr, classes))}]"
    raise Ambiguous(found, {"With the list put in the order of the grades": [listed]})


def _are_numbered(classes: list[str]) -> bool:
    """Return True if the names are in a natural order, like `grade1`, `grade2` or `A`, `B`."""
    numbers = [re.search(r"-?\d+(\.\d+)?", name) for name in classes]
    rise = all(a and b and float(a[0]) < float(b[0]) for a, b in pairwise(numbers))
    return rise or "".join(classes).upper() == "ABCDEFGH"[: len(classes)]


def say_balance(data: Data, module: LightningModule) -> None:
    """Print how class imbalance is corrected, if the module lists its `corrections`."""
    sizes = [size for size in data.summary.class_counts if size]
    if not sizes or not isinstance(module, CorrectsImbalance):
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
            "overshoot. Keep only one correction. To turn off the sampler's, pass sampler=shuffle. "
            "To turn off any other, set it to 0."
        )
    elif corrections:
        say("balance", f"{spread}, corrected by {corrections[0]}")
    elif is_heavily_imbalanced(sizes):
        advice = "sqrt" if data.summary.targets == "tags" else "deferred"
        say("balance", f"{spread}, with no correction: try correction={advice}")
