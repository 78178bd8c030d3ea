"""Everything around `Trainer.fit`: resuming, checkpoints, monitors, the result and reports."""

import signal
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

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

from stoker.core.console import is_first_rank, log, own_command, say
from stoker.core.parallel import traced
from stoker.core.patches import expect_unused_parameters, stored_logger_step
from stoker.core.project import current_project
from stoker.core.secrets import cleaned
from stoker.images.compile import tell_python_steps
from stoker.loading.plan import Deferred
from stoker.loading.worker import seeded_globals
from stoker.reports.files import write_left_out, write_reports
from stoker.reports.plots import plot_curves
from stoker.reports.summary import LoaderFacts, say_data, say_loader, say_result, verdict
from stoker.runs import build
from stoker.runs.classes import check_flip, python_steps, refuse_unordered_grades, say_balance
from stoker.runs.config.check import follow_targets
from stoker.runs.config.overrides import to_plain
from stoker.runs.folder import (
    last_checkpoint,
    read_result,
    save_config,
    save_finished,
    save_result,
    storable,
)
from stoker.runs.ranks import setting_up_together
from stoker.runs.reports import RunReports
from stoker.runs.resume import check_resume_requirements, has_changed, refuse_training_on_held_out
from stoker.runs.starting import count_inherited, network_for, recall_best, start_from
from stoker.runs.stored import StoredRun, storable_samples
from stoker.training.adapters import refuse_without_gpus
from stoker.training.checkpoints import Checkpoints, Provenance
from stoker.training.class_scores import ClassCounts
from stoker.training.devices import refuse_half_precision
from stoker.training.finetune import Probe
from stoker.training.loggers import MetricsFile, RateLog, tracking
from stoker.training.lora import replacing_base
from stoker.training.plain_data import count_samples
from stoker.training.progress import EpochLog
from stoker.training.protocols import (
    ScalesValues,
    latest_counts_of,
)
from stoker.training.recorder import Recorder
from stoker.training.repeatability import FrozenWeights, SharedBuffers, StepSeeds
from stoker.training.speed import ResourceMonitor, SpeedMonitor
from stoker.training.stopping import Stopped
from stoker.training.trainer import (
    limit_note,
    make_trainer,
    planned_epochs,
    quiet_lightning,
    scoring_trainer,
)


@contextmanager
def training_run(cfg: DictConfig, run_dir: Path) -> Iterator["TrainingRun"]:
    """Start a training run in `run_dir`, or resume the run that is there.

    Use this context manager in a training task. It closes the data and the experiment trackers
    however the block ends. After Ctrl-C or SIGTERM, it prints the command that resumes the run.

    Args:
        cfg: The config that the task received.
        run_dir: The run folder that the task received.

    Yields:
        A `TrainingRun`, which builds the Trainer, the data module and the module.

    Example:
        >>> def train(cfg, run_dir):
        ...     with stoker.training_run(cfg, run_dir) as run:
        ...         trainer = run.build_trainer()
        ...         datamodule = run.build_datamodule()
        ...         module = run.build_module()
        ...         trainer.fit(module, datamodule=datamodule, ckpt_path=run.last_checkpoint)
        ...         return run.finish()
    """
    with quiet_lightning(), ExitStack() as cleanup:
        trackers = []
        if cfg.get("logger") and is_first_rank():
            offered = {"save_dir": str(run_dir), "version": cfg.run_id}
            trackers = [build.build(cfg, "logger", offered)]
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
    """A training run, which builds Lightning's objects from the config and reports the result.

    `training_run` creates this object. Call `build_trainer`, `build_datamodule` and `build_module`
    in that order, then fit the module, and end with `finish`.

    Args:
        cfg: The run's config.
        run_dir: The run folder.
        trackers: The loggers that the Trainer gets in addition to `metrics.csv`.
        cleanup: The stack that closes the data when the run ends.

    Attributes:
        last_checkpoint: The path to pass to `Trainer.fit` as `ckpt_path`. None for a new run.
        trainer: The Trainer, after `build_trainer`.
        data: The data and its loaders, after `build_datamodule`.
        module: The LightningModule, after `build_module`.

    Example:
        >>> trainer.fit(module, datamodule=datamodule, ckpt_path=run.last_checkpoint)
        >>> test_scores = []
        >>> if run.can_test:
        ...     run.load_best_weights()
        ...     test_scores = trainer.test(module, datamodule=datamodule)
        >>> result = run.finish(test_scores)
    """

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
        """Build the Trainer, with checkpoints, logging, monitors and the config's callbacks.

        Call this first, so that a mistake in its settings shows before the data is cached.
        """
        cfg, resumed = self.cfg, self._source if self.last_checkpoint else None
        self._options = options = build.trainer_options(cfg)
        self._history, self._provenance = EpochLog(cfg.monitor.metric), Provenance()
        self._speed, self._resources = SpeedMonitor(quiet=True), ResourceMonitor()
        folder = last_checkpoint(self.run_dir).parent
        self._saver = Checkpoints(folder, cfg.monitor.metric, cfg.monitor.mode, self._history)
        self._saver.interval_s = 60 * cfg.save_minutes
        self._saver.enabled = options.get("enable_checkpointing") is not False

        self._finetune, self._recorder = build.make_finetune(cfg), Recorder()
        self._saver.on_best = self._recorder.keep_as_best

        self._listed = self._usable(build.make_callbacks(cfg))
        users_callbacks = [*self._listed, *self._usable(options.pop("callbacks", ()))]
        callbacks = [StepSeeds(cfg.seed), SharedBuffers(), FrozenWeights(), self._finetune]
        callbacks += [RateLog(), self._speed, self._resources, ClassCounts()]
        callbacks += [
            self._history,
            self._provenance,
            *users_callbacks,
            self._recorder,
            self._saver,
        ]
        first_step = stored_logger_step(resumed.checkpoint) if resumed else 0
        loggers = [MetricsFile(self.run_dir, first_step), *self._trackers]
        options = {"logger": loggers, **options, "enable_checkpointing": True}
        # If the config contains secrets, so may the module's hyperparameters. Do not log them.
        if cleaned(settings := to_plain(cfg)) != settings:
            options["enable_autolog_hparams"] = False
        self.trainer = make_trainer(options, self.run_dir, callbacks)
        if options.get("sync_batchnorm"):
            refuse_without_gpus(self.trainer)
        return self.trainer

    def build_datamodule(self) -> LightningDataModule:
        """Build the data module under `data` and set it up.

        For a resumed run, this also checks that the data and the batches still match the
        checkpoint.
        """
        cfg, trainer = self.cfg, self.trainer
        self._early_module = build.module_before_data(cfg)
        if self._early_module is not None:
            trainer.strategy.connect(self._early_module)
        with setting_up_together():
            inputs = self._source.inputs() if self._source else None
            purpose: Literal["start", "resume"] = "resume" if self.last_checkpoint else "start"
            seen = self._source.seen(purpose) if self._source else None
            self.data = data = build.make_datamodule(cfg, inputs, trainer, seen=seen)
        self._cleanup.enter_context(closing(data))
        self._follow_targets()
        self._provenance.samples = storable_samples(data.splits.seen_in_training())
        write_left_out(data.splits.left_out, self.run_dir)
        # Describe the data now, because its files may change during the run.
        self._result = build.describe(data, self.run_dir)
        say_data(self._result["data"])
        say_loader(data.loaders.settings)
        # A linear probe does not train on augmented images.
        if not isinstance(self._finetune, Probe):
            check_flip(data, build.typed_keys(cfg))
            # The loaders of an ordinary data module say this themselves.
            tell_python_steps(python_steps(data) if data.splits else [])
        # From here on, the data module's loaders yield this rank's shard.
        data.datamodule.trainer = trainer
        self._requirements = self._resume_requirements()
        if isinstance(data.sampler, Deferred):
            data.sampler.epochs = planned_epochs(trainer, len(data.datamodule.train_dataloader()))
        if self._source and self.last_checkpoint:
            self._prepare_resume(self._source)
        if self._source and (count := count_inherited(data)):
            self._result["trained_on"] = count
        # Save the data summary now, so that a sweep can check it even if this job is stopped.
        if trainer.is_global_zero:
            save_result(self.run_dir, read_result(self.run_dir) | {"data": self._result["data"]})
        return data.datamodule

    def build_module(self) -> LightningModule:
        """Build the module under `module`, with the weights of `checkpoint=` if that is set."""
        network = self._make_network()
        module = self._early_module or build.make_module(
            self.cfg, self.data, network, self._finetune
        )
        self.module, path = module, _path_of(network, module)
        if self._source and not self.last_checkpoint:
            with replacing_base(network):
                start_from(self._source, self.cfg, module, network, self.data)
        if isinstance(self._finetune, Probe):
            # A linear probe needs the weights now, and Lightning would load them only in `fit`.
            if self._source and self.last_checkpoint:
                module.load_state_dict(self._source.checkpoint["state_dict"])
            self._use_features(self._finetune)
        # Free the checkpoint, which contains a copy of the weights.
        self._source = None
        refuse_unordered_grades(self.data, module, self.cfg.data.get("classes"))
        # Lightning converts to float64 only after it has loaded the weights.
        if self.trainer.precision == "64-true":
            module.double()
        if self.data.summary.targets == "values" and isinstance(module, ScalesValues):
            refuse_half_precision(self.trainer.precision, "values in their own units")
        # With manual optimisation, each optimiser trains only a part of the module.
        if not module.automatic_optimization:
            expect_unused_parameters(self.trainer.strategy)
        self._say_model(network)
        facts = self.data.splits.model_facts()
        self._provenance.facts = {
            "config": storable(self.cfg),
            "classes": self.data.classes,
            "preprocessing": self.data.splits.preprocessing,
            "data_option": self.data.data_option,
            "is_plain_data": not self.data.splits,
            "model_facts": {name: value for name, value in facts.items() if name != "tokenizer"},
            "definition": getattr(network, "definition", None),
            "network_path": path,
            "network_suffices": path is not None and not _needs_module(module, facts),
            "resume_requirements": self._requirements,
        }
        return module

    @property
    def can_test(self) -> bool:
        """True if there is a test split with labels, and a `test_step` to score it."""
        has_step = is_overridden("test_step", self.module) and self.trainer.limit_test_batches != 0
        return self.data.can_score("test") and has_step

    def load_best_weights(self) -> None:
        """Load the weights of `best.ckpt` into the module.

        If checkpointing is off, the module keeps its final weights.
        """
        if self._saver.enabled:
            self.module.load_state_dict(self._best().checkpoint["state_dict"])

    def finish(self, test_scores: Sequence[Mapping[str, float]] = ()) -> dict[str, Any]:
        """Save `result.json`, print the result, and write the reports.

        Args:
            test_scores: The return value of `Trainer.test`. If it is empty, the reports describe
                the validation split.

        Returns:
            The result for the task to return. On ranks other than 0, it is an empty dict.
        """
        data, saver, history = self.data, self._saver, self._history
        data.close()
        split = "test" if test_scores else "val"
        validated = self._recorder.columns("best" if saver.enabled else "val")
        scored = self._recorder.columns("test") if test_scores else validated
        if not self.trainer.is_global_zero:
            return {}
        metrics = history.metrics_at(saver.best_epoch) | saver.best_metrics
        for scores in test_scores:
            metrics |= scores
        result = self._result | (data.splits.tally.report() if data.splits.tally else {})
        if test_scores and result["data"]["counts"]["test"] is None:
            result["data"]["counts"]["test"] = count_samples(self.trainer.test_dataloaders)
        result |= {"best_epoch": saver.best_epoch, "metrics": metrics}
        monitored = saver.monitored(metrics)
        result["monitor"] = {**self.cfg.monitor, "metric": monitored}
        result["monitor"]["value"] = metrics.get(monitored) if monitored else None
        if folds := self.cfg.data.get("folds") if data.splits else None:
            result["fold"] = {"number": self.cfg.data.fold, "of": folds}
        result["devices"] = self.trainer.world_size

        counts = latest_counts_of(self.module)
        if not test_scores and saver.enabled:
            counts = self._best().checkpoint.get("class_scores", {})
        reports = RunReports(data, data.splits.as_trained(data.classes), self.module, split, counts)
        reports.take(scored, self._recorder)
        result |= reports.result()
        result["speed"] = self._speed_figures()
        loader = LoaderFacts(
            result["loader"]["num_workers"],
            restarts_workers=not result["loader"]["persistent_workers"],
            cache_advice="Pass data.cache=auto." if self.cfg.data.get("cache") == "none" else None,
            prefix="loader.",
        )
        result["verdict"] = verdict(result["speed"], loader)
        save_finished(self.run_dir, result)

        note = limit_note(self.trainer, data, split)
        say_result(result, history.main(metrics), saver.why_no_best(metrics), note)
        curves = partial(plot_curves, [*map(history.main, history.epochs)], saver.best_epoch)
        write_reports(self.run_dir, {"curves.png": curves})
        if validated and folds:
            reports.write_held_out(validated, self.cfg.data.fold, self.run_dir)
        reports.write(result, history.main(metrics), self.run_dir)
        if data.summary.is_sample:
            say("SAMPLE", str(data.summary.sample_note))
        return result

    def say_stopped(self) -> None:
        """Print how to resume the run after Ctrl-C or SIGTERM."""
        if self._saver.enabled:
            command = own_command([f"resume={self.run_dir}"])
            say("stopped", f"saved at step {self.trainer.global_step:,}. To go on, run\n{command}")
        else:
            say("stopped", "nothing was saved, as trainer.enable_checkpointing=false")

    def _usable(self, callbacks: Iterable[Callback]) -> list[Callback]:
        # On a resume, the learning rate finder would run again and make Lightning forget the
        # checkpoint.
        usable = [
            c for c in callbacks if not (self.last_checkpoint and isinstance(c, LearningRateFinder))
        ]
        self._saver.make_room_for(usable)
        return usable

    def _follow_targets(self) -> None:
        """Monitor a metric that suits the data's targets, unless the command sets the metric."""
        cfg, callbacks = self.cfg, self.trainer.callbacks  # type: ignore[attr-defined]
        is_free = "monitor.metric" not in build.typed_keys(cfg)
        is_free &= "target_kind" in build.wanted_by(cfg, "module")
        if is_free and follow_targets(cfg, self.data.summary.targets):
            self._saver.watch(cfg.monitor.metric, cfg.monitor.mode)
            for old, new in zip(self._listed, self._usable(build.make_callbacks(cfg)), strict=True):
                callbacks[callbacks.index(old)] = new
            if is_first_rank():
                save_config(cfg, self.run_dir)

    def _use_features(self, probe: Probe) -> None:
        cfg, data = to_plain(self.cfg), self.data
        settings = cfg["model"], cfg["data"].get("augment", {}).get("val"), cfg.get("tta")
        with setting_up_together("computed their features"):
            probe.use_features(data, self.trainer.strategy.root_device, settings)
        self._result["loader"] = build.describe(data, self.run_dir)["loader"]
        say("probe", "the last layer trains on cached features, so nothing is augmented")

    def _best(self) -> StoredRun:
        return StoredRun(self._saver.best_model_path)

    def _resume_requirements(self) -> dict[str, Any]:
        """Return the settings that determine each step's samples, under names for messages."""
        data, trainer = self.data, self.trainer
        return {
            "classes": data.classes,
            "hold-out": self._provenance.samples["held_by"],
            "number of training samples": data.summary.counts["train"],
            "batch size": data.loaders.request.batch_size,
            "number of devices": trainer.world_size,
            # A user's loader may have no length. If it has a state, it checks that state itself.
            "number of batches an epoch": len(data.datamodule.train_dataloader())
            if data.splits
            else None,
            "limit on batches": trainer.limit_train_batches,
            "gradient accumulation": trainer.accumulate_grad_batches,
            "data": data.splits.fingerprint,
        }

    def _prepare_resume(self, last: StoredRun) -> None:
        data, trainer = self.data, self.trainer
        before = {"classes": last.classes, **last.run["resume_requirements"]}
        is_changed = has_changed(before.get("data"), self._requirements["data"])
        check_resume_requirements(before, self._requirements, self.run_dir)
        refuse_training_on_held_out(last.seen("resume"), data.splits, is_changed, self.run_dir)
        say("resume", f"from step {last.checkpoint['global_step']:,} of {last.path}")
        if not data.splits and last.is_mid_epoch and not last.has_loader_state:
            log.warning(
                "The loader stored no place in its epoch, so this epoch will repeat some samples "
                "and skip others. To resume exactly, a stream or a subclass of DataLoader needs "
                "`state_dict` and `load_state_dict` methods."
            )
        if trainer.is_global_zero:
            save_config(self.cfg, self.run_dir)
        spare = build.make_module(self.cfg, data, self._make_network())
        scorer = scoring_trainer(self._options, self.run_dir)
        recall_best(self._saver, last, spare, data, scorer, trainer.callbacks, self._recorder)  # type: ignore[attr-defined]
        data.datamodule.trainer = trainer

    def _make_network(self) -> nn.Module | None:
        # Some heads have a randomly initialised layer before the last layer. A fixed seed lets runs
        # with any seed share a linear probe's cached features.
        with seeded_globals(0) if isinstance(self._finetune, Probe) else nullcontext():
            return network_for(self.cfg, self.data, self._source)

    def _say_model(self, network: nn.Module | None) -> None:
        cfg, trainer, known = self.cfg, self.trainer, self.data.splits.preprocessing
        name = type(self.module).__name__
        for group, argument in (("model", "network"), ("optim", "optim")):
            typed = [key for key in build.typed_keys(cfg) if key.partition(".")[0] == group]
            if typed and argument not in build.wanted_by(cfg, "module"):
                log.warning(
                    f"{name} takes no `{argument}` from the run, so {min(typed)}= does not change "
                    "it. Its own settings are under `module`."
                )
        if network is not None:
            name = known.get("model") or cfg.model.get("name", type(network).__name__)
        is_lazy = nn.parameter.is_lazy
        weights = [weight for weight in self.module.parameters() if not is_lazy(weight)]
        total = sum(weight.numel() for weight in weights)
        trained = sum(weight.numel() for weight in weights if weight.requires_grad)
        device = trainer.strategy.root_device
        where = f"{trainer.world_size} x {device.type}" if trainer.world_size > 1 else device
        say("model", f"{name}: {total:,} parameters, on {where}, precision {trainer.precision}")
        rate = cfg.optim.get("lr") if "optim" in build.wanted_by(cfg, "module") else None
        at = "" if rate is None else f", at optim.lr={rate}"
        say("trains", f"{'all ' if trained == total else ''}{trained:,} parameters{at}")
        size, used = known.get("size"), known.get("image_size")
        if network is not None and size and used and size != used:
            say("", f"It was pretrained at data.image_size={size}, not {used}.")
        say_balance(self.data, self.module)

    def _speed_figures(self) -> dict[str, Any]:
        figures = self._speed.figures() | self._resources.figures()
        figures["total_s"] = time.monotonic() - self._started
        # A finished run that is resumed takes no steps, so it keeps its earlier figures.
        if not self._speed.steps_s:
            figures |= read_result(self.run_dir).get("speed", {})
        return figures


def _path_of(network: nn.Module | None, module: LightningModule) -> str | None:
    """Return the attribute path of `network` in the module, such as "network" or "net"."""
    return next((path for path, part in module.named_modules() if part is network), None)


def _needs_module(module: LightningModule, facts: dict[str, Any]) -> bool:
    """Return True if prediction needs the module, for its target scaling or a user's code."""
    if "value_mean" in facts and isinstance(module, ScalesValues):
        return True
    homes = {getattr(type(module), name).__module__ for name in ("predict_step", "forward")}
    package = current_project().package
    is_built_in = homes <= {f"{package}.module", f"{package}.regressor"}
    return is_overridden("predict_step", module) and not is_built_in
