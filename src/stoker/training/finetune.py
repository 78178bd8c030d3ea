"""The `finetune=` options, which choose the parts of a network that train, and when they train."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Ge, Gt, Le, Lt
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from xxhash import xxh3_128_hexdigest

from stoker.cache.cache import Key
from stoker.cache.entries import Entry
from stoker.core.console import log, progress_bar, say
from stoker.core.errors import UserError
from stoker.core.host import Host
from stoker.core.patches import batch_norm_base, expect_unused_parameters
from stoker.images.array import Array, InRam
from stoker.images.field import Image
from stoker.loading.worker import fetch_here
from stoker.samples.batch import to_device
from stoker.samples.field import Workload
from stoker.samples.info import SampleInfo
from stoker.samples.samples import Samples
from stoker.text.field import Text
from stoker.training.adapters import WithFeatures
from stoker.training.batches import outputs_of
from stoker.training.datamodule import DataModule
from stoker.training.devices import full_precision
from stoker.training.plain_data import Data

# `Gradual` divides the backbone into this many stages, each with a different learning rate.
STAGES = 6

_INSTEAD = "Pass finetune=head, which trains the same part with no cache."
# These preprocessing entries describe the labels, so they do not affect the cached features.
_OF_LABELS = {"targets", "label_numbers", "label_columns", "tag_separator", "tags_are_marks"}
_OF_LABELS |= {"columns", "column_names"}


class Full(Callback):
    """The fine-tuning strategy that trains the whole network at one learning rate.

    It is the default, `finetune=full`, and the base class of the other strategies.

    Example:
        >>> stoker.run("data=image_folder", "data.root=pets", "model=timm", "finetune=full")
    """

    def prepare(self, network: nn.Module | None) -> None:
        """Choose the weights that train. The run calls this before it creates the optimiser.

        Args:
            network: The network of `model=`, or None if the module builds its own network.
        """


class Head(Full):
    """The fine-tuning strategy that trains only the head, which is the new layers at the end.

    The backbone keeps its weights and its batch norm statistics.

    Example:
        >>> stoker.run("data=image_folder", "data.root=pets", "model=timm", "finetune=head")
    """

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
        """Return the head's weights, as the network's library defines the head.

        These are the weights that were not pretrained. The fallback is the last layer.
        """
        if isinstance(network, WithFeatures):
            added = [*network.features.parameters(), *network.head.parameters()]
            return [*self.head_of(network.network), *added]
        for part in network.modules():
            if (
                isinstance(base := getattr(part, "base_model", part), nn.Module)
                and base is not part
            ):
                # A Hugging Face model keeps its pretrained layers in `base_model`.
                pretrained = set(base.parameters())
                return [weight for weight in part.parameters() if weight not in pretrained]
        # timm's `get_classifier` may return several layers.
        get_head: Any = getattr(network, "get_classifier", None)
        layers = get_head() if get_head else network.get_submodule(last_layer(network))
        return [*nn.ModuleList(layers if isinstance(layers, tuple) else [layers]).parameters()]

    def set_frozen(self, is_frozen: bool) -> None:
        """Freeze or unfreeze the backbone, including its batch norm statistics."""
        self.is_frozen = is_frozen
        for weight in self.backbone:
            weight.requires_grad_(not is_frozen)
        for name in self._norms:
            self.network.get_submodule(name).train(not is_frozen)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The module may have called `train()` since the last epoch started.
        self.set_frozen(self.is_frozen)


class Gradual(Head):
    """The fine-tuning strategy that trains the head alone at first, and then the whole network.

    The backbone's learning rate is `optim.lr` next to the head, and falls towards the first layers.
    The optimiser's parameter groups must be built with `by_rate`, as the built-in optimisers do.

    Args:
        head_share: The fraction of the run's steps in which only the head trains.
        head_rate: The head's learning rate, as a multiple of `optim.lr`.
        lowest_rate: The learning rate of the first layers, as a multiple of `optim.lr`.

    Example:
        >>> stoker.run("data=cifar", "model=timm", "finetune=gradual", "finetune.head_share=0.1")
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
        # Unfreeze until training starts, because the optimiser and DDP must see every weight.
        self.set_frozen(False)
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
                "This optimiser gives all layers one learning rate. To use the per-layer learning "
                "rates of finetune=gradual, build its parameter groups with "
                "stoker.training.by_rate."
            )

    def on_train_batch_start(self, trainer: Trainer, *arguments: Any) -> None:
        if self.is_frozen and trainer.global_step >= self._thaw_step:
            self.set_frozen(False)


def last_layer(network: nn.Module) -> str:
    """Return the name of the last linear or convolutional layer, or "" for the network itself."""
    kinds = nn.Linear | nn.Conv2d
    return ["", *(name for name, layer in network.named_modules() if isinstance(layer, kinds))][-1]


def start_at_shares(network: nn.Module, shares: list[float]) -> None:
    """Initialise the last layer's bias so that each tag is predicted at its training frequency.

    This is for multi-label classification. Without it, the first steps all push towards "no tag",
    which can destroy a pretrained network's features. Nothing changes unless the last layer has one
    bias for each tag.

    Args:
        network: The network, which is modified in place.
        shares: For each tag, the fraction of training samples that have the tag.

    Example:
        >>> start_at_shares(nn.Linear(512, 3), [0.5, 0.1, 0.01])
    """
    bias = getattr(network.get_submodule(last_layer(network)), "bias", None)
    if bias is not None and not nn.parameter.is_lazy(bias) and len(bias) == len(shares):
        bias.data.copy_(bias.new_tensor(shares).logit(eps=1e-4))


class Probe(Head):
    """A linear probe: the strategy that trains only the last layer, on cached features.

    The frozen network computes each sample's features once, without augmentation. The layer is
    updated as if the features were standardised, which takes far fewer steps. Its weights still
    apply to the raw features, so every checkpoint is an ordinary checkpoint.

    The network must end in an `nn.Linear`, and the data must be built-in images or texts.

    Example:
        >>> stoker.run("data=image_folder", "data.root=pets", "model=timm", "finetune=probe")
    """

    def head_of(self, network: nn.Module) -> list[nn.Parameter]:
        self.layer: Any = network.get_submodule(last_layer(network))
        if not isinstance(self.layer, nn.Linear):
            raise UserError(
                f"finetune=probe needs a network that ends in a dense layer. {_INSTEAD}"
            )
        return [*self.layer.parameters()]

    def use_features(self, data: Data, device: torch.device, settings: object) -> None:
        """Make the data module serve cached features, and make the network take them as input.

        Args:
            data: The data module, after its setup.
            device: The device on which to compute the features.
            settings: Everything that affects the features, apart from the weights and the samples.
                It becomes part of the cache key.
        """
        first = data.splits.first if data.splits.preprocessing else None
        is_built_in = first and isinstance(first.inputs, Image | Text) and first.labels is not None
        if not isinstance(data, DataModule) or not is_built_in:
            raise UserError(f"finetune=probe works on the built-in images and texts. {_INSTEAD}")
        if "features" in data.splits.preprocessing:
            raise UserError(f"finetune=probe takes no data.feature_columns. {_INSTEAD}")
        if data.splits.ids("train") is None:
            raise UserError(
                "finetune=probe cannot cache features for data=text_stream. Use data=text."
            )
        modes = {layer: layer.training for layer in self.network.modules()}
        features = _Features(self.network.to(device).eval(), self.layer, data, settings)
        scored = {split: each for split, each in data.splits.items() if data.can_score(split)}
        served: dict[str, Samples] = {}
        for origin in {id(each.origin): each.origin for each in scored.values()}.values():
            served |= features.of({s: each for s, each in scored.items() if each.origin is origin})
        data.serve_features(served)
        for layer, is_training in modes.items():
            layer.training = is_training

        count = len(served["train"])
        some = served["train"].fetcher()(np.arange(0, count, 1 + count // 20_000), 0)["input"]
        self._mean = some.mean(dim=0).to(device) * (self.layer.bias is not None)
        self._spread = float((some - self._mean.cpu()).square().mean().sqrt()) * features.gain or 1
        self.network.forward = partial(_last_layer_only, self.layer, features.gain)
        # Start from zero. Otherwise, directions that the samples do not constrain would stay
        # random.
        nn.init.zeros_(self.layer.weight)

    def on_before_optimizer_step(self, *arguments: Any) -> None:
        weight, bias = self.layer.weight, self.layer.bias
        self._before = weight.detach().clone()
        # Convert the gradient to the gradient for centred features.
        if bias is not None:
            weight.grad -= bias.grad[:, None] * self._mean

    @torch.no_grad()
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *others: Any
    ) -> None:
        # There is no optimiser step while gradients are being accumulated.
        if (before := vars(self).pop("_before", None)) is None:
            return
        step = (self.layer.weight - before) / self._spread
        self.layer.weight.copy_(before + step)
        if self.layer.bias is not None:
            self.layer.bias -= (step * self._mean).sum(dim=1)


class _CachedFeatures(Array):
    def workload(self, batch_size: int, host: Host) -> Workload:
        return replace(super().workload(batch_size, host), is_cheap=True)


class _Features:
    """An extractor that computes and caches the input of a network's last layer for each sample."""

    # The constant by which the network multiplies the output of its last layer.
    gain = 1.0

    def __init__(
        self, network: nn.Module, layer: nn.Linear, data: DataModule, settings: object
    ) -> None:
        self.network, self.layer, self.data, self.settings = network, layer, data, settings

    def of(self, splits: dict[str, Samples]) -> dict[str, Samples]:
        """Return the splits with features in place of their inputs.

        The splits must have the same origin. They share one cache entry, so a different validation
        split reuses the features.
        """
        first = next(iter(splits.values()))
        name, field = next(iter(first.for_training(False).fields.items()))
        indices = np.concatenate([each.index_of(np.arange(len(each))) for each in splits.values()])
        field.rows = np.concatenate(
            [each.inputs.source_rows(np.arange(len(each))) for each in splits.values()]
        )
        # Texts need the least padding when they are sorted by length.
        lengths = field.lengths()
        order = np.lexsort((indices,) if lengths is None else (indices, lengths))
        origin = SampleInfo(where=first.origin.where, digests=first.origin.digests[indices[order]])
        values = self._stored(Samples(origin, **{name: field.only(order)}))  # type: ignore[arg-type]

        # Map each sample's index to its row in `values`.
        places = np.empty(len(first.origin.digests), np.int64)
        places[indices[order]] = np.arange(len(order))
        inputs = _CachedFeatures(InRam(values))
        return {
            split: Samples(
                input=inputs.only(places[each.index_of(np.arange(len(each)))]),
                label=each.fields["label"],
            )
            for split, each in splits.items()
        }

    def _stored(self, samples: Samples) -> np.ndarray:
        data, width, where = self.data, self.layer.in_features, samples.origin.where
        # A cache key cannot detect changed code, so one sample is always computed and compared with
        # the cache.
        first = self._of_batch(fetch_here(samples.fetcher(), np.arange(1)), check=True)[0]

        def compute() -> Iterator[np.ndarray]:
            say("cache", f"computing the features of {len(samples):,} samples of {where}, once")
            with data.in_order(samples) as loader, progress_bar("features", len(samples)) as bar:
                for features in map(self._of_batch, loader):
                    yield from features
                    bar.update(len(features))

        def still_valid(entry: Entry) -> bool:
            return np.linalg.norm(entry[0] - first) <= 1e-3 * np.linalg.norm(first)

        known = {k: v for k, v in data.splits.preprocessing.items() if k not in _OF_LABELS}
        contents = samples.digest(), known, self.settings
        key, size = Key("features", (where, self._weights), contents), 4 * width * len(samples)
        entry = data.splits.cache.open(key, compute, size, still_valid=still_valid)
        return entry.values.reshape(len(samples), width)

    @cached_property
    def _weights(self) -> list[str]:
        of_last_layer = {id(weight) for weight in self.layer.parameters()}
        tensors = self.network.state_dict(keep_vars=True).values()
        return [
            xxh3_128_hexdigest(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
            for tensor in tensors
            if torch.is_tensor(tensor) and id(tensor) not in of_last_layer
        ]

    def _of_batch(self, batch: Any, check: bool = False) -> np.ndarray:
        device, views = self.layer.weight.device, list[torch.Tensor]()
        hook = self.layer.register_forward_pre_hook(lambda _, inputs: views.append(inputs[0]))
        with hook, torch.no_grad(), full_precision(device):
            batch = self.data.prepare_batch(to_device(batch, device), train=False)
            outputs = outputs_of(self.network, batch)
            # The layer is linear, so averaging its inputs equals averaging the outputs of `tta`.
            features = torch.stack(views).mean(dim=0)
            if check:
                self._note_gain(outputs, self.layer.forward(features))
        return features.float().cpu().numpy()

    def _note_gain(self, outputs: torch.Tensor, of_layer: torch.Tensor) -> None:
        fits = outputs.shape == of_layer.shape
        # Rounding the gain to a fraction removes numerical noise, so a resumed run gets the same
        # gain.
        if fits and of_layer.any():
            self.gain = float(
                Fraction(float(outputs.norm() / of_layer.norm())).limit_denominator(4096)
            )
        if not fits or not torch.allclose(outputs, self.gain * of_layer, 1e-3, 1e-4):
            raise UserError(
                "finetune=probe needs a network whose outputs are those of its last layer, and "
                f"this network pools or changes them afterwards. {_INSTEAD}"
            )


def _last_layer_only(layer: nn.Linear, gain: float, features: torch.Tensor) -> torch.Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return gain * layer(features)
