"""`finetune=`: which parts of a network train, when, and at what share of the rate."""

import math
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le, Lt
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from stoker.console import log
from stoker.errors import UserError
from stoker.private import batch_norm_base, expect_unused_parameters
from stoker.training.adapters import WithFeatures

STAGES = 6  # Of a backbone, each with a rate of its own.


class Full(Callback):
    """`finetune=full`: all of the network trains, at one rate."""

    def prepare(self, network: nn.Module | None) -> None:
        """Called before the optimiser is made. `network` is None if the module builds its own."""


class Head(Full):
    """`finetune=head`: only the new layers at the end train."""

    def prepare(self, network: nn.Module | None) -> None:
        if network is None:
            raise UserError(
                "finetune= works on the network of model=, and this module builds its own. Let "
                "its constructor take `network`, or pass finetune=full."
            )
        head = set(self.head_of(network))
        self.network = network
        self.backbone = [w for w in network.parameters() if w.requires_grad and w not in head]
        self._norms = [
            name
            for name, layer in network.named_modules()
            if isinstance(layer, batch_norm_base()) and head.isdisjoint(layer.parameters())
        ]
        self.set_frozen(True)

    def head_of(self, network: nn.Module) -> list[nn.Parameter]:
        """The weights that pretraining did not give, as far as the network's library says."""
        if isinstance(network, WithFeatures):
            added = [*network.features.parameters(), *network.head.parameters()]
            return [*self.head_of(network.network), *added]
        for part in network.modules():
            if (
                isinstance(base := getattr(part, "base_model", part), nn.Module)
                and base is not part
            ):
                pretrained = set(base.parameters())  # A transformers model.
                return [weight for weight in part.parameters() if weight not in pretrained]
        get_head: Any = getattr(network, "get_classifier", None)  # timm's may give several.
        layers = get_head() if get_head else network.get_submodule(last_layer(network))
        return [*nn.ModuleList(layers if isinstance(layers, tuple) else [layers]).parameters()]

    def set_frozen(self, is_frozen: bool) -> None:
        """A frozen part keeps its batch norm statistics too."""
        self.is_frozen = is_frozen
        for weight in self.backbone:
            weight.requires_grad_(not is_frozen)
        for name in self._norms:
            self.network.get_submodule(name).train(not is_frozen)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.set_frozen(self.is_frozen)  # A module may have called `train()` since.


class Gradual(Head):
    """`finetune=gradual`: the head alone for `head_share` of the steps, and then all of it.

    The head has `head_rate` times the rate. That of the other layers falls from the rate itself,
    next to the head, to `lowest_rate` times it.
    """

    def __init__(
        self,
        head_share: Annotated[float, Ge(0), Lt(1)] = 0.2,
        head_rate: Annotated[float, Gt(0)] = 10.0,
        lowest_rate: Annotated[float, Gt(0), Le(1)] = 0.1,
    ) -> None:
        self.head_share, self.head_rate, self.lowest_rate = head_share, head_rate, lowest_rate

    def prepare(self, network: nn.Module | None) -> None:
        super().prepare(network)
        self.set_frozen(False)  # The optimiser and DDP have to know every weight from the start.
        for weight in self.head_of(self.network):
            vars(weight)["rate_scale"] = self.head_rate
        for place, weight in enumerate(reversed(self.backbone)):
            stage = place * STAGES // len(self.backbone)
            vars(weight)["rate_scale"] = self.lowest_rate ** (stage / (STAGES - 1))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        expect_unused_parameters(trainer.strategy)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._thaw_step = math.ceil(self.head_share * trainer.estimated_stepping_batches)
        self.set_frozen(trainer.global_step < self._thaw_step)
        if len({g["lr"] for optimizer in trainer.optimizers for g in optimizer.param_groups}) == 1:
            log.warning(
                "This optimiser gives all layers one rate. For those of finetune=gradual, make "
                "its groups with stoker.training.optimizers.by_rate."
            )

    def on_train_batch_start(self, trainer: Trainer, *arguments: Any) -> None:
        if self.is_frozen and trainer.global_step >= self._thaw_step:
            self.set_frozen(False)


def last_layer(network: nn.Module) -> str:
    """The name of the last dense or convolutional layer, or that of the network itself."""
    kinds = nn.Linear | nn.Conv2d
    return ["", *(name for name, layer in network.named_modules() if isinstance(layer, kinds))][-1]


def start_at_shares(network: nn.Module, shares: list[float]) -> None:
    """Make a new last layer give each tag as often as it occurs.

    Otherwise the first steps all push towards "no tag", and can flatten a pretrained network.
    """
    bias = getattr(network.get_submodule(last_layer(network)), "bias", None)
    if bias is not None and not nn.parameter.is_lazy(bias) and len(bias) == len(shares):
        bias.data.copy_(bias.new_tensor(shares).logit(eps=1e-4))
