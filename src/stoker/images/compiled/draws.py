"""The random numbers of the built-in crops and of colour jitter, compiled by numba.

Each is a hash of the step's seed, the sample's place in its batch and a counter. So there is no
generator to seed, and no draw depends on another. The hash is SplitMix64's.
"""

import numpy as np
from numba import carray

from stoker.images.compiled.one_pass import CENTRED, PADDED
from stoker.images.compiled.simd import compiled, pointer

TRIES = 10  # As in torchvision.
FLIP, TOP, LEFT, JITTER, SHAPE = 0, 1, 2, 3, 6  # The first counter of each use.


def draw_windows(count: int, shapes_at: int, rule_at: int, seed: int, windows_at: int) -> int:
    """A window for each height and width. The rule is a kind, the chance of a flip, and more."""
    shapes = carray(pointer(shapes_at), (count, 2), np.int64)
    windows = carray(pointer(windows_at), (count, 7), np.int64)
    rule = carray(pointer(rule_at), 6, np.float64)
    for n in range(count):
        key, height, width = _hash(seed, n), shapes[n, 0], shapes[n, 1]
        down = right = 0
        if rule[0] == CENTRED:
            box = _centred(height, width, rule[2])
        elif rule[0] == PADDED:
            box, padding = _centred(height, width, 1.0), int(rule[2])
            down = int(_uniform(key, TOP, 0, 2 * padding + 1)) - padding
            right = int(_uniform(key, LEFT, 0, 2 * padding + 1)) - padding
        else:
            box = _resized(height, width, rule[2], rule[3], rule[4], rule[5], key)
        windows[n, 0], windows[n, 1], windows[n, 2], windows[n, 3] = box
        windows[n, 4] = _uniform(key, FLIP, 0, 1) < rule[1]
        windows[n, 5], windows[n, 6] = down, right
    return 0


def draw_jitter(count: int, seed: int, factors_at: int) -> int:
    """Three numbers from -1 to 1 for each sample."""
    factors = carray(pointer(factors_at), (count, 3), np.float64)
    for n in range(count):
        for kind in range(3):
            factors[n, kind] = _uniform(_hash(seed, n), JITTER + kind, -1, 1)
    return 0


@compiled
def _centred(height: int, width: int, share: float) -> tuple[int, int, int, int]:
    side = max(1, round(min(height, width) * share))
    return round((height - side) / 2), round((width - side) / 2), side, side


@compiled
def _resized(
    height: int, width: int, least: float, most: float, narrowest: float, widest: float, key: int
) -> tuple[int, int, int, int]:
    for counter in range(SHAPE, SHAPE + 2 * TRIES, 2):
        area = height * width * _uniform(key, counter, least, most)
        ratio = narrowest * (widest / narrowest) ** _uniform(key, counter + 1, 0, 1)
        rows, columns = round((area / ratio) ** 0.5), round((area * ratio) ** 0.5)
        if 0 < rows <= height and 0 < columns <= width:
            top = int(_uniform(key, TOP, 0, height - rows + 1))
            return top, int(_uniform(key, LEFT, 0, width - columns + 1)), rows, columns
    # No try fits, so take the largest central box of an allowed ratio.
    rows = min(height, max(1, round(width / narrowest)))
    columns = min(width, max(1, round(height * widest)))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@compiled
def _uniform(key: int, counter: int, low: float, high: float) -> float:
    """With 32 bits, rounding never lets it reach `high`."""
    return low + (high - low) * ((_hash(key, counter) & 0xFFFFFFFF) / 0x100000000)


@compiled
def _hash(key: int, counter: int) -> int:
    bits = np.uint64(key) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ bits >> np.uint64(31))  # type: ignore[return-value]
