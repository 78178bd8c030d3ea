"""Content hashes of samples and cache entries, and the seeds that are derived from a run's seed."""

from enum import IntEnum

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

DIGEST_PREFIX = "xxh3:"


def hash_of(*parts: object) -> str:
    """Return a hash of these arrays, bytes and plain values, as 32 hexadecimal digits."""
    digest = xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray):
            data = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        else:
            data = memoryview(part if isinstance(part, bytes) else ascii(part).encode())
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def digest_of(*parts: object) -> str:
    """Return `hash_of` with the name of its algorithm, for hashes that a run stores."""
    return DIGEST_PREFIX + hash_of(*parts)


def row_digests(values: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash for each item along the first axis of an array."""
    rows = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    return np.fromiter((xxh3_64_intdigest(row.data) for row in rows), np.uint64, len(rows))


class Purpose(IntEnum):
    """The uses of a run's seed.

    Each use has a separate random stream, so that no two uses, epochs or runs overlap.
    """

    HOLD_OUT = 0
    ORDER = 1
    BATCH = 2
    LONG_TAIL = 3
    STEP = 4
    WORKER = 5


def seed_for(purpose: Purpose, seed: int, *position: int) -> np.random.SeedSequence:
    """Return the seed for one use of randomness at one position in a run."""
    return np.random.SeedSequence(seed, spawn_key=(purpose, *position))
