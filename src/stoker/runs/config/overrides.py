"""Quote overrides for Hydra, and convert configs to and from plain values, keeping text intact."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from stoker.core.paths import PLACE_KEYS, refuse_secret
from stoker.core.secrets import MASK

# The values of these keys are text, even where they look like a number, a list or a function.
_TEXT_KEY = re.compile(
    r"data\.(train|val|test|url|md5|delimiter|encoding|quote|tag_separator)|resume|checkpoint|input|task\.like|(.*[._])?(root|dir|path|file)"
)


def quote_override(override: str, sweeping: bool) -> str:
    """Quote an override's value if Hydra would otherwise reject or change it."""
    key, equals, value = override.partition("=")
    if not equals or value == "null" or key.startswith(("-", "~")):
        return override
    if key.lstrip("+") in PLACE_KEYS:
        refuse_secret(key, value)
    is_text = _TEXT_KEY.fullmatch(key.lstrip("+"))
    if _parses(override) and (not is_text or value.startswith(("'", '"', "{_target_"))):
        return override
    values = value.split(",") if sweeping and not os.path.exists(value) else [value]
    return f"{key}={','.join(map(quoted, values))}"


def first_job(overrides: list[str]) -> Iterator[str]:
    """Yield the overrides of a sweep's first job. A `glob(...)` is left at its default."""
    for parsed in OverridesParser.create().parse_overrides(overrides):
        if not parsed.is_sweep_override():
            yield str(parsed.input_line)
        elif parsed.is_interval_sweep():
            sweep: Any = parsed.value()
            yield f"{parsed.get_key_element()}={sweep.start}"
        elif parsed.value_type != ValueType.GLOB_CHOICE_SWEEP:
            yield f"{parsed.get_key_element()}={next(iter(parsed.sweep_string_iterator()))}"


def every_job(overrides: list[str]) -> Iterator[list[str]]:
    """Return the overrides of each job in a grid over lists and ranges."""
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [str(override.input_line)]
        for override in OverridesParser.create().parse_overrides(overrides)
    ]
    return map(list, product(*choices))


def quoted(value: str) -> str:
    """Quote a value as a string in Hydra's override grammar."""
    if value == "null":
        return value
    # An existing path is never an interpolation, even if it contains `${`.
    if os.path.exists(value):
        value = escaped(value)
    return QuotedString(value, Quote.single).with_quotes()


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    return True


def key_of(override: str) -> str:
    """Return an override's key, without any leading plus signs."""
    return override.partition("=")[0].lstrip("+")


def on_top_of(earlier: list[str], later: list[str]) -> list[str]:
    """Merge two lists of overrides, with `later` taking precedence.

    Each key appears once, because Hydra refuses to add a key twice.
    """
    merged = {key_of(override): override for override in earlier}
    for override in later:
        was_added = merged.get(key_of(override), "").startswith("+")
        merged[key_of(override)] = f"+{override.lstrip('+')}" if was_added else override
    return list(merged.values())


def text_of(override: str) -> str | None:
    """Return the string value of an override from `quote_override`, or None for any other value."""
    with suppress(HydraException):
        value = OverridesParser.create().parse_override(override).value()
        return value if isinstance(value, str) else None
    return None


def as_typed(override: str) -> str:
    """Return an override without the quotes that `quote_override` would add to it."""
    bare = f"{override.partition('=')[0]}={text_of(override)}"
    return bare if quote_override(bare, sweeping=False) == override else override


def to_plain(cfg: DictConfig) -> dict[str, Any]:
    """Convert a config to dicts and lists, with its interpolations resolved."""
    return OmegaConf.to_container(cfg, resolve=True)  # type: ignore[return-value]


def from_plain(values: dict[str, Any]) -> DictConfig:
    """Convert plain values back to a config. This is the inverse of `to_plain`."""
    cfg = OmegaConf.create(escaped(values))
    OmegaConf.set_struct(cfg, True)
    return cfg


def escaped(value: Any) -> Any:
    """Escape every `${` in a value, so that OmegaConf does not interpolate it."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def leaves(values: dict[str, Any], prefix: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """Flatten nested dicts into one dict that maps each path of keys to its value."""
    found: dict[tuple[str, ...], Any] = {}
    for key, value in values.items():
        is_group = isinstance(value, dict) and value
        found |= leaves(value, (*prefix, key)) if is_group else {(*prefix, key): value}
    return found


def hidden_keys(values: dict[str, Any]) -> list[str]:
    """Return the keys of a stored config whose values contain a masked secret."""
    found = (key for key, value in leaves(values).items() if MASK in str(value))
    return [".".join(map(str, key)) for key in found if key != ("overrides",)]


def with_changes(
    values: dict[str, Any], before: dict[str, Any], after: dict[str, Any]
) -> dict[str, Any]:
    """Apply the differences between `before` and `after` to a copy of `values`."""
    changed = {key: value for key, value in values.items() if key in after or key not in before}
    for key, new in after.items():
        parts = (values.get(key), before.get(key), new)
        if all(isinstance(part, dict) for part in parts):
            changed[key] = with_changes(*parts)  # type: ignore[arg-type]
        elif key not in before or before[key] != new:
            changed[key] = new
    return changed
