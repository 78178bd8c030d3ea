"""Write the reports on the split that a run or an evaluation scored, such as `report.html`."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule

from stoker.core.console import log, say
from stoker.core.errors import UserError
from stoker.images.device import as_pictures
from stoker.images.field import Image
from stoker.reports.classes import ClassReport, ScoreTable, ValueReport
from stoker.reports.files import Reports, write_csv, write_reports
from stoker.reports.page import Card, say_report, write_run_page
from stoker.reports.predictions import MAX_COLUMNS, Predictions
from stoker.runs.folder import read_json
from stoker.samples.batch import tensors_in
from stoker.samples.info import ModelSpec
from stoker.training.batches import inputs_of, targets_of
from stoker.training.class_scores import size_groups
from stoker.training.plain_data import Data
from stoker.training.protocols import (
    CountsClasses,
    ScoresClasses,
    kind_learnt_by,
)
from stoker.training.recorder import Columns, Recorder
from stoker.training.scores import value_scores

# The number of mistakes listed in mistakes.csv, and the number shown in report.html.
LISTED, PICTURED = 100, 24


def sample_cards(data: Data, split: str, rows: np.ndarray, captions: list[str]) -> list[Card]:
    """Return cards for these samples of a split. Images are cropped as for evaluation."""
    samples = data.splits[split].for_training(False)
    pictures: Sequence[Any] = [None] * len(rows)
    if isinstance(samples.inputs, Image) and len(rows):
        pictures = samples.show(samples.prepare(samples.fetcher()(rows, 0), train=False)) or []
    # Look up the names in index order, so that a table is read only once.
    by_row = {row: samples.name(row) for row in sorted(rows.tolist())}
    names = map(by_row.__getitem__, rows.tolist())
    return [Card(*parts) for parts in zip(captions, names, pictures, strict=True)]


def batch_cards(data: Data, trained: ModelSpec, batch: Any, split: str) -> list[Card]:
    """Return cards for a batch as the model receives it, with the normalisation undone."""
    captions: list[str] = []
    # A user's batch may have any structure.
    with suppress(UserError, AttributeError, TypeError, IndexError):
        captions = [_caption(target, trained) for target in targets_of(batch)]
    if data.gives_features and isinstance(batch, dict):
        return sample_cards(data, split, batch["index"].numpy(), captions)
    shown = None
    if split in data.splits:
        # A user's hook may have changed the batch's format.
        with suppress(KeyError, TypeError):
            shown = data.splits[split].show(batch)
    shown = shown or _shown_by_shape(batch, has_targets=bool(captions))
    captions = captions if len(captions) == len(shown) else [""] * len(shown)
    return [
        Card(caption, each) if isinstance(each, str) else Card(caption, "", each)
        for caption, each in zip(captions, shown, strict=True)
    ]


def _shown_by_shape(batch: Any, has_targets: bool) -> list[np.ndarray | str]:
    """Show a batch of unknown format as pictures if it seems to contain images, or as numbers."""
    if images := [t.float() for t in tensors_in(batch) if t.ndim == 4 and t.shape[1] in (1, 3)]:
        low, high = images[0].min(), images[0].max()
        return [*as_pictures(255 * (images[0] - low) / (high - low + 1e-9))]
    tensors = tensors_in(inputs_of(batch) if has_targets else batch)
    rows = torch.atleast_1d(tensors[0]).double().numpy(force=True) if tensors else []
    return [np.array2string(row, 80, 3, threshold=12) for row in rows]


def _caption(target: torch.Tensor, trained: ModelSpec) -> str:
    if not trained.classes:
        return ", ".join(f"{value:.7g}" for value in target.flatten()[:6].tolist())
    # A target of another shape, such as a segmentation mask, gets no caption.
    if target.shape not in ((), (len(trained.classes),)):
        return ""
    # Per-token labels get no caption.
    if target.ndim and trained.kind != "tags" and not target.is_floating_point():
        return ""
    if not target.ndim:
        return trained.classes[int(target)]
    shares = {trained.classes[n]: float(target[n]) for n in target.nonzero()[:6, 0].tolist()}
    named = (name if share > 0.995 else f"{name} {share:.0%}" for name, share in shares.items())
    return ", ".join(named) or "no tag"


class RunReports:
    """The reports on one scored split.

    `counts` are the module's per-class counts of correct and wrong predictions on the split.
    `is_run` is False for `task=eval`, which cannot report how often training sampled each class.
    """

    def __init__(
        self,
        data: Data,
        trained: ModelSpec,
        module: LightningModule,
        split: str,
        counts: dict[str, torch.Tensor],
        is_run: bool = True,
    ) -> None:
        self.data, self.trained, self.split = data, trained, split
        self.kind = kind_learnt_by(module)
        # torchmetrics squeezes a tensor of one element to a scalar, also in stored checkpoints.
        self.counts = {name: np.atleast_1d(values.numpy()) for name, values in counts.items()}
        self.scores: ClassReport | ScoreTable | ValueReport | None = None
        self.predictions: Predictions | None = None
        if isinstance(module, ScoresClasses) and self.counts:
            self.scores = ScoreTable(module.scored_classes or trained.classes, split, self.counts)
        elif self.kind != "values" and isinstance(module, CountsClasses):
            sizes, drawn = module.class_counts, module.drawn.tolist()
            names = trained.classes or [str(number) for number in range(len(drawn))]
            groups = size_groups(sizes) if len(set(sizes)) > 1 else {}
            drawn = drawn if any(drawn) and is_run else []
            self.scores = ClassReport(names, sizes, drawn, groups, split, self.counts)

    def take(self, columns: Columns | None, recorder: Recorder) -> None:
        """Add the per-sample predictions that were recorded for the split, if there are any."""
        self.recorder = recorder
        self.predictions = table = self._table_of(columns, self.split) if columns else None
        if table and self.kind == "values":
            each = value_scores(torch.from_numpy(table.scores), torch.from_numpy(table.truth))
            self.scores = ValueReport(table, {k: v.tolist() for k, v in each.items()}, self.split)

    def result(self) -> dict[str, Any]:
        """Return the per-class or per-target scores for `result.json`."""
        if isinstance(self.scores, ValueReport):
            return {"per_value": self.scores.per_value()}
        return {"per_class": self.scores.per_class()} if self.scores else {}

    def write_held_out(self, columns: Columns, fold: int, folder: Path) -> None:
        """Write `held_out.csv`, which is this fold's part of the sweep's `out_of_fold.csv`."""
        table, data = self._table_of(columns, "val"), self.data
        has_columns = 1 < table.scores.shape[1] <= MAX_COLUMNS
        prefix = "predicted" if table.kind == "values" else "score"
        named = [f"{prefix}_{name}" for name in table.names] if has_columns else []
        rows = (
            [
                data.splits["val"].name(row),
                *table.cells(at),
                float(table.doubt[at]),
                data.splits["val"].index_of(row),
                fold,
                *(table.scores[at] if has_columns else ()),
            ]
            for at, row in enumerate(table.rows.tolist())
        )
        header = ["input", "label", "predicted", "score", "doubt", "row", "fold", *named]
        write_reports(folder, {"held_out.csv": partial(write_csv, header=header, rows=rows)})

    def write(
        self, result: dict[str, Any], headline: dict[str, float], folder: Path, said: int = 0
    ) -> None:
        """Write the tables, the plots and `report.html`, and print the worst `said` mistakes."""
        self._warn_if_collapsed()
        if self.scores:
            self.scores.write(folder)
        files: Reports = {"report.html": partial(self._write_page, result, headline)}
        if self.predictions:
            files = {"mistakes.csv": partial(self._write_mistakes, self.predictions, said)} | files
        write_reports(folder, files)
        say_report(folder)

    def _table_of(self, columns: Columns, split: str) -> Predictions:
        labels, truth = self.data.splits[split].labels, columns["truth"]
        exact = None if labels is None else labels.exact_values(columns["rows"])
        if exact is not None and exact.size == truth.size:
            exact = exact.reshape(truth.shape)
            # A user's hook may have transformed the labels.
            if np.array_equal(exact.astype(truth.dtype), truth, equal_nan=True):
                columns = columns | {"truth": exact if exact.dtype.kind == "f" else exact * 1.0}
        names, width = self.trained.names, columns["scores"].shape[1]
        if isinstance(self.scores, ClassReport):
            names = self.scores.names
        # A user's module may return any number of outputs.
        elif len(names) != width:
            names = [f"value_{number}" for number in range(width)]
        separator = self.trained.tag_separator
        thresholds = self.counts.get("threshold", 0.5)
        return Predictions(
            str(self.kind), names, thresholds=thresholds, separator=separator, **columns
        )

    def _write_mistakes(self, table: Predictions, said: int, path: Path) -> None:
        worst = table.most_confident_mistakes(LISTED)
        # Look up the names in the data's order, so that a table is read only once.
        names = {at: self.data.splits[self.split].name(int(table.rows[at])) for at in sorted(worst)}
        for at in worst[:said]:
            say("mistake", f"{table.verdict(at)}: {names[at][-120:]!r}")
        rows = ([names[at], *table.cells(at)] for at in worst)
        write_csv(path, ["input", "label", "predicted", "score"], rows)

    def _write_page(self, result: dict[str, Any], headline: dict[str, float], path: Path) -> None:
        data, table, mistakes = self.data, self.predictions, list[Card]()
        if table:
            worst = table.most_confident_mistakes(PICTURED)
            mistakes = sample_cards(
                data, self.split, table.rows[worst], [*map(table.verdict, worst)]
            )
        cards = self.recorder.cards
        data_cards = cards.get("test" if self.split == "test" else "best") or cards.get("val", [])
        starts = read_json(path.with_name("provenance.json")).get("starts", [])
        write_run_page(
            path,
            result,
            headline=headline,
            commands=[start["command"] for start in starts],
            left_out=data.splits.left_out.listed,
            batch=batch_cards(
                data, self.trained, self.recorder.first_batch, self.recorder.first_split
            ),
            batch_split=self.recorder.first_split,
            split=self.split,
            columns=self.scores.columns() if self.scores else {},
            mistakes=mistakes,
            own_cards=data_cards,
        )

    def _warn_if_collapsed(self) -> None:
        if self.kind != "classes" or not self.counts or not isinstance(self.scores, ClassReport):
            return
        guessed, present = (np.flatnonzero(self.counts[n]) for n in ("predicted", "support"))
        if len(guessed) == 1 and len(present) > 1:
            log.warning(
                f"The model predicts {self.scores.names[guessed[0]]!r} for every {self.split} "
                "sample. The learning rate may be too high, or training too short. Run "
                "task=lr_find for a suggested learning rate, or pass finetune=probe, which needs "
                "no tuning."
            )
