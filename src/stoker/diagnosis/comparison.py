"""Compare speeds on a noisy host: the rivals take turns, and only a clear lead counts."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import mean, stdev
from typing import TypeVar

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
