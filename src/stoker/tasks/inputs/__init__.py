"""Read what a checkpoint is to score or label, in the way that its own data was read.

Each kind of data has one module here, with `expected`, `from_files` and `from_python`.
"""

import os
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from stoker.datamodules.unseen import Samples, UnseenData
from stoker.errors import UserError
from stoker.loading.host import detect_host
from stoker.tasks.parts import build
from stoker.tasks.stored import StoredRun
from stoker.training.devices import device_type


def read_input(stored: StoredRun, cfg: DictConfig, place: str, labelled: bool) -> UnseenData:
    """A file, folder or table."""
    samples = stored.reader.from_files(stored, cfg, place, labelled)
    return _served(stored, cfg, Path(place).name or place, samples)


def given_input(stored: StoredRun, cfg: DictConfig, items: Any) -> UnseenData:
    """Paths, texts or an array, from Python."""
    items = [items] if isinstance(items, str | os.PathLike) else items
    return _served(stored, cfg, "the input", stored.reader.from_python(stored, cfg, items))


def no_labels(place: str) -> UserError:
    return UserError(f"{place} does not give each sample a label to score. Try task=predict.")


def _served(stored: StoredRun, cfg: DictConfig, name: str, samples: Samples) -> UnseenData:
    host = detect_host(device_type(cfg.trainer.accelerator))
    return UnseenData(name, samples, stored.classes, stored.inputs(), build(cfg, "loader"), host)
