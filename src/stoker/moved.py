"""The `_target_`s that stored runs name, and that have moved since."""

from stoker.project import PACKAGE

# From a name below `stoker` to today's. A module's entry holds for every name in it that has no
# entry of its own.
MOVED = {
    "datamodules.arrays": "stoker.training.datamodule",
    "datamodules.cifar": f"{PACKAGE}.data.images",
    "datamodules.custom": "stoker.training.datamodule",
    "datamodules.images": f"{PACKAGE}.data.images",
    "datamodules.longtail": f"{PACKAGE}.data.longtail",
    "datamodules.text": f"{PACKAGE}.data.text",
    "datamodules.text_stream": f"{PACKAGE}.data.text",
    "examples.projectiles": f"{PACKAGE}.data.projectiles",
    "examples.regressor": f"{PACKAGE}.regressor",
    "models.cifar_resnet": f"{PACKAGE}.networks.images",
    "models.classifier": f"{PACKAGE}.module",
    "models.mlp": f"{PACKAGE}.networks.mlp",
    "models.optim": f"{PACKAGE}.optim",
    "models.pretrained": f"{PACKAGE}.networks.images",
    "models.pretrained.huggingface_inputs": "stoker.pretrained.images.huggingface_inputs",
    "models.pretrained.timm_inputs": "stoker.pretrained.images.timm_inputs",
    "models.pretrained.torchvision_inputs": "stoker.pretrained.images.torchvision_inputs",
    "models.text_scratch": f"{PACKAGE}.networks.text",
    "models.text_scratch.scratch_inputs": "stoker.text.bpe.scratch_inputs",
    "models.transformer": f"{PACKAGE}.networks.text",
    "models.transformer.transformer_inputs": "stoker.pretrained.tokenizers.transformer_inputs",
    "tasks.train": f"{PACKAGE}.train",
}


def current_name(target: str) -> str:
    """Today's name of a class or function. One that has not moved is returned as it is."""
    old = target.removeprefix("stoker.")
    module, _, name = old.rpartition(".")
    if old == target or module not in MOVED:
        return target
    return MOVED.get(old, f"{MOVED[module]}.{name}")
