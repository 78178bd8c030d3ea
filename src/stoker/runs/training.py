"""All that surrounds a `Trainer.fit`: resuming, checkpoints, monitors, the result and reports."""

import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import (
    Callback,
    LightningDataModule,
    LightningModule,
    Trainer,
    seed_everything,
)
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig
from torch import nn

from stoker.config.plain import to_plain
from stoker.console import is_first_rank, log, own_command, say
from stoker.loading.balance import Deferred
from stoker.loading.stages import traced
from stoker.private import expect_unused_parameters, stored_logger_step
from stoker.project import PACKAGE
from stoker.reports.advice import verdict
from stoker.reports.curves import plot_curves
from stoker.reports.files import write_reports
from stoker.reports.left_out import write_left_out
from stoker.reports.summary import say_data, say_loader, say_result
from stoker.runs import parts
from stoker.runs.best import recall_best
from stoker.runs.classes import class_report, say_balance
from stoker.runs.folder import last_checkpoint, read_result, save_config, save_finished, storable
from stoker.runs.rendezvous import setting_up_together
from stoker.runs.resume import check_resume_requirements
from stoker.runs.stored import StoredRun, storable_samples
from stoker.runs.weights import load_weights
from stoker.training.batch_norm import refuse_without_gpus
from stoker.training.checkpoints import Checkpoints
from stoker.training.metrics_file import MetricsFile
from stoker.training.plain_data import count_samples
from stoker.training.progress import EpochLog
from stoker.training.repeatability import FrozenWeights, SharedBuffers, StepSeeds
from stoker.training.resources import ResourceMonitor
from stoker.training.saving import Provenance
from stoker.training.speed import SpeedMonitor
from stoker.training.stopping import Stopped
from stoker.training.trackers import RateLog, tracking
from stoker.training.trainer import make_trainer, planned_epochs, quiet_lightning, scoring_trainer


@contextmanager
def training_run(cfg: DictConfig, run_dir: Path) -> Iterator["TrainingRun"]:
    """A new run in `run_dir`, or the rest of the one that is there. It always cleans up."""
    with quiet_lightning(), ExitStack() as cleanup:
        trackers = []
        if cfg.get("logger") and is_first_rank():
            offered = {"save_dir": str(run_dir), "version": cfg.run_id}
            trackers = [parts.build(cfg, "logger", offered)]
        is_new = not last_checkpoint(run_dir).exists()
        cleanup.enter_context(tracking(trackers, storable(cfg) if is_new else None))
        if cfg.trainer.profiler:
            cleanup.enter_context(traced())
        run = TrainingRun(cfg, run_dir, trackers, cleanup)
        try:
            yield run
        except Stopped as stop:
            run.say_stopped()
            if stop.number == signal.SIGINT:
                raise KeyboardInterrupt(stop) from None
            raise SystemExit(143) from None


class TrainingRun:
    """Builds the Trainer, the data module and the module, in that order, and reports on them."""

    def __init__(
        self, cfg: DictConfig, run_dir: Path, trackers: list[Logger], cleanup: ExitStack
    ) -> None:
        self.cfg, self.run_dir, self._trackers, self._cleanup = cfg, run_dir, trackers, cleanup
        self._started = time.monotonic()
        seed_everything(cfg.seed, verbose=False)
        last = last_checkpoint(run_dir)
        self.last_checkpoint = last if last.exists() else None
        # The checkpoint that the run resumes from, or takes its first weights from.
        source = self.last_checkpoint or cfg.checkpoint
        self._source = StoredRun(source) if source else None
        self._early_module: LightningModule | None = None

    def build_trainer(self) -> Trainer:
        """It comes first, so that a mistake in its settings shows before the data is cached."""
        cfg, resumed = self.cfg, self._source if self.last_checkpoint else None
        self._options = options = parts.trainer_options(cfg)
        self._history, self._provenance = EpochLog(cfg.monitor.metric), Provenance()
        self._speed, self._resources = SpeedMonitor(), ResourceMonitor()
        folder = last_checkpoint(self.run_dir).parent
        self._saver = Checkpoints(folder, cfg.monitor.metric, cfg.monitor.mode, self._history)
        self._saver.interval_s = 60 * cfg.save_minutes
        self._saver.enabled = options.get("enable_checkpointing") is not False

        own: list[Callback] = [*parts.make_callbacks(cfg), *options.pop("callbacks", ())]
        if resumed:  # It would run again, and make Lightning forget the checkpoint.
            own = [callback for callback in own if not isinstance(callback, LearningRateFinder)]
        self._saver.make_room_for(own)
        callbacks = [StepSeeds(cfg.seed), SharedBuffers(), FrozenWeights(), RateLog(), self._speed]
        callbacks += [self._resources, self._history, self._provenance, *own, self._saver]
        first_step = stored_logger_step(resumed.checkpoint) if resumed else 0
        loggers = [MetricsFile(self.run_dir, first_step), *self._trackers]
        options = {"logger": loggers, **options, "enable_checkpointing": True}
        self.trainer = make_trainer(options, self.run_dir, callbacks)
        if options.get("sync_batchnorm"):
            refuse_without_gpus(self.trainer)
        return self.trainer

    def build_datamodule(self) -> LightningDataModule:
        """The data module under `data`, set up."""
        cfg, trainer = self.cfg, self.trainer
        if parts.is_plain_data(cfg) and not parts.needs_data(cfg):
            self._early_module = parts.make_module(cfg)  # Its `setup` may look at the module.
            trainer.strategy.connect(self._early_module)
        with setting_up_together():
            inputs = self._source.inputs() if self._source else None
            seen = self._source.seen() if self._source and self.last_checkpoint else None
            self.data = data = parts.make_datamodule(cfg, inputs, trainer, seen=seen)
        self._cleanup.enter_context(closing(data))
        self._provenance.samples = storable_samples(data.seen_in_training())
        write_left_out(data.left_out, self.run_dir)
        self._result = parts.describe(data, self.run_dir)  # Now, as the files may change later.
        say_data(self._result["data"])
        say_loader(data.settings)
        data.datamodule.trainer = trainer  # From here on, its loaders are this rank's.
        self._requirements = self._resume_requirements()
        if data.is_plain:
            trainer.callbacks.insert(0, data.meter)  # type: ignore[attr-defined]
            if trainer.world_size > 1:
                say(
                    "ranks", "Lightning fills up uneven shares, so a score may count a sample twice"
                )
        elif isinstance(data.sampler, Deferred):
            data.sampler.epochs = planned_epochs(trainer, len(data.train_dataloader()))
        if self._source and self.last_checkpoint:
            self._prepare_resume(self._source)
        return data.datamodule

    def build_module(self) -> LightningModule:
        """The module under `module`, with the weights of `checkpoint=` if that is given."""
        network = self._make_network()
        module = self._early_module or parts.make_module(self.cfg, self.data, network)
        self.module, path = module, _path_of(network, module)
        if self._source and not self.last_checkpoint:
            self._start_from(self._source, network)
        self._source = None  # It holds a copy of the weights.
        if self.trainer.precision == "64-true":  # Lightning converts only after loading weights.
            module.double()
        if not module.automatic_optimization:  # Each optimiser trains only its own part.
            expect_unused_parameters(self.trainer.strategy)
        self._say_model(network)
        facts = self.data.model_facts()
        self._provenance.facts = {
            "config": storable(self.cfg),
            "classes": self.data.classes,
            "preprocessing": self.data.preprocessing(),
            "data_option": self.data.data_option,
            "is_plain_data": self.data.is_plain,
            "model_facts": {name: value for name, value in facts.items() if name != "tokenizer"},
            "definition": getattr(network, "definition", None),
            "network_path": path,
            "network_suffices": path is not None and not _has_own_prediction(module),
            "resume_requirements": self._requirements,
        }
        return module

    @property
    def can_test(self) -> bool:
        """Whether there is a test split with labels, and a `test_step` to score it."""
        return self.data.can_score("test") and is_overridden("test_step", self.module)

    def load_best_weights(self) -> None:
        """Put those of `best.ckpt` into the module. With checkpoints off, the final ones stay."""
        if self._saver.enabled:
            self.module.load_state_dict(self._best().checkpoint["state_dict"])

    def finish(self, test_scores: Sequence[Mapping[str, float]] = ()) -> dict[str, Any]:
        """Save `result.json`, say how the run went, and write the reports."""
        data, saver, history = self.data, self._saver, self._history
        data.close()
        if not self.trainer.is_global_zero:
            return {}
        metrics = history.metrics_at(saver.best_epoch) | saver.best_metrics
        for scores in test_scores:
            metrics |= scores
        result = self._result | data.report()
        if test_scores and data.is_plain:
            result["data"]["counts"]["test"] = count_samples(self.trainer.test_dataloaders)
        result |= {"best_epoch": saver.best_epoch, "metrics": metrics}
        monitored = saver.monitored(metrics)
        result["monitor"] = {**self.cfg.monitor, "metric": monitored}
        result["monitor"]["value"] = metrics.get(monitored) if monitored else None
        result["devices"] = self.trainer.world_size

        split, counts = "test" if test_scores else "val", getattr(self.module, "latest_counts", {})
        if not test_scores and saver.enabled:
            counts = self._best().checkpoint.get("class_scores", {})
        if report := class_report(self.module, data.classes, split, counts):
            result["per_class"] = report.per_class()
        result["speed"] = self._speed_figures()
        result["verdict"] = verdict(result, cache_is_off=self.cfg.data.get("cache") == "none")
        save_finished(self.run_dir, result)

        say_result(result, history.main(metrics), saver.why_no_best())
        curves = partial(plot_curves, [*map(history.main, history.epochs)], saver.best_epoch)
        write_reports(self.run_dir, {"curves.png": curves})
        if report:
            report.write(self.run_dir)
        return result

    def say_stopped(self) -> None:
        """Say how to go on after Ctrl-C or SIGTERM."""
        if self._saver.enabled:
            command = own_command([f"resume={self.run_dir}"])
            say("stopped", f"saved at step {self.trainer.global_step:,}. To go on, run\n{command}")
        else:
            say("stopped", "nothing was saved, as trainer.enable_checkpointing=false")

    def _best(self) -> StoredRun:
        return StoredRun(self._saver.best_model_path)

    def _resume_requirements(self) -> dict[str, Any]:
        """What fixes the samples of each step. The names are for a message."""
        data, trainer = self.data, self.trainer
        return {
            "classes": data.classes,
            "hold-out": self._provenance.samples["held_by"],
            "number of training samples": data.summary.counts["train"],
            "batch size": data.request.batch_size,
            "number of devices": trainer.world_size,
            "number of batches an epoch": None if data.is_plain else len(data.train_dataloader()),
            "limit on batches": trainer.limit_train_batches,
            "gradient accumulation": trainer.accumulate_grad_batches,
            "data": data.fingerprint(),
        }

    def _prepare_resume(self, last: StoredRun) -> None:
        data, trainer = self.data, self.trainer
        before = {"classes": last.classes, **last.run["resume_requirements"]}
        check_resume_requirements(before, self._requirements, self.run_dir)
        say("resume", f"from step {last.checkpoint['global_step']:,} of {last.path}")
        if data.is_plain and last.is_mid_epoch and not data.keeps_position():
            log.warning(
                "A DataLoader cannot start in mid-epoch, so the rest of this epoch comes from a "
                "new pass: some samples are seen twice in it, and some not at all. Later epochs "
                "are whole. A data module that returns a stoker.loader resumes exactly."
            )
        if trainer.is_global_zero:
            save_config(self.cfg, self.run_dir)
        spare = parts.make_module(self.cfg, data, self._make_network())
        scorer = scoring_trainer(self._options, self.run_dir)
        recall_best(self._saver, last, spare, data, scorer, trainer.callbacks)  # type: ignore[attr-defined]
        data.datamodule.trainer = trainer

    def _make_network(self) -> nn.Module | None:
        if self._source and "network" in parts.wanted_by(self.cfg, "module"):
            return self._source.empty_network(to_plain(self.cfg.model), self.data.model_facts())
        return parts.make_network(self.cfg, self.data)

    def _start_from(self, source: StoredRun, network: nn.Module | None) -> None:
        outputs = source.facts().get("num_outputs"), self.data.model_facts().get("num_outputs")
        new_head = source.classes != self.data.classes
        new_head |= not self.data.classes and outputs[0] != outputs[1]
        if network is not None and source.network_path is not None:
            load_weights(network, source.weights(f"{source.network_path}."), new_head)
        else:
            load_weights(self.module, source.weights(), new_head)
        head = ", with a new head for these classes" if new_head else ""
        say("weights", f"from {source.path}{head}")

    def _say_model(self, network: nn.Module | None) -> None:
        cfg, trainer, known = self.cfg, self.trainer, self.data.preprocessing()
        name = type(self.module).__name__
        for group, argument in (("model", "network"), ("optim", "optim")):
            typed = [key for key in parts.typed_keys(cfg) if key.partition(".")[0] == group]
            if typed and argument not in parts.wanted_by(cfg, "module"):
                log.warning(
                    f"{name} takes no `{argument}` from the run, so {min(typed)}= does not change "
                    "it. Its own settings are under `module`."
                )
        if network is not None:
            name = known.get("model") or cfg.model.get("name", type(network).__name__)
        is_lazy = nn.parameter.is_lazy
        weights = sum(own.numel() for own in self.module.parameters() if not is_lazy(own))
        device = trainer.strategy.root_device
        where = f"{trainer.world_size} x {device.type}" if trainer.world_size > 1 else device
        say("model", f"{name}: {weights:,} parameters, on {where}, precision {trainer.precision}")
        size, used = known.get("size"), known.get("image_size")
        if network is not None and size and used and size != used:
            say("", f"It was pretrained at data.image_size={size}, not {used}.")
        say_balance(self.data, self.module)

    def _speed_figures(self) -> dict[str, Any]:
        meter = self.data.meter if self.data.is_plain else self.data.loaders["train"]
        figures = self._speed.figures(meter, self.trainer.world_size) | self._resources.figures()
        figures["total_s"] = time.monotonic() - self._started
        if not self._speed.steps_s:  # A finished run was resumed, and keeps the figures it had.
            figures |= read_result(self.run_dir).get("speed", {})
        return figures


def _path_of(network: nn.Module | None, module: LightningModule) -> str | None:
    """Where the module keeps the network that it was given, such as `network` or `net`."""
    return next((path for path, part in module.named_modules() if part is network), None)


def _has_own_prediction(module: LightningModule) -> bool:
    """Whether predicting takes code that the project's own modules do not have."""
    homes = {getattr(type(module), name).__module__ for name in ("predict_step", "forward")}
    is_built_in = homes <= {f"{PACKAGE}.module", f"{PACKAGE}.regressor"}
    return is_overridden("predict_step", module) and not is_built_in
