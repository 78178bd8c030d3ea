"""Seed the albumentations transforms inside a user's Dataset.

Each keeps a generator of its own, which every worker would inherit in the same state.
"""

import gc
import random
import sys
from collections import deque
from collections.abc import Iterable
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

MAX_PARTS, MAX_OBJECTS = 1000, 200_000  # Of one object, and in all. Longer lists hold samples.
_LIBRARIES = {*sys.stdlib_module_names, "albumentations", "numpy", "pandas", "torch"}


def albumentations_in(owner: Any) -> list[Any]:
    """Return the outermost albumentations transforms that `owner` can reach."""
    if not (library := sys.modules.get("albumentations")):
        return []
    return reachable_from(owner, (library.BaseCompose, library.BasicTransform))


def reachable_from(owner: Any, kinds: tuple[type, ...]) -> list[Any]:
    """Return the objects of these classes that `owner` can reach, and run none of its code."""
    found, seen, waiting = [], {id(owner): owner}, deque([owner])
    while waiting and len(seen) < MAX_OBJECTS:
        value = waiting.popleft()
        if issubclass(type(value), kinds):
            found.append(value)
            continue
        if type(value).__module__.startswith("albumentations."):
            continue
        for part in islice(_parts(value), MAX_PARTS):
            if id(part) not in seen and type(part) not in (str, bytes, int, float):
                seen[id(part)] = part
                waiting.append(part)
    return found


def seed_transforms(transforms: list[Any], seed: int) -> None:
    """Seed each of these albumentations transforms for one batch."""
    if transforms:  # On one stream, no two are correlated, and their order does not matter.
        rng = np.random.default_rng(seed)
        python_rng = random.Random(int(rng.integers(2**63)))
        for transform in transforms:
            transform.set_random_state(rng, python_rng)


def _parts(value: Any) -> Iterable[Any]:
    """What an object holds, a class defines, or a function names."""
    kind = type(value)
    if issubclass(kind, ModuleType):  # As in `config.train_transform`, and no further.
        return [part for part in vars(value).values() if hasattr(type(part), "set_random_state")]
    if not issubclass(kind, type | FunctionType):
        return gc.get_referents(value)  # Items, attributes, and the insides of a partial.
    if str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES:
        return ()
    if kind is FunctionType:
        named = [value.__globals__.get(name) for name in _names_in(value.__code__)]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *named]
    return [*vars(value).values(), *value.__bases__]


def _names_in(code: Any) -> list[str]:
    inner = (constant for constant in code.co_consts if hasattr(constant, "co_names"))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
