"""Pickle what spawned workers need, and name whatever cannot be sent to them."""

import io
import pickle
import sys
from types import FunctionType
from typing import Any

from stoker.errors import UserError

_REMEDY = (
    "Define it at the top level of a .py file that can be imported, "
    "or pass loader=notebook, which starts no process."
)


def is_defined_in_notebook(value: object) -> bool:
    """Whether a class, function or instance was defined where no spawned worker can import it."""
    in_main = getattr(value, "__module__", None) == "__main__"
    return in_main and not hasattr(sys.modules["__main__"], "__file__")


def pickle_for_workers(value: object) -> bytes:
    """The pickle of a value, or an error that names the part that cannot be sent."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(
            f"A {pickler.last_type} cannot be sent to worker processes: {error}. Create it when "
            "it is first used, or pass loader=notebook, which starts no process."
        ) from error
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    last_type = "value"

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type | FunctionType):
            self.last_type = type(value).__qualname__
            return NotImplemented
        name = f"{value.__module__}.{value.__qualname__}"
        if "<" in name:
            cause = "it is a lambda, or was defined inside a function"
        elif is_defined_in_notebook(value):
            cause = "it was defined in a notebook or at a prompt"
        else:
            return NotImplemented
        raise UserError(f"{name} cannot be sent to worker processes: {cause}. {_REMEDY}")
