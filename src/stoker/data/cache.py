"""How one dataset uses the cache: where its entries are, and how much of them is held in RAM."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker.console import log, size
from stoker.data.context import Context
from stoker.loading.cache import (
    CacheMode,
    CacheUnavailable,
    Entry,
    Mappable,
    build_in_memory,
    open_or_build,
)


class Cache:
    """`mode` starts as `data.cache`. It changes if that is `auto`, or cannot be had here."""

    nbytes = 0
    share: float | None = None  # Of the images, if it holds only a part of them.

    def __init__(self, mode: CacheMode, folder: Path, context: Context) -> None:
        self.mode: str = context.loader.prefer.cache if mode == "auto" else mode
        self.folder, self.context, self._is_optional = folder, context, mode == "auto"

    @property
    def is_on(self) -> bool:
        return self.mode != "none"

    def store(
        self,
        name: str,
        arrays: Callable[[], Iterator[np.ndarray]],
        size: int,
        notes: dict[str, Any],
        still_valid: Callable[[Entry], bool] = lambda entry: True,
    ) -> Entry:
        """An entry of about `size` bytes. With no cache, it is built in memory."""
        if self.is_on:
            blank_notes = copy.deepcopy(notes)
            try:
                return open_or_build(self.folder / name, arrays, lambda: size, still_valid, notes)
            except CacheUnavailable as error:
                self.give_up(error, f"Holding the {name.partition('-')[0]} in memory")
                notes.update(blank_notes)
        return build_in_memory(arrays(), notes)

    def give_up(self, error: CacheUnavailable, instead: str) -> None:
        """Go on with no cache, unless the user asked for one."""
        if not self._is_optional:
            raise error
        log.warning(f"{error.cause} {instead} instead; see data.cache_dir.")
        self.mode = "none"

    def settle(self, entries: Sequence[Mappable], ram_budget: float = math.inf) -> None:
        """Note the entries' size, and bring into RAM what was asked for and fits there."""
        host = self.context.host
        self.nbytes = total = sum(entry.nbytes for entry in entries)
        room = min(ram_budget, host.spare_ram)
        if self.mode == "memory":
            held = 0
            for entry in entries:
                held += entry.load_into_memory(int(room) - held)
            self.context.host = replace(host, available_ram=host.available_ram - held)
            if total > room:
                tell = log.info if room == ram_budget else log.warning
                tell(f"RAM holds {size(held)} of the cache's {size(total)}; the rest is mapped.")
                self.mode = "disk"
        self.mode = "disk" if self.mode == "auto" else self.mode
