"""The default learning rate, by the family of a pretrained network."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from stoker.paths import absolute

USUAL = {"images": 1e-3, "text": 3e-4}  # For ResNets and their like, and for small text encoders.
HEAD_RATE = 1e-3
VALUES_RATE = 1e-4  # At most, for texts. At its usual rate, MiniLM gives every text one value.
# The first pattern that a model's name holds decides.
_FAMILIES = {
    "images": {
        r"dino|clip|siglip|eva\d*[_.-]|[_.-]mae|beit|jepa": 1e-5,
        r"(?<![a-z])vit|deit|swin|cait|xcit|(max|flexi|da)vit|coatnet|hiera|pvt|twins": 5e-5,
        r"convnext|vgg|alexnet|squeezenet|nfnet|former|mixer": 1e-4,  # These have no batch norm.
    },
    "text": {r"^auto$|mini|tiny": USUAL["text"], r"large": 1e-5, r"small|distil": 5e-5, r"": 3e-5},
}


def rate_for(kind: str, _root_: DictConfig) -> float:
    """The resolver `${rate_for:images}` or `${rate_for:text}`, for AdamW."""

    def setting(key: str) -> Any:
        return OmegaConf.select(_root_, key, throw_on_resolution_failure=False)

    if str(setting("finetune._target_")).endswith((".Head", ".Probe")):
        return HEAD_RATE
    is_pretrained = str(setting("inputs._target_")).startswith("stoker.pretrained.")
    if not is_pretrained or setting("model.pretrained") is False:
        return USUAL[kind]
    is_text = setting("inputs._target_").endswith(".transformer_inputs")
    name, families = _family_name(str(setting("model.name")), is_text), _FAMILIES[kind]
    if is_text != (kind == "text"):  # The optimiser was chosen for another kind of network.
        return USUAL[kind]
    rate = next(
        (rate for pattern, rate in families.items() if re.search(pattern, name)), USUAL[kind]
    )
    return min(rate, VALUES_RATE) if is_text and setting("data.targets") == "values" else rate


def _family_name(name: str, is_text: bool) -> str:
    """A folder may be called anything, so its config says what it holds."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads((absolute(name) / "config.json").read_bytes())
        if not is_text:
            return config.get("architecture", config["model_type"])  # The first is timm's.
        width = config.get("hidden_size") or config.get("n_embd") or config["dim"]
        return "mini" if width <= 384 else "large" if width > 768 else config["model_type"]
    return Path(name).name.lower()
