"""Datasets as people write them who have never heard of this project."""

import os
import random
import time
from collections import namedtuple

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
