"""Choose and load the tokenizer of a Hugging Face text model."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker.core.console import log, say
from stoker.core.errors import UserError
from stoker.core.hub import from_hub
from stoker.core.paths import absolute
from stoker.samples.info import Record
from stoker.text.tokenizer import TYPE_SHIFT, TextInputs, Tokenizer

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DEFAULT_LENGTH = 512
MAX_UNKNOWN_SHARE = 0.05
# The limit on the fraction of tokens that continue a word. English text has about 0.1.
MAX_FRAGMENT_SHARE = 0.3


def transformer_inputs(name: str, classifies: bool = True) -> TextInputs:
    """Return the `inputs` of a Hugging Face text model.

    Args:
        name: The model's name on the hub, or its folder. "auto" chooses an English or a
            multilingual model to suit the training texts.
        classifies: Whether the model classifies texts. If so, errors and warnings suggest
            `model=text_scratch` as an alternative.

    Returns:
        `TextInputs` that load the model's tokenizer and check it on the training texts.

    Example:
        >>> field = fields.Text(["a fine film", "dull"], transformer_inputs("auto"))
    """
    return TextInputs(partial(choose_tokenizer, name, classifies=classifies))


def choose_tokenizer(
    name: str,
    sample: Callable[[int], list[Record]],
    max_length: int | None,
    classifies: bool = False,
) -> Tokenizer:
    """Load a model's tokenizer, and check it on a `sample` of the training texts."""
    records = sample(500)
    texts = [record.text[:1000] for record in records]
    chosen = ENGLISH if name == "auto" else name
    loaded, config = _load(chosen, classifies)
    unknown, fragments = _strangeness(loaded, texts)
    if name == "auto" and (unknown > MAX_UNKNOWN_SHARE or fragments > MAX_FRAGMENT_SHARE):
        say(
            "model",
            f"the English default does not know this text ({unknown:.0%} unknown tokens, "
            f"{fragments:.0%} word fragments), so a multilingual one is used",
        )
        chosen = MULTILINGUAL
        loaded, config = _load(chosen, classifies)
        unknown, _ = _strangeness(loaded, texts)
    if unknown > MAX_UNKNOWN_SHARE:
        log.warning(
            f"{chosen} does not know {unknown:.0%} of the tokens in this text. "
            f"Choose a model.name for its language{', or pass model=text_scratch' * classifies}."
        )

    probe = loaded(texts[0], records[0].pair and records[0].pair[:1000])
    # A model may have several chat templates, each under a name.
    templates, special = loaded.chat_template, loaded.special_tokens_map.items()
    facts = {
        "name": _folder_or_name(chosen),
        "vocab_size": len(loaded),
        "max_length": _max_length(chosen, loaded, config, max_length),
        "pad_id": _pad_id(chosen, loaded),
        "pad_side": loaded.padding_side,
        "has_types": any(probe.get("token_type_ids", ())),
        "end_id": loaded.eos_token_id,
        "chat_template": templates.get("default") if isinstance(templates, dict) else templates,
        "special_tokens": tuple(pair for pair in special if isinstance(pair[1], str)),
    }
    if backend := getattr(loaded, "backend_tokenizer", None):
        backend.no_truncation()
        return Tokenizer(definition=backend.to_str(), **facts)
    with tempfile.TemporaryDirectory() as folder:
        loaded.save_pretrained(folder)
        files = {path.name: path.read_bytes().decode("latin-1") for path in Path(folder).iterdir()}
    return PythonTokenizer(definition=json.dumps({"files": files}, sort_keys=True), **facts)


def stored_tokenizer(values: dict[str, Any]) -> Tokenizer:
    """Rebuild a tokenizer from the result of `Tokenizer.as_plain_values`."""
    return (PythonTokenizer if values["definition"].startswith('{"files"') else Tokenizer)(**values)


@dataclass(frozen=True)
class PythonTokenizer(Tokenizer):
    """A tokenizer that transformers implements only in Python, such as CANINE's."""

    @cached_property
    def backend(self) -> Any:
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            for name, contents in json.loads(self.definition)["files"].items():
                Path(folder, Path(name).name).write_bytes(contents.encode("latin-1"))
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def encode(self, records: Sequence[Record]) -> tuple[list[np.ndarray], list[bool]]:
        rows, cut = [], []
        for _, text, pair, *_ in records:
            tokens = self.backend(text, pair, verbose=False)
            cut.append(len(tokens["input_ids"]) > self.max_length)
            if cut[-1]:
                tokens = self.backend(text, pair, truncation=True, max_length=self.max_length)
            types = np.array(tokens["token_type_ids"] if self.has_types else 0, np.int32)
            rows.append(np.array(tokens["input_ids"], np.int32) | types << TYPE_SHIFT)
        return rows, cut

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids)


def _load(name: str, classifies: bool) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoTokenizer

    source = _folder_or_name(name)
    with loading_text_model(name) if classifies else from_hub(name, "a text model"):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        loaded = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False)
        # If the files are missing, transformers creates an empty tokenizer.
        if len(loaded) <= len(loaded.all_special_ids):
            raise ValueError("its tokenizer's files are missing")
    return loaded, config


def _folder_or_name(name: str) -> str:
    return str(absolute(name)) if os.path.isdir(absolute(name)) else name


def loading_text_model(name: str) -> AbstractContextManager[None]:
    """Return a context manager that turns a failure to load a text model into a `UserError`.

    The message suggests `model=text_scratch`, which needs no download.

    Args:
        name: The model's name on the hub, or its folder.

    Example:
        >>> with loading_text_model(name):
        ...     model = load_model(AutoModelForSequenceClassification, name, None, num_labels=2)
    """
    return from_hub(name, "a text model", " model=text_scratch needs no download.")


def _strangeness(loaded: Any, texts: list[str]) -> tuple[float, float]:
    """Return the fractions of tokens that are unknown, and that are WordPiece continuations."""
    rows = loaded(texts, add_special_tokens=False, verbose=False)["input_ids"]
    ids = [token for row in rows for token in row]
    fragments = sum(token.startswith("##") for token in loaded.convert_ids_to_tokens(ids))
    return ids.count(loaded.unk_token_id) / max(1, len(ids)), fragments / max(1, len(ids))


def _max_length(name: str, loaded: Any, config: Any, asked: int | None) -> int:
    positions = getattr(config, "max_position_embeddings", None) or -1
    if "roberta" in config.model_type or config.model_type in ("camembert", "longformer", "mpnet"):
        # The position ids of these models start after the pad id.
        positions -= (config.pad_token_id or 0) + 1
    limit = positions if positions > 0 else None
    if asked and limit and asked > limit:
        raise UserError(
            f"data.max_length={asked} is more than the {limit} tokens that {name} takes."
        )
    length = asked or min(DEFAULT_LENGTH, loaded.model_max_length, limit or DEFAULT_LENGTH)
    if not asked and loaded.model_max_length > 10**6:
        say("tokens", f"{name} states no maximum length, so texts are cut at {length} tokens")
    return length


def _pad_id(name: str, loaded: Any) -> int:
    if loaded.pad_token_id is not None:
        return loaded.pad_token_id
    stand_in = next((n for n in (loaded.eos_token_id, loaded.unk_token_id) if n is not None), 0)
    say(
        "tokens",
        f"{name} has no pad token, so {loaded.convert_ids_to_tokens(stand_in)} pads the batches",
    )
    return stand_in
