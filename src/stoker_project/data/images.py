"""The data module for images in class folders, in lists, in a store such as LMDB, or in CIFAR."""

from functools import partial
from typing import Annotated, Any, Literal

from stoker import DataModule, Samples
from stoker.data import Context, Fold, Folds, Share, Splits, hold_out
from stoker.images import Augment, ModelInputs
from stoker.loading import Sampler
from stoker.readers import ImageOptions, Reader, read_cifar, read_folders, read_images, read_lists
from stoker.training import SplitLoader


class ImageDataModule(DataModule):
    """The data module for images (`data=image_folder`).

    A batch is a dict of `image`, `label` and `index`.

    The run supplies `context`. The other arguments are the keys in `conf/data/_images.yaml`.
    `options` collects the keys that say where the files are and how they are cached.

    To add your own processing of whole batches, override `prepare_batch(self, batch, train)`. The
    method runs on the model's device, and receives `image` as uint8. Call `super().prepare_batch`
    to normalise the images.
    """

    # The `data=` option that reads new input for a model that was trained on this data.
    data_option = "image_list"

    def __init__(
        self,
        context: Context,
        augment: Augment,
        inputs: ModelInputs,
        sampler: Sampler,
        reader: Reader = read_folders,
        val_share: Share = 0.1,
        folds: Folds = None,
        fold: Fold = 0,
        **options: Annotated[Any, ImageOptions],
    ) -> None:
        super().__init__(context)
        self.reader, self.options, self.inputs = reader, ImageOptions(**options), inputs
        self.val_share, self.folds, self.fold = val_share, folds, fold
        self.augment, self.sampler = augment, sampler

    def setup(self, stage: str | None = None) -> None:
        if self.is_set_up:
            return
        # The reader finds each split's files and labels. Every image is decoded once, into the
        # cache. The input of `task=predict` or `task=eval` is returned as the split `test`.
        splits = read_images(self.reader, self.options, self.inputs, self.context)
        self.split(splits)
        for name, samples in splits.items():
            splits[name] = self.transformed(samples, train=name == "train")
        # The sampler orders the training samples. `sampler=weighted` favours the rare classes.
        self.serve(splits, self.sampler)

    def split(self, splits: Splits) -> None:
        """Hold out part of each class for validation, if the data has no validation split."""
        hold_out(splits, self.val_share, self.folds, self.fold)

    def transformed(self, samples: Samples, train: bool) -> Samples:
        """Attach the transforms to a split. `augment=` builds them from a file in conf/augment."""
        # Training applies the random crop and flip of `augment.train`, and then any colour jitter,
        # MixUp and CutMix.
        if train:
            return samples.with_augment(self.augment)
        # Validation and testing apply only the crop of `augment.val`.
        return samples.with_augment(self.augment.for_evaluation())

    # `loader=` sets the batch size and the workers. With several devices, each gets one shard.

    def train_dataloader(self) -> SplitLoader:
        return self.dataloader("train")

    def val_dataloader(self) -> SplitLoader:
        return self.dataloader("val")

    def test_dataloader(self) -> SplitLoader:
        return self.dataloader("test")


def image_list(**shared: Any) -> ImageDataModule:
    """Build the data module for images that are listed in a table (`data=image_list`)."""
    return ImageDataModule(reader=read_lists, **shared)


def cifar(
    name: Literal["cifar10", "cifar100"] = "cifar10",
    url: str | None = None,
    md5: str | None = None,
    allow_sample: bool = True,
    **shared: Any,
) -> ImageDataModule:
    """Build the data module for CIFAR (`data=cifar`), from `data.root` or else from a download."""
    reader = partial(read_cifar, name=name, url=url, md5=md5, allow_sample=allow_sample)
    return ImageDataModule(reader=reader, **shared)
