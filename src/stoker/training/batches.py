"""Get the inputs and targets from the usual kinds of batch, and pass them to a network."""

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
    """Call a network on the inputs of a batch.

    For a dict with an `image` or an `input`, that entry is the first argument. The dict's other
    tensors are passed by keyword if `forward` names them. For any other dict, such as a batch of
    tokenised text, all entries are passed by keyword. Labels and `index` are never passed.

    Args:
        network: The network to call.
        batch: A tensor, a dict, or a tuple or list whose first element contains the inputs.

    Returns:
        The network's outputs.

    Example:
        >>> logits = stoker.outputs_of(network, {"image": images, "label": labels})
        >>> logits = stoker.outputs_of(network, (images, labels))
    """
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
    """Return a batch's `image`, `input` or first element. For text, return a dict of tensors."""
    inputs = batch[0] if isinstance(batch, list | tuple) else batch
    if not isinstance(inputs, Mapping):
        return inputs
    for name in ("image", "input"):
        if name in inputs:
            return inputs[name]
    return {name: inputs[name] for name in inputs if name not in _NO_INPUTS}


def call_step(step: Callable[..., Any], batch: Any, index: int, loader: int | None) -> Any:
    """Call a `predict_step`, with the batch index and the loader index if it accepts them."""
    parameters = inspect.signature(step).parameters.values()
    takes_any = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters)
    count = 3 if takes_any else sum(p.kind != p.VAR_KEYWORD for p in parameters)
    return step(*(batch, index, loader or 0)[:count])


def targets_of(batch: Any) -> torch.Tensor:
    """Return the targets of a batch.

    Args:
        batch: A tuple or list whose second element is the targets, or a dict that has `label`,
            `labels` or `target`.

    Raises:
        UserError: If the batch has no targets.

    Example:
        >>> loss = criterion(stoker.outputs_of(network, batch), stoker.targets_of(batch))
    """
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return batch[1]
    for name in _TARGETS if isinstance(batch, Mapping) else ():
        if name in batch:
            return batch[name]
    raise UserError(
        "The batch has no targets. Let the Dataset return (input, target), or a dict with `label`, "
        "or set module._target_ to a LightningModule that reads this kind of batch."
    )


def class_numbers(labels: torch.Tensor) -> torch.Tensor:
    """Return the class index of each sample, as int64.

    Args:
        labels: Class indices of shape (N,), or class probabilities of shape (N, classes). For
            probabilities, the most likely class is returned.

    Example:
        >>> class_numbers(torch.tensor([[0.2, 0.8], [0.9, 0.1]]))
        tensor([1, 0])
    """
    return labels.argmax(dim=1) if labels.ndim > 1 else labels.long()


def check_labels(labels: Any, num_classes: int) -> None:
    """Check that each sample's label is a valid class index, or a row of class probabilities.

    The check reads the labels, so it waits for the GPU if they are on a GPU.

    Args:
        labels: The labels of one batch.
        num_classes: The number of classes.

    Raises:
        UserError: If the labels are not valid.

    Example:
        >>> check_labels(torch.tensor([0, 2, 1]), num_classes=3)
    """
    if not isinstance(labels, torch.Tensor):
        fault = f"labels such as {labels!r:.60}"
    elif labels.is_floating_point() and labels.shape[1:] == (num_classes,):
        if labels.min() >= 0 and (labels.sum(dim=1) - 1).abs().max() < 0.02:
            return
        fault = "rows of labels that are not probabilities"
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
        f"number from 0 to {num_classes - 1}. Return the class's index in the Dataset's "
        "`classes`, or correct data.classes."
    )


def takes_pairs(module: LightningModule) -> bool:
    """Return True if the module's steps unpack the batch as in `x, y = batch`, and read no key.

    The source code is followed into the methods and functions that receive the batch, under any
    argument name. A module that overrides `on_after_batch_transfer` always receives dicts, and may
    convert them in that hook.
    """
    if is_overridden("on_after_batch_transfer", module):
        return False
    visited: set[Any] = set()
    uses = {use for step in _STEPS for use in _uses(getattr(module, step), 0, module, visited)}
    return uses == {"unpacks"}


def _uses(
    function: Callable[..., Any], place: int | str, module: LightningModule, visited: set[Any]
) -> Iterator[str]:
    """Yield each way that a function uses the batch. `place` is the argument's index or name."""
    if (function, place) in visited:
        return
    visited.add((function, place))
    try:
        parameters = list(inspect.signature(function).parameters)
        batch = place if isinstance(place, str) else parameters[place]
        source = ast.parse(textwrap.dedent(inspect.getsource(function)))
    # The function's source code is not available.
    except (OSError, TypeError, ValueError, IndexError, SyntaxError):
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
    """Find the possible targets of `self(...)`, `self.f(...)`, `super().f(...)` or `f(...)`."""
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
