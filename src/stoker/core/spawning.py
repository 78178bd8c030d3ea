"""Check what a spawned worker needs: a script with a main guard, and picklable objects."""

import ast
import io
import os
import pickle
import sys
import traceback
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from stoker.core.errors import UserError
from stoker.core.patches import is_importing_main_in_child

T = TypeVar("T")
_REMEDY = (
    "Define it at the top level of a .py file that can be imported, "
    "or pass loader=notebook, which starts no process."
)

UNGUARDED_STATUS = 86


class NeedsInheritance(Exception):
    """An error for an object that can be passed to a process only when the process starts.

    `multiprocessing.Value` is such an object.
    """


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

    Arrays and tensors are shared with the original. If the Dataset cannot be copied, because it
    already has an open file or a lock, the original is returned.
    """
    # `--help` imports this module, and should not wait for torch.
    import torch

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


def exit_if_unguarded() -> None:
    """Exit with `UNGUARDED_STATUS` if this is a worker that is rerunning the user's script."""
    if is_importing_main_in_child():
        os._exit(UNGUARDED_STATUS)


def unguarded_error() -> UserError:
    """Return the error for a script that has no main guard, so that its workers ran it again."""
    script = getattr(sys.modules["__main__"], "__file__", "your script")
    return UserError(
        f"{script} has no main guard, so each worker process ran it again as it started.\n"
        "Put the lines that load data or train under the guard:\n\n"
        '    if __name__ == "__main__":\n'
        "        stoker.run(...)\n\n"
        "Or pass loader=notebook, which starts no process."
    )


def is_guarded() -> bool:
    """Return True if a spawned process can import the main script without reaching this call."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    # A notebook or an interactive prompt has no script for a worker to import.
    if script is None:
        return True

    frames = (frame for frame, _ in traceback.walk_stack(None))
    top = [
        f
        for f in frames
        if f.f_code.co_name == "<module>" and f.f_globals["__name__"] == "__main__"
    ]
    try:
        tree = ast.parse(Path(script).read_bytes())
    except (OSError, SyntaxError):
        return False
    tests = (node for node in tree.body if isinstance(node, ast.If))
    guards = [node for node in tests if "__name__ == '__main__'" in ast.unparse(node.test)]
    lines = [frame.f_lineno for frame in top[-1:]]
    # Outside the main thread, the script's frame is not on the stack, so `lines` is empty.
    return any(g.lineno <= line <= (g.body[-1].end_lineno or 0) for g in guards for line in lines)
