"""`finetune=lora`: train low-rank adapters through peft, and store only the trained weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import torch
from annotated_types import Ge, Gt, Lt
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from xxhash import xxh3_128

from stoker.core.console import say
from stoker.core.errors import UserError, library, some_of
from stoker.core.hub import first_line, hugging_face_model_in
from stoker.core.patches import expect_unused_parameters
from stoker.training.finetune import Head

Weights = dict[str, torch.Tensor]
# peft wraps each adapted layer, and keeps the original layer under this name.
_WRAPPED = ".base_layer."


class Lora(Head):
    """The fine-tuning strategy that trains low-rank adapters (LoRA) and the head.

    A checkpoint leaves out the frozen weights that came from a pretrained Hugging Face model, and
    loads that model again when it is opened. Weights that cannot be loaded again are stored, such
    as those of `model.pretrained=false` or `checkpoint=`. For evaluation, prediction and export,
    the adapters are merged into the weights.

    Args:
        rank: The rank of each adapter.
        alpha: An adapter's output is multiplied by `alpha / rank`.
        dropout: The dropout probability of an adapter's input.
        layers: The names of the layers to adapt, such as `[q_proj, v_proj]`. The default is every
            linear layer of the backbone, or every convolution if there is no linear layer.

    Example:
        >>> stoker.run("experiment=chat", "data.root=chats.jsonl", "finetune=lora")
    """

    def __init__(
        self,
        rank: Annotated[int, Ge(1)] = 16,
        alpha: Annotated[float, Gt(0)] = 32.0,
        dropout: Annotated[float, Ge(0), Lt(1)] = 0.0,
        layers: list[str] | None = None,
    ) -> None:
        library("peft", "lora")
        self.settings: dict[str, Any] = {"r": rank, "lora_alpha": alpha, "lora_dropout": dropout}
        self.layers = layers

    def head_of(self, network: nn.Module) -> list[nn.Parameter]:
        """Return the weights outside a Hugging Face backbone and its language modelling head."""
        if (model := hugging_face_model_in(network)) is None:
            return super().head_of(network)
        base, output = model.base_model, model.get_output_embeddings()
        backbone = set(base.parameters())
        # A detector's decoder may refer to the detector's heads.
        for child in model.children() if base is not model else ():
            backbone -= set() if child is base else set(child.parameters())
        backbone |= set() if output is None else set(output.parameters())
        return [weight for weight in network.parameters() if weight not in backbone]

    def prepare(self, network: nn.Module | None) -> None:
        super().prepare(network)
        network, head = self.network, set(self.head_of(self.network))
        trained = [weight for weight in head if weight.requires_grad]
        omitted = [
            name
            for name, weight in network.named_parameters(remove_duplicate=False)
            if weight not in head and vars(weight).get("is_pretrained")
        ]
        self._base_hash = _hash_of(network, omitted)
        self.settings["target_modules"] = self._layers_to_adapt(head)
        _add_adapters(network, self.settings)
        # peft has frozen everything except the adapters.
        for weight in trained:
            weight.requires_grad_(True)
        vars(network)["omitted_weights"] = omitted
        network.register_state_dict_post_hook(_drop_omitted)
        network.register_load_state_dict_pre_hook(_keep_omitted)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A model may have layers that its task never calls, such as a pooler.
        expect_unused_parameters(trainer.strategy)
        if stage == "fit" and not vars(self.network)["omitted_weights"]:
            say("lora", "checkpoints store all weights, as the base cannot be loaded again")

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        omitted = vars(self.network)["omitted_weights"]
        checkpoint["lora"] = {
            "settings": self.settings,
            "omitted": omitted,
            "hash": self._base_hash,
        }

    def _layers_to_adapt(self, head: set[nn.Parameter]) -> list[str]:
        from transformers.pytorch_utils import Conv1D

        model = hugging_face_model_in(self.network)
        output = None if model is None else model.get_output_embeddings()
        dense, convolutions = list[str](), list[str]()
        for name, layer in self.network.named_modules():
            if layer is not output and head.isdisjoint(layer.parameters(recurse=False)):
                # A subclass may compute something else, or its parent may bypass its `forward`.
                dense += [name] * (type(layer) in (nn.Linear, Conv1D))
                convolutions += [name] * (type(layer) is nn.Conv2d and layer.groups == 1)
        names = dense + convolutions
        for typed in self.layers or ():
            if not any(f".{name}".endswith(f".{typed}") for name in names):
                known = some_of(dict.fromkeys(name.rpartition(".")[2] for name in names))
                raise UserError(
                    f"finetune.layers names {typed}, but the backbone has only {known}."
                )
        if not names:
            raise UserError("The backbone has no layer for finetune=lora. Pass finetune=full.")
        endings = tuple(f".{typed}" for typed in self.layers or ())
        return [name for name in names if f".{name}".endswith(endings)] or dense or convolutions


def has_adapters(module: nn.Module) -> bool:
    """Return True if `Lora` has added adapters to the module or to a part of it."""
    return any("omitted_weights" in vars(part) for part in module.modules())


def check_base(network: nn.Module, lora: dict[str, Any], name: str) -> None:
    """Raise a `UserError` unless the network has the pretrained weights that a checkpoint omits."""
    is_complete = network.state_dict().keys() >= {*lora["omitted"]}
    if not is_complete or _hash_of(network, lora["omitted"]) != lora["hash"]:
        raise UserError(
            f"This checkpoint has only LoRA adapters, and {name} does not have the weights that "
            "they were trained on. Pass model.name=FOLDER with a copy of the original model."
        )


def merged(network: nn.Module, weights: Weights, lora: dict[str, Any]) -> Weights:
    """Load a checkpoint's weights and adapters into its base network, and merge the adapters.

    Returns:
        All of the network's weights, under the names that they have without adapters.
    """
    _add_adapters(network, lora["settings"])
    omitted = _by_wrapped_name(network, lora["omitted"])
    network.load_state_dict(omitted | weights)
    for name, layer in _adapted_layers(network).items():
        layer.merge()
        network.set_submodule(name, layer.get_base_layer())
    return network.state_dict()


@contextmanager
def replacing_base(network: nn.Module | None) -> Iterator[None]:
    """Remove any adapters inside a `with` block, so that ordinary weights can be loaded.

    The new weights cannot be loaded again by name, so later checkpoints store all of them.
    """
    if network is None or not has_adapters(network):
        yield
        return
    layers = _adapted_layers(network)
    vars(network)["omitted_weights"] = []
    for name, layer in layers.items():
        network.set_submodule(name, layer.get_base_layer())
    yield
    for name, layer in layers.items():
        network.set_submodule(name, layer)


def _add_adapters(network: nn.Module, settings: dict[str, Any]) -> None:
    peft = library("peft", "lora")
    # A checkpoint is not trusted to set any other option of peft.
    known = {key: settings[key] for key in ("r", "lora_alpha", "lora_dropout", "target_modules")}
    # GPT-2's layers store their weights transposed.
    layers = map(network.get_submodule, known["target_modules"])
    is_transposed = any(type(layer).__name__ == "Conv1D" for layer in layers)
    try:
        peft.inject_adapter_in_model(
            peft.LoraConfig(**known, fan_in_fan_out=is_transposed), network
        )
    except ValueError as error:
        raise UserError(
            f"peft cannot adapt this model: {first_line(error)} Choose other finetune.layers."
        ) from error


def _adapted_layers(network: nn.Module) -> dict[str, Any]:
    return {name: part for name, part in network.named_modules() if hasattr(part, "lora_A")}


def _by_wrapped_name(network: nn.Module, names: Iterable[str]) -> Weights:
    """Return the weights that have these names without adapters, under their names with them."""
    wanted, weights = {*names}, network.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in weights if name.replace(_WRAPPED, ".") in wanted}


def _drop_omitted(network: nn.Module, state: Weights, prefix: str, *others: Any) -> None:
    for name in _by_wrapped_name(network, vars(network)["omitted_weights"]):
        del state[prefix + name]


def _keep_omitted(network: nn.Module, state: Weights, prefix: str, *others: Any) -> None:
    for name, weight in _by_wrapped_name(network, vars(network)["omitted_weights"]).items():
        state.setdefault(prefix + name, weight)


def _hash_of(network: nn.Module, names: Iterable[str]) -> str:
    digest = xxh3_128()
    for name in names:
        digest.update(network.get_parameter(name).detach().float().contiguous().numpy().data)
    return digest.hexdigest()
