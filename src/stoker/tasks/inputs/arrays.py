"""Arrays for a model that was trained on arrays, or on a Dataset of the user's own."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from omegaconf import DictConfig

from stoker.arrays.fetcher import ArrayFetcher
from stoker.arrays.find import arrays_to_score
from stoker.arrays.targets import read_targets
from stoker.datamodules.unseen import Samples
from stoker.errors import UserError
from stoker.images.device import ModelInputs
from stoker.labels import NO_LABEL
from stoker.paths import data_path
from stoker.tasks.inputs import no_labels
from stoker.tasks.stored import StoredRun


def expected(stored: StoredRun) -> ModelInputs:
    return ModelInputs.among(stored.preprocessing)


def from_files(stored: StoredRun, cfg: DictConfig, place: str, labelled: bool) -> Samples:
    keys = cfg.data.get("samples_key"), cfg.data.get("targets_key")
    samples, targets = arrays_to_score(data_path("input", place), *keys)
    if not labelled:
        return _samples(stored, samples, None)
    if targets is None or len(targets.values) != len(samples.values):
        raise no_labels(place)
    kind: Any = "classes" if stored.classes else "values"
    _, by_split = read_targets({"test": targets}, kind, stored.classes)
    return _samples(stored, samples, by_split["test"])


def from_python(stored: StoredRun, cfg: DictConfig, items: Any) -> Samples:
    return _samples(stored, SimpleNamespace(values=np.asarray(items)), None)


def _samples(stored: StoredRun, array: Any, targets: np.ndarray | None) -> Samples:
    values, shape = array.values, stored.facts().get("input_shape")
    if values.ndim and len(values) and values.dtype.kind in "biuf":
        labels = np.full(len(values), NO_LABEL) if targets is None else targets
        fetcher = ArrayFetcher(array, np.arange(len(values)), labels)
        batch = fetcher(np.arange(1), 0)
        if list(batch["image" if "image" in batch else "input"].shape[1:]) == shape:
            return Samples(fetcher, labels, str)
    raise UserError(
        f"This model takes an array of samples of the shape {shape}, and the input is "
        f"{values.dtype} {values.shape}. Its first axis must count the samples."
    )
