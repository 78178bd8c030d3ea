"""Compose the config, and explain the mistakes that Hydra finds in it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from stoker.config.monitor import mode_of
from stoker.config.overrides import key_of, quote_override, quoted
from stoker.config.rates import rate_for
from stoker.console import log
from stoker.errors import UserError, did_you_mean
from stoker.paths import PLACE_KEYS, refuse_secret
from stoker.project import CONF

OmegaConf.register_new_resolver("mode_of", mode_of, replace=True)
OmegaConf.register_new_resolver("rate_for", rate_for, replace=True)


def options(conf: Path) -> dict[str, list[Path]]:
    """The files of each config group."""
    groups = {group.name: sorted(group.glob("[!_]*.yaml")) for group in sorted(conf.iterdir())}
    return {group: files for group, files in groups.items() if files}


def all_options(conf: Path) -> dict[str, list[Path]]:
    """With those in the current folder's `conf`."""
    groups = options(conf)
    for group, files in (options(Path("conf")) if Path("conf").is_dir() else {}).items():
        taken = {path.name for path in groups.setdefault(group, [])}
        groups[group] += [path for path in files if path.name not in taken]
    return groups


def compose(overrides: Sequence[str], conf: Path = CONF) -> DictConfig:
    """The config that these overrides come to, as on the command line."""
    typed = [quote_override(override, sweeping=False) for override in overrides]
    with explained(typed, conf):
        cfg = _compose(typed, conf)
    HydraConfig.instance().set_config(cfg)  # This makes ${hydra:...} resolve.
    cfg = OmegaConf.masked_copy(cfg, [str(key) for key in cfg if key != "hydra"])
    OmegaConf.set_struct(cfg, True)
    refuse_secrets(cfg)
    return without_default_augment(cfg, typed)


def refuse_secrets(cfg: DictConfig) -> None:
    """A URL may also come from a config file, or from an environment variable."""
    for key in PLACE_KEYS:
        refuse_secret(key, OmegaConf.select(cfg, key, throw_on_resolution_failure=False))


def without_default_augment(cfg: DictConfig, overrides: Sequence[str]) -> DictConfig:
    """The default `augment` needs `data.image_size`, which a data module of one's own may lack."""
    is_typed = any(key_of(override).partition(".")[0] == "augment" for override in overrides)
    users_yaml = OmegaConf.to_yaml(OmegaConf.masked_copy(cfg, ["data", "module"]))
    is_used = is_typed or "image_size" in cfg.data or "${augment" in users_yaml
    if "augment" in cfg and not is_used:
        with open_dict(cfg):
            del cfg["augment"]
    return cfg


def own_conf(overrides: Sequence[str], conf: Path) -> list[str]:
    """The override that lets Hydra find the options in the current folder's `conf` too."""
    folder = Path("conf").resolve()
    is_set = any(override.startswith("hydra.searchpath=") for override in overrides)
    if is_set or not folder.is_dir() or folder == conf.resolve():
        return []
    _warn_of_hidden_options(folder, conf)
    return [f"hydra.searchpath=[{quoted(f'file://{folder.as_posix()}')}]"]


@cache
def _warn_of_hidden_options(users_conf: Path, conf: Path) -> None:
    for path in (path for files in options(users_conf).values() for path in files):
        built_in = conf / path.relative_to(users_conf)
        if built_in.exists() and built_in.read_bytes() != path.read_bytes():
            log.warning(f"{path} is not used, as a built-in option has its name. Rename it.")


@contextmanager
def explained(overrides: Sequence[str], conf: Path) -> Iterator[None]:
    """Turn Hydra's errors into a `UserError`, with a suggestion where there is one."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(_explain(error, overrides, conf)) from error


def _explain(error: Exception, overrides: Sequence[str], conf: Path) -> str:
    message = str(error).strip()
    if isinstance(error, MissingConfigException):
        group, _, typed = (error.missing_cfg_file or "").rpartition("/")
        if known := [path.stem for path in all_options(conf).get(group, ())]:
            hint = did_you_mean(typed, known, f"{group}=")
            hint = " task=tune writes it, into the current folder." if typed == "tuned" else hint
            return f"There is no {group}={typed}.{hint} The options are {', '.join(known)}."
    if isinstance(error, OverrideParseException):
        return f"{error.override} cannot be read. Write key=value, in quotes if it has spaces."
    if unknown := re.match(r"Could not override '(.+?)'", message):
        key = unknown[1]
        if key == "ckpt_path":  # As lightning-hydra-template and Lightning's own CLI call it.
            return (
                "There is no setting ckpt_path. To go on with a run, pass resume=RUN_FOLDER. To "
                "score a checkpoint, predict with it or start from it, pass checkpoint=PATH."
            )
        hint = _suggest_key(key, overrides, conf) or " See --help, or --cfg job for every key."
        return f"There is no setting {key}.{hint} To add a new key, write +{key}=..."
    if "does not support sweep type" in message:
        return (
            f"A grid takes lists and range(...). To search an interval, add sweep=search. {message}"
        )
    if message.startswith("Ambiguous value for argument"):
        return f"{message.splitlines()[0]}. To sweep over several values, add -m."
    return message.partition("\n\nConfig search path")[0]


def _suggest_key(key: str, overrides: Sequence[str], conf: Path) -> str:
    groups = all_options(conf)
    choices = [item.partition(",")[0] for item in overrides if item.partition("=")[0] in groups]
    try:
        cfg = _compose(choices, conf)
    except HydraException:
        cfg = _compose([], conf)
    with open_dict(cfg):
        del cfg["hydra"]
    known = [*groups, *_keys(OmegaConf.to_container(cfg))]
    # A right name in the wrong group, such as data.batch_size, is the likeliest mistake.
    namesakes = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    if namesakes:
        return f" Did you mean {min(namesakes, key=len)}?"
    return did_you_mean(key, known)


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for name, value in node.items():
        yield from _keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]


def _compose(overrides: Sequence[str], conf: Path) -> DictConfig:
    with hydra.initialize_config_dir(str(conf), version_base="1.3"):
        return hydra.compose(
            "config", [*own_conf(overrides, conf), *overrides], return_hydra_config=True
        )
