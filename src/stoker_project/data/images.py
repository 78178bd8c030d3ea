"""Images: in class folders, in lists, in a store, or CIFAR."""

from functools import partial
from typing import Annotated, Any, Literal

from stoker import DataModule, Samples
from stoker.data import Context, Fold, Folds, Share, Splits, hold_out
from stoker.images import Augment, ModelInputs
from stoker.loading import Sampler
from stoker.readers import ImageOptions, Reader, read_cifar, read_folders, read_images, read_lists
from stoker.training import SplitLoader


class ImageDataModule(DataModule):
    """`data=image_folder`. A batch is a dict of `image`, `label` and `index`.

    The run gives the `context`. The other arguments are the keys in `conf/data/_images.yaml`, of
    which the `options` say where the files are and how they are cached.

    For a step of your own on whole batches, define `prepare_batch(self, batch, train)`. It runs on
    the model's device and is given `image` as bytes, which `super().prepare_batch` normalises.
    """

    data_option = "image_list"  # The `data=` that reads new input for a model of this data.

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
        # cache. For `task=predict` and `task=eval`, their input comes back as the split `test`.
        splits = read_images(self.reader, self.options, self.inputs, self.context)
        self.split(splits)
        for name, samples in splits.items():
            splits[name] = self.transformed(samples, train=name == "train")
        # The sampler orders the training samples. `sampler=weighted` favours the rare classes.
        self.serve(splits, self.sampler)

    def split(self, splits: Splits) -> None:
        """Hold out a share of each class for validation, if the data has no split for that."""
        hold_out(splits, self.val_share, self.folds, self.fold)

    def transformed(self, samples: Samples, train: bool) -> Samples:
        """Give a split its transforms, which `augment=` has built from a file in conf/augment."""
        if train:  # The random crop and flip of `augment.train`, then any jitter, MixUp and CutMix.
            return samples.with_augment(self.augment)
        return samples.with_augment(self.augment.for_evaluation())  # The crop of `augment.val`.

    # `loader=` sets the batch size and the workers. On several devices, each gets its share.

    def train_dataloader(self) -> SplitLoader:
        return self.dataloader("train")

    def val_dataloader(self) -> SplitLoader:
        return self.dataloader("val")

    def test_dataloader(self) -> SplitLoader:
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
    reader = partial(read_cifar, name=name, url=url, md5=md5, allow_sample=allow_sample)
    return ImageDataModule(reader=reader, **shared)
