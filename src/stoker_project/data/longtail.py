"""Images whose classes differ greatly in size: CIFAR-10-LT, or the user's own folder."""

from typing import Annotated, Any, Literal

from annotated_types import Ge

from stoker_project.data.images import ImageDataModule, cifar

STANDARD_RATIO = 100


def longtail(
    imbalance: Annotated[float, Ge(1)] | Literal["auto"] | None = "auto",
    name: Literal["cifar10", "cifar100"] = "cifar10",
    url: str | None = None,
    md5: str | None = None,
    allow_sample: bool = True,
    **shared: Any,
) -> ImageDataModule:
    """`data=longtail`. `imbalance` is the size of the largest class over that of the smallest."""
    if imbalance == "auto":
        is_own_data = shared.get("root") or shared.get("train")
        imbalance = None if is_own_data else STANDARD_RATIO
    return cifar(name, url, md5, allow_sample, imbalance=imbalance, **shared)
