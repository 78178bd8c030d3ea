"""Images: in class folders, in lists, or CIFAR."""

from functools import partial
from typing import Any, Literal

from stoker import DataModule, ImageData
from stoker.images.cifar import DOWNLOADS, read_cifar
from stoker.images.readers import read_lists


class ImageDataModule(ImageData, DataModule):
    """`data=image_folder`. Its arguments are the keys in `conf/data/_images.yaml`.

    `ImageData` is what `stoker.image_loader` is made of. Its `setup` finds the images, decodes
    them once into the cache, and holds out a validation split if there is none.

    For a step of your own on whole batches, define `prepare_batch(self, batch, train)`. It runs on
    the model's device and is given `image` as bytes, which `super().prepare_batch` normalises.
    """

    def train_dataloader(self) -> Any:
        return self.dataloader("train")

    def val_dataloader(self) -> Any:
        return self.dataloader("val")

    def test_dataloader(self) -> Any:
        return self.dataloader("test")


def image_list(**shared: Any) -> ImageDataModule:
    """`data=image_list`: the same data module, with a reader of tables that list the images."""
    return ImageDataModule(reader=read_lists, **shared)


def cifar(
    name: Literal["cifar10", "cifar100"] = "cifar10",
    url: str | None = None,
    md5: str | None = None,
    allow_sample: bool = True,
    **shared: Any,
) -> ImageDataModule:
    """`data=cifar`: your copy in `data.root`, or else a download."""
    official_url, official_md5 = DOWNLOADS[name]
    reader = partial(
        read_cifar,
        name=name,
        url=url or official_url,
        md5=md5 or official_md5,
        allow_sample=allow_sample,
    )
    return ImageDataModule(reader=reader, **shared)
