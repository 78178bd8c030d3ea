"""The engine's data as a LightningDataModule."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden

from stoker.data.arrays import ArrayData
from stoker.data.base import Data
from stoker.data.dataset import DatasetData
from stoker.loading.batch import to_device
from stoker.loading.loader import Loader
from stoker.loading.plan import Plan, Shuffle
from stoker.loading.stages import stage
from stoker.training.batches import inputs_of, targets_of


class DataModule(Data, LightningDataModule):
    """Hands a Trainer the loaders of the `Data` class that it is combined with.

    Each rank gets its share, a resumed run starts at the right step, and every batch is moved and
    then finished by `prepare_batch`.
    """

    gives_pairs = False  # (inputs, labels) in place of a dict, for a module that unpacks its batch.

    @property
    def datamodule(self) -> "DataModule":
        return self

    def dataloader(self, split: str) -> Loader | list[Loader]:
        """This rank's loader of a split. Lightning takes an empty list to mean that it has none."""
        if split not in self.loaders:
            return []
        if not self.trainer:
            return self.loaders[split]
        loader = self.share(split, self.trainer.global_rank, self.trainer.world_size)
        limit = getattr(self.trainer, f"limit_{split}_batches")
        is_cut = limit < (len(loader) if isinstance(limit, int) else 1)
        if (
            is_cut
            and split != "train"
            and isinstance(loader.plan, Plan)
            and self.seen.began_with > 2
        ):
            # The first batches of a split may all be of one class.
            loader.plan = self.plans[split] = replace(loader.plan, sampler=Shuffle(), lengths=None)
        return loader

    def train_dataloader(self) -> Any:
        return self.dataloader("train")

    def val_dataloader(self) -> Any:
        return self.dataloader("val")

    def test_dataloader(self) -> Any:
        return self.dataloader("test")

    def predict_dataloader(self) -> Any:
        """The test split in its own order, so that predictions line up with the file."""
        test = self.dataloader("test")
        return test if isinstance(test, list) else replace(test, plan=test.plan.in_order())

    def training_position(self) -> tuple[int, int] | None:
        """From the batches that were trained on, never from those that were prefetched."""
        trainer = self.trainer
        if not trainer or trainer.state.fn != TrainerFn.FITTING or trainer.state.stopped:
            return None
        return trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.completed

    def takes_prepared(self, split: str) -> bool:
        """Only if the Trainer has the loader itself, and not something that is made from it."""
        if not (trainer := self.trainer) or trainer.state.stopped:
            return False
        in_use = getattr(
            trainer, "train_dataloader" if split == "train" else f"{split}_dataloaders"
        )
        return in_use is self.loaders[split] and not self.has_early_hook(trainer.lightning_module)

    def has_early_hook(self, module: LightningModule) -> bool:
        """Whether a hook of the user's is given each batch before `prepare_batch` is."""
        own = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        return is_overridden(own[0], module) or any(is_overridden(n, self, DataModule) for n in own)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        with stage("transfer"):
            return to_device(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        trainer = self.trainer
        with stage("prepare"):
            if not self.gives_features:
                batch = self.prepare_batch(batch, train=bool(trainer and trainer.training))
        if not trainer:
            return batch
        # Lightning has done this for `bf16-true` already, but while the images were bytes.
        batch = trainer.precision_plugin.convert_input(batch)
        if self.gives_pairs and isinstance(batch, Mapping):
            batch = inputs_of(batch), targets_of(batch)
        # Lightning calls this hook on the data module or on the module, and never on both.
        module = trainer.lightning_module
        return batch if module is None else module.on_after_batch_transfer(batch, dataloader_idx)

    def on_exception(self, exception: BaseException) -> None:
        self.close(exception)


class ArrayDataModule(ArrayData, DataModule):
    """`data=arrays`: samples and targets in `.npy`, `.npz` or `.pt` files."""


class CustomDataModule(DatasetData, DataModule):
    """`data=custom`: any map-style Dataset, on the engine's loader."""

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        moved = super().transfer_batch_to_device(batch, device, dataloader_idx)
        return move_data_to_device(moved, device)  # For dataclasses, and objects that have `to`.
