"""`task=predict`: write what a checkpoint's module predicts for each sample."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig

from stoker.core.console import log, quiet_console, say
from stoker.core.errors import UserError
from stoker.core.paths import data_path, write_all_or_none
from stoker.readers.splits import InputRow
from stoker.reports.files import write_left_out, write_reports
from stoker.reports.page import Card, say_report, write_page
from stoker.reports.predictions import PredictionsFile
from stoker.reports.submission import Submission
from stoker.runs import build
from stoker.runs.predictor import (
    Outputs,
    Predictor,
    by_sample,
    joined,
    main_output,
    predicting_trainer,
)
from stoker.runs.reports import PICTURED
from stoker.runs.scoring_data import data_to_predict
from stoker.runs.stored import StoredRun, models_in
from stoker.training.devices import device_count
from stoker.training.plain_data import Data
from stoker.training.protocols import ShowsPredictions, WritesPredictions
from stoker.training.trainer import quiet_lightning


@quiet_lightning()
def run_predict(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    """Write a checkpoint's prediction for each sample, by default to `predictions.csv`.

    This is `task=predict`. It predicts on `input`, or else on the samples of a user's data module
    or Dataset. If `checkpoint` is a sweep's folder, the outputs of its models are averaged.

    Args:
        cfg: The run's config. `task.scores=all` adds a column for each class. `task.like` names a
            sample submission, in whose format `submission.csv` is written.
        run_dir: The run folder, which gets the predictions.

    Returns:
        The contents for `result.json`. The path of the written file is under "predictions".

    Example:
        >>> result = stoker.run("task=predict", "checkpoint=runs/mine", "input=new_photos")
        >>> path = result["predictions"]
    """
    like = cfg.task.get("like")
    sample = Submission(data_path("task.like", like), cfg.data.get("encoding")) if like else None
    first, *others = models_in(cfg.checkpoint)
    predictor, data, split = _ready(first, cfg)
    if device_count(cfg.trainer.accelerator, cfg.trainer.devices) > 1:
        log.warning(f"task=predict runs in one process, so it uses only {predictor.device}.")

    batches: Iterable[tuple[list[int], Outputs]] = predictor.batches(data, split)
    if others or sample:
        whole = _averaged(predictor, joined(batches), others, cfg)
        batches = [(list(range(len(main_output(whole)))), whole)]
    cards: list[Card] = []
    if isinstance(data, ShowsPredictions):
        batches = _collecting_cards(
            batches, partial(data.prediction_cards, data.splits[split]), cards
        )
    if isinstance(data, WritesPredictions) and not sample:
        with write_all_or_none(run_dir, "predictions") as draft:
            written = data.write_predictions(by_sample(batches), draft)
        written = run_dir / written.relative_to(draft) if draft in written.parents else written
        done, left = len(data.splits[split]), 0
    else:
        with ExitStack() as files:
            table = PredictionsFile(run_dir / "predictions.csv", files)
            for rows, outputs in batches:
                table.add(rows, _columns(predictor, outputs, cfg.task.get("scores") == "all"))
        inputs = table.write(_input_rows(data, split))
        written, done, left = table.path, table.count, table.skipped
    write_left_out(data.splits.left_out, run_dir)

    source = Path(first).parent if others else predictor.stored.path
    by = f"the mean of the {1 + len(others)} models of {source}" if others else source
    skipped = f"; {left:,} skipped" if left else ""
    say("saved", f"{written}: {done:,} predictions by {by}{skipped}")
    result = {"checkpoint": str(source), "models": 1 + len(others), "predictions": str(written)}
    if sample:
        path, answers = run_dir / "submission.csv", predictor.table_of(main_output(whole))
        sample.write(path, inputs, predictor.trained, answers, cfg.task.scores == "all")
        result["submission"] = str(path)
    if cards:
        page = partial(write_page, template="predictions.html", cards=cards, count=done)
        write_reports(run_dir, {"report.html": page})
        say_report(run_dir)
    return build.describe(data, run_dir) | result


def _collecting_cards(
    batches: Iterable[tuple[list[int], Outputs]],
    cards_of: Callable[[int, Outputs], Iterable[Card]],
    cards: list[Card],
) -> Iterator[tuple[list[int], Outputs]]:
    """Yield the batches unchanged, and add the cards of the first samples to `cards`."""
    for batch in batches:
        made = (card for sample in by_sample([batch]) for card in cards_of(*sample))
        cards += islice(made, PICTURED - len(cards))
        yield batch


def _input_rows(data: Data, split: str) -> Iterable[InputRow]:
    # The number of samples of a user's own loader may not be known.
    if not data.splits:
        return (InputRow(f"{split} sample {row}", row) for row in count())
    return data.splits.input_rows()


def _ready(place: Path, cfg: DictConfig) -> tuple[Predictor, Data, str]:
    stored = StoredRun(place)
    trainer = predicting_trainer(stored, cfg)
    data, split = data_to_predict(stored, cfg, trainer)
    return Predictor(stored, cfg, trainer), data, split


def _averaged(first: Predictor, total: Outputs, others: list[Path], cfg: DictConfig) -> Outputs:
    """Average `total`, the outputs of `first`, with the outputs of the other models.

    The other models are loaded one at a time. `first.thresholds` is set to the mean of all the
    models' thresholds.
    """
    if not others:
        return total
    if odd := [name for name, values in total.items() if np.asarray(values).dtype.kind != "f"]:
        raise UserError(f"The `{odd[0]}` of predict_step cannot be averaged. Name one job instead.")
    thresholds = [first.thresholds]
    for number, place in enumerate(others, 2):
        say("model", f"{number} of {1 + len(others)}: {place}")
        # Every model reads the same input, so its messages would only repeat.
        with quiet_console():
            other, data, split = _ready(place, cfg)
        outputs = joined(other.batches(data, split))
        if _layout(other, outputs) != _layout(first, total):
            raise UserError(
                f"{place} and {first.stored.path} predict different classes, values or samples, "
                "so they cannot be averaged. Name one job instead."
            )
        total = {name: total[name] + outputs[name] for name in total}
        thresholds.append(other.thresholds)
    first.thresholds = np.mean(thresholds, axis=0)
    return {name: values / len(thresholds) for name, values in total.items()}


def _layout(predictor: Predictor, outputs: Outputs) -> tuple[Any, ...]:
    shapes = {name: np.shape(values) for name, values in outputs.items()}
    return predictor.trained.kind, predictor.trained.names, shapes


def _columns(predictor: Predictor, outputs: Outputs, all_scores: bool) -> Outputs:
    """Convert outputs to CSV columns: class scores to labels, and values to one column each."""
    rest = dict(outputs)
    if predictor.has_scores(outputs):
        return predictor.table_of(rest.pop("scores")).columns(all_scores) | rest
    if np.shape(rest.get("values", []))[1:] == (len(predictor.trained.names),):
        table = replace(predictor.table_of(rest.pop("values")), kind="values")
        return table.columns(all_scores) | rest
    return rest
