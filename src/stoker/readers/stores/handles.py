"""Handles of stores, which are opened in the process that uses them."""

import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.loading.stamps import stamp


class Handle:
    """A store's open handle: made on first use in each process, and never pickled."""

    def __init__(self, path: Path, open_store: Callable[[Path], Any]) -> None:
        self.path, self.open_store, self.version = path, open_store, stamp([path])
        self._held: _Held | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def get(self) -> Any:
        if self._held is None or not self._held.close.alive:
            with _lock:
                # LMDB lets a process open a file only once, so all who read it share a handle.
                held, version = _open.get(self.path), self.version
                if held and held.version != version:
                    held.close()
                if not held or not held.close.alive:
                    held = _open[self.path] = _Held(self.open_store(self.path), version)
                self._held = held
        return self._held.store


class _Held:
    def __init__(self, store: Any, version: str) -> None:
        self.store, self.version, self.close = store, version, weakref.finalize(self, store.close)


def _forget_handles() -> None:
    """A forked worker must not read through its parent's."""
    global _lock
    _lock = threading.Lock()
    for held in list(_open.values()):
        held.close()


_lock = threading.Lock()
_open: weakref.WeakValueDictionary[Path, _Held] = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_handles)
