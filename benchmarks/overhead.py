"""What Stoker adds to Lightning: to each training step, to the start of a run, and to a sweep.

python benchmarks/overhead.py cifar10
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

HERE = Path(__file__).resolve().parent
STEPS = 150


class ExitAtFirstStep(Callback):
    def on_train_batch_start(self, *arguments: Any) -> None:
        os._exit(0)


class Linear(torch.nn.Linear):
    def __init__(self, num_classes: int) -> None:
        super().__init__(3 * 32 * 32, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward(images.permute(0, 2, 3, 1).flatten(1)) / 8


class Bare(LightningModule):
    """The same network, loss, optimiser and schedule. It logs, seeds and checks nothing."""

    def __init__(self, ours: Any) -> None:
        super().__init__()
        self.network, self.optim = ours.network, ours.optim

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(
            self.network(batch[0]), batch[1], label_smoothing=0.1
        )

    def configure_optimizers(self) -> Any:
        return self.optim(self.network, STEPS)

    def on_train_epoch_start(self) -> None:
        self.seconds = -time.perf_counter()

    def on_train_epoch_end(self) -> None:
        self.seconds += time.perf_counter()


def step_times(overrides: list[str]) -> tuple[Callable[[], float], Callable[[], float]]:
    import stoker
    from stoker.runs.build import make_module
    from stoker.runs.config.compose import compose
    from stoker.training.trainer import quiet_lightning

    overrides = [*overrides, "trainer=cpu", "trainer.precision=32-true", "trainer.max_epochs=1"]
    overrides += [f"trainer.limit_train_batches={STEPS}", "trainer.limit_val_batches=0"]
    overrides += ["trainer.limit_test_batches=0", "optim.lr=0.01"]
    data = stoker.datamodule(*overrides)
    ready = [data.prepare_batch(batch, True) for batch in islice(data.train_dataloader(), 8)]
    batches = [[batch["image"], batch["label"]] for batch in ready]
    data.close()

    @quiet_lightning()
    def bare() -> float:
        module = Bare(make_module(compose(overrides), data))
        off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = Trainer(accelerator="cpu", max_steps=STEPS, enable_model_summary=False, **off)
        trainer.fit(module, cycle(batches))
        return module.seconds / STEPS

    return bare, lambda: stoker.run(*overrides)["speed"]["training_s"] / STEPS


def seconds_of(*arguments: str | Path) -> float:
    started = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(HERE)}
    subprocess.run([sys.executable, *arguments], check=True, env=environment, capture_output=True)
    return time.perf_counter() - started


def sweep_row(root: str) -> str:
    """Six jobs of task=bench, whose `task.seconds` add up to a minute."""
    grid = ["-m", "task=bench", "loader.num_workers=0,1,2", "loader.prefetch_factor=2,4"]
    seconds = seconds_of(HERE.parent / "train.py", root, *grid, "task.seconds=10")
    return (
        f"| A sweep of six 10-second jobs | 60,000 | {1000 * seconds:,.0f} | {seconds / 60:.2f} |"
    )


def row(title: str, bare: Callable[[], float], ours: Callable[[], float], rounds: int) -> str:
    """They take turns, after one turn that warms both up."""
    pairs = [(bare(), ours()) for _ in range(rounds + 1)][1:]
    times = " | ".join(f"{1000 * statistics.median(own):,.2f}" for own in zip(*pairs, strict=True))
    ratios = [ours / bare for bare, ours in pairs]
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {title} | {times} | {statistics.median(ratios):.2f} {spread} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="CIFAR-10, as class folders")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    root = f"data.root={args.folder.resolve()}"
    models = {
        "A step of a ResNet-9 of width 4": ["model.width=4"],
        "A step of one linear layer": ["~model", "+model._target_=overhead.Linear"],
    }
    with tempfile.TemporaryDirectory() as runs, chdir(runs):
        rows = [
            row(title, *step_times([root, *model]), args.rounds) for title, model in models.items()
        ]
        imports = partial(seconds_of, "-c", "import os, torch, lightning; os._exit(0)")
        stop = "+callbacks.stop._target_=overhead.ExitAtFirstStep"
        start = partial(seconds_of, HERE.parent / "train.py", root, stop)
        rows.append(row("From the command to its first step", imports, start, args.rounds))
        rows.append(sweep_row(root))
    print(
        "\n| | Bare, ms | Stoker, ms | Ratio (range) |\n| --- | --: | --: | --: |", *rows, sep="\n"
    )
