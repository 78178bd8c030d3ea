"""A config that was stored by an earlier release, or before a rename, in today's names."""

import re
from collections.abc import Callable
from typing import Any

from stoker.moved import current_name
from stoker.project import PACKAGE

# The keys whose text is imported.
NAMES_CODE = ("_target_", "collate_fn", "sampler", "batch_sampler", "worker_init_fn", "backend")
_CROPS = "stoker.images"


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """The config, with every class and function under the name that it has today."""
    task = str(config.get("task", {}).get("_target_"))
    saved_by = task.partition(".")[0]
    renamed = {}
    if re.fullmatch(r"\w+\.tasks\.\w+\.\w+", task):  # The first release was one package.
        renamed[saved_by] = "stoker"
    elif re.fullmatch(r"\w+\.train\.train", task):
        renamed[saved_by] = PACKAGE

    def rename(name: str) -> str:
        package, dot, rest = name.partition(".")
        return current_name(renamed.get(package, package) + dot + rest)

    return _with_names(config, rename)


def with_model_crops(node: Any) -> Any:
    """A config of the first release, as the same command composes it today.

    A sweep knows its earlier jobs by this. What they have stored keeps the crops that it had.
    """
    if not isinstance(node, dict):
        return node
    node = {key: with_model_crops(value) for key, value in node.items()}
    is_augment = node.get("_target_") == "stoker.images.Augment"
    if is_augment and node["train"]["_target_"] != f"{_CROPS}.PadCrop":  # CIFAR's has not changed.
        node |= {key: _model_crop(node[key]) for key in ("train", "val")}
    return node


def _with_names(node: Any, rename: Callable[[str], str], key: str = "") -> Any:
    if isinstance(node, dict):
        return {name: _with_names(value, rename, name) for name, value in node.items()}
    if isinstance(node, list | tuple):
        return [_with_names(item, rename, key) for item in node]
    return rename(node) if key in NAMES_CODE and isinstance(node, str) else node


def _model_crop(crop: dict[str, Any]) -> dict[str, Any]:
    if crop["_target_"] != f"{_CROPS}.CenterCrop":
        return crop
    crop = crop | {"_target_": f"{_CROPS}.ModelCrop"}
    if "share" in crop:  # `augment=imagenet` had 0.875.
        crop |= {"share": None if crop["share"] == 0.875 else crop["share"], "default_share": 0.875}
    return crop
