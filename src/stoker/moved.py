"""Where the modules of earlier releases are today.

One table serves old imports, and old `_target_`s in users' config files and in stored runs.
"""

import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stoker.project import PACKAGE

_IMAGE_NETWORKS, _TEXT_NETWORKS = f"{PACKAGE}.networks.images", f"{PACKAGE}.networks.text"
_RUNS = ("best", "children", "classes", "folder", "parts", "provenance", "ranks", "resume", "run")

# A module's entry holds for every name in it that has no entry of its own.
MOVED = {
    "datamodules.arrays": "stoker.training.datamodule",
    "datamodules.base": "stoker.loading.data",
    "datamodules.base.DataModule": "stoker.training.datamodule.DataModule",
    "datamodules.cifar": "stoker.images.cifar",
    "datamodules.cifar.cifar": f"{PACKAGE}.data.images.cifar",
    "datamodules.custom": "stoker.training.datamodule",
    "datamodules.images": f"{PACKAGE}.data.images",
    "datamodules.longtail": f"{PACKAGE}.data.longtail",
    "datamodules.text": f"{PACKAGE}.data.text",
    "datamodules.text_stream": f"{PACKAGE}.data.text",
    "diagnosis.rig": "stoker.diagnosis.trials",
    "diagnosis.rig.Rig": "stoker.diagnosis.trials.TrialRunner",
    "examples.projectiles": f"{PACKAGE}.data.projectiles",
    "examples.regressor": f"{PACKAGE}.regressor",
    "images.folders": "stoker.images.readers",
    "labels": "stoker.samples.labels",
    "layout": "stoker.samples.layout",
    "layout.contents": "stoker.samples.tree.contents",
    "loading.upkeep": "stoker.loading.eviction",
    "models.batches": "stoker.training.batches",
    "models.cifar_resnet": _IMAGE_NETWORKS,
    "models.class_scores": "stoker.training.class_scores",
    "models.class_scores.Mean": "torchmetrics.MeanMetric",
    "models.classifier": f"{PACKAGE}.module",
    "models.hub": "stoker.pretrained.hub",
    "models.mlp": f"{PACKAGE}.networks.mlp",
    "models.optim": f"{PACKAGE}.optim",
    "models.pretrained": _IMAGE_NETWORKS,
    "models.pretrained.huggingface_inputs": "stoker.pretrained.images.huggingface_inputs",
    "models.pretrained.timm_inputs": "stoker.pretrained.images.timm_inputs",
    "models.pretrained.torchvision_inputs": "stoker.pretrained.images.torchvision_inputs",
    "models.text_scratch": "stoker.text.bpe",
    "models.text_scratch.TextScratch": f"{_TEXT_NETWORKS}.TextScratch",
    "models.transformer": "stoker.pretrained.tokenizers",
    "models.transformer.TransformerNetwork": f"{_TEXT_NETWORKS}.TransformerNetwork",
    "models.weights": "stoker.runs.weights",
    "reports.lettering": "stoker.reports.fonts",
    **{f"tasks.{name}": f"stoker.runs.{name}" for name in (*_RUNS, "stored", "sweep")},
    "tasks.train": f"{PACKAGE}.train",
    "training.lockstep": "stoker.training.repeatability",
}
_PACKAGES = ("datamodules", "examples", "models")


def current_name(dotted: str) -> str:
    """Today's name of a class or function. One that has not moved is returned as it is."""
    old = dotted.removeprefix("stoker.")
    module, _, name = old.rpartition(".")
    if old == dotted or module not in MOVED:
        return dotted
    return MOVED.get(old, f"{MOVED[module]}.{name}")


class _OldModules:
    """An importer that makes each old module on demand, with every name forwarded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        is_module = old in MOVED and old.rpartition(".")[0] not in MOVED
        if package != "stoker" or not (is_module or old in _PACKAGES):
            return None
        return ModuleSpec(name, self, is_package=not is_module)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an ordinary, empty module."""

    def exec_module(self, module: ModuleType) -> None:
        def forward(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return pkgutil.resolve_name(current_name(f"{module.__name__}.{name}"))

        if not hasattr(module, "__path__"):
            vars(module)["__getattr__"] = forward


def forward_old_imports() -> None:
    """Make `from stoker.models.classifier import Classifier` and its like work."""
    sys.meta_path.insert(0, _OldModules())
