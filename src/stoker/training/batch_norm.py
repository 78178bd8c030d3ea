"""`trainer.sync_batchnorm`, without losing what a network has built into its batch norm layers."""

import sys

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.layer_sync import TorchSyncBatchNorm
from torch import nn

from stoker.errors import UserError
from stoker.private import batch_norm_base


class SyncBatchNorm(TorchSyncBatchNorm):
    """torch's converter would drop the activation that is inside timm's `BatchNormAct2d`."""

    def apply(self, model: nn.Module) -> nn.Module:
        converted: dict[nn.Module, nn.Module] = {}  # A layer may be used in several places.
        for path, layer in list(model.named_modules(remove_duplicate=False)):
            if isinstance(layer, batch_norm_base()) and not isinstance(layer, nn.SyncBatchNorm):
                model.set_submodule(path, converted.setdefault(layer, _synchronised(path, layer)))
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        """Outside training these layers are plain batch norm, with weights of the same names."""
        return model


def refuse_without_gpus(trainer: Trainer) -> None:
    """Shared batch norm needs GPUs."""
    if trainer.world_size > 1 and trainer.strategy.root_device.type == "cpu":
        raise UserError("torch shares batch norm only on GPUs. Set trainer.sync_batchnorm=false.")


def _synchronised(path: str, layer: nn.Module) -> nn.Module:
    forward, timm = type(layer).forward, sys.modules.get("timm.layers")
    if forward is batch_norm_base().forward:
        return nn.SyncBatchNorm.convert_sync_batchnorm(layer)
    if timm and forward is timm.BatchNormAct2d.forward:
        return timm.convert_sync_batchnorm(layer)
    raise UserError(
        f"trainer.sync_batchnorm=true would replace {path}, a {type(layer).__name__}, and lose its "
        "own `forward`. Derive it from torch.nn.SyncBatchNorm, or set trainer.sync_batchnorm=false."
    )
