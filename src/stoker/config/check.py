"""Check a config's values against the type annotations of the code that will receive them."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal, get_type_hints

from annotated_types import Ge, Gt, Lt
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from stoker.config.monitor import check_mode
from stoker.errors import UserError, did_you_mean

_OWN = f"{__name__.partition('.')[0]}."  # Other people's annotations may not be meant strictly.
_WITHOUT_TARGET: dict[str, Any] = {
    "seed": Annotated[int, Ge(0), Lt(2**32)],
    "task.seconds": Annotated[float, Gt(0)] | None,
    "task.name": Annotated[str, Field(pattern=r"^\w[\w-]*$")] | None,
    "compile": bool,
    "save_minutes": Annotated[float, Ge(0)],
    "allow_targets": list[str],
    "trainer.num_nodes": Annotated[int, Ge(1)],
    "monitor.metric": str,
    "monitor.mode": Literal["min", "max"],
    "trainer.max_epochs": Annotated[int, Ge(-1)] | None,
    "trainer.max_steps": Annotated[int, Ge(-1)],
    "trainer.accumulate_grad_batches": Annotated[int, Ge(1)],
    "trainer.limit_train_batches": Annotated[float, Gt(0)] | None,
    "trainer.limit_val_batches": Annotated[float, Ge(0)] | None,
    "trainer.limit_test_batches": Annotated[float, Ge(0)] | None,
}


def check_config(cfg: DictConfig) -> None:
    try:
        plain: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no value. Pass {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        hint = " Choose a model and augmentation that suit this data." * ("'data." in cause)
        raise UserError(f"{error.full_key} cannot be resolved: {cause}.{hint}") from error
    check_mode(OmegaConf.select(cfg, "monitor.metric"), OmegaConf.select(cfg, "monitor.mode"))
    for key, hint in _WITHOUT_TARGET.items():
        value = OmegaConf.select(cfg, key)
        _check_value(key, OmegaConf.to_object(value) if OmegaConf.is_config(value) else value, hint)
    # `data` comes first, as other groups quote its keys, and a fault is best named at its source.
    for key in sorted(plain, key=lambda key: key != "data"):
        _check_node(key, plain[key])


def _check_node(key: str, node: Any) -> None:
    if not isinstance(node, dict):
        return
    target = _locate(key, str(node["_target_"])) if "_target_" in node else None
    if target and node["_target_"].startswith(_OWN) and key != "task":  # A task gets the config.
        hints, open_ended = _parameters(target)
        for name, value in node.items():
            if name in hints and not isinstance(value, dict):
                _check_value(f"{key}.{name}", value, hints[name])
            elif name not in hints and not name.startswith("_") and not open_ended:
                hint = did_you_mean(name, hints, f"{key}.") or " Remove it."
                raise UserError(f"{node['_target_']} takes no {key}.{name}.{hint}")
    for name, value in node.items():
        _check_node(f"{key}.{name}", value)


def _locate(key: str, target: str) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{key}._target_={target} cannot be imported: {error}.") from error


@cache
def _parameters(target: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """The annotation of each parameter, and whether any other keyword is taken too.

    `**shared` is passed on to the class that a function returns, or to a class's base.
    """
    function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
    hints = get_type_hints(function, include_extras=True)
    parameters = inspect.signature(target).parameters.values()
    named = {p.name: hints.get(p.name, Any) for p in parameters if p.kind != p.VAR_KEYWORD}
    rest = next((p.name for p in parameters if p.kind == p.VAR_KEYWORD), None)
    if rest == "shared":
        inherited, open_ended = _parameters(
            target.__base__ if isinstance(target, type) else hints["return"]
        )
        return inherited | named, open_ended
    return named, rest is not None


def _check_value(key: str, value: Any, hint: Any) -> None:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return  # These are objects that have yet to be built.
    try:
        config = ConfigDict(strict=True, arbitrary_types_allowed=True, allow_inf_nan=False)
        TypeAdapter(tuple[hint], config=config).validate_python((value,))
    except ValidationError as error:
        wanted = (problem["msg"].removeprefix("Input should be ") for problem in error.errors())
        shown = "null" if value is None else value
        expected = ", or ".join(dict.fromkeys(wanted))
        raise UserError(f"{key}={shown} is not valid. Expected: {expected}.") from None
