"""The engine. These are its public names; `run`, `load` and `datamodule` take Hydra's overrides.

Worker processes import this file, so every name is imported only when it is first used.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from stoker import fields
from stoker.errors import UserError

if TYPE_CHECKING:
    from stoker.api import datamodule, load, run
    from stoker.data.image_loader import image_loader
    from stoker.data.images import ImageData
    from stoker.data.loader import DataLoader, loader
    from stoker.data.text import TextData
    from stoker.data.text_loader import text_loader
    from stoker.data.text_stream import TextStreamData
    from stoker.fields.samples import Samples
    from stoker.runs.training import training_run
    from stoker.training.batches import outputs_of, targets_of
    from stoker.training.datamodule import DataModule

_HOMES = {
    "DataLoader": "data.loader",
    "DataModule": "training.datamodule",
    "ImageData": "data.images",
    "Samples": "fields.samples",
    "TextData": "data.text",
    "TextStreamData": "data.text_stream",
    "datamodule": "api",
    "image_loader": "data.image_loader",
    "load": "api",
    "loader": "data.loader",
    "outputs_of": "training.batches",
    "run": "api",
    "targets_of": "training.batches",
    "text_loader": "data.text_loader",
    "training_run": "runs.training",
}
__all__ = [
    "DataLoader",
    "DataModule",
    "ImageData",
    "Samples",
    "TextData",
    "TextStreamData",
    "UserError",
    "datamodule",
    "fields",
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
