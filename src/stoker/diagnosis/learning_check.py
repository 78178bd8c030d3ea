"""The doctor's check that the model can learn one batch by heart."""

import math
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stoker.diagnosis.findings import Finding
from stoker.diagnosis.rig import Rig, replay

STEPS, SECONDS = 200, 90
ENOUGH = 0.5  # Of the first loss. Label smoothing keeps it from ever reaching zero.


class _Losses(Callback):
    def __init__(self) -> None:
        self.seen: list[float] = []
        self.deadline = time.monotonic() + SECONDS

    def learned(self) -> bool:
        first = self.seen[0]
        return len(self.seen) > 3 and max(self.seen[-3:]) < first - (1 - ENOUGH) * abs(first)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *others: Any
    ) -> None:
        self.seen.append(float(outputs["loss"]))
        late = time.monotonic() > self.deadline
        trainer.should_stop = late or self.learned() or not math.isfinite(self.seen[-1])


def overfits(rig: Rig, batch: Any) -> Finding:
    losses = _Losses()
    rig.options = rig.options | {"accumulate_grad_batches": 1}
    rig.fit((batch for _, batch in replay((0, batch))), [losses], STEPS)
    seen = losses.seen
    found = f"on one batch, the loss went from {seen[0]:.3g} to {seen[-1]:.3g} in {len(seen)} steps"
    if losses.learned():
        return Finding("pass", found)
    if math.isfinite(seen[-1]) and len(seen) < STEPS:
        return Finding("warn", f"{found}, and time ran out. Try a smaller loader.batch_size.")
    return Finding("fail", f"{found}. Check optim.lr, frozen weights, the loss and the labels.")
