"""The doctor's check that the model can learn one batch by heart."""

import math
import time
from collections.abc import Iterable
from itertools import islice, takewhile
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stoker.diagnosis.findings import Finding
from stoker.diagnosis.trials import TrialRunner, replay

STEPS, SECONDS = 200, 90
ENOUGH = 0.5  # Of the first loss. Label smoothing keeps it from ever reaching zero.


class _Losses(Callback):
    def __init__(self) -> None:
        self.seen: list[float] = []
        self.deadline = time.monotonic() + SECONDS

    def learned(self) -> bool:
        first = self.seen[0]
        return len(self.seen) > 3 and max(self.seen[-3:]) < first - (1 - ENOUGH) * abs(first)

    def is_over(self) -> bool:
        if len(self.seen) >= STEPS or time.monotonic() > self.deadline:
            return bool(self.seen)
        return bool(self.seen) and (self.learned() or not math.isfinite(self.seen[-1]))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *others: Any
    ) -> None:
        self.seen.append(float(outputs["loss"]))


def overfits(runner: TrialRunner, batch: Any) -> Finding:
    """Fails unless training on one batch halves its loss."""
    runner.options = runner.options | {"accumulate_grad_batches": 1}
    batches = (batch for _, batch in replay((0, batch)))
    if not runner.module.automatic_optimization:
        return _moves_weights(runner, islice(batches, 10))
    losses = _Losses()
    runner.fit(takewhile(lambda _: not losses.is_over(), batches), [losses], STEPS + 1)
    seen = losses.seen
    found = f"on one batch, the loss went from {seen[0]:.3g} to {seen[-1]:.3g} in {len(seen)} steps"
    if losses.learned():
        return Finding("pass", found)
    if math.isfinite(seen[-1]) and len(seen) < STEPS:
        return Finding("warn", f"{found}, and time ran out. Try a smaller loader.batch_size.")
    return Finding("fail", f"{found}. Check optim.lr, frozen weights, the loss and the labels.")


def _moves_weights(runner: TrialRunner, batches: Iterable[Any]) -> Finding:
    """A module that steps its own optimisers, as a GAN does, has no one loss that must fall."""
    before = {name: weight.detach().clone() for name, weight in runner.module.named_parameters()}
    runner.fit(batches, [], STEPS + 1)
    after = {name: weight.detach().cpu() for name, weight in runner.module.named_parameters()}
    if not all(weight.isfinite().all() for weight in after.values()):
        return Finding("fail", "the weights turned NaN or infinite. Lower the rates.")
    if all(name in before and weight.equal(before[name].cpu()) for name, weight in after.items()):
        return Finding("fail", "no weight changed. Check the rates, and each optimiser's `step`.")
    return Finding("pass", "the weights change and stay finite; the module steps its optimisers")
