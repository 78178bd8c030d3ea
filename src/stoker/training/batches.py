"""Feed a network or a module from any of the usual kinds of batch."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import FunctionType
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from stoker.core.console import say
from stoker.core.errors import UserError

_TARGETS = ("label", "labels", "target")
_NO_INPUTS = {*_TARGETS, "index", "own_label", "other_label", "other_share"}

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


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


def takes_pairs(module: LightningModule) -> bool:
    """Whether the module's steps unpack their batch, as in `x, y = batch`, and read no key of it.

    The batch is followed under any name, into the methods and functions that it is passed to.
    A module that has its own `on_after_batch_transfer` is given dicts, and may convert them there.
    """
    if is_overridden("on_after_batch_transfer", module):
        return False
    visited: set[Any] = set()
    uses = {use for step in _STEPS for use in _uses(getattr(module, step), 0, module, visited)}
    return uses == {"unpacks"}


def _uses(
    function: Callable[..., Any], place: int | str, module: LightningModule, visited: set[Any]
) -> Iterator[str]:
    """What a function does with the batch, which is the argument of this number or name."""
    if (function, place) in visited:
        return
    visited.add((function, place))
    try:
        parameters = list(inspect.signature(function).parameters)
        batch = place if isinstance(place, str) else parameters[place]
        source = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, ValueError, IndexError, SyntaxError):  # It has no source to read.
        return

    def is_batch(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == batch

    for node in ast.walk(source):
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=[_, _]), *_]) if is_batch(node.value):
                yield "unpacks"
            case ast.Subscript(slice=ast.Constant(value=str())) if is_batch(node.value):
                yield "reads a key"
            case ast.Call():
                arguments = [*enumerate(node.args), *((k.arg, k.value) for k in node.keywords)]
                for position, argument in arguments:
                    if position is not None and is_batch(argument):
                        for called in _called(node.func, function, module):
                            yield from _uses(called, position, module, visited)


def _called(name: ast.expr, caller: Any, module: LightningModule) -> list[Callable[..., Any]]:
    """The functions that `self(...)`, `self.f(...)`, `super().f(...)` or `f(...)` may call."""
    match name:
        case ast.Name(id="self"):
            return [module.forward]
        case ast.Attribute(value=ast.Name(id="self") | ast.Call(func=ast.Name(id="super"))):
            methods = (vars(base).get(name.attr) for base in type(module).__mro__)
            return [
                m.__get__(module) for m in methods if isinstance(m, FunctionType | staticmethod)
            ]
        case ast.Name():
            found = getattr(inspect.unwrap(caller), "__globals__", {}).get(name.id)
            return [found] if inspect.isfunction(found) else []
    return []
