"""Lightning code as people write it who have never heard of this project."""

from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split
from torchmetrics import Accuracy


def blobs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    return TensorDataset(torch.randn(count, 4, generator=generator) + 3 * labels[:, None], labels)


class BlobData(pl.LightningDataModule):
    """In the manner of lightning-hydra-template's MNIST."""

    def __init__(
        self,
        data_dir: str = "blobs",
        sizes: tuple[int, int] = (48, 16),
        held_out: int = 10,
        batch_size: int = 4,
        num_workers: int = 0,
        persistent_workers: bool = False,
        multiprocessing_context=None,
    ):
        super().__init__()
        self.save_hyperparameters(logger=False)

    @property
    def num_classes(self):
        return 2

    def prepare_data(self):
        Path(self.hparams.data_dir).mkdir(exist_ok=True)
        with open(Path(self.hparams.data_dir, "calls"), "a", encoding="ascii") as file:
            file.write("prepare ")
        torch.save(blobs(sum(self.hparams.sizes), 1).tensors, Path(self.hparams.data_dir, "all.pt"))

    def setup(self, stage):
        self.batch_size = self.hparams.batch_size // self.trainer.world_size
        with open(Path(self.hparams.data_dir, "calls"), "a", encoding="ascii") as file:
            file.write(f"{getattr(stage, 'value', stage)} ")
        if stage == "fit":
            whole = TensorDataset(*torch.load(Path(self.hparams.data_dir, "all.pt")))
            self.train_set, self.val_set = random_split(whole, self.hparams.sizes)
        if stage in ("test", "predict"):
            self.test_set = blobs(self.hparams.held_out, 2)

    def collate(self, samples):
        return torch.utils.data.default_collate(samples)

    def loader(self, dataset, shuffle=False):
        return DataLoader(
            dataset,
            self.batch_size,
            shuffle=shuffle,
            num_workers=self.hparams.num_workers,
            persistent_workers=self.hparams.persistent_workers,
            multiprocessing_context=self.hparams.multiprocessing_context,
            collate_fn=self.collate,
        )

    def train_dataloader(self):
        return self.loader(self.train_set, shuffle=True)

    def val_dataloader(self):
        return self.loader(self.val_set)

    def test_dataloader(self):
        return self.loader(self.test_set)


class Template(pl.LightningModule):
    """In the manner of lightning-hydra-template's module."""

    def __init__(self, net: nn.Module, optimizer, scheduler=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net
        self.val_acc, self.test_acc = Accuracy("binary"), Accuracy("binary")

    def forward(self, x):
        return self.net(x)

    def model_step(self, batch):
        x, y = batch
        logits = self(x)
        return functional.cross_entropy(logits, y), logits.argmax(1), y

    def training_step(self, batch, batch_idx):
        loss, _, _ = self.model_step(batch)
        self.log("train/loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss, guesses, labels = self.model_step(batch)
        self.val_acc(guesses, labels)
        self.log("val/loss", loss, sync_dist=True)
        self.log("val/acc", self.val_acc)

    def test_step(self, batch, batch_idx):
        self.test_acc(*self.model_step(batch)[1:])
        self.log("test/acc", self.test_acc)

    def predict_step(self, batch, batch_idx):
        x, _ = batch
        return {"guess": self(x).argmax(1), "margin": self(x).diff()[:, 0]}

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.parameters())
        if self.hparams.scheduler is None:
            return optimizer
        schedule = {"scheduler": self.hparams.scheduler(optimizer=optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class Tutorial(pl.LightningModule):
    """It builds its own network, logs only in training, and has no `predict_step`."""

    def __init__(self, features=4, num_classes=2, lr=0.05):
        super().__init__()
        self.lr = lr
        self.backbone, self.head = nn.Linear(features, 8), nn.Linear(8, num_classes)

    def forward(self, x):
        return self.head(self.backbone(x.view(x.size(0), -1)).relu())

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = functional.cross_entropy(self(x), y)
        self.log("train_loss", loss, on_epoch=True, on_step=False)
        return loss

    def on_train_epoch_end(self):
        self.log("late_loss", -float(self.current_epoch == 1))

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], self.lr)


class Wrapper(pl.LightningModule):
    """It takes the run's network and optimiser, and reads the engine's dicts."""

    def __init__(self, network, optim):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.optim = network, optim

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {"x": batch["input"], "y": batch["label"]}

    def training_step(self, batch):
        return functional.cross_entropy(self.net(batch["x"]), batch["y"])

    def validation_step(self, batch):
        self.log("val_loss", functional.cross_entropy(self.net(batch["x"]), batch["y"]))

    def predict_step(self, batch):
        return self.net(batch["x"]).sigmoid() + 5

    def configure_optimizers(self):
        return self.optim(self.net, self.trainer.estimated_stepping_batches)


class MaskData(pl.LightningDataModule):
    def __init__(self, batch_size, num_workers, seed, pictures=6, shuffle=True):
        super().__init__()
        self.options = {"batch_size": batch_size, "num_workers": num_workers}
        self.seed, self.pictures, self.shuffle = seed, pictures, shuffle

    def setup(self, stage):
        self.channels = self.trainer.lightning_module.channels

    def squares(self, count, offset):
        generator = torch.Generator().manual_seed(self.seed + offset)
        masks = torch.randint(3, (count, 8, 8), generator=generator)
        images = functional.one_hot(masks, self.channels).permute(0, 3, 1, 2).float()
        return [{"image": image, "mask": mask} for image, mask in zip(images, masks, strict=True)]

    def train_dataloader(self):
        return DataLoader(self.squares(32, 0), shuffle=self.shuffle, **self.options)

    def val_dataloader(self):
        return DataLoader(self.squares(8, 1), **self.options)

    def predict_dataloader(self):
        return DataLoader(self.squares(self.pictures, 2), **self.options)


class Segmenter(pl.LightningModule):
    channels = 3

    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Conv2d(self.channels, 3, 1)

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.net(batch["image"]), batch["mask"])

    def validation_step(self, batch, batch_idx):
        guess = self.predict_step(batch, batch_idx)
        both, either = ((guess == 1) & (batch["mask"] == 1)), ((guess == 1) | (batch["mask"] == 1))
        self.log("val/iou", both.sum() / either.sum(), sync_dist=True)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.net(batch["image"]).argmax(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Gan(pl.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.automatic_optimization, self.lr = False, lr
        self.generator, self.critic = nn.Linear(2, 4), nn.Linear(4, 1)

    def training_step(self, batch):
        real, _ = batch
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            self.toggle_optimizer(optimizer)
            fake = self.generator(torch.randn(len(real), 2, device=self.device))
            scores = self.critic(torch.cat([fake, real]))
            loss = functional.softplus(sign * (scores[: len(real)] - scores[len(real) :])).mean()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.log("critic_loss", loss, on_step=False, on_epoch=True, sync_dist=True)

    def predict_step(self, batch):
        return self.critic(batch[0])[:, 0]

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), self.lr) for part in self.children()]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(blobs(24, 3))


class StreamData(pl.LightningDataModule):
    """It has no length, and no validation."""

    def train_dataloader(self):
        return DataLoader(Stream(), 4)


class FastData(pl.LightningDataModule):
    """An ordinary data module whose author has read about the loader."""

    num_classes = 2

    def __init__(self, batch_size, seed):
        super().__init__()
        self.options = {"batch_size": batch_size, "seed": seed, "num_workers": 0}

    def train_dataloader(self):
        import stoker

        return stoker.loader(blobs(48, 1), shuffle=True, **self.options)


class Thaw(BaseFinetuning):
    """The first layers train from the second epoch on."""

    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.network[1])

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.network[1], optimizer)


class KeepsAnObject(pl.Callback):
    def state_dict(self):
        return {"folder": Path("here")}
