"""Images whose classes differ greatly in size: CIFAR-10-LT, or the user's own folder.

`conf/data/longtail.yaml` chooses `sampler=weighted`, which draws each training sample with a
weight of one over its class's size. So an epoch has about as many of every class. For other
weights, change `EffectiveNumber` below, and pass `sampler=effective`.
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

STANDARD_RATIO = 100  # That of CIFAR-10-LT in most papers.


@dataclass
class EffectiveNumber(Weighted):
    """Weights by the "effective number" of samples, after Cui et al. (2019).

    Each further sample of a class adds `beta` times as much as the one before it.
    """

    beta: Annotated[float, Gt(0), Lt(1)] = 0.999

    def weights(self, sizes: np.ndarray) -> np.ndarray:
        """The weight of one sample of each class. An epoch is drawn with replacement by these."""
        return (1 - self.beta) / (1 - self.beta ** np.maximum(sizes, 1))


class LongTailDataModule(ImageDataModule):
    """`imbalance` is the size of the largest training class over that of the smallest.

    With None, the classes keep the sizes that they have. `auto` cuts only the downloaded CIFAR.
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
        """Hold out first and cut afterwards, so that even the rarest class has enough to score."""
        super().split(splits)
        if not self.imbalance or "train" not in splits:
            return
        train = splits["train"]
        if train.kind != "classes":
            raise UserError(f"data.imbalance cuts classes, not {train.kind}. Remove it.")
        splits["train"] = train.only(long_tail(train.targets, self.imbalance, self.context.seed))


def longtail(
    name: Literal["cifar10", "cifar100"] = "cifar10",
    url: str | None = None,
    md5: str | None = None,
    allow_sample: bool = True,
    **shared: Any,
) -> LongTailDataModule:
    """`data=longtail`: your folder in `data.root`, or else CIFAR, found as `data=cifar` does."""
    reader = partial(read_cifar, name=name, url=url, md5=md5, allow_sample=allow_sample)
    return LongTailDataModule(reader=reader, **shared)
