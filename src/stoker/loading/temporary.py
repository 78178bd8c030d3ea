"""Cache entries that last for one run, for data whose changes Stoker cannot detect.

The run's workers and ranks share such an entry. The last process that uses it deletes it.
"""

import multiprocessing
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from stoker.loading import cache
from stoker.loading.eviction import TEMPORARY, is_in_use, mark, remove_if_unused
from stoker.private import call_at_exit

# How often this process has asked for each description. The data may have been edited in between,
# so each request gets a new entry, and ranks share the entries of their n-th requests.
_requests: Counter[str] = Counter()


def open_for_this_run(
    cache_dir: Path,
    description: object,
    arrays: Callable[[], Iterator[np.ndarray]],
    expected_bytes: int,
) -> cache.Entry:
    """Build an entry, or open the one that another rank built for the same `description`."""
    _requests[key := cache.fingerprint(description)] += 1
    folders = [
        cache_dir / cache.entry_name(TEMPORARY, (socket.gethostname(), run), key, _requests[key])
        for run in _names_of_this_run()
    ]
    folder = next(filter(is_in_use, folders), folders[0])

    def is_of_a_live_run(entry: cache.Entry) -> bool:
        return entry.folder is not None and is_in_use(entry.folder)

    built = cache.open_or_build(folder, arrays, lambda: expected_bytes, is_of_a_live_run)
    assert built.folder
    return _TemporaryEntry(built.folder)


class _TemporaryEntry(cache.MappedEntry):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        call_at_exit(partial(_release, vars(self), folder, mark(folder)), owner=self)

    def __reduce__(self) -> tuple[Any, ...]:
        return cache.reopened, (type(self), self.folder, self.stamps)


def _release(attributes: dict[str, Any], folder: Path, own_mark: Path) -> None:
    # Windows cannot delete a mapped file.
    del attributes["values"]
    own_mark.unlink(missing_ok=True)
    remove_if_unused(folder)


def _names_of_this_run() -> list[object]:
    """Return what identifies this run among those that are alive on this machine."""
    is_initialised = dist.is_available() and dist.is_initialized()
    ranks = dist.get_world_size() if is_initialised else int(os.environ.get("WORLD_SIZE") or 1)
    if ranks == 1 or "MASTER_PORT" not in os.environ:
        return [os.getpid()]
    address = os.environ.get("MASTER_ADDR"), os.environ["MASTER_PORT"]
    # Under Lightning, rank 0 runs the script alone at first, and then starts it again for the rest.
    return [address] if multiprocessing.parent_process() else [address, os.getppid()]
