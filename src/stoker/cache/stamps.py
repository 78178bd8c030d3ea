"""Detect cheaply whether files have changed since a cache entry was built from them."""

import os
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from numbers import Number
from operator import attrgetter

import numpy as np
import torch
from xxhash import xxh3_128

from stoker.core.hashing import hash_of

SAMPLED_FILES, SAMPLED_FOLDERS = 64, 1024
# The total number of bytes to read from the sampled files.
SAMPLED_BYTES = 16 << 20
# A file that is larger than its part of `SAMPLED_BYTES` is read in this many spaced blocks.
_BLOCKS = 16
_SEPARATOR = os.fsencode(os.sep)
_last_change = attrgetter("st_ino" if os.name == "nt" else "st_ctime_ns")


def stamp(paths: Iterable[str | bytes | os.PathLike[str]]) -> str:
    """Return a hash of the files' paths, sizes and times, and of a sample of their contents.

    Unpacking an archive restores a file's mtime, so the mtime can hide a change. On Linux and
    macOS, the ctime reveals that change. Windows has no such time, so the file id is used there,
    along with the sampled contents.
    """
    names = [path if isinstance(path, bytes) else os.fsencode(path) for path in paths]
    facts = array("q")
    for name in names:
        try:
            stat = os.stat(name)
            facts.fromlist([stat.st_size, stat.st_mtime_ns, _last_change(stat) % 2**63])
        # The error is reported later, when the file is read.
        except (OSError, ValueError):
            facts.append(-1)
    return hash_of(b"\0".join(names), facts.tobytes(), sampled_contents(names))


def stamp_of_sources(sources: Iterable[object]) -> str:
    """Return a hash of a field's sources, and of the files that the sources name.

    A source may be a tuple, such as a path and an offset. Paths, strings, bytes, numbers and arrays
    are hashed by value. For any other object, only the name of its class is hashed.
    """
    digest, paths = xxh3_128(), list[str]()
    for source in sources:
        for part in source if isinstance(source, tuple | list) else [source]:
            if isinstance(part, os.PathLike) or (isinstance(part, str) and os.path.isfile(part)):
                paths.append(os.path.abspath(part))
            if isinstance(part, np.ndarray | torch.Tensor):
                part = part.shape, xxh3_128(np.asarray(part).tobytes()).digest()
            elif isinstance(part, bytes):
                part = xxh3_128(part).digest()
            elif not isinstance(part, str | Number | os.PathLike):
                part = type(part).__name__
            digest.update(ascii(part).encode())
        digest.update(b"\0")
    return hash_of(digest.digest(), stamp(paths))


def sampled_contents(names: Sequence[bytes]) -> str:
    """Return a content hash of evenly spaced files from the list, and of one file per folder.

    Each folder is sampled because swapping the names of two folders changes no file's timestamps.
    """
    by_folder = {name.rpartition(_SEPARATOR)[0]: name for name in names}
    chosen = [*_spread(names, SAMPLED_FILES), *_spread([*by_folder.values()], SAMPLED_FOLDERS)]
    sampled, digest = dict.fromkeys(chosen), xxh3_128()
    for name in sampled:
        with suppress(OSError, ValueError), open(name, "rb", buffering=0) as file:
            size, share = os.fstat(file.fileno()).st_size, SAMPLED_BYTES // len(sampled)
            blocks = 1 if size <= share else _BLOCKS
            length = min(size, share) // blocks
            for block in range(blocks):
                file.seek((size - length) * block // (_BLOCKS - 1))
                digest.update(file.read(length))
    return digest.hexdigest()


def _spread(names: Sequence[bytes], count: int) -> Sequence[bytes]:
    return names[:: len(names) // count + 1]
