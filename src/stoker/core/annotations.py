"""Check a setting against the type annotation of the parameter that will receive it."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from stoker.core.errors import UserError


@cache
def parameters_of(target: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """Return each parameter's annotation, and whether the target also accepts other keywords.

    Two conventions say where extra keywords are forwarded, and the receiver's parameters are then
    included. `**shared` goes to the class that a function returns, or to the base of a class.
    `**options: Annotated[Any, ImageOptions]` goes to the class that the annotation names.
    """
    function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
    hints = _hints(function)
    parameters = inspect.signature(target).parameters.values()
    named = {p.name: hints.get(p.name, Any) for p in parameters if p.kind != p.VAR_KEYWORD}
    rest = next((p.name for p in parameters if p.kind == p.VAR_KEYWORD), None)
    receiver = None
    if rest == "shared":
        receiver = target.__base__ if isinstance(target, type) else hints.get("return")
    elif get_origin(hint := hints.get(rest or "")) is Annotated:
        receiver = get_args(hint)[1]
    if receiver:
        inherited, open_ended = parameters_of(receiver)
        return inherited | named, open_ended
    return named, rest is not None


def class_made_by(target: Callable[..., Any]) -> type | None:
    """Return `target` if it is a class, or else the class in its return annotation, if any."""
    made = target if isinstance(target, type) else _hints(target).get("return")
    return made if isinstance(made, type) else None


def check_value(key: str, value: Any, hint: Any) -> None:
    """Raise a `UserError` that names `key` and the expected type, unless `value` matches `hint`."""
    try:
        config = ConfigDict(strict=True, arbitrary_types_allowed=True, allow_inf_nan=False)
        TypeAdapter(tuple[hint], config=config).validate_python((value,))
    except ValidationError as error:
        wanted = (problem["msg"].removeprefix("Input should be ") for problem in error.errors())
        shown = "null" if value is None else value
        expected = ", or ".join(dict.fromkeys(wanted))
        raise UserError(f"{key}={shown} is not valid. Expected: {expected}.") from None


def _hints(function: Any) -> dict[str, Any]:
    try:
        return get_type_hints(function, include_extras=True)
    # An annotation may use a name that is imported only for type checking.
    except (NameError, TypeError):
        return {}
