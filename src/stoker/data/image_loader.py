"""`stoker.image_loader`: the images of `data=image_folder` or `data=image_list`, for any loop."""

import os
from typing import Any

from stoker.data.images import ImageData
from stoker.data.loader import DataLoader, Device, make_data
from stoker.images.augment import Augment, named_augment
from stoker.images.device import ModelInputs
from stoker.images.readers import read_lists
from stoker.loading.plan import Shuffle
from stoker.paths import absolute, is_url
from stoker.samples.tree import is_table


def image_loader(
    root: str | os.PathLike[str] | None = None,
    split: str = "train",
    *,
    image_size: int = 224,
    augment: Augment | str = "imagenet",
    device: Device = None,
    **settings: Any,
) -> DataLoader:
    """Dicts of `image`, `label` and `index` from class folders, or from a list of paths and labels.

    The images are normalised floats, and those of the `train` split are shuffled and augmented.
    `augment` is `imagenet`, `cifar`, `none` or an `Augment`. Other keywords are the `data.*` and
    `loader.*` keys, and `seed`.
    """
    source = root or settings.get("train")
    place = os.fspath(source or "")
    is_file = is_table(place) if is_url(place) else absolute(place).is_file()
    if is_file or settings.keys() & {"image_dir", "path_column", "label_column"}:
        settings.setdefault("reader", read_lists)
    if isinstance(augment, str):
        augment = named_augment(augment, image_size)
    defaults = {"batch_size": 32, "sampler": Shuffle(), "inputs": ModelInputs()}
    settings = defaults | settings | {"root": root, "image_size": image_size}
    return DataLoader.of(make_data(ImageData, device, settings, augment=augment), split, device)
