"""Digests of contents: 8 bytes for a sample's inputs, and a short text for a whole dataset."""

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

_PREFIX = "xxh3:"


def digest_of(*parts: object) -> str:
    """The digest of these arrays and plain values."""
    digest = xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray):
            data = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        else:
            data = memoryview(part if isinstance(part, bytes) else ascii(part).encode())
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return _PREFIX + digest.hexdigest()


def is_digest(value: object) -> bool:
    """Whether `digest_of` made this. Older runs stored a hash of paths and times in its place."""
    return isinstance(value, str) and value.startswith(_PREFIX)


def row_digests(values: np.ndarray) -> np.ndarray:
    """The digest of each sample in an array whose first axis counts them."""
    rows = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    return np.fromiter((xxh3_64_intdigest(row.data) for row in rows), np.uint64, len(rows))
