"""Load a model of any kind from the Hugging Face hub."""

import copy
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from stoker.core.errors import UserError


@contextmanager
def from_hub(name: str, kind: str, way_out: str = "") -> Iterator[None]:
    """Turn a failure to load from the Hugging Face hub into a `UserError`.

    This context manager also hides transformers' warnings, such as the report that the new head is
    untrained.

    Args:
        name: The model's name on the hub, or its folder.
        kind: What the model is being loaded as, such as "a text model".
        way_out: Extra advice to append to the error message, with a leading space.

    Example:
        >>> with from_hub("gpt2", "a language model"):
        ...     model = load_model(AutoModelForCausalLM, "gpt2", None)
    """
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(
            f"model.name={name} cannot be loaded as {kind}: {first_line(error)}\n"
            f"Check the name and the network, or give a folder that save_pretrained wrote.{way_out}"
        ) from error
    finally:
        logging.set_verbosity(level)


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message."""
    return str(error).strip().partition("\n")[0]


def load_model(
    auto_class: Any,
    name: str,
    definition: str | None,
    classes: Sequence[str] = (),
    **settings: Any,
) -> Any:
    """Load a Hugging Face model in float32, and run no code from the hub.

    Args:
        auto_class: A transformers auto class, such as `AutoModelForTokenClassification`.
        name: The model's name on the hub, or its folder.
        definition: The JSON of a checkpoint's config. The network is then built without weights,
            and nothing is downloaded.
        classes: The names of the outputs. An output keeps its pretrained weights only if the model
            had an output of the same name.
        **settings: Values that override the model's config, such as `num_labels`.

    Returns:
        The model, in eval mode if it is pretrained.

    Example:
        >>> load_model(AutoModelForTokenClassification, "dslim/bert-base-NER", None, ["O", "B-PER"])
    """
    from transformers import AutoConfig

    safe = {"dtype": torch.float32, "trust_remote_code": False}
    if definition is None:
        # On a GPU, transformers would otherwise download compiled kernels.
        options = safe | {"ignore_mismatched_sizes": True, "use_kernels": False}
        config = AutoConfig.from_pretrained(name, trust_remote_code=False) if classes else None
        if config is None or config.id2label[0] == "LABEL_0":
            return _pretrained(auto_class, name, **settings, **options)
        settings.pop("num_labels", None)
        load = partial(_pretrained, auto_class, name, **settings, **options)
        if [*config.id2label.values()] == [*classes]:
            return load()
        numbers = {label: number for number, label in enumerate(classes)}
        return _with_known_classes(
            load(id2label=dict(enumerate(classes)), label2id=numbers), load()
        )
    config = AutoConfig.for_model(**json.loads(definition, object_hook=_without_code))
    config.update(settings)
    return auto_class.from_config(config, **safe)


def _pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """Load a model, and mark the weights that came from its files, for `finetune=lora`."""
    model, report = auto_class.from_pretrained(name, output_loading_info=True, **options)
    # transformers 5 lists a mismatched weight with its shapes, and transformers 4 without them.
    new = {key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]}
    new |= {*report["missing_keys"]}
    for key, weight in model.named_parameters():
        vars(weight)["is_pretrained"] = key not in new
    return model


def hugging_face_model_in(network: nn.Module) -> Any:
    """Return the outermost Hugging Face model in a network, or None if there is none."""
    return next((part for part in network.modules() if hasattr(part, "save_pretrained")), None)


def head_weights(model: nn.Module, wider: nn.Module) -> list[str]:
    """Return the names of the weights whose shapes differ in a model that has one more class."""
    others = wider.state_dict()
    return [
        name for name, weight in model.state_dict().items() if weight.shape != others[name].shape
    ]


@torch.no_grad()
def _with_known_classes(model: Any, pretrained: Any) -> Any:
    """Initialise a model's heads anew, except for the classes that `pretrained` knows by name."""
    known = {label.casefold(): number for number, label in pretrained.config.id2label.items()}
    classes, config = [*model.config.id2label.values()], copy.deepcopy(model.config)
    config.num_labels += 1
    with torch.device("meta"):
        wider = type(model)(config)
    weights, old_weights = model.state_dict(keep_vars=True), pretrained.state_dict()
    for name in head_weights(model, wider):
        new, old = weights[name], old_weights[name]
        vars(new)["is_pretrained"] = False
        if new.ndim == 1:
            # A detector's biases encode that objects are rare, so a new class starts at their mean.
            new.fill_(old.mean())
        else:
            new.normal_(std=getattr(config, "initializer_range", 0.02))
        for number, label in enumerate(classes):
            if label.casefold() in known:
                new[number] = old[known[label.casefold()]]
        # Any further row is a detector's "no object".
        new[len(classes) :] = old[pretrained.config.num_labels :]
    return model


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the config settings that can name a kernel or a class to download from the hub."""
    risky = re.compile(
        r"implementation|auto_map|quantization|kernel_config|use_kernels|use_pretrained"
    )
    return {name: value for name, value in settings.items() if not risky.search(name)}
