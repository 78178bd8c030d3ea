"""Build the objects that the config describes. Below here, everything takes typed arguments."""

from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import LightningModule
from omegaconf import DictConfig

from stoker.console import log
from stoker.datamodules.base import DataModule
from stoker.errors import UserError
from stoker.loading.host import detect_host
from stoker.training.trainer import device_type


def build(cfg: DictConfig, key: str, **given: Any) -> Any:
    """Call the `_target_` under `key` with its settings and with the objects that are `given`."""
    try:
        # Hydra would turn a dataclass among its own arguments back into a dict.
        make = instantiate(cfg[key], _partial_=True, _convert_="all")
    except InstantiationException as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise UserError(f"The settings under `{key}` do not work. {error}") from error
    return make if cfg[key].get("_partial_") else make(**given)


def make_datamodule(cfg: DictConfig) -> DataModule:
    datamodule = build(
        cfg,
        "data",
        loader=build(cfg, "loader"),
        seed=cfg.seed,
        host=detect_host(device_type(cfg.trainer.accelerator)),
    )
    datamodule.setup()
    for warning in datamodule.settings.warnings:
        log.warning(warning)
    return datamodule


def make_module(cfg: DictConfig, datamodule: DataModule) -> LightningModule:
    num_classes = len(datamodule.classes)
    network = build(cfg, "model", num_classes=num_classes)
    return build(cfg, "module", network=network, optim=build(cfg, "optim"), num_classes=num_classes)
