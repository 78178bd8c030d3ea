"""`task=train`: fit, then test the best checkpoint once."""

import shutil
import time
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from hydra.utils import instantiate
from lightning.pytorch import seed_everything
from omegaconf import DictConfig, OmegaConf

from stoker.console import say
from stoker.loading.balance import Deferred
from stoker.loading.stages import traced
from stoker.models.classifier import Classifier
from stoker.reports.advice import verdict
from stoker.reports.curves import plot_curves
from stoker.reports.summary import say_data, say_result
from stoker.tasks.classes import report_classes, say_balance
from stoker.tasks.parts import describe, make_datamodule, make_module
from stoker.training.checkpoints import BestCheckpoint, Provenance, last_checkpoint
from stoker.training.progress import EpochLog
from stoker.training.resources import ResourceMonitor
from stoker.training.speed import SpeedMonitor
from stoker.training.trainer import lightning_tamed, make_trainer, planned_epochs


@lightning_tamed()
def train(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    started = time.monotonic()
    seed_everything(cfg.seed, verbose=False)

    # The Trainer comes first, so that a mistake in its settings shows before the data is cached.
    checkpoints = run_dir / "checkpoints"
    best = BestCheckpoint(checkpoints, cfg.monitor.metric, cfg.monitor.mode)
    history, speed, provenance = EpochLog(cfg.monitor.metric), SpeedMonitor(), Provenance()
    resources = ResourceMonitor()
    callbacks = [speed, resources, history, provenance, best, last_checkpoint(checkpoints)]
    trainer = make_trainer(instantiate(cfg.trainer, _convert_="all"), run_dir, callbacks)

    with closing(make_datamodule(cfg)) as datamodule:
        data = asdict(datamodule.summary)
        say_data(data)
        say("loader", datamodule.settings.describe())
        module = make_module(cfg, datamodule)
        weights = sum(parameter.numel() for parameter in module.parameters())
        name = datamodule.preprocessing().get("model") or cfg.model.get("name", cfg.model._target_)
        device = trainer.strategy.root_device
        say("model", f"{name}: {weights:,} parameters, on {device}, precision {trainer.precision}")
        provenance.facts = {
            "config": OmegaConf.to_container(cfg, resolve=True),
            "classes": datamodule.classes,
            "preprocessing": datamodule.preprocessing(),
        }
        say_balance(datamodule, module)
        if isinstance(datamodule.sampler, Deferred):
            datamodule.sampler.epochs = planned_epochs(trainer, len(datamodule.train_dataloader()))

        with traced() if cfg.trainer.profiler else nullcontext():
            trainer.fit(module, datamodule=datamodule)
        if not best.best_model_path:
            trainer.save_checkpoint(checkpoints / "last.ckpt")
            shutil.copyfile(checkpoints / "last.ckpt", checkpoints / "best.ckpt")
        metrics = history.epochs[(best.epoch or 0) - 1] | best.metrics
        stored = torch.load(checkpoints / "best.ckpt", "cpu", weights_only=True)
        scored, counts = "val", stored.get("class_scores", {})
        if data["counts"]["test"] and "test" not in data["unlabelled"]:
            module.load_state_dict(stored["state_dict"])
            for scores in trainer.test(module, datamodule=datamodule, verbose=False):
                metrics |= scores
                scored, counts = "test", getattr(module, "latest_counts", {})

    per_class = {}
    if isinstance(module, Classifier):
        per_class = report_classes(module, datamodule.classes, scored, counts, run_dir)
    plot_curves(
        [history.main(epoch) for epoch in history.epochs], best.epoch, run_dir / "curves.png"
    )
    result = {
        **describe(datamodule, run_dir),
        **datamodule.report(),
        "best_epoch": best.epoch,
        "metrics": metrics,
        "monitor": {**cfg.monitor, "value": metrics.get(cfg.monitor.metric)},
        **per_class,
        "speed": speed.figures(datamodule.train_dataloader())
        | resources.figures()
        | {"total_s": time.monotonic() - started},
    }
    result["verdict"] = verdict(result, cache_is_off=cfg.data.get("cache") == "none")
    say_result(result, history.main(metrics))
    return result
