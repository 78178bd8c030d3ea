"""CIFAR-10 and CIFAR-100: from the user's copy, from a download, or failing both, a sample."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

from stoker.console import log
from stoker.datamodules.images import ImageDataModule
from stoker.errors import UserError
from stoker.images.cifar import find_official, read_official
from stoker.images.folders import read_folders
from stoker.images.sample import generate_sample
from stoker.images.sources import Found
from stoker.layout import Locations
from stoker.loading.download import Unreachable, download

_HOME = "https://www.cs.toronto.edu/~kriz"
DOWNLOADS = {
    "cifar10": (f"{_HOME}/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
    "cifar100": (f"{_HOME}/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
}


def cifar(
    name: Literal["cifar10", "cifar100"] = "cifar10",
    url: str | None = None,
    md5: str | None = None,
    allow_sample: bool = True,
    **shared: Any,
) -> ImageDataModule:
    url, md5 = url or DOWNLOADS[name][0], md5 or DOWNLOADS[name][1]
    reader = partial(read_cifar, name=name, url=url, md5=md5, allow_sample=allow_sample)
    return ImageDataModule(reader=reader, **shared)


def read_cifar(locations: Locations, name: str, url: str, md5: str, allow_sample: bool) -> Found:
    if locations.root is None and not locations.named:
        try:
            return read_official(download(url, md5, locations.cache_dir / "downloads"))
        except Unreachable as error:
            way_out = f"{error} For the real data, get that file and pass it as data.root=PATH."
            if not allow_sample:
                raise UserError(way_out) from error
            note = f"This run uses a generated sample of shapes, NOT {name}. {way_out}"
            log.warning(f"{note} With data.allow_sample=false this is an error.")
            return generate_sample(note)

    if locations.root and (official := find_official(locations.root, name)):
        if locations.named:
            raise UserError(
                f"{official} has splits of its own, so data.{next(iter(locations.named))} cannot "
                "be combined with it. Remove one of the two."
            )
        return read_official(official)
    found = read_folders(locations)
    classes = len(set(found.splits["train"].labels or ()))
    return replace(found, name=f"cifar{classes}") if classes in (10, 100) else found
