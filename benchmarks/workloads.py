"""The work that every pipeline is given, and the consumers that take its batches."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WARM_UP = 8  # Batches, which is more than any pipeline prefetches.
CALLS_A_SECOND = 400_000  # Of the simulated step's time.


@dataclass(frozen=True)
class Work:
    name: str  # cifar is pad-crop and flip; photos is random resized crop and flip.
    folder: Path
    cache: Path  # For this pipeline's own files.
    cores: int
    jitter: float = 0.0
    batch: int | None = None

    @property
    def small(self) -> bool:
        return self.name == "cifar"

    @property
    def size(self) -> int:
        return 32 if self.small else 224

    @property
    def store_size(self) -> int:
        return 32 if self.small else 256

    @property
    def batch_size(self) -> int:
        return self.batch or (128 if self.small else 32)

    @property
    def step_s(self) -> float:
        """The simulated device's time for a batch."""
        return 0.0025 if self.small else 0.01

    def samples(self) -> list[tuple[str, int]]:
        classes = sorted(path for path in self.folder.iterdir() if path.is_dir())
        return [
            (str(path), n) for n, folder in enumerate(classes) for path in sorted(folder.iterdir())
        ]


Batches = Iterator[torch.Tensor]


def rate(batches: Batches, seconds: float, step: Callable[[torch.Tensor], object] = len) -> float:
    """Images a second, once what was prefetched has been used up."""
    for _ in range(WARM_UP):
        step(next(batches))
    images, count, started = 0, 0, time.perf_counter()
    while count % 4 or time.perf_counter() - started < seconds:  # Workers finish in bursts.
        batch = next(batches)
        step(batch)
        images, count = images + len(batch), count + 1
    return images / (time.perf_counter() - started)


class SimulatedDevice:
    """Makes many small torch calls, as launching kernels does, and then waits for the device."""

    def __init__(self, step_s: float) -> None:
        self.step_s, self.value = step_s, torch.zeros(8)
        self.calls_s: list[float] = []
        self.busy_until = 0.0

    def __call__(self, batch: object) -> None:
        started = time.perf_counter()
        for _ in range(round(self.step_s * CALLS_A_SECOND)):
            self.value.neg_()
        now = time.perf_counter()
        self.calls_s.append(now - started)
        # As with CUDA, Python runs a step ahead, so it fetches while the device works.
        time.sleep(max(0, self.busy_until - now))
        self.busy_until = max(max(self.busy_until, started) + self.step_s, now)


def training_step(work: Work) -> Callable[[torch.Tensor], None]:
    """A real step on the CPU, of a network so small that loading still matters."""
    stride, layers = 1 if work.small else 4, []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        stride = 2
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    network = network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), 0.01)

    def step(images: torch.Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), torch.arange(len(images)) % 10).backward()
        optimizer.step()

    return step
