"""Images for a trained model: a file, a folder or a list."""

import os
from typing import Any

import numpy as np
from omegaconf import DictConfig

from stoker.config.plain import from_plain
from stoker.datamodules.base import report_faults
from stoker.datamodules.unseen import Samples
from stoker.images.augment import ImageFetcher
from stoker.images.crops import for_model
from stoker.images.decode import is_image
from stoker.images.device import ModelInputs
from stoker.images.folders import images_under, read_alone
from stoker.images.listfile import ListFormat
from stoker.images.lists import read_list
from stoker.images.pixels import Pixels
from stoker.images.sources import Files, Listing
from stoker.images.splits import Split, number_labels
from stoker.loading.host import usable_cores
from stoker.paths import data_path
from stoker.tasks.inputs import no_labels
from stoker.tasks.parts import build
from stoker.tasks.stored import StoredRun


def expected(stored: StoredRun) -> ModelInputs:
    return ModelInputs.among(stored.preprocessing)


def from_files(stored: StoredRun, cfg: DictConfig, place: str, labelled: bool) -> Samples:
    path, data = data_path("input", place), cfg.data
    if path.is_dir() and labelled:
        listing = read_alone(path, stored.classes)
    elif path.is_dir() or is_image(str(path)):
        files = Files(images_under(path) if path.is_dir() else [str(path)])
        listing = Listing(str(path), files, None)
    else:
        folder = data.get("image_dir") and data_path("data.image_dir", data.image_dir)
        given = ListFormat(data.get("encoding"), data.get("label_column"))
        listing = read_list(path, given, folder, labelled)
    if labelled and listing.labels is None:
        raise no_labels(place)
    return _samples(stored, cfg, listing, skip=data.on_error == "skip")


def from_python(stored: StoredRun, cfg: DictConfig, items: Any) -> Samples:
    files = Files([str(data_path("input", os.fspath(item))) for item in items])
    return _samples(stored, cfg, Listing("the input", files, None), skip=False)


def _samples(stored: StoredRun, cfg: DictConfig, listing: Listing, skip: bool) -> Samples:
    transform = build(from_plain({"val": stored.node("augment", "val")}), "val")
    transform = for_model(transform, expected(stored))
    pixels = Pixels(listing.source, stored.preprocessing["store_size"], cfg.data.max_megapixels)
    labels = number_labels(listing, stored.classes, "test")
    split, faults = Split(pixels, np.arange(len(labels)), labels), list(listing.bad_lines)
    if skip:
        unreadable = pixels.unreadable(usable_cores())
        faults += [f"{pixels.source.name(row)}: {cause}" for row, cause in unreadable.items()]
        split = split.only(~np.isin(split.rows, list(unreadable)))
    report_faults(faults, skip)
    return Samples(ImageFetcher(split, transform), split.labels, split.name, faults)
