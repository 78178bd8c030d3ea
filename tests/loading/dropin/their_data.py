"""Datasets as people write them who have never heard of this project."""

import os
import random
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

Pair = namedtuple("Pair", "first second")


class Numbers(Dataset):
    """With `seconds`, a batch is slow enough for workers to be worth their cost."""

    def __init__(self, count=24, seconds=0.0):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.sample(range(self.count)[index])

    def sample(self, index):
        return index


class Records(Numbers):
    def sample(self, index):
        return {"x": np.full(2, index), "pair": Pair(index / 2, str(index))}


class Labelled(Numbers):
    classes = ("even", "odd")

    def sample(self, index):
        return torch.full((3,), float(index)), index % 2


class Pictures(Numbers):
    """Large enough for the workers' shared buffers, and larger still from the middle on."""

    def sample(self, index):
        side = 128 if index < self.count // 2 else 160
        mask = np.full((side, 2 * side), index, np.int16)
        return {"image": torch.full((3, side, side), index, dtype=torch.bfloat16), "mask": mask}


class InBulk(Numbers):
    def __getitems__(self, indices):
        return [-index for index in indices]


class Noisy(Numbers):
    def sample(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), float(torch.rand(()))])


class Whereabouts(Numbers):
    mark = -1

    def sample(self, index):
        info = get_worker_info()
        return index, os.getpid(), self.mark, info.num_workers if info else 0


def mark_worker(number):
    get_worker_info().dataset.mark = number


class Counting(Numbers):
    reads = 0

    def sample(self, index):
        self.reads += 1
        return self.reads


class Scaled(Numbers):
    scale = 1

    def sample(self, index):
        return index * self.scale


class LazyRecords(Numbers):
    """Opens its file on first use, so that each worker gets its own handle."""

    SIZE = 10_000
    classes = ("a", "b")
    file = None

    def __init__(self, path="records", count=200):
        super().__init__(count)
        self.path = path
        records = (row.to_bytes(4) * (self.SIZE // 4) for row in range(count))
        Path(path).write_bytes(b"".join(records))

    def sample(self, index):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        self.file.seek(index * self.SIZE)
        time.sleep(0.0005)
        return index, int.from_bytes(self.file.read(self.SIZE)[:4])


class Config:
    scale = 1


class Configured(Numbers):
    def sample(self, index):
        return index * Config.scale


class Holding(Numbers):
    """Scales by an object that processes share, such as a `multiprocessing.Value`."""

    def __init__(self, shared):
        super().__init__(8)
        self.shared, self.offset = shared, 0

    def sample(self, index):
        scale = self.shared.item() if isinstance(self.shared, torch.Tensor) else self.shared.value
        return index * scale + self.offset


class SlowFirst(Numbers):
    def sample(self, index):
        while index == 0 and not Path("go").exists():
            time.sleep(0.01)
        return index


def seed_worker(number):
    """The function that PyTorch's notes on reproducibility recommend."""
    np.random.seed(torch.initial_seed() % 2**32)
    random.seed(torch.initial_seed() % 2**32)


class Lines(Numbers):
    def __init__(self, file):
        super().__init__(24, 0.001)
        self.file = file

    def sample(self, index):
        self.file.seek(index)
        return self.file.read(1)


class Broken(Numbers):
    def sample(self, index):
        if index == 21:
            raise KeyError("no sample 21")
        return index


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, self.count, info.num_workers) if info else range(self.count))


def plain(value):
    """A batch as something that `==` compares, with the type of each part."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [plain(part) for part in value]
    return type(value), value
