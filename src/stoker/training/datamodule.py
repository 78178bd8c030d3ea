"""The base of the data modules that serve `Samples` on the engine's loaders."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden

from stoker.data.context import Context
from stoker.data.loaders import Loaders
from stoker.data.splits import Splits
from stoker.data.summary import DataSummary, check, summarise
from stoker.errors import UserError
from stoker.fields.samples import Samples
from stoker.loading.batch import to_device
from stoker.loading.loader import Loader
from stoker.loading.plan import Plan, Shuffle
from stoker.loading.stages import stage
from stoker.training.batches import inputs_of, targets_of

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


class DataModule(LightningDataModule):
    """A subclass's `setup` reads its splits, and hands them to `serve`.

    Each rank then gets its share, a resumed run starts at the right step, and every batch is moved
    to the device and finished there by `prepare_batch`.
    """

    data_option: ClassVar[str] = "arrays"  # The `data=` that reads new input for such a model.
    is_set_up = False
    gives_pairs = False  # (inputs, labels) in place of a dict, for a module that unpacks its batch.
    gives_features = False  # A network's features in place of the samples, for a probe.

    splits: Splits  # A batch's `index` is a row of these.
    loaders: Loaders
    summary: DataSummary

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def setup(self, stage: str | None = None) -> None:
        """Read the data and `serve` it. Lightning calls this again for each stage."""
        raise NotImplementedError

    def serve(self, splits: Splits, sampler: Any, bucket: bool = False) -> None:
        """Check the splits for leaks, and make their loaders.

        `sampler` orders training. With `bucket`, samples of similar lengths share a batch.
        """
        if not splits:
            raise UserError(f"{splits.name} holds nothing that this model takes. Check the path.")
        self.splits, overlap = splits, check(splits)
        self._make_loaders(splits, sampler, bucket)
        self.summary, self.is_set_up = summarise(splits, overlap), True

    def serve_features(self, features: Mapping[str, Samples]) -> None:
        """From here on, a batch holds a network's features, and nothing is left to prepare."""
        self.close()
        self.gives_features = True
        self.context.loader = replace(self.loaders.request, backend=None)
        self._make_loaders(features, self.loaders.sampler, bucket=False)

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        """Finish a batch on its device. Under a Trainer, this is called after the transfer."""
        return self.loaders.prepare(batch, train)

    def close(self) -> None:
        """Stop the workers. Another loop would start new ones."""
        if self.is_set_up:
            self.loaders.close()

    @property
    def classes(self) -> list[str]:
        """The names of the classes, or of the tags. A label is a place in this list."""
        return self.summary.classes

    @property
    def datamodule(self) -> "DataModule":
        """What a Trainer is given, which for `PlainData` is another object."""
        return self

    def can_score(self, split: str) -> bool:
        """Whether there is such a split, with labels."""
        return split in self.splits and split not in self.splits.unlabelled

    def dataloader(self, split: str) -> Loader | list[Loader]:
        """This rank's loader of a split. Lightning takes an empty list to mean that it has none."""
        if split not in self.loaders:
            return []
        if not self.trainer:
            return self.loaders[split]
        loader = self.loaders.share(split, self.trainer.global_rank, self.trainer.world_size)
        limit = getattr(self.trainer, f"limit_{split}_batches")
        is_cut = split != "train" and limit < (len(loader) if isinstance(limit, int) else 1)
        if is_cut and isinstance(loader.plan, Plan) and self.context.seen.has_todays_rules:
            # The first batches of a split may all be of one class.
            shuffled = replace(loader.plan, sampler=Shuffle(), lengths=None)
            loader.plan = self.loaders.plans[split] = shuffled
        return loader

    def has_early_hook(self, module: LightningModule) -> bool:
        """Whether a hook of the user's is given each batch before `prepare_batch` is."""
        of_data = (is_overridden(hook, self, DataModule) for hook in _TRANSFER_HOOKS)
        return is_overridden("on_before_batch_transfer", module) or any(of_data)

    # Lightning's hooks.

    def train_dataloader(self) -> Loader | list[Loader]:
        return self.dataloader("train")

    def val_dataloader(self) -> Loader | list[Loader]:
        return self.dataloader("val")

    def test_dataloader(self) -> Loader | list[Loader]:
        return self.dataloader("test")

    def predict_dataloader(self) -> Loader | list[Loader]:
        """The test split in its own order, so that predictions line up with the file."""
        test = self.dataloader("test")
        return test if isinstance(test, list) else replace(test, plan=test.plan.in_order())

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        tally = None if self.gives_features else self.splits.tally
        if tally and self.trainer and self.trainer.training:
            tally.count(batch)  # Now, as on a GPU it would cost a wait.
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
        if self.is_set_up:
            self.loaders.close(exception)

    def _make_loaders(self, samples: Mapping[str, Samples], sampler: Any, bucket: bool) -> None:
        # A `prepare_batch` of a subclass's own is promised bytes, so no worker does its work.
        may_prepare = type(self).prepare_batch is DataModule.prepare_batch
        cache, on_error = self.splits.cache, self.splits.on_sample_error
        self.loaders = Loaders(samples, self.context, sampler, bucket, cache, on_error, may_prepare)
        self.loaders.position, self.loaders.takes_prepared = self._position, self._takes_prepared

    def _position(self) -> tuple[int, int] | None:
        """The epoch and step to start at: after what was trained on, whatever was prefetched."""
        trainer = self.trainer
        if not trainer or trainer.state.fn != TrainerFn.FITTING or trainer.state.stopped:
            return None
        return trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.completed

    def _takes_prepared(self, split: str) -> bool:
        """Only if the Trainer has the loader itself, and not something that is made from it."""
        if not (trainer := self.trainer) or trainer.state.stopped:
            return False
        attribute = "train_dataloader" if split == "train" else f"{split}_dataloaders"
        has_loader = getattr(trainer, attribute) is self.loaders[split]
        return has_loader and not self.has_early_hook(trainer.lightning_module)
