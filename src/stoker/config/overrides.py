"""Quote what Hydra's grammar would reject or change, so that paths can be typed as they are."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException

from stoker.config.plain import escaped
from stoker.paths import PLACE_KEYS, refuse_secret

# The values of these keys are text, even where they look like a number, a list or a function.
_TEXT_KEY = re.compile(
    r"data\.(train|val|test|url|md5|delimiter|encoding|quote|tag_separator)|resume|checkpoint|input|task\.like|(.*[._])?(root|dir|path|file)"
)


def quote_override(override: str, sweeping: bool) -> str:
    """The override, quoted if Hydra would otherwise refuse or change its value."""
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
    """The overrides of a sweep's first job. A `glob(...)` is left at the config's default."""
    for parsed in OverridesParser.create().parse_overrides(overrides):
        if not parsed.is_sweep_override():
            yield str(parsed.input_line)
        elif parsed.is_interval_sweep():
            sweep: Any = parsed.value()
            yield f"{parsed.get_key_element()}={sweep.start}"
        elif parsed.value_type != ValueType.GLOB_CHOICE_SWEEP:
            yield f"{parsed.get_key_element()}={next(iter(parsed.sweep_string_iterator()))}"


def every_job(overrides: list[str]) -> Iterator[list[str]]:
    """The overrides of each job of a grid over lists and ranges."""
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [str(override.input_line)]
        for override in OverridesParser.create().parse_overrides(overrides)
    ]
    return map(list, product(*choices))


def quoted(value: str) -> str:
    """A value as text in Hydra's grammar."""
    if value == "null":
        return value
    if os.path.exists(value):  # A real path is no interpolation, whatever it holds.
        value = escaped(value)
    return QuotedString(value, Quote.single).with_quotes()


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    return True


def key_of(override: str) -> str:
    """An override's key, without the plus signs that add it."""
    return override.partition("=")[0].lstrip("+")


def on_top_of(earlier: list[str], later: list[str]) -> list[str]:
    """Both lists as one. Hydra would refuse to add a key twice."""
    merged = {key_of(override): override for override in earlier}
    for override in later:
        was_added = merged.get(key_of(override), "").startswith("+")
        merged[key_of(override)] = f"+{override.lstrip('+')}" if was_added else override
    return list(merged.values())


def text_of(override: str) -> str | None:
    """The value of an override that has been through `quote_override`."""
    with suppress(HydraException):
        value = OverridesParser.create().parse_override(override).value()
        return value if isinstance(value, str) else None
    return None


def as_typed(override: str) -> str:
    """An override without the quotes that `quote_override` would add to it."""
    bare = f"{override.partition('=')[0]}={text_of(override)}"
    return bare if quote_override(bare, sweeping=False) == override else override
