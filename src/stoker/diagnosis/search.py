"""Search loader settings: engine and workers, then pinning, then prefetching, then close calls."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Literal, NamedTuple

from stoker.diagnosis.comparison import TIE, clearly_faster

CLOSE = 0.12  # Within this, one trial cannot tell them apart.
CLOSE_TRIALS = 3
WORKERS = (1, 2, 4, 8, 16, 32, 64)
PREFETCH = (1, 2, 4)

Engine = Literal["threads", "processes"]


class Choice(NamedTuple):
    """The loader settings that tuning varies."""

    engine: Engine
    num_workers: int
    prefetch_factor: int
    pin_memory: bool

    def cost(self) -> tuple[bool, int, int, bool]:
        return (self.engine == "processes" and self.num_workers > 0, *self[1:])

    def __str__(self) -> str:
        workers = f"{self.engine} x {self.num_workers}, {self.prefetch_factor} ahead each"
        return (workers if self.num_workers else "no workers") + ", pinned" * self.pin_memory


@dataclass
class Search:
    """Finds the cheapest `Choice` that is about as fast as any, in few trials."""

    measure: Callable[[Choice], float]  # Samples a second, in one short trial.
    allowed: Callable[[Choice], bool]
    ceiling: float  # The model's own rate, which no loader can beat.
    deadline: float
    rates: dict[Choice, list[float]] = field(default_factory=dict)

    def run(self, engines: Sequence[Engine], can_pin: bool) -> Choice:
        self._try(Choice(engines[0], 0, 2, can_pin))
        for engine in engines:
            self._climb(engine, can_pin)
        if can_pin:
            self._try(self.best()._replace(pin_memory=False))
        best = self.best()
        for prefetch in PREFETCH if best.num_workers else ():
            self._try(best._replace(prefetch_factor=prefetch))
        while (close := self._close_calls()) and time.monotonic() < self.deadline:
            self._try(min(close, key=lambda choice: len(self.rates[choice])), again=True)
        floor = (1 - TIE) * self.rate(self.best())
        return min((choice for choice in self.rates if self.rate(choice) >= floor), key=Choice.cost)

    def rate(self, choice: Choice) -> float:
        return mean(self.rates[choice])

    def best(self) -> Choice:
        return max(self.rates, key=self.rate)

    def _climb(self, engine: Engine, pin: bool) -> None:
        """Add workers while that helps. The second engine starts near the best of the first."""
        start = self.best().num_workers // 2 if self.rates else 0
        record, stalled = 0.0, 0
        for workers in (count for count in WORKERS if count >= start):
            choice = Choice(engine, workers, 2, pin)
            if self.rates and self.rate(self.best()) >= (1 - TIE) * self.ceiling:
                return
            if self._try(choice):
                rate = self.rate(choice)
                stalled = 0 if rate > (1 + TIE) * record else stalled + 1
                if stalled == 2 or rate < (1 - CLOSE) * record:
                    return
                record = max(record, rate)

    def _close_calls(self) -> list[Choice]:
        ranked = sorted(self.rates, key=self.rate, reverse=True)
        near = [
            choice for choice in ranked if self.rate(choice) >= (1 - CLOSE) * self.rate(ranked[0])
        ]
        # The fastest few, and the cheapest, which wins if it turns out to be as fast.
        close = dict.fromkeys([*near[:3], min(near, key=Choice.cost)])
        return [c for c in close if len(self.rates[c]) < CLOSE_TRIALS] if len(close) > 1 else []

    def _try(self, choice: Choice, again: bool = False) -> bool:
        in_time = not self.rates or time.monotonic() < self.deadline
        if (again or choice not in self.rates) and in_time and self.allowed(choice):
            self.rates.setdefault(choice, []).append(self.measure(choice))
        return choice in self.rates


def confirm(
    found: Choice, default: Choice, rates: Mapping[Choice, Sequence[float]]
) -> tuple[Choice, str]:
    """The one to keep and why, from trials in which the two took turns."""
    if found == default:
        return default, "That is the default, which nothing beat."
    if clearly_faster(rates[found], rates[default]):
        gain = mean(rates[found]) / mean(rates[default]) - 1
        return found, f"In turns, it is {gain:.0%} faster than the default ({default})."
    if clearly_faster(rates[default], rates[found]):
        return default, f"That is the default, which beat the search's best ({found}) in turns."
    simpler = min(default, found, key=Choice.cost)
    return simpler, f"The default ({default}) and {found} tie in turns, so the simpler is kept."
