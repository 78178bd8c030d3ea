"""One stream of random numbers for each use of a run's seed."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """Each use of the run's seed has its own stream, so no two uses, epochs or runs overlap."""

    HOLD_OUT = 0
    ORDER = 1
    BATCH = 2
    LONG_TAIL = 3
    STEP = 4
    WORKER = 5


def seed_for(purpose: Purpose, seed: int, *position: int) -> np.random.SeedSequence:
    """The seed of one use of randomness, at one position in a run."""
    return np.random.SeedSequence(seed, spawn_key=(purpose, *position))
