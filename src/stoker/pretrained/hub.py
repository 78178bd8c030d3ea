"""What loading from the Hugging Face hub needs, for any kind of model."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stoker.errors import UserError


@contextmanager
def from_hub(name: str, kind: str, way_out: str = "") -> Iterator[None]:
    """Turn a failure into one message, and hide the report about the head that is to be trained."""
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
    """The first line of an error's message."""
    return str(error).strip().partition("\n")[0]


def load_model(auto_class: Any, name: str, definition: str | None, **settings: Any) -> Any:
    """With a `definition` from a checkpoint, the network is built empty, and nothing is fetched.

    The `settings`, such as `num_labels`, replace those of the model's config.
    """
    from transformers import AutoConfig

    safe = {"dtype": torch.float32, "trust_remote_code": False}
    if definition is None:
        return auto_class.from_pretrained(name, ignore_mismatched_sizes=True, **settings, **safe)
    config = AutoConfig.for_model(**json.loads(definition, object_hook=_without_code))
    config.update(settings)
    return auto_class.from_config(config, **safe)


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Some settings can name a kernel or a class to fetch from the hub."""
    risky = re.compile(
        r"implementation|auto_map|quantization|kernel_config|use_kernels|use_pretrained"
    )
    return {name: value for name, value in settings.items() if not risky.search(name)}
