"""The errors that a user can fix without reading a traceback."""

import pkgutil
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from stoker.core.console import as_command, printable
from stoker.core.install import install_command
from stoker.core.secrets import hidden


class UserError(Exception):
    """A mistake in the config or the data, which the user can fix.

    The command line prints the message without a traceback, and exits with status 2. Secrets in the
    message are masked. A good message names the thing, the cause and the fix.

    Args:
        *args: The message, as for any `Exception`.

    Example:
        >>> if not root.is_dir():
        ...     raise stoker.UserError(f"{root} is not a folder. Set data.root to a folder.")
    """

    def __str__(self) -> str:
        return printable(hidden(super().__str__()))


class Ambiguous(UserError):
    """An error for data that can be interpreted in several ways.

    `readings` maps a description of each interpretation to the overrides that choose it.
    """

    def __init__(self, found: str, readings: dict[str, list[str]] | None = None) -> None:
        self.found, self.readings = found, readings or {}
        super().__init__(self._with_lines(lambda keys: f"pass {as_command(keys)}"))

    def with_commands(self, command: Callable[[list[str]], str]) -> UserError:
        """Return this error with a complete command below each interpretation."""
        return UserError(
            self._with_lines(lambda keys: f"pass {as_command(keys)}\n  {command(keys)}")
        )

    def _with_lines(self, advice: Callable[[list[str]], str]) -> str:
        lines = (f"{reading}, {advice(keys)}" for reading, keys in self.readings.items())
        return "\n".join([self.found, *lines])


class SampleError(UserError):
    """An error for a sample that cannot be read."""


class Unreadable(Exception):
    """An error for a file that cannot be decoded as an image.

    The message is only the cause, without the path.
    """


def status_of(error: BaseException) -> int:
    """Return the exit status for a process that ends with this error."""
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    if isinstance(error, KeyboardInterrupt):
        return 130
    return 2 if isinstance(error, UserError) else 1


def did_you_mean(typed: str, known: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that suggests the closest known word, or "" if no word is close."""
    nearest = get_close_matches(typed, list(known), n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def some_of(names: Iterable[object], limit: int = 20) -> str:
    """Join the first `limit` names for a message, and say how many more there are."""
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


def library(name: str, extra: str) -> ModuleType:
    """Import an optional package, or raise a `UserError` with the command to install it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise UserError(f"This needs {name}. Install it with: {install_command(extra)}") from error
