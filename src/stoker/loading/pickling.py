"""Copy a user's objects for worker processes, and name whatever cannot be copied."""

import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from stoker.errors import UserError

T = TypeVar("T")
_REMEDY = (
    "Define it at the top level of a .py file that can be imported, "
    "or pass loader=notebook, which starts no process."
)


class NeedsInheritance(Exception):
    """An object, such as a `multiprocessing.Value`, can reach a process only as that starts."""


def is_defined_in_notebook(value: object) -> bool:
    """Return True if a class, function or instance is from code that no worker can import."""
    in_main = getattr(value, "__module__", None) == "__main__"
    return in_main and not hasattr(sys.modules["__main__"], "__file__")


def pickle_for_workers(value: object) -> bytes:
    """Pickle a value for one worker process. Its tensors move to shared memory, as with torch."""
    return _dump(value, _SharingPickler)


def pickled_size(value: object) -> int:
    """Return the size of a value's pickle, or raise a `UserError` if no worker could receive it."""
    try:
        return len(_dump(value, _Pickler))
    except NeedsInheritance:
        return 0


def private_copy(dataset: T) -> T:
    """Copy a Dataset, so that a file that it opens on first use stays closed in the original.

    Arrays and tensors are shared with the original. A Dataset that cannot be copied, as it already
    holds an open file or a lock, is returned as it is.
    """
    shared: list[object] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, np.ndarray | torch.Tensor | type | FunctionType | ModuleType):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return shared[place]

    try:
        Pickler(buffer := io.BytesIO()).dump(dataset)
        return Unpickler(io.BytesIO(buffer.getvalue())).load()
    # Pickling runs the user's code, which may raise anything.
    except Exception:
        return dataset


def _dump(value: object, pickler_type: type["_Pickler"]) -> bytes:
    pickler = pickler_type(buffer := io.BytesIO())
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        if "through inheritance" in str(error):
            raise NeedsInheritance from error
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


class _SharingPickler(_Pickler, ForkingPickler):
    pass
