"""Build the objects that the config describes.

The code below this layer takes typed arguments, not a config.
"""

import copy
import inspect
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import (
    Callback,
    LightningDataModule,
    LightningModule,
    Trainer,
    seed_everything,
)
from omegaconf import DictConfig, OmegaConf
from torch import nn

from stoker.core.annotations import class_made_by
from stoker.core.console import log
from stoker.core.errors import UserError
from stoker.core.host import detect_host, usable_cores
from stoker.core.install import install_command
from stoker.images.device import ModelInputs, suits_channels_last
from stoker.loading.context import Context
from stoker.loading.worker import seeded_globals
from stoker.runs.config.check import locate
from stoker.runs.config.overrides import escaped, from_plain, key_of, to_plain
from stoker.runs.diagnosis.trials import TrialRunner
from stoker.samples.hold_out import SplitHistory
from stoker.training.adapters import WithFeatures, add_mirrored_view, set_channels
from stoker.training.batches import takes_pairs
from stoker.training.datamodule import DataModule
from stoker.training.devices import device_type, first_device
from stoker.training.finetune import Full
from stoker.training.optimizers import TorchOptim
from stoker.training.plain_data import Data, PlainData
from stoker.training.protocols import (
    kind_learnt_by,
)
from stoker.training.trainer import one_device_trainer

# The constructor arguments of a network or a module that only the data can supply.
FACTS = {"num_classes", "class_counts", "input_shape", "num_outputs", "tokenizer"}
FACTS |= {"target_kind", "tag_shares", "value_mean", "value_std", "num_features", "in_channels"}
WORKER_KEYS = {"num_workers", "prefetch_factor", "pin_memory", "persistent_workers"}


def build(cfg: DictConfig, key: str, offered: dict[str, Any] | None = None, **given: Any) -> Any:
    """Call the `_target_` under `key` with its settings and with the `given` arguments.

    An entry of `offered` is passed only if the target has a parameter of that name, and the config
    does not set that parameter.
    """
    node, make = OmegaConf.select(cfg, key), _partial(cfg, key)
    if node.get("_partial_"):
        return make
    wanted = wanted_by(cfg, key)
    given |= {name: value for name, value in (offered or {}).items() if name in wanted}
    try:
        inspect.signature(make).bind(**given)
    except (TypeError, ValueError) as error:
        advice = f"Set that under `{key}`, or choose a {key} that suits this data."
        if "num_classes" in str(error):
            advice = (
                "This data has no classes. For regression, pass module=regressor. For your own "
                "Dataset, set data.classes. For your own data module, add a `num_classes` "
                "attribute."
            )
        cause = error.__cause__ or error
        raise UserError(f"{node._target_} cannot be built: {cause}. {advice}") from error
    try:
        return make(**given)
    except ModuleNotFoundError as error:
        # For example, an experiment tracker's client may not be installed.
        extras = [n for n in ("mlflow", "tensorboard", "wandb") if n in node._target_.lower()]
        fix = f"Install it with: {install_command(extras[0])}" if extras else error
        raise UserError(f"The chosen {key} needs a package that is missing. {fix}") from error


def target_of(cfg: DictConfig, key: str) -> Any:
    """Return the class or function that the `_target_` under `key` names."""
    node = OmegaConf.select(cfg, key)
    if not isinstance(node, DictConfig) or "_target_" not in node:
        raise UserError(f"`{key}` has no _target_. Name the class or function that makes it.")
    return locate(key, str(node._target_))


def wanted_by(cfg: DictConfig, key: str) -> set[str]:
    """Return the parameters of the `_target_` under `key` that the config does not set."""
    target = target_of(cfg, key)
    names, open_ended = _parameters(target)
    if isinstance(target, type) and issubclass(target, LightningModule | LightningDataModule):
        bases = (base for base in target.__mro__[1:] if "__init__" in vars(base))
        takes_any = open_ended and {"network", "optim"} <= names
        while open_ended and (base := next(bases)) not in (LightningModule, LightningDataModule):
            # `**kwargs` are passed on to the base class, so its parameters count too.
            inherited, open_ended = _parameters(base)
            names |= inherited
        open_ended = takes_any
    if open_ended:
        names |= {"num_classes", "network", "optim"} if key == "module" else {"num_classes"}
    return names - set(OmegaConf.select(cfg, key))


def typed_keys(cfg: DictConfig) -> set[str]:
    """Return the config keys and groups that the command overrides."""
    return {key_of(override) for override in cfg.get("overrides", ())}


def trainer_options(cfg: DictConfig) -> dict[str, Any]:
    """Return the arguments for `lightning.Trainer` from the config."""
    return _instantiate("trainer", cfg.trainer)


def is_plain_data(cfg: DictConfig) -> bool:
    """Return True if `data` is an ordinary LightningDataModule, not a `stoker.DataModule`."""
    target = target_of(cfg, "data")
    if made := class_made_by(target):
        return not issubclass(made, DataModule)
    names, open_ended = _parameters(target)
    return not open_ended and "context" not in names


def takes_workers(cfg: DictConfig) -> bool:
    """Return True if `loader.num_workers` reaches the data module's loaders."""
    return not is_plain_data(cfg) or "num_workers" in wanted_by(cfg, "data")


def module_before_data(cfg: DictConfig) -> LightningModule | None:
    """Build the module early, because an ordinary LightningDataModule's `setup` may use it.

    Returns None for a `stoker.DataModule`, and for a module that cannot be built without the data.
    """
    return make_module(cfg) if is_plain_data(cfg) and not needs_data(cfg) else None


def make_datamodule(
    cfg: DictConfig,
    inputs: Any = None,
    trainer: Trainer | None = None,
    stage: str = "fit",
    seen: SplitHistory | None = None,
) -> Data:
    """Build the data module and set it up.

    Args:
        cfg: The run's config.
        inputs: A checkpoint's input settings. They replace those of the config, which may need
            a download.
        trainer: The Trainer that an ordinary LightningDataModule sees in its `setup`.
        stage: The stage that an ordinary LightningDataModule is set up for.
        seen: The samples that a checkpoint's run trained on and held out.
    """
    data: Data
    if is_plain_data(cfg):
        if trainer is None:
            trainer = one_device_trainer(trainer_options(cfg))
            if module := module_before_data(cfg):
                trainer.strategy.connect(module)
        _warn_of_unused_loader_keys(cfg)
        make = partial(_plain_datamodule, cfg)
        data = PlainData(make, make_context(cfg), trainer, stage)
    else:
        data = build_data(cfg, make_context(cfg, seen), inputs)
    for warning in data.loaders.settings.warnings:
        log.warning(warning)
    return data


def build_data(cfg: DictConfig, context: Context, inputs: Any = None) -> DataModule:
    """Build a `stoker.DataModule` and set it up."""
    given: dict[str, Any] = {"context": context}
    if "inputs" in cfg.data and (inputs := _suited_to_module(cfg, inputs)) is not None:
        cfg, given["inputs"] = copy.deepcopy(cfg), inputs
        cfg.data.inputs = None
    # A user's Dataset may use random numbers in its constructor.
    with seeded_globals(cfg.seed):
        data = build(cfg, "data", **given)
    data.setup()
    return data


def make_context(cfg: DictConfig, seen: SplitHistory | None = None) -> Context:
    """Collect what a data module needs from the run: loader settings, seed, host and history."""
    # torch counts the machine's cores, which in a container can be far more than its quota.
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    host = detect_host(device_type(cfg.trainer.accelerator))
    return Context(build(cfg, "loader"), cfg.seed, host, seen or SplitHistory())


def needs_data(cfg: DictConfig) -> bool:
    """Return True if the module can be built only after the data is set up."""
    return bool(wanted_by(cfg, "module") & {"network", *FACTS})


def make_network(cfg: DictConfig, data: Data | None) -> nn.Module | None:
    """Build the network under `model`, or return None if the module takes no `network`."""
    if "network" not in wanted_by(cfg, "module"):
        return None
    return build_network(cfg, data.splits.model_facts() if data else {})


def build_network(cfg: DictConfig, facts: dict[str, Any]) -> nn.Module:
    """Build the network under `model`.

    The network is adapted to the data's input channels and feature columns, unless it has
    parameters for them.
    """
    wanted, made = wanted_by(cfg, "model"), class_made_by(target_of(cfg, "model"))
    names = _parameters(made.forward)[0] if made and issubclass(made, nn.Module) else set()
    adds_features = "num_features" in facts and not {"num_features", "features"} & (wanted | names)
    widths = dict.fromkeys(("num_classes", "num_outputs"), WithFeatures.WIDTH)
    network = build(cfg, "model", facts | widths if adds_features else facts)
    if facts.get("in_channels", 3) != 3 and "in_channels" not in wanted | {*cfg.model}:
        set_channels(network, facts["in_channels"])
    if adds_features:
        return WithFeatures(network, facts["num_features"], facts["num_classes"])
    return network


def make_module(
    cfg: DictConfig,
    data: Data | None = None,
    network: nn.Module | None = None,
    finetune: Full | None = None,
) -> LightningModule:
    """Build the module, and apply the `finetune`, `tta` and `compile` settings.

    The module receives the network, the optimiser and each fact about the data, such as
    `num_classes`, only if its constructor has a parameter of that name.
    """
    wanted = wanted_by(cfg, "module")
    network = make_network(cfg, data) if network is None else network
    offered = {"network": network, **(data.splits.model_facts() if data else {})}
    if "optim" in wanted:
        offered["optim"] = make_optim(cfg)
    module = build_module(cfg, offered)
    if data:
        _check_kind(module, data)
    (finetune or make_finetune(cfg)).prepare(network)
    if cfg.get("tta"):
        add_mirrored_view(network, offered)
    if not suits_channels_last(device_type(cfg.trainer.accelerator)):
        module.to(memory_format=torch.contiguous_format)
    if cfg.get("compile"):
        for part in module.children() if network is None else [network]:
            if any(True for _ in part.parameters()):
                # Compiling in place keeps the names of the weights.
                part.compile()
    if data:
        data.gives_pairs = takes_pairs(module)
    return module


def build_module(cfg: DictConfig, offered: dict[str, Any]) -> LightningModule:
    """Instantiate the LightningModule under `module`, without the other steps of `make_module`."""
    module = build(_with_sized_metrics(cfg, offered), "module", offered)
    if not isinstance(module, LightningModule):
        raise UserError("module._target_ must make a lightning.pytorch.LightningModule.")
    return module


def make_finetune(cfg: DictConfig) -> Full:
    """Build the fine-tuning strategy that `finetune=` selects."""
    return build(cfg, "finetune") if cfg.get("finetune") else Full()


def settle_targets(cfg: DictConfig) -> None:
    """Change `data.targets` from `auto` to `values` if the module does only regression."""
    learns = getattr(target_of(cfg, "module"), "target_kind", None)
    if learns == "values" and cfg.data.get("targets") == "auto" and not is_plain_data(cfg):
        cfg.data.targets = learns


def make_optim(cfg: DictConfig) -> Any:
    """Build the optimiser factory under `optim`.

    The factory takes a network and a number of steps. It returns what `configure_optimizers` should
    return.
    """
    target = target_of(cfg, "optim")
    if not (isinstance(target, type) and issubclass(target, torch.optim.Optimizer)):
        return build(cfg, "optim")
    optimizer = to_plain(cfg.optim)
    scheduler = optimizer.pop("scheduler", None)
    interval = scheduler and scheduler.pop("interval", None)
    parts = from_plain({"optim": optimizer, "scheduler": scheduler})
    schedule = _partial(parts, "scheduler") if scheduler else None
    return TorchOptim(
        _partial(parts, "optim"), schedule, interval, cfg.monitor.metric, cfg.monitor.mode
    )


def make_callbacks(cfg: DictConfig) -> list[Callback]:
    """Build the callbacks under `callbacks`, skipping any that is set to null."""
    listed = cfg.get("callbacks") or {}
    made = {name: build(cfg, f"callbacks.{name}") for name in listed if listed[name] is not None}
    for name, callback in made.items():
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks.{name}._target_ must make a lightning.pytorch.Callback.")
    return list(made.values())


def describe(data: Data, run_dir: Path) -> dict[str, Any]:
    """Return the entries of `result.json` that are common to all tasks that load data."""
    request, settings = data.loaders.request, asdict(data.loaders.settings)
    return {
        "run_dir": str(run_dir),
        "data": asdict(data.summary),
        "loader": {"batch_size": request.batch_size, "drop_last": request.drop_last, **settings},
    }


def make_trial_runner(cfg: DictConfig, data: Data) -> TrialRunner:
    """Build a `TrialRunner`, for the tasks that time or check a module on its data."""
    seed_everything(cfg.seed, verbose=False)
    if (device := first_device(cfg.trainer.accelerator, cfg.trainer.devices)).type == "cuda":
        # The loader also runs outside any Trainer, so the current device is set here.
        torch.cuda.set_device(device)
    return TrialRunner(make_module(cfg, data), data, trainer_options(cfg))


def _check_kind(module: LightningModule, data: Data) -> None:
    learns, has = kind_learnt_by(module), data.summary.targets or (data.classes and "classes")
    if learns and has and learns != has:
        raise UserError(
            f"{type(module).__name__} learns {learns}, and this data has {has}. Pass "
            f"data.targets={learns} if that is what the labels are. Otherwise use "
            "module=classifier. A subclass of it must pass `**kwargs` to its base class."
        )


def _with_sized_metrics(cfg: DictConfig, facts: dict[str, Any]) -> DictConfig:
    """Fill in `task` and the number of classes or outputs for each of `module.metrics`.

    A metric receives only the arguments that it accepts and that the config does not set.
    """
    metrics = cfg.module.get("metrics")
    if not isinstance(metrics, DictConfig) or not metrics:
        return cfg
    size = facts.get("num_classes") or facts.get("num_outputs")
    kind = facts.get("target_kind", "classes" if "num_classes" in facts else "values")
    known = {
        "classes": {"task": "multiclass", "num_classes": size},
        "tags": {"task": "multilabel", "num_labels": size},
        "values": {"num_outputs": size},
    }[kind]
    module = to_plain(cfg.module)
    for name, node in module["metrics"].items():
        if not isinstance(node, dict) or not size:
            continue
        target = target_of(cfg, f"module.metrics.{name}")
        names = _parameters(target)[0]
        if "task" in names and (kind == "values" or (kind == "tags" and "num_labels" not in names)):
            raise UserError(f"module.metrics.{name} cannot score {kind}. Choose another metric.")
        module["metrics"][name] = {k: v for k, v in known.items() if k in names} | node
    return from_plain({"module": module})


def _partial(cfg: DictConfig, key: str) -> partial[Any]:
    """Return the `_target_` under `key` as a partial function, with its settings bound.

    Further arguments go to this function, because Hydra would convert a dataclass argument to a
    dict.
    """
    target_of(cfg, key)
    try:
        return _instantiate(key, OmegaConf.select(cfg, key), _partial_=True)
    except InstantiationException as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise UserError(f"The settings under `{key}` do not work. {error}") from error


def _instantiate(key: str, node: DictConfig, **options: Any) -> Any:
    """Instantiate a config node.

    Hydra resolves each value twice, so text that contains `${` is escaped once more.
    """
    return instantiate(from_plain({key: escaped(to_plain(node))})[key], _convert_="all", **options)


def _parameters(target: Any) -> tuple[set[str], bool]:
    """Return the names of the target's parameters, and whether it takes `**kwargs`."""
    kinds = {
        name: parameter.kind for name, parameter in inspect.signature(target).parameters.items()
    }
    return set(kinds), inspect.Parameter.VAR_KEYWORD in kinds.values()


def _plain_datamodule(cfg: DictConfig, arguments: dict[str, Any]) -> LightningDataModule:
    datamodule = build(cfg, "data", arguments | {"seed": cfg.seed})
    if not isinstance(datamodule, LightningDataModule):
        raise UserError(
            "data._target_ must make a lightning.pytorch.LightningDataModule. For a Dataset, pass "
            f"data=custom data.train._target_={cfg.data._target_}."
        )
    return datamodule


def _warn_of_unused_loader_keys(cfg: DictConfig) -> None:
    wanted, typed = wanted_by(cfg, "data"), typed_keys(cfg)
    keys = sorted({"batch_size", "drop_last", "timeout", "worker_init_fn", *WORKER_KEYS} - wanted)
    unused = [f"loader.{key}" for key in keys if f"loader.{key}" in typed]
    if "loader" in typed and "num_workers" not in wanted:
        unused.append("loader=")
    if "loader.start_method" in typed and "multiprocessing_context" not in wanted:
        unused.append("loader.start_method")
    if unused:
        log.warning(
            f"{cfg.data._target_} does not get {', '.join(unused)}. A loader setting is passed "
            "only if the constructor has a parameter with DataLoader's name for that setting, and "
            "the data module's YAML file does not set that parameter."
        )
    if not cfg.sampler._target_.endswith(".Shuffle"):
        log.warning(f"{cfg.data._target_} orders its own samples, so sampler= has no effect.")


def _suited_to_module(cfg: DictConfig, inputs: Any) -> Any:
    """Turn off channels-last images for a module that builds its network itself.

    The default `model` asks for channels-last images, on which `x.view(n, -1)` would fail. The
    inputs are left unchanged if the command overrides `inputs`.
    """
    is_typed = any(key.startswith("inputs") for key in typed_keys(cfg))
    if is_typed or "network" in wanted_by(cfg, "module") or not cfg.data.inputs:
        return inputs
    inputs = build(cfg, "data.inputs") if inputs is None else inputs
    return replace(inputs, channels_last=False) if isinstance(inputs, ModelInputs) else inputs
