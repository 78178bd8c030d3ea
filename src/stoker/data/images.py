"""Image classification data: reader -> manifest -> cache -> splits -> plans and fetchers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Gt

from stoker.console import log, size
from stoker.data.base import DataSummary, InputRow, Trained, no_labels
from stoker.data.listed import TableData
from stoker.errors import SampleError, UserError
from stoker.fields.fetcher import SampleFetcher
from stoker.fields.image import Image
from stoker.fields.labels import unlabelled
from stoker.fields.samples import Samples
from stoker.images.augment import Augment
from stoker.images.compiled.machine_code import kernel
from stoker.images.crops import SMALL, Crop, Size
from stoker.images.decode import SUFFIXES, suffix_of
from stoker.images.depth import Levels, TypedRange
from stoker.images.device import ModelInputs
from stoker.images.in_memory import InMemory
from stoker.images.listed import samples_of, shared_sources
from stoker.images.pixels import MAX_MEGAPIXELS, Pixels, StoreFormat, usual_store_size
from stoker.images.places import places_of
from stoker.images.readers import read_folders, read_new
from stoker.images.sources import Files, Found, Placed, Source, common_folder
from stoker.images.survey import Survey, survey
from stoker.loading.balance import long_tail
from stoker.loading.batch import Batch
from stoker.loading.cache import CacheUnavailable, fingerprint
from stoker.loading.host import local_ranks, node_cores
from stoker.loading.parallel import in_parallel
from stoker.paths import data_path, is_url
from stoker.samples.columns import Choice
from stoker.samples.digests import digest_of
from stoker.samples.layout import Locations
from stoker.samples.left_out import LeftOut, Reason, report_faults
from stoker.samples.manifest import Manifest, refuse_lost_classes
from stoker.samples.tree import is_table


class ImageData(TableData):
    """Labelled images: found by `reader`, decoded once into the cache, split, and cropped.

    The arguments are the `data.*` keys. To add a kind of image data, write a reader.
    """

    data_option = "image_list"
    cached_share: float | None = None

    def __init__(
        self,
        *,
        augment: Augment,
        inputs: ModelInputs,
        reader: Callable[[Locations], Found] = read_folders,
        image_dir: str | None = None,
        path_column: Choice = None,
        imbalance: Annotated[float, Ge(1)] | None = None,
        image_size: Size = 224,
        store_size: Size | Literal["auto"] | None = "auto",
        store_format: StoreFormat = "raw",
        pixel_range: TypedRange = "auto",
        max_megapixels: Annotated[float, Gt(0)] = MAX_MEGAPIXELS,
        cache_disk_gb: Annotated[float, Gt(0)] | None = None,
        cache_ram_gb: Annotated[float, Gt(0)] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        if not isinstance(inputs, ModelInputs):
            raise UserError(
                "This model does not take images. Try model=timm or model=cifar_resnet."
            )
        folder = None
        if is_url(image_dir):
            self.urls["image_dir"] = str(image_dir)
        elif image_dir is not None:
            folder = data_path("data.image_dir", str(image_dir))
        self.locations = replace(self.with_keys(path_column=path_column), image_dir=folder)
        self.disk_budget, self.ram_budget = (
            (gb or math.inf) * 1e9 for gb in (cache_disk_gb, cache_ram_gb)
        )
        if cache_ram_gb and shared.get("cache", "auto") == "auto":
            self.cache = "memory"
        self.reader, self.inputs, self.image_size = reader, inputs, image_size
        self.augment = augment.for_model(inputs) if isinstance(augment, Augment) else augment
        self.device_fields = {"image": self._field()}  # A model's input is prepared with no setup.
        self.imbalance, self.max_megapixels = imbalance, max_megapixels
        self.store_size = usual_store_size(image_size) if store_size == "auto" else store_size
        self.store_format, self.pixel_range = store_format, pixel_range

    def setup(self, stage: str | None = None) -> None:
        if not self.loaders:
            self.fetch_urls()
            self._set_up(self.reader(self.with_keys()))

    def setup_from_file(self, place: str, trained: Trained, labelled: bool) -> None:
        self.read_for(trained, labelled)
        columns = trained.preprocessing.get("label_columns")  # Any number could pass for a value.
        if labelled and columns and self.locations.sniffer.label_column is None:
            self.locations = self.with_keys(label_column=columns)
        self.read_from(place)
        listing = read_new(self.locations, trained.label_numbers().keys(), labelled)
        if labelled and listing.labels is None:
            raise no_labels(place)
        self._set_up(Found(self.locations.dataset_name() or place, {"test": listing}))

    def batches_of(self, items: Any, trained: Trained) -> Iterator[Batch]:
        source, size = InMemory(items), self.request.batch_size
        pixels = self._pixels(source, Levels.of_model(trained.preprocessing))
        rows = np.arange(len(source))
        fetcher = SampleFetcher(
            {"image": self._field().over(pixels), "label": unlabelled(len(rows))}
        )
        steps = [rows[start : start + size] for start in range(0, len(rows), size)]
        if len(steps) == 1 or not fetcher.suits_threads:
            return (fetcher(step, 0) for step in steps)
        options: Any = {"threads": self.host.cores, "chunk": 1, "label": "predicting"}
        return in_parallel(lambda number: fetcher(steps[number], 0), len(steps), **options)

    def local_copy(self, key: str, url: str, **options: Any) -> Path:
        """A list comes with the images under its folder, unless they are said to be elsewhere."""
        has_own_folder = self.locations.image_dir or "image_dir" in self.urls
        beside = _is_image if is_table(url) and not has_own_folder else None
        may_skip = _is_image if self.on_error == "skip" else None
        return super().local_copy(key, url, beside=beside, may_skip=may_skip)

    def _set_up(self, found: Found) -> None:
        self.found = found
        listings = {s: own for s, own in found.splits.items() if len(own) or s == "train"}
        sources = shared_sources(listings, None if self.cache == "none" else self.locations.tree)
        left_out = self.unused_files(_is_image)
        for listing in found.splits.values():
            left_out.extend(listing.left_out)
            left_out.add_faults(listing.bad_lines)
        self.manifest = Manifest({}, left_out)
        if self.on_error == "raise" and "train" in listings and len(listings["train"]):
            self.report_faults(left_out)  # Before the images are read, which takes long.
        surveys = self._survey(sources)
        for split, listing in listings.items():
            self.manifest.parts[split] = samples_of(listing, sources[split], surveys[split].digests)
        if self.seen.keys_are_places:
            keys, self.manifest.folder = places_of(sources, self.seen.folder)
            for split, part in self.manifest.parts.items():
                part.places = keys[split]
        if self.on_error == "raise":
            self.report_faults(left_out)
        self.manifest.ignore(self.ignored | ({"-1"} if found.class_names else set()))
        fixed = found.class_names or {name: name for name in found.classes or ()}
        self.read_labels(lambda labels: fixed, are_named=bool(fixed))

        cache_bytes = self._fill_cache()
        self._drop_unreadable()
        self.summary = DataSummary(
            name=found.name,
            classes=self.targets.classes,
            cache=self.cache,
            cache_bytes=cache_bytes,
            cached_share=self.cached_share,
            is_sample=found.sample_note is not None,
            sample_note=found.sample_note,
        )
        splits = {
            split: self.labelled(chosen, image=self._image_field(chosen.source, chosen.rows))
            for split, chosen in self.split().items()
        }
        if self.imbalance and "train" in splits:
            if self.targets.kind != "classes":
                raise UserError(f"data.imbalance cuts classes, not {self.targets.kind}. Remove it.")
            kept = long_tail(splits["train"].targets, self.imbalance, self.seed)
            image, label = (field.only(kept) for field in splits["train"].fields.values())
            splits["train"] = Samples(image=image, label=label)
        self._serve_splits(splits)

    def _field(self) -> Image:
        """One with no images, which has the settings."""
        return Image([], self.image_size, self.augment, self.inputs)

    def _image_field(self, source: str, rows: np.ndarray) -> Image:
        """These rows of a split as it was declared."""
        pixels, places = self._images[source]
        return self._field().over(pixels, rows if places is None else places[rows])

    def _survey(self, sources: dict[str, Placed]) -> dict[str, Survey]:
        """Look at each split's images, settle how they are decoded, and say what that loses."""
        folder = None if self.cache == "none" else self.cache_dir
        whole, threads = dict[int, Survey](), self._threads(node_cores())
        for split, (source, rows) in sources.items():
            if id(source) not in whole:
                place = self._place_in_cache(split, source, rows)
                whole[id(source)] = survey(source, self.max_megapixels, threads, folder, place)
        surveys = {split: whole[id(source)][rows] for split, (source, rows) in sources.items()}
        if self.trained or not self.seen.is_new_run:
            self.levels = Levels.of_model((self.trained or self.seen).preprocessing)
        else:
            self.levels = surveys["train"].levels(self.pixel_range)
        if surveys:
            records = np.concatenate([own.records for own in surveys.values()])
            self.note("pixels", Survey(records).account(self.levels))
        pixels = {
            id(own): self._pixels(own, self.levels, digest_of(whole[id(own)].digests))
            for own, _ in sources.values()
        }
        self._images = {split: (pixels[id(own)], rows) for split, (own, rows) in sources.items()}
        return surveys

    def _pixels(self, source: Source, levels: Levels, digest: str = "") -> Pixels:
        sizes = self.store_size, self.max_megapixels
        return Pixels(source, *sizes, None, self.store_format, levels, digest)

    def _place_in_cache(self, split: str, source: Source, rows: np.ndarray | None) -> str:
        """Lists have other names, and share the cache of the folder that they draw on."""
        if rows is not None and isinstance(source, Files):
            return common_folder(source.folders)
        return self.found.splits[split].where

    def preprocessing(self) -> dict[str, Any]:
        sizes = {key: getattr(self, key) for key in ("image_size", "store_size", "store_format")}
        pixels = sizes | self.levels.for_checkpoint() | asdict(self.inputs)
        return {"kind": "images", **pixels, **self.labels_for_checkpoint()}

    def sample_name(self, split: str, row: int) -> str:
        return self.as_given(super().sample_name(split, row))

    def pictures(self, split: str, rows: np.ndarray) -> np.ndarray:
        """These samples as evaluation crops them: NHWC bytes."""
        batch = SampleFetcher(self.splits[split].for_training(False).fields)(rows, 0)
        return batch["image"].permute(0, 2, 3, 1).numpy()

    def declared_split(self, source: str) -> tuple[str, np.ndarray, Samples]:
        used = self.manifest.parts[source].rows()
        image = self._image_field(source, used)
        sizes = self.image_size, self.store_size, self.store_format, self.inputs
        known = image.pixels.digest, self.levels, sizes, digest_of(image.rows)
        return fingerprint(*known), used, Samples(image=image)

    def input_rows(self, split: str) -> Iterator[InputRow]:
        part, listed = self.manifest.parts[split], self.found.splits[split].input_rows
        causes = {own.name: own.detail or own.reason for own in self.left_out.listed}
        served = {row: at for at, row in enumerate(part.rows().tolist())}
        names = map(part.name, range(len(part.codes)))
        images = (
            InputRow(self.as_given(n), served.get(row), {}, causes.get(n, ""))
            for row, n in enumerate(names)
        )
        for table, record in listed:
            keys = table.keys_of(record)
            if record.problem:
                yield InputRow(record.text, None, keys, record.problem)
            else:
                yield next(images)._replace(keys=keys)
        yield from images

    def on_sample_error(self, error: SampleError) -> None:
        """With no cache, a bad file shows up in mid-run. Find all the others before stopping."""
        log.warning(f"{error} Checking every image now.")
        report_faults(self._unreadable()[1].faults())

    def _serve_splits(self, splits: dict[str, Samples]) -> None:
        is_small = max(self.image_size, self.store_size or math.inf) <= SMALL
        is_cached = self.cache != "none" and self.cached_share is None
        in_ram = is_cached and self.summary.cache_bytes < self.host.spare_ram
        is_raw = self.store_format == "raw"
        small_batches = is_small and in_ram and is_raw and isinstance(self.augment.train, Crop)
        batch_bytes = self.request.batch_size * 3 * self.image_size**2
        decodes = self.cache == "none" or not is_raw
        holds_gil = self.image_size <= SMALL and decodes and "train" in splits
        traits = {"small_batches": small_batches, "holds_gil": holds_gil}
        kernel()  # Now, or every worker process would compile it for itself.
        self.serve_samples(splits, batch_bytes, makes_floats=self.device.type == "cpu", **traits)

    def _fill_cache(self) -> int:
        """Cache every source, settle which mode that came to, and return the cache's size."""
        if self.cache == "none":
            return 0
        left, threads = self.disk_budget, self._threads(node_cores())
        pixels: list[Pixels] = []
        self._warn_if_beyond_ram()
        try:
            for split, (own, places) in self._images.items():
                if len(own.source) and not any(own is other for other in pixels):
                    pixels.append(own)
                    where = self._place_in_cache(split, own.source, places)
                    own.fill_cache(self.cache_dir, threads, where, left)
                    left -= own.entry.nbytes if own.entry else 0
        except CacheUnavailable as error:
            self.cache_failed(error, "Decoding in every epoch")
        share = sum(own.cached for own in pixels) / max(1, sum(len(own.source) for own in pixels))
        if share < 1 and self.cache != "none":
            self.cached_share = share
            if left > 0.5 * self.disk_budget or left == math.inf:
                log.warning(
                    f"{self.cache_dir} has room for {share:.0%} of the images, so the "
                    "rest are decoded in every epoch. See data.cache_dir and data.store_size."
                )
        return self.settle_cache([own.entry for own in pixels if own.entry], self.ram_budget)

    def _warn_if_beyond_ram(self) -> None:
        """Before the images are decoded, as that may take hours."""
        ram = self.host.spare_ram * local_ranks()  # The ranks share one mapped file.
        pixels = {id(own): own for own, _ in self._images.values()}.values()
        # To measure costs a few decodes, so small data is spared it. Few photos are 4 to 1.
        at_most = 12 * (self.store_size or math.inf) ** 2 * sum(len(own.source) for own in pixels)
        if self.store_format != "raw" or min(at_most, self.disk_budget) <= ram:
            return
        if (needed := sum(own.expected_bytes() for own in pixels)) > ram:
            log.warning(
                f"The cache takes about {size(needed)}, and {size(ram)} of RAM is free, so every "
                "epoch will read from the disk. With data.store_format=jpeg it takes about a ninth."
            )

    def _threads(self, cores: int) -> int:
        """Many workers are asked for when storage is slow, and then they help here too."""
        workers = self.request.num_workers
        return max(cores, workers if isinstance(workers, int) else 0)

    def _drop_unreadable(self) -> None:
        parts = self.manifest.parts
        before = parts["train"].counts() if "train" in parts else {}
        # To check what is not cached would cost an extra epoch of decoding in every run.
        rows, faults = self._unreadable(only_cached=self.on_error == "raise")
        for split, own in rows.items():
            parts[split].leave_out(own)
        self.manifest.left_out.extend(faults)
        self.report_faults(self.manifest.left_out)
        if before and self.targets.kind == "classes":
            refuse_lost_classes(before, parts["train"])

    def _unreadable(self, only_cached: bool = False) -> tuple[dict[str, list[int]], LeftOut]:
        """Each declared split's rows that give no image, and why."""
        threads, causes = self._threads(self.host.cores), dict[int, dict[int, str]]()
        rows, faults = {}, LeftOut()
        for split, part in self.manifest.parts.items():
            pixels, places = self._images[split]
            if id(pixels) not in causes:
                causes[id(pixels)] = pixels.unreadable(threads, only_cached)
            own = causes[id(pixels)]
            used = part.rows() if own else np.empty(0, int)
            places = used if places is None else places[used]
            is_bad = np.isin(places, list(own))
            rows[split] = used[is_bad].tolist()
            for place in places[is_bad].tolist():
                faults.add(pixels.source.name(place), Reason.UNREADABLE, own[place])
        return rows, faults


def _is_image(path: str) -> bool:
    return suffix_of(path) in SUFFIXES
