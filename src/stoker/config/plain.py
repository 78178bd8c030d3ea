"""A config as plain values, and back. Text stays text: nothing in it is interpolated again."""

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf


def to_plain(cfg: DictConfig) -> dict[str, Any]:
    return OmegaConf.to_container(cfg, resolve=True)  # type: ignore[return-value]


def from_plain(values: dict[str, Any]) -> DictConfig:
    cfg = OmegaConf.create(escaped(values))
    OmegaConf.set_struct(cfg, True)
    return cfg


def escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
