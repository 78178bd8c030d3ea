"""Image classification data: reader -> cache -> splits -> plans and fetchers -> loaders."""

import copy
import math
import os
from collections.abc import Callable
from dataclasses import asdict
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Gt, Lt

from stoker.console import log
from stoker.errors import SampleError, UserError, some_of
from stoker.images.augment import Augment, ImageFetcher
from stoker.images.crops import SMALL, Crop, Size
from stoker.images.decode import is_image
from stoker.images.device import ModelInputs, normalize
from stoker.images.folders import images_under, read_alone, read_folders
from stoker.images.lists import ListReader
from stoker.images.pixels import Pixels
from stoker.images.sources import Files, Found, Listing, change_times_of
from stoker.images.splits import Split, find_classes, number_labels
from stoker.layout import Locations
from stoker.loading.balance import long_tail
from stoker.loading.cache import CacheMode, CacheUnavailable, cache_folder, fingerprint
from stoker.loading.data import Data, DataSummary, Trained, no_labels, report_faults
from stoker.loading.host import Host, node_cores
from stoker.loading.loader import Loader
from stoker.loading.plan import Plan, Sampler, Sequential, hold_out
from stoker.loading.settings import LoaderRequest
from stoker.paths import data_path, pattern_path, refuse_inside_data


class ImageData(Data):
    """Labelled images: found by `reader`, decoded once into the cache, split, and cropped.

    The arguments are the `data.*` keys. To add a kind of image data, write a reader.
    """

    data_option = "image_list"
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
        self._set_up(self.reader(self.locations))

    def setup_from_file(self, place: str, trained: Trained, labelled: bool) -> None:
        path = data_path("input", place)
        if path.is_dir() and labelled:
            listing = read_alone(path, trained.classes)
        elif path.is_dir():
            listing = Listing(str(path), Files(images_under(path)), None)
        elif is_image(str(path)):
            listing = Listing(str(path), Files([str(path)]), None)
        else:
            lists = self.reader if isinstance(self.reader, ListReader) else ListReader()
            listing = lists.read_one(path, labelled)
        if labelled and listing.labels is None:
            raise no_labels(place)
        self._set_up(Found(path.name or place, {"test": listing}, trained.classes))

    def setup_from_memory(self, items: Any, trained: Trained) -> None:
        files = Files([str(data_path("input", os.fspath(item))) for item in items])
        self.on_error = "raise"  # Or the results would not line up with the items.
        listing = Listing("the input", files, None)
        self._set_up(Found("the input", {"test": listing}, trained.classes))

    def _set_up(self, found: Found) -> None:
        self.found, trains = found, "train" in found.splits
        if self.on_error == "raise":
            report_faults([line for listing in found.splits.values() for line in listing.bad_lines])
        classes = find_classes(found) if trains else list(found.classes or ())
        self.splits: dict[str, Split] = {}
        for name, listing in found.splits.items():
            labels = number_labels(listing, classes, name)
            pixels = Pixels(listing.source, self.store_size, self.max_megapixels)
            self.splits[name] = Split(pixels, np.arange(len(labels)), labels)
            # The label arrays replace these lists, which forked workers would copy.
            listing.labels = None if listing.labels is None else ()

        cache_bytes = self._fill_cache()
        skipped = self._drop_unreadable(classes)
        if trains and "val" not in self.splits:
            train = self.splits["train"]
            kept, held = hold_out(train.labels, self.val_share, self.seed)
            self.splits |= {"train": train.only(kept), "val": train.only(held)}
        if trains and self.imbalance:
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
        if train and self.augment.has_device_part:
            images = self.augment.after_transfer(images, self.seed_of(batch))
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
        small_batches = is_small and in_ram and isinstance(self.augment.train, Crop)
        batch_bytes = self.request.batch_size * 3 * self.image_size**2
        holds_gil = self.image_size <= SMALL and self.cache == "none" and "train" in plans
        self.serve(plans, fetchers, batch_bytes, small_batches=small_batches, holds_gil=holds_gil)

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
        before = self._trained_classes()
        # To check what is not cached would cost an extra epoch of decoding in every run.
        for name, faults in self._unreadable(only_cached=self.on_error == "raise").items():
            skipped += faults.values()
            split = self.splits[name]
            self.splits[name] = split.only(~np.isin(split.rows, list(faults)))
        report_faults(skipped, skip=self.on_error == "skip")
        if lost := before - self._trained_classes():
            names = some_of(classes[label] for label in sorted(lost))
            raise UserError(
                f"No readable training image is left for {names}. "
                "Replace the images, or remove the class."
            )
        return skipped

    def _trained_classes(self) -> set[int]:
        return set(self.splits["train"].labels.tolist()) if "train" in self.splits else set()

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
