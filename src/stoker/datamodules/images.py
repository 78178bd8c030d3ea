"""Image classification data: reader -> cache -> splits -> plans and fetchers -> loaders."""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Gt, Lt

from stoker.console import log
from stoker.datamodules.base import DataModule, DataSummary, report_faults
from stoker.errors import SampleError, UserError, some_of
from stoker.images.augment import Augment, ImageFetcher
from stoker.images.crops import SMALL, Crop, Size
from stoker.images.device import ModelInputs, normalize
from stoker.images.folders import read_folders
from stoker.images.listfile import ListFormat
from stoker.images.lists import read_lists
from stoker.images.pixels import Pixels
from stoker.images.sources import Found, change_times_of
from stoker.images.splits import Split, find_classes, number_labels
from stoker.layout import Locations
from stoker.loading.balance import long_tail
from stoker.loading.cache import CacheMode, CacheUnavailable, cache_folder, fingerprint
from stoker.loading.host import Host, node_cores
from stoker.loading.loader import Loader
from stoker.loading.plan import Plan, Sampler, Sequential, hold_out
from stoker.loading.settings import LoaderRequest
from stoker.paths import data_path, pattern_path, refuse_inside_data


class ImageDataModule(DataModule):
    """`reader` finds the images. To add a kind of image data, write a reader."""

    cached_share: float | None = None

    def __init__(
        self,
        *,
        augment: Augment,
        sampler: Sampler,
        loader: LoaderRequest,
        inputs: ModelInputs,
        reader: Callable[[Locations], Found] = read_folders,
        root: str | None = None,
        train: str | None = None,
        val: str | None = None,
        test: str | None = None,
        val_share: Annotated[float, Ge(0), Lt(1)] = 0.1,
        imbalance: Annotated[float, Ge(1)] | None = None,
        image_size: Size = 224,
        store_size: Size | Literal["auto"] | None = "auto",
        max_megapixels: Annotated[float, Gt(0)] = 120,
        cache: CacheMode = "auto",
        cache_dir: str | None = None,
        cache_disk_gb: Annotated[float, Gt(0)] | None = None,
        cache_ram_gb: Annotated[float, Gt(0)] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        seed: int = 0,
        host: Host | None = None,
    ) -> None:
        super().__init__(loader, sampler, seed, host, cache)
        if not isinstance(inputs, ModelInputs):
            raise UserError(
                "This model does not take images. Try model=timm or model=cifar_resnet."
            )
        named = {"train": train, "val": val, "test": test}
        find = pattern_path if getattr(reader, "takes_patterns", False) else data_path
        self.locations = Locations(
            root=None if root is None else find("data.root", root),
            named={k: find(f"data.{k}", v) for k, v in named.items() if v is not None},
            cache_dir=cache_folder(cache_dir),
            may_write=cache != "none",
        )
        self.disk_budget, self.ram_budget = (
            (gb or math.inf) * 1e9 for gb in (cache_disk_gb, cache_ram_gb)
        )
        if cache_ram_gb and cache == "auto":
            self.cache = "memory"
        if cache != "none":
            refuse_inside_data("data.cache_dir", self.locations.cache_dir, [root, *named.values()])
        self.reader, self.augment, self.inputs = reader, augment, inputs
        if isinstance(augment, Augment):
            self.augment = augment.for_model(inputs)
        self.val_share, self.imbalance, self.on_error = val_share, imbalance, on_error
        self.image_size, self.max_megapixels = image_size, max_megapixels
        self.store_size = round(image_size * 8 / 7) if store_size == "auto" else store_size

    def setup(self, stage: str | None = None) -> None:
        if self.loaders:
            return
        self.found = found = self.reader(self.locations)
        if self.on_error == "raise":
            report_faults([line for listing in found.splits.values() for line in listing.bad_lines])
        classes = find_classes(found)
        self.splits: dict[str, Split] = {}
        for name, listing in found.splits.items():
            labels = number_labels(listing, classes, name)
            pixels = Pixels(listing.source, self.store_size, self.max_megapixels)
            self.splits[name] = Split(pixels, np.arange(len(labels)), labels)
            # The label arrays replace these lists, which forked workers would copy.
            listing.labels = None if listing.labels is None else ()

        cache_bytes = self._fill_cache()
        skipped = self._drop_unreadable(classes)
        if "val" not in self.splits:
            train = self.splits["train"]
            kept, held = hold_out(train.labels, self.val_share, self.seed)
            self.splits |= {"train": train.only(kept), "val": train.only(held)}
        if self.imbalance:
            train = self.splits["train"]
            self.splits["train"] = train.only(long_tail(train.labels, self.imbalance, self.seed))
        self.splits = {name: split for name, split in self.splits.items() if len(split)}

        self.summary = DataSummary(
            name=found.name,
            classes=classes,
            cache=self.cache,
            cache_bytes=cache_bytes,
            cached_share=self.cached_share,
            is_sample=found.sample_note is not None,
            sample_note=found.sample_note,
            skipped=len(skipped),
            skipped_samples=skipped,
            unlabelled=[name for name, listing in found.splits.items() if listing.labels is None],
        )
        self._serve_splits()

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        images = batch["image"]
        if self.request.backend and images.is_floating_point():  # It has done all of this itself.
            return batch
        if train:
            images = self.augment.after_transfer(images, getattr(batch, "seed", None))
        prepared = copy.copy(batch)
        prepared["image"] = normalize(images, self.inputs)
        return prepared

    def preprocessing(self) -> dict[str, Any]:
        sizes = {"image_size": self.image_size, "store_size": self.store_size}
        return {"kind": "images", **sizes, **asdict(self.inputs)}

    def fingerprint(self) -> str:
        train = self.splits["train"]
        return fingerprint(train.pixels.fingerprint, train.labels.tobytes())

    def version(self) -> str:
        parts = (
            (split.pixels.fingerprint, change_times_of(split.pixels.source), split.labels.tobytes())
            for split in self.splits.values()
        )
        return fingerprint(*chain.from_iterable(parts))

    def plain_loader(self, split: str) -> Loader:
        rows = self.splits[split]
        plan = Plan(rows.labels, Sequential(), self.request.batch_size, self.seed, train=False)
        return self._loader_without_processes(plan, ImageFetcher(rows, self.augment.val))

    def sample_name(self, split: str, row: int) -> str:
        return self.splits[split].name(row)

    def on_sample_error(self, error: SampleError) -> None:
        """With no cache, a bad file shows up in mid-run. Find all the others before stopping."""
        log.warning(f"{error} Checking every image now.")
        report_faults([text for faults in self._unreadable().values() for text in faults.values()])

    def _serve_splits(self) -> None:
        plans, fetchers = {}, {}
        for name, split in self.splits.items():
            plans[name] = self.plan(name, split.labels)
            fetchers[name] = ImageFetcher(split, self.augment.in_loader(name == "train"))
        is_small = max(self.image_size, self.store_size or math.inf) <= SMALL
        is_cached = self.cache != "none" and self.cached_share is None
        in_ram = is_cached and self.summary.cache_bytes < self.host.spare_ram
        short_calls = is_small and in_ram and isinstance(self.augment.train, Crop)
        batch_bytes = self.request.batch_size * 3 * self.image_size**2
        much_python = self.image_size <= SMALL and self.cache == "none"
        self.serve(plans, fetchers, batch_bytes, short_calls=short_calls, much_python=much_python)

    def _fill_cache(self) -> int:
        """Cache every split, settle which mode that came to, and return the cache's size."""
        if self.cache == "none":
            return 0
        left, threads = self.disk_budget, self._threads(node_cores())
        try:
            for name, split in self.splits.items():
                if len(split):
                    where = self.found.splits[name].where
                    split.pixels.fill_cache(self.locations.cache_dir, threads, where, left)
                    left -= split.pixels.entry.nbytes if split.pixels.entry else 0
        except CacheUnavailable as error:
            self.cache_failed(error, "Decoding in every epoch")
        pixels = [split.pixels for split in self.splits.values()]
        share = sum(own.cached for own in pixels) / sum(len(own.source) for own in pixels)
        if share < 1 and self.cache != "none":
            self.cached_share = share
            if left > 0.5 * self.disk_budget or left == math.inf:
                log.warning(
                    f"{self.locations.cache_dir} has room for {share:.0%} of the images, so the "
                    "rest are decoded in every epoch. See data.cache_dir and data.store_size."
                )
        return self.settle_cache([own.entry for own in pixels if own.entry], self.ram_budget)

    def _threads(self, cores: int) -> int:
        """Many workers are asked for when storage is slow, and then they help here too."""
        workers = self.request.num_workers
        return max(cores, workers if isinstance(workers, int) else 0)

    def _drop_unreadable(self, classes: list[str]) -> list[str]:
        skipped = [line for listing in self.found.splits.values() for line in listing.bad_lines]
        before = set(self.splits["train"].labels.tolist())
        # To check what is not cached would cost an extra epoch of decoding in every run.
        for name, faults in self._unreadable(only_cached=self.on_error == "raise").items():
            skipped += faults.values()
            split = self.splits[name]
            self.splits[name] = split.only(~np.isin(split.rows, list(faults)))
        report_faults(skipped, skip=self.on_error == "skip")
        if lost := before - set(self.splits["train"].labels.tolist()):
            names = some_of(classes[label] for label in sorted(lost))
            raise UserError(
                f"No readable training image is left for {names}. "
                "Replace the images, or remove the class."
            )
        return skipped

    def _unreadable(self, only_cached: bool = False) -> dict[str, dict[int, str]]:
        """For each split that the reader found, a line about each row that gives no image."""
        threads = self._threads(self.host.cores)
        found = {
            name: self.splits[name].pixels for name in self.found.splits if name in self.splits
        }
        return {
            name: {
                row: f"{pixels.source.name(row)}: {cause}"
                for row, cause in pixels.unreadable(threads, only_cached).items()
            }
            for name, pixels in found.items()
        }


def image_list(
    image_dir: str | None = None,
    label_column: int | str | None = None,
    encoding: str | None = None,
    **shared: Any,
) -> ImageDataModule:
    folder: Path | None = None if image_dir is None else data_path("data.image_dir", image_dir)
    given = ListFormat(encoding, label_column)
    return ImageDataModule(reader=lambda locations: read_lists(locations, given, folder), **shared)
