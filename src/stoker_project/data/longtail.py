"""The data module for images with imbalanced classes: CIFAR-10-LT, or your own folder.

`conf/data/longtail.yaml` selects `sampler=weighted`, which samples each training image with a
weight of one over the size of its class. An epoch then has about the same number of samples from
every class. To try other weights, edit `EffectiveNumber` below and pass `sampler=effective`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Gt, Lt

from stoker import UserError
from stoker.data import Splits
from stoker.loading import Weighted, long_tail
from stoker.readers import read_cifar
from stoker_project.data.images import ImageDataModule

# Most papers use this imbalance ratio for CIFAR-10-LT.
STANDARD_RATIO = 100


@dataclass
class EffectiveNumber(Weighted):
    """A sampler that weights each class by one over its "effective number" of samples.

    This follows Cui et al. (2019). Each additional sample of a class adds `beta` times as much to
    the effective number as the previous sample did.
    """

    beta: Annotated[float, Gt(0), Lt(1)] = 0.999

    def weights(self, sizes: np.ndarray) -> np.ndarray:
        """Return the sampling weight of one sample of each class, given the class sizes.

        Each epoch is sampled with replacement, using these weights.
        """
        return (1 - self.beta) / (1 - self.beta ** np.maximum(sizes, 1))


class LongTailDataModule(ImageDataModule):
    """An image data module that drops training samples to give the classes a long tail.

    `imbalance` is the size of the largest training class divided by the size of the smallest. With
    None, no samples are dropped. "auto" means `STANDARD_RATIO` for the downloaded CIFAR, and None
    for your own data.
    """

    def __init__(
        self, imbalance: Annotated[float, Ge(1)] | Literal["auto"] | None = "auto", **shared: Any
    ) -> None:
        super().__init__(**shared)
        if imbalance == "auto":
            is_users_data = self.options.root or self.options.train
            imbalance = None if is_users_data else STANDARD_RATIO
        self.imbalance = imbalance

    def split(self, splits: Splits) -> None:
        """Hold out the validation split, and then drop training samples.

        In this order, even the rarest class has enough validation samples to be scored.
        """
        super().split(splits)
        if not self.imbalance or "train" not in splits:
            return
        train = splits["train"]
        if train.kind != "classes":
            raise UserError(f"data.imbalance works only on classes, not {train.kind}. Remove it.")
        splits["train"] = train.only(long_tail(train.targets, self.imbalance, self.context.seed))


def longtail(
    name: Literal["cifar10", "cifar100"] = "cifar10",
    url: str | None = None,
    md5: str | None = None,
    allow_sample: bool = True,
    **shared: Any,
) -> LongTailDataModule:
    """Build the data module for `data=longtail`, from your folder in `data.root` or from CIFAR.

    CIFAR is found in the same way as for `data=cifar`.
    """
    reader = partial(read_cifar, name=name, url=url, md5=md5, allow_sample=allow_sample)
    return LongTailDataModule(reader=reader, **shared)
