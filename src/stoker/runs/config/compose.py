"""Compose the config, choose its default learning rate, and explain Hydra's errors."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from stoker.core.errors import UserError, did_you_mean
from stoker.core.paths import PLACE_KEYS, absolute, refuse_secret
from stoker.runs.config.check import mode_of
from stoker.runs.config.overrides import key_of, quote_override
from stoker.runs.config.search_path import all_options, config_dir
from stoker.runs.starter.parts import hint_for_option

# The default learning rates, for ResNet-like networks and for small text encoders.
USUAL = {"images": 1e-3, "text": 3e-4}
HEAD_RATE = 1e-3
LORA_RATE = 3e-4
# The highest default learning rate for text regression. At its usual learning rate, MiniLM predicts
# the same value for every text.
VALUES_RATE = 1e-4
# Learning rates for pretrained models. The first pattern that matches the model's name is used.
_FAMILIES = {
    "images": {
        r"dino|clip|siglip|eva\d*[_.-]|[_.-]mae|beit|jepa": 1e-5,
        r"(?<![a-z])vit|deit|swin|cait|xcit|(max|flexi|da)vit|coatnet|hiera|pvt|twins": 5e-5,
        # These networks have no batch norm.
        r"convnext|vgg|alexnet|squeezenet|nfnet|former|mixer": 1e-4,
    },
    "text": {r"^auto$|mini|tiny": USUAL["text"], r"large": 1e-5, r"small|distil": 5e-5, r"": 3e-5},
}


def _side(axis: int, size: Any) -> Any:
    """Return the height or the width of `data.image_size`, which may be one number for both."""
    return size[axis] if isinstance(size, Sequence) and len(size) == 2 else size


def _if_hub(name: str, on_hub: Any, otherwise: Any) -> Any:
    """Choose by whether `name` is a Hugging Face model or folder, rather than a timm network."""
    return (
        on_hub
        if re.search(r"[/\\]", str(name)) or Path(str(name), "config.json").exists()
        else otherwise
    )


OmegaConf.register_new_resolver("if_hub", _if_hub, replace=True)
OmegaConf.register_new_resolver("mode_of", mode_of, replace=True)
OmegaConf.register_new_resolver("height", partial(_side, 0), replace=True)
OmegaConf.register_new_resolver("width", partial(_side, 1), replace=True)


def rate_for(kind: str, _root_: DictConfig) -> float:
    """Return AdamW's default learning rate for the configured model.

    This is the resolver behind `${rate_for:images}` and `${rate_for:text}`.
    """

    def setting(key: str) -> Any:
        return OmegaConf.select(_root_, key, throw_on_resolution_failure=False)

    if str(setting("finetune._target_")).endswith((".Head", ".Probe")):
        return HEAD_RATE
    if str(setting("finetune._target_")).endswith(".Lora"):
        return LORA_RATE
    is_pretrained = str(setting("inputs._target_")).startswith("stoker.pretrained.")
    if not is_pretrained or setting("model.pretrained") is False:
        return USUAL[kind]
    is_text = setting("inputs._target_").endswith(".transformer_inputs")
    name, families = _family_name(str(setting("model.name")), is_text), _FAMILIES[kind]
    if is_text != (kind == "text"):
        # The optimiser was chosen for another kind of network.
        return USUAL[kind]
    rate = next(
        (rate for pattern, rate in families.items() if re.search(pattern, name)), USUAL[kind]
    )
    return min(rate, VALUES_RATE) if is_text and setting("data.targets") == "values" else rate


def _family_name(name: str, is_text: bool) -> str:
    """Return the name to match against `_FAMILIES`.

    A local model folder may have any name, so its `config.json` is used instead.
    """
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads((absolute(name) / "config.json").read_bytes())
        if not is_text:
            # timm writes `architecture`, and transformers writes `model_type`.
            return config.get("architecture", config["model_type"])
        width = config.get("hidden_size") or config.get("n_embd") or config["dim"]
        return "mini" if width <= 384 else "large" if width > 768 else config["model_type"]
    return Path(name).name.lower()


OmegaConf.register_new_resolver("rate_for", rate_for, replace=True)


def compose(overrides: Sequence[str]) -> DictConfig:
    """Compose the config from overrides, as the command line does."""
    typed = [quote_override(override, sweeping=False) for override in overrides]
    with explained(typed):
        cfg = _compose(typed)
    # This makes ${hydra:...} resolve.
    HydraConfig.instance().set_config(cfg)
    cfg = OmegaConf.masked_copy(cfg, [str(key) for key in cfg if key != "hydra"])
    OmegaConf.set_struct(cfg, True)
    refuse_secrets(cfg)
    return without_default_augment(cfg, typed)


def refuse_secrets(cfg: DictConfig) -> None:
    """Raise a `UserError` if a path or URL in the config contains a secret.

    Checking the overrides is not enough, because a URL may also come from a config file or an
    environment variable.
    """
    for key in PLACE_KEYS:
        refuse_secret(key, OmegaConf.select(cfg, key, throw_on_resolution_failure=False))


def without_default_augment(cfg: DictConfig, overrides: Sequence[str]) -> DictConfig:
    """Remove the default `augment` group if nothing uses it.

    The group refers to `data.image_size`, which a user's data module may not have.
    """
    is_typed = any(key_of(override).partition(".")[0] == "augment" for override in overrides)
    users_yaml = OmegaConf.to_yaml(OmegaConf.masked_copy(cfg, ["data", "module"]))
    is_used = is_typed or "image_size" in cfg.data or "${augment" in users_yaml
    if "augment" in cfg and not is_used:
        with open_dict(cfg):
            del cfg["augment"]
    return cfg


@contextmanager
def explained(overrides: Sequence[str]) -> Iterator[None]:
    """Turn Hydra's errors into a `UserError`, with a suggestion where there is one."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(_explain(error, overrides)) from error


def _explain(error: Exception, overrides: Sequence[str]) -> str:
    message = str(error).strip()
    if isinstance(error, MissingConfigException):
        group, _, typed = (error.missing_cfg_file or "").rpartition("/")
        if hint := hint_for_option(group, typed):
            return f"This project has no {group}={typed}.{hint}"
        if known := [path.stem for path in all_options().get(group, ())]:
            hint = did_you_mean(typed, known, f"{group}=")
            hint = " task=tune writes it, into the current folder." if typed == "tuned" else hint
            return f"There is no {group}={typed}.{hint} The options are {', '.join(known)}."
    if isinstance(error, OverrideParseException):
        return f"{error.override} cannot be read. Write key=value, in quotes if it has spaces."
    if unknown := re.match(r"Could not override '(.+?)'", message):
        key = unknown[1]
        # lightning-hydra-template and Lightning's CLI use this name.
        if key == "ckpt_path":
            return (
                "There is no setting ckpt_path. To go on with a run, pass resume=RUN_FOLDER. To "
                "score a checkpoint, predict with it or start from it, pass checkpoint=PATH."
            )
        hint = _suggest_key(key, overrides) or " See --help, or --cfg job for every key."
        return f"There is no setting {key}.{hint} To add a new key, write +{key}=..."
    if "does not support sweep type" in message:
        return (
            f"A grid takes lists and range(...). To search an interval, add sweep=search. {message}"
        )
    if message.startswith("Ambiguous value for argument"):
        return f"{message.splitlines()[0]}. To sweep over several values, add -m."
    return message.partition("\n\nConfig search path")[0]


def _suggest_key(key: str, overrides: Sequence[str]) -> str:
    groups = all_options()
    choices = [item.partition(",")[0] for item in overrides if item.partition("=")[0] in groups]
    try:
        cfg = _compose(choices)
    except HydraException:
        cfg = _compose([])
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


def _compose(overrides: Sequence[str]) -> DictConfig:
    with hydra.initialize_config_dir(config_dir(), version_base="1.3"):
        return hydra.compose("config", list(overrides), return_hydra_config=True)
