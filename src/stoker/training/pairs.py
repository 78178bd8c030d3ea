"""Which modules take a batch as a pair of inputs and labels, and not as a dict."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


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
