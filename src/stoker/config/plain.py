"""A config as plain values, and back. Text stays text: nothing in it is interpolated again."""

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf

from stoker.secrets import MASK


def to_plain(cfg: DictConfig) -> dict[str, Any]:
    """The config as dicts and lists, with its interpolations resolved."""
    return OmegaConf.to_container(cfg, resolve=True)  # type: ignore[return-value]


def from_plain(values: dict[str, Any]) -> DictConfig:
    """The config that `to_plain` gave these values for."""
    cfg = OmegaConf.create(escaped(values))
    OmegaConf.set_struct(cfg, True)
    return cfg


def escaped(value: Any) -> Any:
    """The value, with every `${` in it kept from being interpolated."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def leaves(values: dict[str, Any], prefix: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """Each value that is no group of others, by its path of keys."""
    found: dict[tuple[str, ...], Any] = {}
    for key, value in values.items():
        is_group = isinstance(value, dict) and value
        found |= leaves(value, (*prefix, key)) if is_group else {(*prefix, key): value}
    return found


def hidden_keys(values: dict[str, Any]) -> list[str]:
    """The settings of a stored config from which a secret was taken out."""
    found = (key for key, value in leaves(values).items() if MASK in str(value))
    return [".".join(map(str, key)) for key in found if key != ("overrides",)]


def with_changes(
    values: dict[str, Any], before: dict[str, Any], after: dict[str, Any]
) -> dict[str, Any]:
    """`values`, changed wherever `after` differs from `before`."""
    changed = {key: value for key, value in values.items() if key in after or key not in before}
    for key, new in after.items():
        parts = (values.get(key), before.get(key), new)
        if all(isinstance(part, dict) for part in parts):
            changed[key] = with_changes(*parts)  # type: ignore[arg-type]
        elif key not in before or before[key] != new:
            changed[key] = new
    return changed
