"""`stoker.image_loader`: the images of `data=image_folder` or `data=image_list`, for any loop."""

import os
from typing import Any

from stoker.annotations import parameters_of
from stoker.data.loader import DataLoader, Device
from stoker.data.run_loader import loader_of, settings_of
from stoker.data.validation import SPLIT_KEYS, hold_out
from stoker.images.augment import Augment
from stoker.images.device import ModelInputs
from stoker.loading.plan import Shuffle
from stoker.paths import absolute, is_url
from stoker.readers.images.find import read_folders, read_lists
from stoker.readers.images.read import ImageOptions, read_images
from stoker.readers.tree import is_table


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
    place = os.fspath(root or settings.get("train") or "")
    is_list = is_table(place) if is_url(place) else absolute(place).is_file()
    is_list |= bool(settings.keys() & {"image_dir", "path_column", "label_column"})
    objects = {
        "reader": read_lists if is_list else read_folders,
        "inputs": ModelInputs(),
        "sampler": Shuffle(),
    }
    known = parameters_of(ImageOptions)[0] | SPLIT_KEYS | dict.fromkeys(objects, object)
    settings = {"batch_size": 32, **objects, **settings, "root": root, "image_size": image_size}
    context, keys = settings_of(settings, known, device)
    reader, inputs, sampler = map(keys.pop, objects)
    of_split = {key: keys.pop(key) for key in SPLIT_KEYS if key in keys}

    splits = read_images(reader, ImageOptions(**keys), inputs, context)
    hold_out(splits, **of_split)
    splits.update({name: samples.with_augment(augment) for name, samples in splits.items()})
    return loader_of(splits, split, sampler)
