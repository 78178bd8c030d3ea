"""`finetune=probe`: compute a frozen network's features once, and train its last layer on those."""

from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from xxhash import xxh3_128_hexdigest

from stoker.console import progress_bar, say
from stoker.errors import UserError
from stoker.fields.array import Array
from stoker.fields.fetcher import SampleFetcher
from stoker.fields.labels import Labels
from stoker.loading.batch import to_device
from stoker.loading.cache import Entry, entry_name
from stoker.loading.worker import fetch_here
from stoker.training.batches import outputs_of
from stoker.training.finetune import Head, last_layer
from stoker.training.precision import full_precision

_INSTEAD = "Pass finetune=head, which trains the same part with no cache."


class Probe(Head):
    """The layer learns as if its features were standardised, which takes far fewer steps.

    Its weights stay those for the features as they are, so every checkpoint is an ordinary one.
    """

    def head_of(self, network: nn.Module) -> list[nn.Parameter]:
        self.layer: Any = network.get_submodule(last_layer(network))
        if not isinstance(self.layer, nn.Linear):
            raise UserError(
                f"finetune=probe needs a network that ends in a dense layer. {_INSTEAD}"
            )
        return [*self.layer.parameters()]

    def use_features(self, data: Any, device: torch.device, settings: object) -> None:
        """Make the data give features, and the network take them.

        `settings` are all that changes the features, apart from the weights and the samples.
        """
        if not hasattr(data, "declared_split"):
            raise UserError(f"finetune=probe works on the built-in images and texts. {_INSTEAD}")
        modes = {layer: layer.training for layer in self.network.modules()}
        features = _Features(self.network.to(device).eval(), self.layer, data, settings)
        splits = {s: own for s, own in data.selections.items() if data.can_score(s)}
        stored = {
            source: features.of(source) for source in {own.source: 0 for own in splits.values()}
        }
        fetchers = {}
        for split, (source, rows, labels) in splits.items():
            values, order = stored[source]
            places = np.empty(order.max() + 1, np.int64)
            places[order] = np.arange(len(order))
            array: Any = SimpleNamespace(values=values)
            inputs = Array(array).only(places[rows])
            fetchers[split] = SampleFetcher(
                {"input": inputs, "label": Labels(labels, data.targets)}
            )
        data.serve_features(fetchers, 4 * self.layer.in_features * data.request.batch_size)
        for layer, is_training in modes.items():
            layer.training = is_training

        count = len(splits["train"].rows)
        some = fetchers["train"](np.arange(0, count, 1 + count // 20_000), 0)["input"]
        self._mean = some.mean(dim=0).to(device) * (self.layer.bias is not None)
        self._spread = float((some - self._mean.cpu()).square().mean().sqrt()) * features.gain or 1
        self.network.forward = partial(_last_layer_only, self.layer, features.gain)
        nn.init.zeros_(self.layer.weight)  # Or what the samples do not decide would be noise.

    def on_before_optimizer_step(self, *arguments: Any) -> None:
        weight, bias = self.layer.weight, self.layer.bias
        self._before = weight.detach().clone()
        if bias is not None:  # This makes it the gradient for centred features.
            weight.grad -= bias.grad[:, None] * self._mean

    @torch.no_grad()
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *others: Any
    ) -> None:
        if (before := vars(self).pop("_before", None)) is None:  # Gradients are being summed.
            return
        step = (self.layer.weight - before) / self._spread
        self.layer.weight.copy_(before + step)
        if self.layer.bias is not None:
            self.layer.bias -= (step * self._mean).sum(dim=1)


class _Features:
    """What a network's last layer is given, for every sample of a split as it was declared."""

    gain = 1.0  # A network may scale what its last layer gives.

    def __init__(self, network: nn.Module, layer: nn.Linear, data: Any, settings: object) -> None:
        self.network, self.layer, self.data, self.settings = network, layer, data, settings

    def of(self, source: str) -> tuple[np.ndarray, np.ndarray]:
        """The features, and for each of their rows the sample's row in the split."""
        data, width = self.data, self.layer.in_features
        version, order, samples = data.declared_split(source)
        fetcher = SampleFetcher(samples.fields)
        where = data.manifest.parts[source].where
        # No key can tell of changed code, so one sample is always computed, and compared.
        first = self._of_batch(fetch_here(fetcher, np.arange(1)), check=True)[0]

        def compute() -> Iterator[np.ndarray]:
            say("cache", f"computing the features of {len(order):,} samples of {where}, once")
            loader = data.loader_in_order(fetcher, len(order))
            with closing(loader.engine), progress_bar("features", len(order)) as bar:
                for features in map(self._of_batch, loader):
                    yield from features
                    bar.update(len(features))

        def still_valid(entry: Entry) -> bool:
            return np.linalg.norm(entry[0] - first) <= 1e-3 * np.linalg.norm(first)

        name = entry_name("features", (where, self._weights), version, self.settings)
        entry = data.store(name, compute, 4 * width * len(order), {}, still_valid)
        return entry.values.reshape(len(order), width), order

    @cached_property
    def _weights(self) -> list[str]:
        own = {id(weight) for weight in self.layer.parameters()}
        tensors = self.network.state_dict(keep_vars=True).values()
        return [
            xxh3_128_hexdigest(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
            for tensor in tensors
            if torch.is_tensor(tensor) and id(tensor) not in own
        ]

    def _of_batch(self, batch: Any, check: bool = False) -> np.ndarray:
        device, views = self.layer.weight.device, list[torch.Tensor]()
        hook = self.layer.register_forward_pre_hook(lambda _, inputs: views.append(inputs[0]))
        with hook, torch.no_grad(), full_precision(device):
            batch = self.data.prepare_batch(to_device(batch, device), train=False)
            outputs = outputs_of(self.network, batch)
            # The layer is linear, so the mean of its inputs gives the mean of `tta`'s views.
            features = torch.stack(views).mean(dim=0)
            if check:
                self._note_gain(outputs, self.layer.forward(features))
        return features.float().cpu().numpy()

    def _note_gain(self, outputs: torch.Tensor, of_layer: torch.Tensor) -> None:
        fits = outputs.shape == of_layer.shape
        if fits and of_layer.any():  # As a fraction it is free of rounding, and so resumes alike.
            self.gain = float(
                Fraction(float(outputs.norm() / of_layer.norm())).limit_denominator(4096)
            )
        if not fits or not torch.allclose(outputs, self.gain * of_layer, 1e-3, 1e-4):
            raise UserError(
                "finetune=probe needs a network whose outputs are those of its last layer, and "
                f"this one goes on to pool or change them. {_INSTEAD}"
            )


def _last_layer_only(layer: nn.Linear, gain: float, features: torch.Tensor) -> torch.Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return gain * layer(features)
