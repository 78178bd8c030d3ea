"""What loading from the Hugging Face hub needs, for any kind of model."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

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
    return str(error).strip().partition("\n")[0]
