"""Short timed trials of the loader and of the model, and how to compare them on a noisy host."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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

TIE = 0.03  # Rates within this share of each other count as equal.
ROUNDS = 5
STANDARD_ERRORS = 3  # Chance gives so large a lead in 2% of comparisons of five rounds.

Rival = TypeVar("Rival")
Result = TypeVar("Result")


def interleaved(
    rivals: Mapping[Rival, Callable[[], Result]], rounds: int = ROUNDS
) -> dict[Rival, list[Result]]:
    """Each one's result in every round. Their order is reversed each time, as a host drifts."""
    results: dict[Rival, list[Result]] = {rival: [] for rival in rivals}
    for number in range(rounds):
        for rival in reversed([*rivals]) if number % 2 else rivals:
            results[rival].append(rivals[rival]())
    return results


def clearly_faster(rates: Sequence[float], others: Sequence[float]) -> bool:
    """Whether `rates` lead by more than a tie and more than their noise, round by round."""
    leads = [math.log(rate / other) for rate, other in zip(rates, others, strict=True)]
    return mean(leads) > max(TIE, STANDARD_ERRORS * stdev(leads) / math.sqrt(len(leads)))


def at_least(alone: Sequence[float], together: Sequence[float]) -> float:
    """The rate of a part. It has also run in the whole, so it can do what the whole did."""
    return max(mean(alone), mean(together))


@dataclass
class Trial:
    """How many samples one trial got through, and in what time."""

    samples: int = 0
    seconds: float = 0.0
    waited_s: float = 0.0
    first_batch_s: float = 0.0

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


class _OutOfBatches(Exception):
    """Ends a trial with no end of an epoch, at which a scheduler would miss validation's scores."""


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
    """Runs a module and its data for a few seconds at a time."""

    def __init__(self, module: LightningModule, data: Data, options: dict[str, Any]) -> None:
        self.module, self.data, self.options = module, data, options
        self._epochs = count()  # No two trials read the same batches, which the OS would cache.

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
        """A batch of about the mean size, since those of text differ a lot."""
        found, deadline = [], time.monotonic() + 1
        with closing(self.batches()) as batches:
            for batch in islice(batches, 64):
                found.append(batch)
                held = sum(tensor_bytes(batch) for _, batch in found)
                if time.monotonic() > deadline or held > 50_000_000:
                    break
        return min(found, key=lambda item: abs(tensor_bytes(item[1]) - held / len(found)))

    def batches(self) -> Any:
        """Endless training batches, each after its number of samples."""
        prepared = not self.data.has_early_hook(self.module)
        while True:
            yield from self.data.training_batches(next(self._epochs), prepared)

    def fit(
        self, batches: Iterable[Any], callbacks: Iterable[Callback], steps: int = 10**7
    ) -> None:
        """Train on these batches under a Trainer that validates, logs and saves nothing.

        The rate follows a schedule of `steps`, which must be more than there are batches.
        """
        one_epoch = {"max_epochs": 1, "max_steps": -1, "limit_train_batches": None}
        no_validation = {"limit_val_batches": 0, "val_check_interval": None}
        trainer = one_device_trainer(self.options | one_epoch | no_validation, callbacks)
        fed = copy.copy(self.data.datamodule)  # It keeps the hooks that move and prepare a batch.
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
            # What was prefetched while the first step warmed up would flatter a slow loader.
            deadline = time.perf_counter() + seconds / 3
            for _ in range((self.data.loaders.settings.prefetch_factor or 1) if workers else 0):
                deque(islice(batches, workers), maxlen=0)
                if time.perf_counter() > deadline:
                    break
            # One more step lets a quick loader get ahead again, as it would be in training.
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
            torch.accelerator.synchronize()  # Lightning has made its device the current one.
        return time.perf_counter()


def replay(item: tuple[int, Any]) -> Iterator[tuple[int, Any]]:
    """Copies, since a step may rearrange its batch."""
    return ((samples, copy.copy(batch)) for samples, batch in repeat(item))
