"""The score that a resumed run has to beat: that of `best.ckpt`, on today's validation data."""

from collections.abc import Iterable

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.model_helpers import is_overridden

from stoker.console import figure, log
from stoker.errors import UserError, some_of
from stoker.private import EXTRA_STATE, callbacks_of
from stoker.runs.stored import StoredRun
from stoker.training.checkpoints import Checkpoints
from stoker.training.plain_data import Data
from stoker.training.protocols import (
    RestartsFromBest,
    latest_counts_of,
)
from stoker.training.recorder import Recorder
from stoker.training.saving import save_checkpoint


def recall_best(
    saver: Checkpoints,
    last: StoredRun,
    module: LightningModule,
    data: Data,
    scorer: Trainer,
    callbacks: Iterable[Callback],
    recorder: Recorder,
) -> None:
    """Tell `saver` of the best so far. `module` is a spare one, as its weights are replaced.

    Scoring again notices every kind of change: to labels, files, transforms or a Dataset's code.
    """
    best = _best_or_last(last)
    restore = LambdaCallback(on_validation_start=lambda *_: best.restore(module))
    callbacks_of(scorer)[:] = [restore, recorder]
    noted = best.checkpoint["callbacks"].get(saver.state_key, {})
    if noted and noted["best_epoch"] is None:  # Nothing has been validated yet.
        if best is not last:
            return
    elif best is last:
        log.warning("best.ckpt is missing, so the best is chosen anew, from the latest weights on.")
        _note(saver, best, _validate(module, data, scorer))
        recorder.keep_as_best()
    else:
        saver.best_metrics = before = noted.get("best_metrics", {})
        saver.best_epoch = best.checkpoint["epoch"] + 1
        now = _validate(module, data, scorer)
        recorder.keep_as_best()
        if not now:
            if not str(saver.metric).startswith("train"):
                log.warning(
                    f"Nothing is validated now, so epoch {saver.best_epoch} stays the best."
                )
            return
        changes = _changes(before, now)
        if before and not changes:
            return
        if changes:
            log.warning(
                f"Validation has changed, and gives other scores for best.ckpt: {changes}. "
                "Later epochs are compared with the new scores."
            )
        _note(saver, best, before | now)

    for callback in callbacks:
        if isinstance(callback, RestartsFromBest):
            callback.restart_from(saver.best_metrics)
    if scorer.is_global_zero:
        states = best.checkpoint["callbacks"] | {saver.state_key: saver.state_dict()}
        scores = {"callbacks": states, "class_scores": latest_counts_of(module)}
        # With them go the thresholds that this validation has chosen.
        extra = {k: v for k, v in module.state_dict().items() if k.endswith(EXTRA_STATE)}
        scores["state_dict"] = best.checkpoint["state_dict"] | (
            extra if scores["class_scores"] else {}
        )
        save_checkpoint(best.checkpoint | scores, last.path.with_name("best.ckpt"))


def _note(saver: Checkpoints, best: StoredRun, metrics: dict[str, float]) -> None:
    if not np.isnan(metrics.get(saver.monitored(metrics) or "", np.nan)):
        saver.best_metrics, saver.best_epoch = metrics, best.checkpoint["epoch"] + 1


def _validate(module: LightningModule, data: Data, scorer: Trainer) -> dict[str, float]:
    can_validate = data.can_score("val") and is_overridden("validation_step", module)
    if not can_validate or not scorer.limit_val_batches:
        return {}
    scores = scorer.validate(module, datamodule=data.datamodule, verbose=False)
    return scorer.strategy.broadcast({k: v for each in scores for k, v in each.items()})


def _best_or_last(last: StoredRun) -> StoredRun:
    path = last.path.with_name("best.ckpt")
    try:
        return StoredRun(path) if path.exists() else last
    except UserError as error:
        raise UserError(f"{error} Or delete it, and the run chooses a new best.") from error


def _changes(before: dict[str, float], now: dict[str, float]) -> str:
    """The scores that differ by more than the rounding of another kind of device would explain."""
    changed = (
        f"{name} from {figure(before[name])} to {figure(now[name])}"
        for name in sorted(before.keys() & now.keys())
        # Errors are in the values' own units, which may be tiny.
        for slack in [0 if name.endswith(("mae", "rmse")) else 1e-6]
        if not np.isclose(before[name], now[name], rtol=1e-3, atol=slack, equal_nan=True)
    )
    return some_of(changed, 4)
