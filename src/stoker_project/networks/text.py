"""Networks for text. Each receives the `tokenizer` that its file in `conf/model` selects."""

import inspect
from contextlib import suppress
from typing import Annotated, Any

import torch
from annotated_types import Ge, Lt
from torch import nn

from stoker.pretrained import load_model, loading_text_model
from stoker.text import Tokenizer


class TransformerNetwork(nn.Module):
    """A Hugging Face sequence classifier.

    `definition` is the model's config as JSON, which checkpoints store. With a `definition`, the
    network is rebuilt without a download.
    """

    def __init__(
        self,
        num_classes: int,
        tokenizer: Tokenizer,
        name: str,
        train_embeddings: bool = False,
        definition: str | None = None,
    ) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        # `name` may be "auto". `tokenizer.name` is the model that was actually chosen.
        with loading_text_model(tokenizer.name):
            self.model = load_model(
                AutoModelForSequenceClassification,
                tokenizer.name,
                definition,
                num_labels=num_classes,
            )
        self.definition = self.model.config.to_json_string(use_diff=False)
        for config in (self.model.config, self.model.config.get_text_config()):
            # A decoder model uses the padding id to find the last token of each text.
            config.pad_token_id = tokenizer.pad_id
        if not train_embeddings:
            # A character-level model has no embedding table.
            with suppress(NotImplementedError):
                self.model.get_input_embeddings().requires_grad_(False)
        self.takes_types = "token_type_ids" in inspect.signature(self.model.forward).parameters
        # `from_pretrained` returns the model in eval mode.
        self.train()

    def forward(self, token_type_ids: torch.Tensor | None = None, **inputs: Any) -> torch.Tensor:
        if self.takes_types:
            inputs["token_type_ids"] = token_type_ids
        return self.model(**inputs).logits


class TextScratch(nn.Module):
    """A small text classifier that trains from scratch.

    It embeds the tokens, convolves each window of three tokens, and pools over the whole text.
    """

    def __init__(
        self,
        num_classes: int,
        tokenizer: Tokenizer,
        width: Annotated[int, Ge(1)] = 128,
        dropout: Annotated[float, Ge(0), Lt(1)] = 0.3,
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(tokenizer.vocab_size, width)
        # Start small. Otherwise the embedding of a rare token would remain mostly initial noise.
        nn.init.normal_(self.tokens.weight, std=0.1)
        if tokenizer.has_types:
            self.types = nn.Embedding.from_pretrained(torch.zeros(2, width), freeze=False)
        self.context = nn.Conv1d(width, width, 3, padding=1)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(3 * width, num_classes)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        words, real = self.tokens(input_ids), attention_mask[:, None]
        if token_type_ids is not None:
            words = words + self.types(token_type_ids)
        # Padding is zeroed before and after the convolution, so it does not affect the output.
        words = self.dropout(words).transpose(1, 2) * real
        phrases = self.context(words).relu() * real
        pooled = [words.sum(2) / real.sum(2).sqrt(), phrases.sum(2) / real.sum(2), phrases.amax(2)]
        return self.head(self.dropout(torch.cat(pooled, dim=1)))
