"""Load a model of any kind from the Hugging Face hub."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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


def first_line(error: Exception) -> str:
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
            return auto_class.from_pretrained(name, **settings, **options)
        settings.pop("num_labels", None)
        return _with_outputs_for(classes, auto_class.from_pretrained(name, **settings, **options))
    config = AutoConfig.for_model(**json.loads(definition, object_hook=_without_code))
    config.update(settings)
    return auto_class.from_config(config, **safe)


def _with_outputs_for(classes: Sequence[str], pretrained: Any) -> Any:
    """Replace a model's head for new classes, and keep the weights of the classes it knows."""
    config = pretrained.config
    known = {label.casefold(): number for number, label in config.id2label.items()}
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: number for number, name in enumerate(classes)}
    old_head = [layer for layer in pretrained.modules() if isinstance(layer, nn.Linear)][-1]
    head = nn.Linear(old_head.in_features, len(classes), old_head.bias is not None)
    nn.init.normal_(head.weight, std=getattr(config, "initializer_range", 0.02))
    with torch.no_grad():
        for number, name in enumerate(classes):
            if name.casefold() in known:
                for new, old in zip(head.parameters(), old_head.parameters(), strict=True):
                    new[number] = old[known[name.casefold()]]
    old_head.weight, old_head.bias, old_head.out_features = head.weight, head.bias, len(classes)
    pretrained.num_labels = len(classes)
    return pretrained


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the config settings that can name a kernel or a class to download from the hub."""
    risky = re.compile(
        r"implementation|auto_map|quantization|kernel_config|use_kernels|use_pretrained"
    )
    return {name: value for name, value in settings.items() if not risky.search(name)}
