"""Compare `task=tune` with a full grid, on cached photos, uncached photos and slow storage.

    python benchmarks/tuning.py photos

The grid gives each setting as many trials as tune gives a close call, and of the same length. The
best of many noisy figures is partly luck, so the two winners are then measured again, in turns.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np


@dataclass
class Delayed:
    """A transform that first waits for each image, as a read from a network drive would."""

    inner: Any
    seconds: float
    suits_threads = True

    def __call__(self, pixels: Any, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        time.sleep(self.seconds * len(rows))
        return self.inner(pixels, rows, rng)


SLOW = "{_target_: __main__.Delayed, inner: ${augment.val}, seconds: 0.004}"
WORKLOADS = {
    "Cached": [],
    "Decode-bound": ["data.cache=none"],
    "Slow storage": ["~augment.train", f"+augment.train={SLOW}"],
}


def compare(name: str, folder: Path, budget: float) -> str:
    import stoker
    from stoker.runs.build import make_datamodule, make_trial_runner
    from stoker.runs.config.compose import compose
    from stoker.runs.tasks.tune import CLOSE_TRIALS, PREFETCH, TRIALS_IN_BUDGET, WORKERS, Choice
    from stoker.training.trainer import quiet_lightning

    overrides = ["data=image_folder", f"data.root={folder}", "data.image_size=32", "augment=cifar"]
    overrides += ["model=cifar_resnet", "model.width=4", "loader.batch_size=16", *WORKLOADS[name]]
    tuned = stoker.run("task=tune", f"task.seconds={budget}", *overrides)
    chosen = Choice(*(tuned["loader"][key] or 0 for key in Choice._fields))
    chosen = chosen._replace(prefetch_factor=chosen.prefetch_factor or 1, pin_memory=False)

    cfg = compose(overrides)
    with contextlib.closing(make_datamodule(cfg)) as data, quiet_lightning():
        runner = make_trial_runner(cfg, data)

        def measure(choices: list[Choice], rounds: int) -> dict[Choice, float]:
            rates: dict[Choice, list[float]] = {choice: [] for choice in choices}
            for choice in [*rates] * rounds:
                data.use(replace(data.loaders.request, **choice._asdict()))
                rates[choice].append(runner.together(budget / TRIALS_IN_BUDGET).rate)
            return {choice: statistics.mean(values) for choice, values in rates.items()}

        grid = [Choice("threads", 0, 1, False)]
        for engine in ("threads", "processes"):
            grid += [Choice(engine, n, ahead, False) for n in WORKERS[:5] for ahead in PREFETCH]
        started = time.monotonic()
        rates = measure(grid, CLOSE_TRIALS)
        grid_s, best = time.monotonic() - started, max(rates, key=rates.__getitem__)
        final = measure([chosen, best], 12)
    tune_s = tuned["tune"]["seconds"]
    return (
        f"| {name} | {chosen} | {best} | {final[chosen] / final[best]:.0%} "
        f"| {tune_s:.0f} s of {grid_s:.0f} s ({tune_s / grid_s:.0%}) |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=lambda text: Path(text).resolve(), help="class folders")
    parser.add_argument("--seconds", type=float, default=60, help="tune's budget")
    arguments = parser.parse_args()
    print("| Workload | Tune chose | The grid's best | Speed, of the best's | Time |")
    print("| --- | --- | --- | --: | --: |")
    for workload in WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            with contextlib.redirect_stdout(io.StringIO()):
                row = compare(workload, arguments.folder, arguments.seconds)
            print(row, flush=True)
