"""Keep training steps identical after a resume, and metrics identical on any number of ranks."""

import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.parallel import DistributedDataParallel

from stoker.core.hashing import Purpose, seed_for
from stoker.core.patches import skip_next_buffer_broadcast
from stoker.loading.loader import DataLoader


class StepSeeds(Callback):
    """A callback that seeds the global random generators from the epoch, the step and the rank.

    Dropout is then reproducible, and checkpoints do not have to store any random state.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A DataLoader shuffles now. The first epoch was shuffled when the Trainer started.
        self._seed(pl_module, trainer.current_epoch, trainer.global_rank)
        # Lightning sets the epoch on only some samplers. A loader may also be new, or its last
        # epoch may have been cut short.
        for loader in CombinedLoader(trainer.train_dataloader).flattened:
            if isinstance(loader, DataLoader):
                loader.set_epoch(trainer.current_epoch)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int
    ) -> None:
        self._seed(pl_module, trainer.current_epoch, index, trainer.global_rank)

    def _seed(self, pl_module: LightningModule, *position: int) -> None:
        seed = int(seed_for(Purpose.STEP, self.seed, *position).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        # Seed only the devices in use. `torch.manual_seed` would visit every device type.
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type != "cpu":
            torch.get_device_module(pl_module.device).manual_seed(seed)


class SharedBuffers(Callback):
    """A callback that synchronises buffers, such as batch norm statistics, before validation.

    DDP does so at a rank's first validation batch, but a rank may have no validation batch.
    """

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        share_buffers(trainer, pl_module)


def share_buffers(trainer: Trainer, module: LightningModule) -> None:
    """Broadcast the buffers of rank 0 to every rank now, instead of at the next batch."""
    wrapped = trainer.strategy.model
    if isinstance(wrapped, DistributedDataParallel):
        for buffer in module.buffers():
            dist.broadcast(buffer, src=0)
        skip_next_buffer_broadcast(wrapped)


class FrozenWeights(Callback):
    """A callback that saves which weights are frozen, and restores that state on a resume.

    Lightning's `BaseFinetuning` freezes the backbone again on a resume, even if the backbone had
    already been unfrozen.
    """

    def __init__(self) -> None:
        self._frozen: set[str] | None = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["frozen"] = [
            n for n, weight in pl_module.named_parameters() if not weight.requires_grad
        ]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._frozen = set(checkpoint["frozen"]) if "frozen" in checkpoint else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._frozen is not None:
            for name, weight in pl_module.named_parameters():
                weight.requires_grad_(name not in self._frozen)
