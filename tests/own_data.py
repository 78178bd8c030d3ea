"""What a user might write for `data=custom`. Spawned workers import this file."""

import random
from dataclasses import dataclass

import numpy as np
import torch


class Points(torch.utils.data.Dataset):
    """Its noise comes from all three global generators."""

    def __init__(self, count=60, classes=("low", "high"), poison=False):
        self.targets, self.classes = [int(n % 6 == 0) for n in range(count)], classes
        self.opened_by = -1
        self.transform = (lambda x: x) if poison else None

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, item):
        noise = [random.random(), np.random.rand(), torch.rand(()).item()]
        return torch.tensor([item, self.opened_by, 9.0 * self.targets[item], *noise]), self.targets[
            item
        ]


@dataclass
class Bundle:
    items: list


def bundle(samples):
    return Bundle([int(x[0]) for x, _ in samples])


def open_in_worker(number):
    torch.utils.data.get_worker_info().dataset.opened_by = number


class ByClass:
    """A batch sampler whose every batch is one class, in an order that follows the epoch."""

    def __init__(self, dataset):
        self.targets = np.array(dataset.targets)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __iter__(self):
        return (np.flatnonzero(self.targets == (n + self.epoch) % 2).tolist() for n in range(2))
