"""Start a run from a checkpoint: its network, its weights, and the best score so far."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig
from torch import nn

from stoker.core.annotations import class_made_by
from stoker.core.console import figure, log, say
from stoker.core.errors import UserError, some_of
from stoker.core.hub import head_weights
from stoker.core.patches import EXTRA_STATE, callbacks_of
from stoker.runs import build
from stoker.runs.config.overrides import to_plain
from stoker.runs.config.search_path import all_options
from stoker.runs.stored import StoredRun, load_weights
from stoker.samples.hold_out import is_among
from stoker.training.checkpoints import Checkpoints, save_checkpoint
from stoker.training.finetune import last_layer
from stoker.training.plain_data import Data
from stoker.training.protocols import (
    RestartsFromBest,
    latest_counts_of,
)
from stoker.training.recorder import Recorder


def network_for(cfg: DictConfig, data: Data, source: StoredRun | None) -> nn.Module | None:
    """Build the network under `model`, with no download if its weights come from `source`."""
    if source and "network" in build.wanted_by(cfg, "module"):
        return source.empty_network(to_plain(cfg.model), data.splits.model_facts())
    return build.make_network(cfg, data)


def count_inherited(data: Data) -> int:
    """Count the test samples that the starting checkpoint was trained on, and warn of any.

    Validation needs no count, because such samples are kept out of it.
    """
    seen, keys = data.context.history, data.splits.ids("test")
    if seen.seed is not None and seen.is_new_run and data.can_score("val"):
        log.warning(
            f"The checkpoint does not list its samples, so its seed, {seen.seed}, chooses any "
            "hold-out. If the data or the split differs from the checkpoint's, the checkpoint may "
            "have been trained on some of the validation samples."
        )
    if seen.inherited is None or keys is None:
        return 0
    if count := int(is_among(keys, seen.inherited).sum()):
        log.warning(
            f"The starting checkpoint was trained on {count:,} of the {len(keys):,} test samples, "
            "so the test scores are too optimistic."
        )
    return count


def is_other_task(source: StoredRun, cfg: DictConfig) -> bool:
    """Return True if the checkpoint's network cannot serve as the network of this run."""
    # Language modelling and chat tuning are two tasks with one network.
    if source.run["config"].get("model", {}).get("_target_") == cfg.model.get("_target_"):
        return False
    made = class_made_by(build.target_of(cfg, "data"))
    options = {source.run["data_option"], getattr(made, "data_option", None)}
    return len(options) > 1 and any(map(_has_task_network, options))


def _has_task_network(data_option: str | None) -> bool:
    """Return True if a `data=` option has a `model=` option of the same name, as detection has."""
    return data_option in [path.stem for path in all_options().get("model", ())]


def start_from(
    source: StoredRun,
    cfg: DictConfig,
    module: LightningModule,
    network: nn.Module | None,
    data: Data,
) -> None:
    """Load a checkpoint's weights, keeping a new last layer if the data has different targets."""
    before, now = source.trained(), data.splits.as_trained(data.classes)
    for name, usual in {"num_features": 0, "in_channels": 3}.items():
        if (had := before.facts.get(name, usual)) != (has := now.facts.get(name, usual)):
            raise UserError(
                f"{source.path} was trained with {name}={had}, and this data has {has}. Match its "
                "data.channels and data.feature_columns, or leave out checkpoint=."
            )
    new_head = (before.kind, len(before.names), before.classes) != (
        now.kind,
        len(now.names),
        now.classes,
    )
    if is_other_task(source, cfg):
        _load_backbone(source, module)
        return say("weights", f"the backbone from {source.path}, with new layers for this task")
    if network is None or source.network_path is None:
        load_weights(module, source.weights(), new_head)
    elif new_head and _has_task_network(data.data_option):
        # A detector's class head is not its last layer, and may consist of several layers.
        facts = {"classes": [*now.classes, ""], "num_classes": len(now.classes) + 1}
        wider = source.empty_network(to_plain(cfg.model), now.facts | facts)
        current = network.state_dict()
        fresh = {name: current[name] for name in head_weights(network, wider)}
        load_weights(network, source.weights(f"{source.network_path}.") | fresh, new_head=False)
    else:
        load_weights(network, source.weights(f"{source.network_path}."), new_head)
    head = f", with a new head for these {now.kind}" if new_head else ""
    say("weights", f"from {source.path}{head}")


def _load_backbone(source: StoredRun, module: LightningModule) -> None:
    """Load the weights of the module's timm backbone from a checkpoint of another task."""
    # timm writes `stages_0` in a feature extractor where it writes `stages.0` in a classifier.
    stored = {name.replace("_", "."): weight for name, weight in source.weights().items()}
    for path, backbone in module.named_modules():
        if not hasattr(backbone, "pretrained_cfg") or not re.fullmatch(r"\w+|.*\.body", path):
            continue
        current = backbone.state_dict()
        head = last_layer(backbone) if getattr(backbone, "num_classes", 0) else None
        names = {n: n.replace("_", ".") for n in current if n.rpartition(".")[0] != head}
        first = next(iter(names.values()))
        for prefix in (name.removesuffix(first) for name in stored if name.endswith(first)):
            found: dict[str, Any] = {n: stored.get(prefix + plain) for n, plain in names.items()}
            if all(getattr(w, "shape", None) == current[n].shape for n, w in found.items()):
                backbone.load_state_dict(current | found)
                return
    raise UserError(
        f"The checkpoint {source.path} is for another task, so it can provide only a timm "
        "backbone, and it does not contain this network's backbone. Use the same timm model.name "
        "in both runs (with model=timm for contrastive learning and classification), or leave out "
        "checkpoint=."
    )


def recall_best(
    saver: Checkpoints,
    last: StoredRun,
    module: LightningModule,
    data: Data,
    scorer: Trainer,
    callbacks: Iterable[Callback],
    recorder: Recorder,
) -> None:
    """Validate `best.ckpt` again on resume, and give `saver` the best scores so far.

    Validating again detects any change to labels, files, transforms or a Dataset's code. `module`
    must be a spare copy, because its weights are replaced.
    """
    best = _best_or_last(last)
    restore = LambdaCallback(on_validation_start=lambda *_: best.restore(module))
    callbacks_of(scorer)[:] = [restore, recorder]
    noted = best.checkpoint["callbacks"].get(saver.state_key, {})
    if noted and noted["best_epoch"] is None:
        # Nothing has been validated yet.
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
        # The thresholds that this validation chose are saved along with its scores.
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
    """List the scores that differ by more than rounding on another device would explain."""
    changed = (
        f"{name} from {figure(before[name])} to {figure(now[name])}"
        for name in sorted(before.keys() & now.keys())
        # Regression errors are in the targets' units, which may be tiny.
        for slack in [0 if name.endswith(("mae", "rmse")) else 1e-6]
        if not np.isclose(before[name], now[name], rtol=1e-3, atol=slack, equal_nan=True)
    )
    return some_of(changed, 4)
