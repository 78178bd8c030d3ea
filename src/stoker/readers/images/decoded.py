"""The pixels of all of a dataset's splits, some of which may draw on one source."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from stoker.console import log, size
from stoker.data.cache import Cache
from stoker.errors import UserError
from stoker.images.depth import Channels, Levels, TypedRange
from stoker.images.pixels import Pixels
from stoker.images.sources import Files, common_folder
from stoker.images.survey import Survey, survey
from stoker.loading.cache import CacheUnavailable
from stoker.loading.host import local_ranks, node_cores
from stoker.readers.images.found import Listing, Placed
from stoker.readers.part import Part
from stoker.samples.digests import digest_of
from stoker.samples.left_out import LeftOut, Reason


class Decoded:
    """`like` has the settings by which every source is decoded."""

    def __init__(
        self,
        sources: Mapping[str, Placed],
        listings: Mapping[str, Listing],
        like: Pixels,
        cache: Cache,
    ) -> None:
        self.sources, self.like, self.cache = sources, like, cache
        # By the `id` of each different source: its pixels, and its name in the cache.
        self._pixels: dict[int, Pixels] = {}
        self._places: dict[int, str] = {}
        for split, (source, rows) in sources.items():
            if id(source) not in self._pixels:
                self._pixels[id(source)] = replace(like, source=source)
                self._places[id(source)] = listings[split].where
                if rows is not None and isinstance(source, Files):
                    # Lists have other names, and share the cache of the folder that they draw on.
                    self._places[id(source)] = common_folder(source.folders)

    def items(self) -> Iterator[tuple[str, tuple[Pixels, np.ndarray | None]]]:
        """Each split's pixels, and its samples' rows in them if it has only some."""
        return ((s, (self._pixels[id(source)], rows)) for s, (source, rows) in self.sources.items())

    def survey(
        self, asked: Levels | tuple[TypedRange, Channels]
    ) -> tuple[dict[str, np.ndarray], list[str]]:
        """Look at every image. This returns each split's digests, and warnings of what is lost.

        `asked` are the levels of a checkpoint, or else `data.pixel_range` and `data.channels`.
        """
        folder, threads = (
            self.cache.folder if self.cache.is_on else None,
            self._threads(node_cores()),
        )
        channels = asked if isinstance(asked, Levels) else asked[1]
        whole = {
            key: survey(
                pixels.source, pixels.max_megapixels, threads, folder, self._places[key], channels
            )
            for key, pixels in self._pixels.items()
        }
        surveys = {s: whole[id(source)].subset(rows) for s, (source, rows) in self.sources.items()}
        needs_bytes = self.like.store_format == "jpeg" or self.cache.context.loader.backend
        if not isinstance(asked, Levels):
            asked = surveys["train"].levels(*asked, may_be_deep=not needs_bytes)
        if asked.full_depth and needs_bytes:
            raise UserError(
                "data.store_format=jpeg and loader=dali take only 8-bit RGB, and the network is to "
                f"be given {asked.channels} bands of 16 bits. Leave those out, or train with "
                "data.channels=3."
            )
        self.like.levels = asked
        for key, pixels in self._pixels.items():
            pixels.levels, pixels.digest = self.like.levels, digest_of(whole[key].digests)
        records = [found.records for found in surveys.values()]
        warnings = Survey(np.concatenate(records)).account(self.like.levels) if records else []
        return {split: found.digests for split, found in surveys.items()}, warnings

    def fill_cache(self, disk_budget: float, ram_budget: float) -> None:
        """Decode into the cache as much as the budget and the disk allow."""
        cache, left = self.cache, disk_budget
        if not cache.is_on:
            return
        self._warn_if_beyond_ram(disk_budget)
        try:
            for key, pixels in self._pixels.items():
                if len(pixels.source):
                    threads = self._threads(node_cores())
                    pixels.fill_cache(cache.folder, threads, self._places[key], left)
                    left -= pixels.entry.nbytes if pixels.entry else 0
        except CacheUnavailable as error:
            cache.give_up(error, "Decoding in every epoch")
        every = self._pixels.values()
        share = sum(pixels.cached for pixels in every) / max(1, self._count())
        if share < 1 and cache.is_on:
            cache.share = share
            if left > 0.5 * disk_budget or left == math.inf:
                log.warning(
                    f"{cache.folder} has room for {share:.0%} of the images, so the "
                    "rest are decoded in every epoch. See data.cache_dir and data.store_size."
                )
        cache.settle([pixels.entry for pixels in every if pixels.entry], ram_budget)

    def unreadable(
        self, parts: Mapping[str, Part], left_out: LeftOut, only_cached: bool
    ) -> dict[str, list[int]]:
        """The rows of each part that give no image. Each is entered in `left_out`."""
        threads = self._threads(self.cache.context.host.cores)
        causes = {key: p.unreadable(threads, only_cached) for key, p in self._pixels.items()}
        found = {}
        for split, (source, rows) in self.sources.items():
            if by_place := causes[id(source)]:
                used = parts[split].rows()
                places = used if rows is None else rows[used]
                is_bad = np.isin(places, list(by_place))
                found[split] = used[is_bad].tolist()
                for place in places[is_bad].tolist():
                    left_out.add(source.name(place), Reason.UNREADABLE, by_place[place])
        return found

    def _warn_if_beyond_ram(self, disk_budget: float) -> None:
        """Before the images are decoded, as that may take hours."""
        ram = self.cache.context.host.spare_ram * local_ranks()  # The ranks share one mapped file.
        # To measure costs a few decodes, so small data is spared it. Few photos are 4 to 1.
        at_most = 12 * (self.like.store_size or math.inf) ** 2 * self._count()
        if self.like.store_format != "raw" or min(at_most, disk_budget) <= ram:
            return
        if (needed := sum(pixels.expected_bytes() for pixels in self._pixels.values())) > ram:
            log.warning(
                f"The cache takes about {size(needed)}, and {size(ram)} of RAM is free, so every "
                "epoch will read from the disk. With data.store_format=jpeg it takes about a ninth."
            )

    def _count(self) -> int:
        return sum(len(pixels.source) for pixels in self._pixels.values())

    def _threads(self, cores: int) -> int:
        """Many workers are asked for when storage is slow, and then they help here too."""
        workers = self.cache.context.loader.num_workers
        return max(cores, workers if isinstance(workers, int) else 0)
