"""Feed a network from any of the usual kinds of batch."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import nn

from stoker.console import say
from stoker.errors import UserError

_TARGETS = ("label", "labels", "target")
_NO_INPUTS = {*_TARGETS, "index", "own_label", "other_label", "other_share"}


def outputs_of(network: nn.Module, batch: Any) -> torch.Tensor:
    """Call the network on a batch. A text's tensors go by name, as do those beside an `image`."""
    inputs = inputs_of(batch)
    if isinstance(inputs, Mapping):
        return network(**inputs)
    entries = batch[0] if isinstance(batch, list | tuple) else batch
    if not isinstance(entries, Mapping):
        return network(inputs)
    others = (
        name for name, value in entries.items() if torch.is_tensor(value) and value is not inputs
    )
    names = tuple(name for name in others if name not in _NO_INPUTS)
    taken = _taken_by(type(network).forward, names) if names else ()
    return network(inputs, **{name: entries[name] for name in taken})


@cache
def _taken_by(forward: Callable[..., Any], names: tuple[str, ...]) -> list[str]:
    named = list(inspect.signature(forward).parameters)[2:]
    if unused := [name for name in names if name not in named]:
        listed = ", ".join(f"`{name}`" for name in unused)
        say(
            "inputs",
            f"the network is not given {listed}, which {forward.__qualname__} does not name",
        )
    return [name for name in names if name in named]


def inputs_of(batch: Any) -> Any:
    """A batch's `image`, its `input` or its first part; for a text, a dict of its tensors."""
    inputs = batch[0] if isinstance(batch, list | tuple) else batch
    if not isinstance(inputs, Mapping):
        return inputs
    for name in ("image", "input"):
        if name in inputs:
            return inputs[name]
    return {name: inputs[name] for name in inputs if name not in _NO_INPUTS}


def call_step(step: Callable[..., Any], batch: Any, index: int, loader: int | None) -> Any:
    """Call a `predict_step` with as many of the batch's number and its loader's as it takes."""
    parameters = inspect.signature(step).parameters.values()
    takes_any = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters)
    count = 3 if takes_any else sum(p.kind != p.VAR_KEYWORD for p in parameters)
    return step(*(batch, index, loader or 0)[:count])


def targets_of(batch: Any) -> torch.Tensor:
    """A batch's second part, or its `label`, `labels` or `target`."""
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return batch[1]
    for name in _TARGETS if isinstance(batch, Mapping) else ():
        if name in batch:
            return batch[name]
    raise UserError(
        "The batch has no targets. Let the Dataset return (input, target), or a dict with `label`, "
        "or set module._target_ to a LightningModule that knows this batch."
    )


def class_numbers(labels: torch.Tensor) -> torch.Tensor:
    """Each sample's class, which for a row of probabilities is the likeliest."""
    return labels.argmax(dim=1) if labels.ndim > 1 else labels.long()


def check_labels(labels: Any, num_classes: int) -> None:
    """Refuse what is neither one class number a sample, nor a probability for each class."""
    if not isinstance(labels, torch.Tensor):
        fault = f"labels such as {labels!r:.60}"
    elif labels.is_floating_point() and labels.shape[1:] == (num_classes,):
        if labels.min() >= 0 and (labels.sum(dim=1) - 1).abs().max() < 0.02:
            return
        fault = "rows of labels that are no probabilities"
    elif labels.ndim != 1:
        fault = f"labels of the shape {[*labels.shape[1:]]} for each sample"
    else:
        whole = labels.long()
        wrong = labels[(whole != labels) | (whole < 0) | (whole >= num_classes)]
        if not len(wrong):
            return
        fault = f"the label {wrong[0].item():g}"
    raise UserError(
        f"The Dataset gives {fault}, and with {num_classes:,} classes each label must be one whole "
        f"number from 0 to {num_classes - 1}. Return the class's place in the Dataset's "
        "`classes`, or correct data.classes."
    )
