"""Build the objects that the config describes. Below here, everything takes typed arguments."""

import copy
import inspect
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback, LightningModule, seed_everything
from omegaconf import DictConfig, OmegaConf

from stoker.config.plain import escaped, from_plain, to_plain
from stoker.console import log
from stoker.datamodules.base import DataModule
from stoker.diagnosis.rig import Rig
from stoker.errors import UserError
from stoker.images.device import suits_channels_last
from stoker.loading.host import detect_host, usable_cores
from stoker.loading.worker import seeded_globals
from stoker.training.devices import device_type, first_device


def build(cfg: DictConfig, key: str, offered: dict[str, Any] | None = None, **given: Any) -> Any:
    """Call the `_target_` under `key` with its settings and with the objects that are `given`.

    Of those that are `offered`, it gets the ones that it names and that have no setting.
    """
    node = OmegaConf.select(cfg, key)
    if not isinstance(node, DictConfig) or "_target_" not in node:
        raise UserError(f"`{key}` has no _target_. Name the class or function that makes it.")
    try:
        # Hydra would turn a dataclass among its own arguments back into a dict.
        make = _instantiate(key, node, _partial_=True)
    except InstantiationException as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise UserError(f"The settings under `{key}` do not work. {error}") from error
    if node.get("_partial_"):
        return make
    parameters = inspect.signature(make).parameters
    named = {name for name in parameters if name not in make.keywords}
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        named |= {"num_classes"} - make.keywords.keys()
    given |= {name: value for name, value in (offered or {}).items() if name in named}
    try:
        inspect.signature(make).bind(**given)
    except TypeError as error:
        advice = f"Set that under `{key}`, or choose a {key} that suits this data."
        if "num_classes" in str(error):
            advice = (
                "This data has no classes. For numbers, pass module=regressor. "
                "If it is your own Dataset, and has classes, set data.classes."
            )
        raise UserError(f"{node._target_} cannot be built: {error}. {advice}") from error
    try:
        return make(**given)
    except ModuleNotFoundError as error:  # Such as a tracker's client.
        extras = [n for n in ("mlflow", "tensorboard", "wandb") if n in node._target_.lower()]
        fix = f'Run: python -m pip install -e ".[{extras[0]}]"' if extras else error
        raise UserError(f"The chosen {key} needs a package that is missing. {fix}") from error


def _instantiate(key: str, node: DictConfig, **options: Any) -> Any:
    """Hydra resolves each value twice, so text that holds `${` is escaped once more for it."""
    return instantiate(from_plain({key: escaped(to_plain(node))})[key], _convert_="all", **options)


def trainer_options(cfg: DictConfig) -> dict[str, Any]:
    return _instantiate("trainer", cfg.trainer)


def make_datamodule(cfg: DictConfig, inputs: Any = None) -> DataModule:
    """`inputs` from a checkpoint take the place of the config's, which may need a download."""
    given = {}
    if inputs is not None and "inputs" in cfg.data:
        cfg, given = copy.deepcopy(cfg), {"inputs": inputs}
        cfg.data.inputs = None
    # torch counts the machine's cores, which in a container can be far more than its quota.
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    loader, host = build(cfg, "loader"), detect_host(device_type(cfg.trainer.accelerator))
    with seeded_globals(cfg.seed):  # A user's Dataset may draw random numbers as it is built.
        datamodule = build(cfg, "data", loader=loader, seed=cfg.seed, host=host, **given)
    datamodule.setup()
    for warning in datamodule.settings.warnings:
        log.warning(warning)
    return datamodule


def make_module(cfg: DictConfig, datamodule: DataModule, network: Any = None) -> LightningModule:
    facts = datamodule.model_facts()
    network = build(cfg, "model", facts) if network is None else network
    if not suits_channels_last(datamodule.host.accelerator):
        network.to(memory_format=torch.contiguous_format)
    if cfg.get("compile"):
        network.compile()  # In place, so the weights keep their names.
    return build(cfg, "module", facts, network=network, optim=build(cfg, "optim"))


def make_callbacks(cfg: DictConfig) -> list[Callback]:
    """Those under `callbacks`. One that is set to null is left out."""
    listed = cfg.get("callbacks") or {}
    made = {name: build(cfg, f"callbacks.{name}") for name in listed if listed[name] is not None}
    for name, callback in made.items():
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks.{name}._target_ must make a lightning.pytorch.Callback.")
    return list(made.values())


def describe(datamodule: DataModule, run_dir: Path) -> dict[str, Any]:
    """The parts of `result.json` that every task with data has."""
    request, settings = datamodule.request, asdict(datamodule.settings)
    return {
        "run_dir": str(run_dir),
        "data": asdict(datamodule.summary) | {"version": datamodule.version()},
        "loader": {"batch_size": request.batch_size, "drop_last": request.drop_last, **settings},
    }


def make_rig(cfg: DictConfig, datamodule: DataModule) -> Rig:
    seed_everything(cfg.seed, verbose=False)
    if (device := first_device(cfg.trainer.accelerator, cfg.trainer.devices)).type == "cuda":
        torch.cuda.set_device(device)  # The loader also runs outside any Trainer.
    return Rig(make_module(cfg, datamodule), datamodule, trainer_options(cfg))
