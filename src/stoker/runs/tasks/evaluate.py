"""`task=eval`: score a checkpoint on its run's test split, or on other data."""

import re
from contextlib import closing
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig

from stoker.core.console import figure, log, say
from stoker.reports.files import write_left_out
from stoker.runs import build
from stoker.runs.folder import save_finished
from stoker.runs.ranks import setting_up_together
from stoker.runs.reports import RunReports
from stoker.runs.resume import has_changed
from stoker.runs.scoring_data import data_to_score
from stoker.runs.stored import StoredRun, named_checkpoint
from stoker.samples.hold_out import is_among
from stoker.training.batches import takes_pairs
from stoker.training.datamodule import DataModule
from stoker.training.plain_data import Data
from stoker.training.protocols import (
    latest_counts_of,
)
from stoker.training.recorder import Recorder
from stoker.training.trainer import limit_note, make_trainer, quiet_lightning

SHOWN = 5


@quiet_lightning()
def run_eval(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    """Score a checkpoint on labelled data, and write the reports.

    This is `task=eval`. It scores `input` if that is set, or else the run's test split, or else its
    validation split. A module without a `test_step` is scored with its `validation_step`.

    Args:
        cfg: The run's config. `checkpoint` names the model, and `input` may name the data.
        run_dir: The run folder, which gets `report.html` and its tables.

    Returns:
        The contents for `result.json`, with the scores under "metrics". On ranks other than 0, it
        is an empty dict.

    Example:
        >>> result = stoker.run("task=eval", "checkpoint=runs/mine", "input=photos/test")
        >>> accuracy = result["metrics"]["test_accuracy"]
    """
    stored = named_checkpoint(cfg)
    module, recorder = stored.module(), Recorder()

    def restore(*arguments: Any) -> None:
        # Load the weights this late because the module may create its layers in `setup`.
        stored.restore(module)

    callbacks = [LambdaCallback(on_test_start=restore, on_validation_start=restore)]
    options = build.trainer_options(cfg) | {"logger": False, "enable_checkpointing": False}
    trainer = make_trainer(options, run_dir, [*callbacks, recorder])
    trainer.strategy.connect(module)
    with setting_up_together():
        data, split = data_to_score(stored, cfg, trainer)
    with closing(data):
        data.gives_pairs = takes_pairs(module)
        count = data.summary.counts[split]
        samples = "the samples" if count is None else f"{count:,} samples"
        say("data", f"{data.summary.name}: {samples} of its {split} split")
        trained_on = _count_trained_on(stored, data, split)
        metrics = _score(trainer, data, split)
    columns = recorder.columns("test") or recorder.columns("val")
    if not trainer.is_global_zero:
        return {}

    result = build.describe(data, run_dir) | {"checkpoint": str(stored.path), "metrics": metrics}
    result["trained_on"] = trained_on
    caveat = (
        f" (NOT held out: {trained_on:,} of these samples were trained on)" if trained_on else ""
    )
    say("result", ", ".join(f"{name} {figure(value)}" for name, value in metrics.items()) + caveat)
    if note := limit_note(trainer, data, split):
        say("", note)
    write_left_out(data.splits.left_out, run_dir)
    counts = latest_counts_of(module)
    reports = RunReports(data, stored.trained(), module, split, counts, is_run=False)
    reports.take(columns, recorder)
    result |= reports.result()
    save_finished(run_dir, result)
    say("saved", str(run_dir))
    reports.write(result, metrics, run_dir, said=SHOWN)
    if data.summary.is_sample:
        say("SAMPLE", str(data.summary.sample_note))
    return result


def _count_trained_on(stored: StoredRun, data: Data, split: str) -> int | None:
    """Count the split's samples that the checkpoint was trained on, or return None if unknown."""
    seen, keys, is_own = stored.seen("score"), data.splits.ids(split), "train" in data.splits
    trained = seen.trained
    before = stored.run["resume_requirements"].get("data")
    if is_changed := is_own and has_changed(before, data.splits.fingerprint):
        log.warning("The training data has changed since this checkpoint was saved.")
    # A Dataset's samples are identified by their indices, which mean nothing once the data changes.
    is_lost = not stored.preprocessing and (is_changed or not is_own)
    is_lost |= seen.has_lost_track(data.splits.ids("train"))
    if trained is None or keys is None or is_lost:
        is_unsure = is_changed or is_lost or not is_own or (before is None and stored.preprocessing)
        if is_unsure and isinstance(data, DataModule):
            log.warning("This checkpoint cannot tell whether it was trained on these samples.")
        return None
    if count := int(is_among(keys, trained).sum()):
        example = data.splits[split].name(int(is_among(keys, trained).argmax()))[-100:]
        log.warning(
            f"The model was trained on {count:,} of these {len(keys):,} samples, such as "
            f"{example!r}. The scores are too optimistic. Name held-out data with input=PATH."
        )
    return count


def _score(trainer: Trainer, data: Data, split: str) -> dict[str, float]:
    """Score a split, and name the metrics after the split, whichever step computed them."""
    module = trainer.lightning_module
    has_step = {
        "test": is_overridden("test_step", module),
        "val": is_overridden("validation_step", module),
    }
    step = split
    if not has_step[split] and isinstance(data, DataModule):
        data.score_as(step := "val" if split == "test" else "test", split)
    run = trainer.test if step == "test" else trainer.validate
    scores = run(module, datamodule=data.datamodule, verbose=False)
    return {re.sub(f"^{step}", split, name): v for each in scores for name, v in each.items()}
