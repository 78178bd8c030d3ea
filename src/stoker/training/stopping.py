"""The reasons to stop a run early: a signal, and a loss that is no longer a number."""

import signal
import threading
from typing import Any

import torch


class Stopped(Exception):
    """The run has been saved, and is to end as its signal asked."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number = number


class StopSignals:
    """Notes Ctrl-C and SIGTERM, so that the run can stop between two steps."""

    def __init__(self) -> None:
        self.received = 0
        self._before: dict[int, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            # These replace Lightning's, whose SIGTERM exits with 0 and can hang under DDP.
            self._before = {
                n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)
            }

    def restore(self) -> None:
        while self._before:
            signal.signal(*self._before.popitem())

    def _note(self, number: int, frame: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number


class LossWatch:
    """Learns of a NaN without waiting for the GPU, and so perhaps a few steps late."""

    def __init__(self) -> None:
        self._total: torch.Tensor | None = None
        self._seen = torch.zeros(())

    def add(self, loss: torch.Tensor) -> None:
        if self._total is None:
            self._total = torch.zeros((), device=loss.device)
            self._seen = torch.zeros((), pin_memory=loss.is_cuda)
        self._total += loss.detach().sum() * 0  # Zero, until a loss is NaN or infinite.
        self._seen.copy_(self._total, non_blocking=loss.is_cuda)

    def went_wrong(self) -> bool:
        return bool(self._seen.isnan())

    def is_sound(self, module: torch.nn.Module) -> bool:
        """Before a save. This does wait, and it looks at the weights too."""
        weights = [p.detach().abs().amax() for p in module.parameters() if p.numel()]
        values = weights if self._total is None else [*weights, self._total]
        return bool(torch.stack([value.float().cpu() for value in values]).isfinite().all())
