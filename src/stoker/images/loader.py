"""`stoker.image_loader`: the images of `data=image_folder` or `data=image_list`, for any loop."""

import os
from typing import Any

from stoker.errors import UserError
from stoker.images.augment import Augment
from stoker.images.crops import CenterCrop, ModelCrop, PadCrop, RandomResizedCrop
from stoker.images.data import ImageData
from stoker.images.device import ModelInputs
from stoker.images.readers import read_lists
from stoker.loading.plan import Shuffle
from stoker.loading.standalone import Device, StandaloneLoader, make_data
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
) -> StandaloneLoader:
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
        augment = _named_augment(augment, image_size)
    defaults = {"batch_size": 32, "sampler": Shuffle(), "inputs": ModelInputs()}
    settings = defaults | settings | {"root": root, "image_size": image_size}
    return StandaloneLoader(make_data(ImageData, device, settings, augment=augment), split, device)


def _named_augment(name: str, size: int) -> Augment:
    """These equal the files of the same names in `conf/augment`, as the template has them."""
    if name == "imagenet":
        crop = RandomResizedCrop(size, flip=0.5, ratio=(0.75, 1.3333333))
        return Augment(crop, ModelCrop(size, default_share=0.875), color_jitter=0.4)
    if name == "cifar":
        return Augment(PadCrop(size, flip=0.5), CenterCrop(size))
    if name == "none":
        return Augment(ModelCrop(size), ModelCrop(size))
    raise UserError(f"augment={name} is not known. Pass imagenet, cifar, none or an Augment.")
