"""Tell cheaply whether files are still those that a cache entry was made from."""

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
SAMPLED_BYTES = 16 << 20  # Of all the sampled files together.
_BLOCKS = 16  # A file that is too large for its share of those bytes is read in so many places.
_SEPARATOR = os.fsencode(os.sep)
_last_change = attrgetter("st_ino" if os.name == "nt" else "st_ctime_ns")


def stamp(paths: Iterable[str | bytes | os.PathLike[str]]) -> str:
    """A hash of the files' paths, sizes and times, and of a sample of their contents.

    Unpacking an archive restores a file's time of modification. Its time of last change gives that
    away on Linux and macOS. Windows keeps none, so there its number or its contents have to.
    """
    names = [path if isinstance(path, bytes) else os.fsencode(path) for path in paths]
    facts = array("q")
    for name in names:
        try:
            stat = os.stat(name)
            facts.fromlist([stat.st_size, stat.st_mtime_ns, _last_change(stat) % 2**63])
        except (OSError, ValueError):  # Reading the file will give the reason.
            facts.append(-1)
    return hash_of(b"\0".join(names), facts.tobytes(), sampled_contents(names))


def stamp_of_sources(sources: Iterable[object]) -> str:
    """Return a hash of a field's sources, and of the files that any of them name.

    A source may also be a tuple, such as a path and an offset. Of any object but a path, a string,
    bytes, a number or an array, only the class counts.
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
    """A hash of some files from all over the list, and of one from each folder.

    When two folders swap their names, no time of any file in them changes.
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
