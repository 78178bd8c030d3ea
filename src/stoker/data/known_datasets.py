"""What Stoker can tell about torchvision's Datasets. Of any other class, it assumes nothing."""

import sys
from collections.abc import Iterator
from enum import Enum
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from stoker.hashing import digest_of
from stoker.loading.stamps import stamp

_PLAIN = (type(None), bool, int, float, str, Enum, torch.dtype)


class _Unverifiable(Exception):
    """The Dataset runs code, or reads data, whose changes cannot be detected."""


def innermost(dataset: Any) -> Iterator[Any]:
    """Yield the Datasets inside any nest of `Subset` and `ConcatDataset`."""
    if type(dataset) is Subset:
        yield from innermost(dataset.dataset)
    elif type(dataset) is ConcatDataset:
        for part in dataset.datasets:
            yield from innermost(part)
    else:
        yield dataset


def is_torchvisions(dataset: object) -> bool:
    """Return True for an instance of one of torchvision's Dataset classes, but not a subclass."""
    return type(dataset).__module__.startswith("torchvision.datasets.")


def outline(dataset: Any) -> object:
    """Return a Dataset's class and length, and those of any Datasets that it selects from."""
    if type(dataset) is Subset:
        return digest_of(np.asarray(dataset.indices, np.int64)), outline(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return [outline(part) for part in dataset.datasets]
    return type(dataset).__qualname__, len(dataset)


def verified_version(dataset: Any) -> str | None:
    """Return a hash that changes whenever the samples would, or None if there is no such hash.

    There is one for torchvision's folder classes, with their default loader and only torchvision's
    own transforms.
    """
    try:
        folders = [_folder_version(part) for part in innermost(dataset)]
    except _Unverifiable:
        return None
    return digest_of(outline(dataset), folders, version("torchvision"), version("pillow"))


def _folder_version(dataset: Any) -> str:
    if not is_torchvisions(dataset):
        raise _Unverifiable
    folder = sys.modules["torchvision.datasets.folder"]
    is_folder = type(dataset) in (folder.ImageFolder, folder.DatasetFolder)
    if not is_folder or dataset.loader is not folder.default_loader:
        raise _Unverifiable
    transforms = _settings_of([dataset.transform, dataset.target_transform])
    paths, targets = zip(*dataset.samples, strict=True)
    return digest_of(transforms, _settings_of(targets), stamp(paths))


def _settings_of(value: Any) -> object:
    """Describe transforms by all their attributes, as their `repr` leaves some out."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, list | tuple | set):
        return [_settings_of(item) for item in value]
    if isinstance(value, dict):
        return [(str(key), _settings_of(item)) for key, item in value.items()]
    if type(value).__module__.startswith("torchvision.transforms."):
        return type(value).__module__, type(value).__name__, _settings_of(vars(value))
    raise _Unverifiable
