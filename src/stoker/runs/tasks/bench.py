"""`task=bench`: time the loader alone, the model alone, and both together."""

import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from omegaconf import DictConfig

from stoker.core.console import log, say
from stoker.core.parallel import stage, timed
from stoker.reports.files import write_left_out
from stoker.reports.summary import say_data, say_loader
from stoker.runs.build import describe, make_datamodule, make_trial_runner
from stoker.runs.diagnosis.trials import TrialRunner, at_least, clearly_faster, interleaved
from stoker.training.speed import ResourceMonitor, relative_error
from stoker.training.trainer import quiet_lightning

ROUNDS = 3
STAGES = ("read", "decode", "augment", "collate", "transfer")


@quiet_lightning()
def run_bench(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    """Time the loader alone, the model alone and both together, and name the bottleneck.

    This is `task=bench`. The three measurements are interleaved over several rounds.

    Args:
        cfg: The run's config. `task.seconds` is the total time for the measurements.
        run_dir: The run folder.

    Returns:
        The contents for `result.json`. The throughputs and the bottleneck are under "bench".

    Example:
        >>> result = stoker.run("task=bench", "data=cifar", "loader.num_workers=2")
        >>> bottleneck = result["bench"]["bottleneck"]
    """
    seconds, resources = cfg.task.seconds / (3 * ROUNDS + 1), ResourceMonitor()
    with closing(make_datamodule(cfg)) as datamodule:
        write_left_out(datamodule.splits.left_out, run_dir)
        result = describe(datamodule, run_dir)
        say_data(result["data"])
        say_loader(datamodule.loaders.settings)
        runner = make_trial_runner(cfg, datamodule)
        # The workers start here, so this time includes their start-up.
        first_batch_s = runner.loader_alone(0).first_batch_s
        batch = runner.typical_batch()
        # Warm up, because a model's first steps are slow.
        runner.model_alone(batch, seconds / 4)
        rivals = {
            "loader": partial(runner.loader_alone, seconds),
            "model": partial(runner.model_alone, batch, seconds),
            "together": partial(runner.together, seconds, resources),
        }
        trials = interleaved(rivals, ROUNDS)
        stages = _stage_times(runner, seconds)

    both = trials["together"]
    measured = {name: [trial.rate for trial in done] for name, done in trials.items()}
    rates = {
        name: at_least(measured_rates, measured["together"])
        for name, measured_rates in measured.items()
    }
    has_gain = clearly_faster(measured["model"], measured["together"])
    gain = rates["model"] / rates["together"] - 1
    bottleneck = "loader" if rates["loader"] < rates["model"] else "model"
    slowest = max(stages, key=stages.__getitem__)
    titles = {"loader": "alone", "model": "alone, on one replayed batch", "together": ""}
    log.info("")
    for name, rate in rates.items():
        title = titles[name]
        if rate > mean(measured[name]):
            title += ": no faster than both, within noise"
        say("both" if name == "together" else name, f"{rate:>11,.0f} samples/s {title}".rstrip())
    listed = ", ".join(f"{name} {1000 * spent:.2f}" for name, spent in stages.items())
    say("stages", f"{listed} (ms a batch, on one thread)")
    cause = f", most of all in its {slowest} stage. Try task=tune" if bottleneck == "loader" else ""
    other = "model" if bottleneck == "loader" else "loader"
    if clearly_faster(measured[other], measured[bottleneck]):
        say("verdict", f"the {bottleneck} is the bottleneck{cause}")
    else:
        say("verdict", "the loader and the model tie, within noise")
    if has_gain:
        say("", f"A perfect loader would gain {gain:.0%} at most.")
    else:
        say("", "Any gain from a perfect loader cannot be told from noise.")
    return result | {
        "bench": {
            **{f"{name}_samples_per_s": rate for name, rate in rates.items()},
            "trials": measured,
            "stage_s": stages,
            "bottleneck": bottleneck,
            "perfect_loader_gain": gain,
        },
        "speed": {
            "samples_per_s": rates["together"],
            "wait_share": sum(t.waited_s for t in both) / sum(t.seconds for t in both),
            "first_batch_s": first_batch_s,
            "noise": relative_error([trial.rate for trial in both]),
            **resources.figures(),
        },
    }


def _stage_times(runner: TrialRunner, seconds: float) -> dict[str, float]:
    """Return the seconds per batch of each loading stage.

    No workers are used, so that the stages do not overlap.
    """
    data = runner.data
    data.use(replace(data.loaders.request, num_workers=0))
    device = torch.device(data.context.host.accelerator)

    def finish() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize()

    count, deadline = 0, time.monotonic() + seconds
    with timed() as totals, closing(runner.batches()) as batches:
        while not count or time.monotonic() < deadline:
            batch, count = next(batches)[1], count + 1
            with stage("transfer"):
                batch = data.datamodule.transfer_batch_to_device(batch, device, 0)
                finish()
            with stage("prepare"):
                data.prepare_batch(batch, train=True)
                finish()
    return {name: totals[name] / count for name in dict.fromkeys([*STAGES, *totals])}
