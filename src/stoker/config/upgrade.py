"""A config that the first release composed, as the same command composes it today."""

from typing import Any

_PACKAGE = __name__.partition(".")[0]
_CROPS = f"{_PACKAGE}.images.crops"


def upgraded(node: Any) -> Any:
    """A sweep knows its earlier jobs by this. What they have stored stays as it is."""
    if not isinstance(node, dict):
        return node
    node = {key: upgraded(value) for key, value in node.items()}
    if node.get("_target_") == f"{_PACKAGE}.images.augment.Augment":
        is_cifar = node["train"]["_target_"] == f"{_CROPS}.PadCrop"  # Its crop follows no model.
        node |= {} if is_cifar else {key: _model_crop(node[key]) for key in ("train", "val")}
    return node


def _model_crop(crop: dict[str, Any]) -> dict[str, Any]:
    if crop["_target_"] != f"{_CROPS}.CenterCrop":
        return crop
    crop = crop | {"_target_": f"{_CROPS}.ModelCrop"}
    if "share" in crop:  # `augment=imagenet` had 0.875.
        crop |= {"share": None if crop["share"] == 0.875 else crop["share"], "default_share": 0.875}
    return crop
