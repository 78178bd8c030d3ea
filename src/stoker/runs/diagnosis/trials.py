"""Short timed trials of the loader and of the model, and how to compare them on a noisy host."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count, islice, repeat
from statistics import mean, stdev
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule

from stoker.core.patches import replace_hooks
from stoker.samples.batch import tensor_bytes
from stoker.training.plain_data import Data
from stoker.training.trainer import one_device_trainer

# Throughputs within this fraction of each other count as equal.
TIE = 0.03
ROUNDS = 5
# A lead of this many standard errors arises by chance in 2% of comparisons of five rounds.
STANDARD_ERRORS = 3

Rival = TypeVar("Rival")
Result = TypeVar("Result")


def interleaved(
    rivals: Mapping[Rival, Callable[[], Result]], rounds: int = ROUNDS
) -> dict[Rival, list[Result]]:
    """Call each function once per round, and return each function's results.

    The order is reversed in every other round, because a host's speed drifts.
    """
    results: dict[Rival, list[Result]] = {rival: [] for rival in rivals}
    for number in range(rounds):
        for rival in reversed([*rivals]) if number % 2 else rivals:
            results[rival].append(rivals[rival]())
    return results


def clearly_faster(rates: Sequence[float], others: Sequence[float]) -> bool:
    """Return True if `rates` exceed `others`, paired by round, by more than `TIE` and the noise."""
    leads = [math.log(rate / other) for rate, other in zip(rates, others, strict=True)]
    return mean(leads) > max(TIE, STANDARD_ERRORS * stdev(leads) / math.sqrt(len(leads)))


def at_least(alone: Sequence[float], together: Sequence[float]) -> float:
    """Return the throughput of the loader or the model, which is at least that of both together."""
    return max(mean(alone), mean(together))


@dataclass
class Trial:
    """The number of samples that one trial processed, and its timings."""

    samples: int = 0
    seconds: float = 0.0
    waited_s: float = 0.0
    first_batch_s: float = 0.0

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


class _OutOfBatches(Exception):
    """The signal that ends a trial without ending the epoch.

    At the end of an epoch, a scheduler could look for validation scores, which a trial lacks.
    """


@dataclass
class _Feed:
    batches: Iterable[Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        yield from self.batches
        raise _OutOfBatches


class TrialRunner:
    """A runner of short, timed trials of a module and its data."""

    def __init__(self, module: LightningModule, data: Data, options: dict[str, Any]) -> None:
        self.module, self.data, self.options = module, data, options
        # Each trial reads a new epoch, because the OS would cache repeated batches.
        self._epochs = count()

    def loader_alone(self, seconds: float) -> Trial:
        trial = Trial()
        for _ in self._timed(
            self.batches(), trial, seconds, self.data.loaders.settings.num_workers
        ):
            pass
        return trial

    def model_alone(self, replayed: tuple[int, Any], seconds: float, *callbacks: Callback) -> Trial:
        trial = Trial()
        self.fit(self._timed(replay(replayed), trial, seconds, 0), callbacks)
        return trial

    def together(self, seconds: float, *callbacks: Callback) -> Trial:
        trial = Trial()
        workers = self.data.loaders.settings.num_workers
        self.fit(self._timed(self.batches(), trial, seconds, workers), callbacks)
        return trial

    def typical_batch(self) -> tuple[int, Any]:
        """Return a batch of about the mean size, because batches of text vary a lot in size."""
        found, deadline = [], time.monotonic() + 1
        with closing(self.batches()) as batches:
            for batch in islice(batches, 64):
                found.append(batch)
                held = sum(tensor_bytes(batch) for _, batch in found)
                if time.monotonic() > deadline or held > 50_000_000:
                    break
        return min(found, key=lambda item: abs(tensor_bytes(item[1]) - held / len(found)))

    def batches(self) -> Generator[tuple[int, Any], None, None]:
        """Yield training batches without end, each as `(number of samples, batch)`."""
        prepared = not self.data.has_early_hook(self.module)
        while True:
            yield from self.data.training_batches(next(self._epochs), prepared)

    def fit(
        self, batches: Iterable[Any], callbacks: Iterable[Callback], steps: int = 10**7
    ) -> None:
        """Train on these batches, with no validation, logging or checkpoints.

        The learning rate schedule spans `steps`, which must exceed the number of batches.
        """
        one_epoch = {"max_epochs": 1, "max_steps": -1, "limit_train_batches": None}
        no_validation = {"limit_val_batches": 0, "val_check_interval": None}
        trainer = one_device_trainer(self.options | one_epoch | no_validation, callbacks)
        # The copy keeps the hooks that move and prepare a batch.
        fed = copy.copy(self.data.datamodule)
        idle = dict.fromkeys(("setup", "teardown", "on_exception"), lambda *_, **__: None)
        replace_hooks(fed, train_dataloader=lambda: _Feed(batches, steps), **idle)
        with suppress(_OutOfBatches):
            trainer.fit(self.module, datamodule=fed)

    def _timed(self, batches: Any, trial: Trial, seconds: float, workers: int) -> Iterator[Any]:
        with closing(batches):
            asked = time.perf_counter()
            _, batch = next(batches)
            trial.first_batch_s = time.perf_counter() - asked
            yield batch
            # Discard the batches prefetched during the first step, which would make a slow loader
            # look fast.
            deadline = time.perf_counter() + seconds / 3
            for _ in range((self.data.loaders.settings.prefetch_factor or 1) if workers else 0):
                deque(islice(batches, workers), maxlen=0)
                if time.perf_counter() > deadline:
                    break
            # One more step lets a fast loader refill its prefetch queue, as it would in training.
            yield from (batch for _, batch in islice(batches, min(workers, 1)))
            # Workers finish their batches in bursts, so only whole rounds of them are counted.
            workers = max(1, workers)
            started = self._now()
            while not trial.samples or time.perf_counter() - started < seconds:
                for _ in range(workers):
                    asked = time.perf_counter()
                    samples, batch = next(batches)
                    trial.waited_s += time.perf_counter() - asked
                    trial.samples += samples
                    yield batch
            trial.seconds = self._now() - started

    def _now(self) -> float:
        if self.module.device.type != "cpu":
            # Lightning has made the module's device the current device.
            torch.accelerator.synchronize()
        return time.perf_counter()


def replay(item: tuple[int, Any]) -> Iterator[tuple[int, Any]]:
    """Repeat a batch without end.

    Each is a shallow copy, because a step may rearrange its batch.
    """
    return ((samples, copy.copy(batch)) for samples, batch in repeat(item))
