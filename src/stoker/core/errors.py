"""The errors that a user can fix without reading a traceback."""

import pkgutil
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from stoker.core.console import as_command, printable
from stoker.core.secrets import hidden


class UserError(Exception):
    """A mistake in the config or data. The message names the thing, the cause and the fix."""

    def __str__(self) -> str:
        return printable(hidden(super().__str__()))


class Ambiguous(UserError):
    """The data can be read in several ways. `readings` has the overrides that choose each."""

    def __init__(self, found: str, readings: dict[str, list[str]] | None = None) -> None:
        self.found, self.readings = found, readings or {}
        super().__init__(self._with_lines(lambda keys: f"pass {as_command(keys)}"))

    def with_commands(self, command: Callable[[list[str]], str]) -> UserError:
        """The same error, with a whole command below each reading."""
        return UserError(
            self._with_lines(lambda keys: f"pass {as_command(keys)}\n  {command(keys)}")
        )

    def _with_lines(self, advice: Callable[[list[str]], str]) -> str:
        lines = (f"{reading}, {advice(keys)}" for reading, keys in self.readings.items())
        return "\n".join([self.found, *lines])


class SampleError(UserError):
    """One sample cannot be read."""


class Unreadable(Exception):
    """A file gives no image. The message is the cause alone, without the path."""


def status_of(error: BaseException) -> int:
    """The exit status of a process that this ends."""
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    if isinstance(error, KeyboardInterrupt):
        return 130
    return 2 if isinstance(error, UserError) else 1


def did_you_mean(typed: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that suggests the nearest known word, or nothing if none is near."""
    nearest = get_close_matches(typed, list(known), n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def some_of(names: Iterable[object], limit: int = 20) -> str:
    """The first few names, for a message."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def imported(name: str) -> Any:
    """Return the object with this dotted name.

    `pkgutil.resolve_name` reports a module whose own import fails as if the module did not exist.
    This function raises that module's `ImportError` instead.
    """
    try:
        return pkgutil.resolve_name(name)
    except AttributeError as error:
        if isinstance(error.obj, ModuleType) and hasattr(error.obj, "__path__"):
            module = f"{error.obj.__name__}.{error.name}"
            if find_spec(module):
                import_module(module)
        raise


def library(name: str, extra: str) -> Any:
    """An optional package, or an error that says which extra installs it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise UserError(f'This needs {name}: python -m pip install -e ".[{extra}]"') from error
