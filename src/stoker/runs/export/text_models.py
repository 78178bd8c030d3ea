"""Export a tagger, a language model or a chat model as a Hugging Face folder, and check it."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker.core.errors import UserError
from stoker.runs.predictor import Predictor
from stoker.runs.stored import StoredRun
from stoker.samples.samples import Samples
from stoker.text.chat_template import ChatTemplate
from stoker.text.conversations import Conversations
from stoker.text.tokenizer import Tokenizer
from stoker.training.plain_data import Data

CHECKED = 16
# The largest allowed difference between the probabilities of a token or a tag.
TOLERANCE = 1e-3
_INSTEAD = "Nothing is kept. Predict with stoker.load instead."


def is_text_model(stored: StoredRun, module: nn.Module) -> bool:
    """Return True if the module wraps a Hugging Face token classifier or language model."""
    # A model that has `targets` predicts one label or value for a whole text.
    if "tokenizer" not in stored.preprocessing or "targets" in stored.preprocessing:
        return False
    model = _model_in(module)
    is_tagger = type(model).__name__.endswith("ForTokenClassification")
    return is_tagger or (model is not None and model.can_generate())


def _model_in(module: nn.Module) -> Any:
    return next((part for part in module.modules() if hasattr(part, "can_generate")), None)


def export(predictor: Predictor, data: Data, split: str, folder: Path) -> dict[str, Any]:
    """Write the model and its tokenizer to `folder/huggingface`, and check them on real samples.

    The check loads the folder with transformers' Auto classes, as a user would.

    Returns:
        The number of checked `samples`, and the `largest_difference` between probabilities.
    """
    import transformers

    model, tokenizer = _model_in(predictor.module), predictor.trained.facts["tokenizer"]
    if type(tokenizer) is not Tokenizer:
        raise UserError(f"The tokenizer of {tokenizer.name} exists only as Python. {_INSTEAD}")
    transformers.logging.disable_progress_bar()
    _save(model, tokenizer, predictor.classes, folder := folder / "huggingface")

    auto_class = (
        "AutoModelForCausalLM" if model.can_generate() else "AutoModelForTokenClassification"
    )
    exported = getattr(transformers, auto_class).from_pretrained(folder, use_kernels=False)
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    samples, gaps = data.splits[split], []
    for row in np.linspace(0, len(samples) - 1, min(len(samples), CHECKED)).round().astype(int):
        expected, found = _tokens_of(samples, int(row), tokenizer, loaded)
        if found != expected:
            raise UserError(
                f"The exported tokenizer gives other tokens for {samples.name(row)!r:.80}. "
                f"{_INSTEAD}"
            )
        gaps.append(_difference(predictor.network, exported, found[: tokenizer.max_length]))
    if not np.max(gaps) <= TOLERANCE:
        raise UserError(
            f"The exported model's probabilities differ from the checkpoint's by up to "
            f"{np.max(gaps):.3g}. A changed `forward` method cannot be exported. {_INSTEAD}"
        )
    return {"samples": len(gaps), "largest_difference": max(gaps)}


def _save(model: Any, tokenizer: Tokenizer, classes: list[str], folder: Path) -> None:
    from transformers import PreTrainedTokenizerFast

    if classes:
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {name: number for number, name in enumerate(classes)}
    model.save_pretrained(folder)
    pad_token = tokenizer.backend.id_to_token(tokenizer.pad_id)
    # A language model can take more tokens than the rows that it was trained on.
    positions = getattr(model.config, "max_position_embeddings", None)
    PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(tokenizer.backend),
        chat_template=tokenizer.chat_template,
        model_max_length=positions if model.can_generate() else tokenizer.max_length,
        model_input_names=["input_ids", "attention_mask"],
        padding_side="left" if model.can_generate() else tokenizer.pad_side,
        **{"pad_token": pad_token} | tokenizer.named_tokens(),
    ).save_pretrained(folder)


def _tokens_of(
    samples: Samples, row: int, tokenizer: Tokenizer, loaded: Any
) -> tuple[list[int], list[int]]:
    """Return a sample's tokens from the checkpoint's tokenizer, and from the exported tokenizer."""
    if not isinstance(samples.inputs, Conversations):
        text = samples.name(row)
        return tokenizer.backend.encode(text).ids, loaded(text, verbose=False)["input_ids"]
    conversation = samples.original(row)
    text = ChatTemplate(tokenizer).render(conversation)
    found = loaded.apply_chat_template(conversation.messages, conversation.tools, return_dict=False)
    return tokenizer.backend.encode(text, add_special_tokens=False).ids, found


@torch.inference_mode()
def _difference(network: nn.Module, exported: nn.Module, tokens: list[int]) -> float:
    ids = torch.tensor([tokens])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return float((network(**inputs).softmax(2) - exported(**inputs).logits.softmax(2)).abs().max())
