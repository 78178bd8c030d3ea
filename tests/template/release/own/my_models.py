"""A user's network, subclass and callback, with the upgrade steps of the changelog applied."""

import signal
from pathlib import Path

import timm
from lightning.pytorch import Callback
from torch import nn

from stoker import targets_of
from stoker_project.module import Classifier


class Net(nn.Sequential):
    def __init__(self, input_shape, num_classes, hidden):
        super().__init__(
            nn.Linear(input_shape[0], hidden), nn.Tanh(), nn.Linear(hidden, num_classes)
        )


default_cfgs = timm.models.generate_default_cfgs({"thin_resnet": {}})


@timm.models.register_model
def thin_resnet(pretrained=False, **options):
    """A backbone that keeps the recipes' stored checkpoints small."""
    options = {key: value for key, value in options.items() if "pretrained" not in key}
    return timm.create_model("test_resnet", channels=(4, 4, 4, 4), stem_width=4, **options)


class Penalised(Classifier):
    def __init__(self, network, optim, num_classes, penalty):
        super().__init__(network, optim, num_classes)
        self.penalty = penalty

    def training_step(self, batch):
        size = self(batch).square().sum() / len(targets_of(batch))
        return super().training_step(batch) + self.penalty * size


class StopOnce(Callback):
    """Acts as Ctrl-C in the second epoch, if there is a file called `stop`."""

    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.current_epoch == 1 and Path("stop").exists():
            Path("stop").unlink()
            signal.raise_signal(signal.SIGINT)
