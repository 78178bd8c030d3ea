"""A small text network and a tokenizer, both learned from the training split. No download."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import tokenizers
import torch
from annotated_types import Ge, Le, Lt
from tokenizers import normalizers, pre_tokenizers, processors, trainers
from torch import nn

from stoker.text.table import Record
from stoker.text.tokenizer import TextInputs, Tokenizer

DEFAULT_LENGTH = 512
TOKENIZER_TEXTS, TOKENIZER_CHARACTERS = 50_000, 500  # What the tokenizer learns from, at most.


class TextScratch(nn.Module):
    """Token embeddings, a convolution over each three neighbours, and pooling over the text."""

    def __init__(
        self,
        num_classes: int,
        tokenizer: Tokenizer,
        width: Annotated[int, Ge(1)] = 128,
        dropout: Annotated[float, Ge(0), Lt(1)] = 0.3,
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(tokenizer.vocab_size, width)
        nn.init.normal_(self.tokens.weight, std=0.1)  # Or a rare token would stay mostly noise.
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
        # Padding is zeroed before and after the convolution, so its length changes nothing.
        words = self.dropout(words).transpose(1, 2) * real
        phrases = self.context(words).relu() * real
        pooled = [words.sum(2) / real.sum(2).sqrt(), phrases.sum(2) / real.sum(2), phrases.amax(2)]
        return self.head(self.dropout(torch.cat(pooled, dim=1)))


def scratch_inputs(vocab_size: Annotated[int, Ge(300), Le(1_000_000)] = 16_000) -> TextInputs:
    return TextInputs(partial(_train_tokenizer, vocab_size))


def _train_tokenizer(
    vocab_size: int, sample: Callable[[int], list[Record]], max_length: int | None
) -> Tokenizer:
    """Byte-level BPE, which has no unknown token in any language."""
    records = sample(TOKENIZER_TEXTS)
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=3,
        special_tokens=["<|pad|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = (text for record in records for text in (record.text, record.pair) if text)
    bpe.train_from_iterator((text[:TOKENIZER_CHARACTERS] for text in texts), trainer)
    bpe.post_processor = processors.TemplateProcessing(
        single="$A <|end|>", pair="$A <|end|> $B:1 <|end|>:1", special_tokens=[("<|end|>", 1)]
    )
    return Tokenizer(
        "text_scratch",
        bpe.to_str(),
        bpe.get_vocab_size(),
        max_length or DEFAULT_LENGTH,
        pad_id=0,
        has_types=records[0].pair is not None,
    )
