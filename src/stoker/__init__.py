"""The engine. These are its public names; `run`, `load` and `datamodule` take Hydra's overrides.

Worker processes import this file, so every name is imported only when it is first used.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from stoker.errors import UserError

if TYPE_CHECKING:
    from stoker.api import datamodule, load, run
    from stoker.images.data import ImageData
    from stoker.images.loader import image_loader
    from stoker.loading.standalone import StandaloneLoader, loader
    from stoker.pretrained.text_loader import text_loader
    from stoker.runs.training import training_run
    from stoker.text.data import TextData
    from stoker.text.stream_data import TextStreamData
    from stoker.training.batches import outputs_of, targets_of
    from stoker.training.datamodule import DataModule

_HOMES = {
    "DataModule": "training.datamodule",
    "ImageData": "images.data",
    "StandaloneLoader": "loading.standalone",
    "TextData": "text.data",
    "TextStreamData": "text.stream_data",
    "datamodule": "api",
    "image_loader": "images.loader",
    "load": "api",
    "loader": "loading.standalone",
    "outputs_of": "training.batches",
    "run": "api",
    "targets_of": "training.batches",
    "text_loader": "pretrained.text_loader",
    "training_run": "runs.training",
}
__all__ = [
    "DataModule",
    "ImageData",
    "StandaloneLoader",
    "TextData",
    "TextStreamData",
    "UserError",
    "datamodule",
    "image_loader",
    "load",
    "loader",
    "outputs_of",
    "run",
    "targets_of",
    "text_loader",
    "training_run",
]

# Without this, albumentations calls the network whenever it is imported.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
# The loader's workers are the parallelism, and the tokenizers' own pool does not survive a fork.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    return getattr(import_module(f"stoker.{_HOMES[name]}"), name)
