"""What a user might write for `data=custom`. Spawned workers import this file."""

import os
import random
import signal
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


class Planted(torch.utils.data.Dataset):
    """Healthy, unless it is given a fault, or one label for every sample."""

    classes = ("low", "high")

    def __init__(self, start=0, fault=None, suits_threads=False, label=None):
        self.label = np.array(label) if isinstance(label, list) else label
        self.start, self.fault, self.suits_threads = start, fault, suits_threads
        self.targets = [n % 2 * (fault != "empty class") for n in range(40)]
        if fault == f"absent on rank {os.environ.get('RANK')}":
            raise FileNotFoundError("planted")
        self.hook = (lambda: None) if fault == "lambda" else None

    def __len__(self):
        return 40

    def __getitem__(self, item):
        if self.fault == "killed":
            os._exit(9) if os.name == "nt" else os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "unreadable" and item == 33:
            raise OSError("planted")
        if self.fault == "dies in workers" and torch.utils.data.get_worker_info():
            os._exit(9)
        values = torch.randn(1, 2, 2, generator=torch.Generator().manual_seed(self.start + item))
        if self.fault == "random":
            values += torch.rand(())
        if self.fault == "state":
            values += os.getpid() % 1000 / 1000
        label = self.targets[item] if self.label is None else self.label
        return values * (255 if self.fault == "raw" else 1), label


class Classes(torch.utils.data.Dataset):
    """So many classes, of two samples and of three."""

    def __init__(self, count):
        self.classes = [f"class {number}" for number in range(count)]
        self.targets = [*range(count), *range(count), *range(0, count, 2)]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, item):
        return torch.tensor([item / 100]), self.targets[item]


class Patients(Planted):
    def __getitem__(self, item):
        image, label = super().__getitem__(item)
        return {"image": image, "age": torch.tensor([9.0 * label]), "label": label}


class ByAge(torch.nn.Linear):
    def __init__(self, num_classes, **sizes):
        super().__init__(1, num_classes)

    def forward(self, image, age=None):
        return super().forward(torch.zeros(len(image), 1) if age is None else age - 4)
