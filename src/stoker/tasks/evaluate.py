"""`task=eval`: score a checkpoint on its own test split, or on other data."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from stoker.config.overrides import key_of
from stoker.config.plain import from_plain, to_plain
from stoker.console import log, say
from stoker.datamodules.base import DataModule
from stoker.errors import UserError, some_of
from stoker.models.classifier import Classifier
from stoker.models.mistakes import Mistake, Mistakes
from stoker.reports.files import write_reports
from stoker.reports.tables import write_csv
from stoker.tasks.classes import class_report
from stoker.tasks.folder import save_finished
from stoker.tasks.inputs import read_input
from stoker.tasks.meeting import setting_up_together
from stoker.tasks.parts import build, describe, make_datamodule, trainer_options
from stoker.tasks.stored import StoredRun, named_checkpoint
from stoker.training.trainer import lightning_tamed, make_trainer

SHOWN = 5


@lightning_tamed()
def evaluate(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    stored = named_checkpoint(cfg)
    parts = from_plain({key: stored.node(key) for key in ("module", "optim")})
    module = build(
        parts, "module", stored.facts(), network=stored.network(), optim=build(parts, "optim")
    )
    module.load_state_dict(stored.weights())
    mistakes = [Mistakes()] if isinstance(module, Classifier) else []
    options = trainer_options(cfg) | {"logger": False, "enable_checkpointing": False}
    trainer = make_trainer(options, run_dir, [*mistakes])

    with setting_up_together():
        data, split = _data(cfg, stored)
    with closing(data):
        say(
            "data",
            f"{data.summary.name}: {data.summary.counts[split]:,} samples of its {split} split",
        )
        data.loaders["test"] = data.loaders[split]
        [scores] = trainer.test(module, datamodule=data, verbose=False)
    if not trainer.is_global_zero:
        return {}
    metrics = {name.replace("test", split, 1): score for name, score in scores.items()}
    result = describe(data, run_dir) | {"checkpoint": str(stored.path), "metrics": metrics}
    say("result", ", ".join(f"{name} {score:.4f}" for name, score in metrics.items()))
    if mistakes:
        report = class_report(module, stored.classes, split, module.latest_counts)
        result["per_class"] = report.per_class()
        save_finished(run_dir, result)
        write_mistakes = partial(_write_mistakes, mistakes[0].surest, data, split, report.names)
        write_reports(run_dir, {"mistakes.csv": write_mistakes})
        report.write(run_dir)
    say("saved", str(run_dir))
    if data.summary.is_sample:
        say("SAMPLE", str(data.summary.sample_note))
    return result


def _write_mistakes(
    surest: list[Mistake], data: DataModule, split: str, names: list[str], path: Path
) -> None:
    rows = [
        (data.sample_name(split, m.row), names[m.label], names[m.guess], m.score) for m in surest
    ]
    for sample, label, guess, score in rows[:SHOWN]:
        say("mistake", f"{label} taken for {guess} ({score:.1%}): {sample[-120:]!r}")
    write_csv(path, ["input", "label", "predicted", "score"], rows)


def _data(cfg: DictConfig, stored: StoredRun) -> tuple[DataModule, str]:
    """The data that the command names, or else the run's own."""
    named = [cfg.input, cfg.data.get("test"), cfg.data.get("root")]
    if place := next((text for text in named if isinstance(text, str)), None):
        return read_input(stored, cfg, place, labelled=True), "test"

    now, own = to_plain(cfg), stored.node("data")
    # Where to download from and where to write are never for a checkpoint to say.
    own |= {key: None for key in ("url", "md5", "cache_dir") if key in own}
    typed = {key_of(override).removeprefix("data.") for override in cfg.overrides}
    own |= {key: value for key, value in now["data"].items() if key in typed and key in own}
    seed = stored.run["config"]["seed"]
    try:
        data = make_datamodule(from_plain(now | {"data": own, "seed": seed}), stored.inputs())
    except UserError as error:
        raise UserError(
            f"{error}\nThat is the run's own data. Name other data with input=PATH."
        ) from error
    if data.classes != stored.classes:
        raise UserError(
            f"The run's data now has the classes {some_of(data.classes)}, and the model has "
            f"{some_of(stored.classes)}. Name the split to score with input=PATH."
        )
    for split in ("test", "val"):
        if data.summary.counts[split] and split not in data.summary.unlabelled:
            if split == "val":
                log.warning("There is no labelled test split. Validation chose this checkpoint.")
            return data, split
    raise UserError("The run has no labelled test or validation split. Name one with input=PATH.")
