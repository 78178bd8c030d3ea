"""`task=train`: fit, then test the best checkpoint once."""

import signal
import time
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import Logger
from omegaconf import DictConfig

from stoker.config.plain import to_plain
from stoker.console import is_first_rank, own_command, say
from stoker.datamodules.base import DataModule
from stoker.loading.balance import Deferred
from stoker.loading.stages import traced
from stoker.models.classifier import Classifier
from stoker.models.weights import load_weights
from stoker.reports.advice import verdict
from stoker.reports.curves import plot_curves
from stoker.reports.files import write_reports
from stoker.reports.summary import say_data, say_result
from stoker.tasks.best import recall_best
from stoker.tasks.classes import class_report, say_balance
from stoker.tasks.folder import last_checkpoint, read_result, save_config, save_finished, storable
from stoker.tasks.meeting import setting_up_together
from stoker.tasks.parts import (
    build,
    describe,
    make_callbacks,
    make_datamodule,
    make_module,
    trainer_options,
)
from stoker.tasks.resume import check_course
from stoker.tasks.stored import StoredRun
from stoker.training.batch_norm import refuse_without_gpus
from stoker.training.checkpoints import Checkpoints
from stoker.training.lockstep import SharedBuffers, StepSeeds
from stoker.training.metrics_file import MetricsFile
from stoker.training.progress import EpochLog
from stoker.training.resources import ResourceMonitor
from stoker.training.saving import Provenance
from stoker.training.speed import SpeedMonitor
from stoker.training.stopping import Stopped
from stoker.training.trackers import RateLog, tracking
from stoker.training.trainer import lightning_tamed, make_trainer, planned_epochs, scoring_trainer


@lightning_tamed()
def train(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    trackers = []
    if cfg.get("logger") and is_first_rank():
        trackers = [build(cfg, "logger", {"save_dir": str(run_dir), "version": cfg.run_id})]
    is_new = not last_checkpoint(run_dir).exists()
    with tracking(trackers, storable(cfg) if is_new else None):
        return _train(cfg, run_dir, trackers)


def _train(cfg: DictConfig, run_dir: Path, trackers: list[Logger]) -> dict[str, Any]:
    started = time.monotonic()
    seed_everything(cfg.seed, verbose=False)
    last = last_checkpoint(run_dir)
    resumed = StoredRun(last) if last.exists() else None
    source = resumed or (StoredRun(cfg.checkpoint) if cfg.checkpoint else None)

    # The Trainer comes first, so that a mistake in its settings shows before the data is cached.
    saver = Checkpoints(last.parent, cfg.monitor.metric, cfg.monitor.mode, cfg.save_minutes)
    history, provenance = EpochLog(cfg.monitor.metric), Provenance()
    speed, resources = SpeedMonitor(), ResourceMonitor()
    callbacks = [StepSeeds(cfg.seed), SharedBuffers(), RateLog(), speed, resources, history]
    callbacks += [provenance, *make_callbacks(cfg), saver]
    metrics_file = MetricsFile(run_dir, resumed.checkpoint["global_step"] if resumed else 0)
    options = {"logger": [metrics_file, *trackers], **trainer_options(cfg)}
    trainer = make_trainer(options, run_dir, callbacks)
    if options.get("sync_batchnorm"):
        refuse_without_gpus(trainer)

    with setting_up_together():
        data = make_datamodule(cfg, source and source.inputs())
    with closing(data):
        result = describe(data, run_dir)  # Now, as the files may change while it trains.
        say_data(result["data"])
        say("loader", data.settings.describe())
        data.trainer = trainer  # From here on, its loaders are this rank's.
        course = _course(trainer, data)
        if resumed:
            check_course(
                {"classes": resumed.classes, **resumed.run.get("course", {})}, course, run_dir
            )
            say("resume", f"from step {resumed.checkpoint['global_step']:,} of {last}")
            if trainer.is_global_zero:
                save_config(cfg, run_dir)
            scorer = scoring_trainer(options, run_dir)
            recall_best(saver, resumed, _module(cfg, data, resumed, True), data, scorer, callbacks)
            data.trainer = trainer
            del scorer  # It holds a module of its own.
        module = _module(cfg, data, source, is_resumed=bool(resumed))
        if trainer.precision == "64-true":  # Lightning converts only after it has loaded weights.
            module.double()
        _say_model(cfg, data, module, trainer)
        provenance.facts = _provenance(cfg, data, module) | {"course": course}
        if isinstance(data.sampler, Deferred):
            data.sampler.epochs = planned_epochs(trainer, len(data.train_dataloader()))

        source = resumed = None  # They hold a copy of the weights.
        _fit(trainer, module, data, run_dir, is_traced=bool(cfg.trainer.profiler))
        metrics = history.metrics_at(saver.best_epoch) | saver.best_metrics
        best = StoredRun(last.with_name("best.ckpt"))
        scored, counts = "val", best.checkpoint.get("class_scores", {})
        if data.summary.counts["test"] and "test" not in data.summary.unlabelled:
            module.load_state_dict(best.checkpoint["state_dict"])
            for scores in trainer.test(module, datamodule=data, verbose=False):
                metrics |= scores
                scored, counts = "test", getattr(module, "latest_counts", {})
    if not trainer.is_global_zero:
        return {}

    result |= data.report()
    result |= {"best_epoch": saver.best_epoch, "metrics": metrics, "devices": trainer.world_size}
    result["monitor"] = {**cfg.monitor, "value": metrics.get(cfg.monitor.metric)}
    report = None
    if isinstance(module, Classifier):
        report = class_report(module, data.classes, scored, counts)
        result["per_class"] = report.per_class()
    result["speed"] = speed.figures(data.train_dataloader()) | resources.figures()
    result["speed"]["total_s"] = time.monotonic() - started
    if not speed.steps_s:
        result["speed"] |= read_result(run_dir).get("speed", {})
    result["verdict"] = verdict(result, cache_is_off=cfg.data.get("cache") == "none")
    save_finished(run_dir, result)
    say_result(result, history.main(metrics))
    curves = partial(plot_curves, [*map(history.main, history.epochs)], saver.best_epoch)
    write_reports(run_dir, {"curves.png": curves})
    if report:
        report.write(run_dir)
    return result


def _fit(
    trainer: Trainer, module: LightningModule, data: DataModule, run_dir: Path, is_traced: bool
) -> None:
    last = last_checkpoint(run_dir)
    try:
        with traced() if is_traced else nullcontext():
            trainer.fit(
                module,
                datamodule=data,
                ckpt_path=last if last.exists() else None,
                weights_only=True,
            )
    except Stopped as stop:
        command = own_command([f"resume={run_dir}"])
        say("stopped", f"saved at step {trainer.global_step:,}. To go on, run\n{command}")
        raise KeyboardInterrupt(stop) if stop.number == signal.SIGINT else SystemExit(143) from None


def _module(
    cfg: DictConfig, data: DataModule, source: StoredRun | None, is_resumed: bool
) -> LightningModule:
    if source is None:
        return make_module(cfg, data)
    network = source.empty_network(to_plain(cfg.model), data.model_facts())
    if not is_resumed:  # A resumed run's Trainer loads the weights, along with all the rest.
        outputs = source.facts().get("num_outputs"), data.model_facts().get("num_outputs")
        new_head = source.classes != data.classes or (not data.classes and len(set(outputs)) > 1)
        load_weights(network, source.weights("network."), new_head)
        say("weights", f"from {source.path}" + ", with a new head for these classes" * new_head)
    return make_module(cfg, data, network)


def _say_model(
    cfg: DictConfig, data: DataModule, module: LightningModule, trainer: Trainer
) -> None:
    name = data.preprocessing().get("model") or cfg.model.get("name", cfg.model._target_)
    weights = sum(parameter.numel() for parameter in module.parameters())
    device = trainer.strategy.root_device
    where = f"{trainer.world_size} x {device.type}" if trainer.world_size > 1 else device
    say("model", f"{name}: {weights:,} parameters, on {where}, precision {trainer.precision}")
    known = data.preprocessing()
    if known.get("size") not in (None, known.get("image_size")) and "image_size" in known:
        say("", f"It was pretrained at data.image_size={known['size']}, not {known['image_size']}.")
    say_balance(data, module)


def _course(trainer: Trainer, data: DataModule) -> dict[str, Any]:
    """What fixes the rows of each step. The names are for a message."""
    return {
        "classes": data.classes,
        "number of training samples": data.summary.counts["train"],
        "batch size": data.request.batch_size,
        "number of devices": trainer.world_size,
        "number of batches an epoch": len(data.train_dataloader()),
        "limit on batches": trainer.limit_train_batches,
        "gradient accumulation": trainer.accumulate_grad_batches,
        "data": data.fingerprint(),
    }


def _provenance(cfg: DictConfig, data: DataModule, module: LightningModule) -> dict[str, Any]:
    return {
        "config": storable(cfg),
        "classes": data.classes,
        "preprocessing": data.preprocessing(),
        "model_facts": {k: v for k, v in data.model_facts().items() if k != "tokenizer"},
        "definition": getattr(getattr(module, "network", None), "definition", None),
    }
