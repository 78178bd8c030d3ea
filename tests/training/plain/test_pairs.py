"""A module that unpacks its batch is given pairs, however it is written."""

import pytest
from lightning.pytorch import LightningModule

from stoker.training.batches import takes_pairs


def halves(pair):
    inputs, labels = pair
    return inputs, labels


class Commented(LightningModule):
    def training_step(self, batch):
        # With dicts this would be batch["image"].
        x, y = batch
        return x - y


class Renamed(LightningModule):
    def shared(self, stage, data):
        return halves(data)

    def training_step(self, sample, index):
        return self.shared("train", data=sample)


class Inherited(Renamed):
    def training_step(self, batch, index):
        return super().training_step(batch, index)


class Keyed(LightningModule):
    def training_step(self, batch):
        """It once began with
        x, y = batch
        """
        return self(batch)

    def forward(self, batch):
        return batch["image"]


class UnpacksSomethingElse(LightningModule):
    def training_step(self, batch):
        *_, last_batch = batch.values()
        x, y = last_batch
        return x - y


class Converts(Commented):
    def on_after_batch_transfer(self, batch, index):
        return batch["image"], batch["label"]


@pytest.mark.parametrize("module", [Commented, Renamed, Inherited])
def test_these_are_given_pairs(module):
    assert takes_pairs(module())


@pytest.mark.parametrize("module", [Keyed, UnpacksSomethingElse, Converts, LightningModule])
def test_these_are_given_dicts(module):
    assert not takes_pairs(module())
