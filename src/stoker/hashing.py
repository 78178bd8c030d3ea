"""Content hashes, which identify samples, datasets and cache entries."""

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
