"""A tokenizer that is learned from the training split, and so needs no download."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import tokenizers
from annotated_types import Ge, Le
from tokenizers import normalizers, pre_tokenizers, processors, trainers

from stoker.tables.table import Record
from stoker.text.tokenizer import TextInputs, Tokenizer

DEFAULT_LENGTH = 512
TOKENIZER_TEXTS, TOKENIZER_CHARACTERS = 50_000, 500  # What the tokenizer learns from, at most.


def scratch_inputs(vocab_size: Annotated[int, Ge(300), Le(1_000_000)] = 16_000) -> TextInputs:
    """The `inputs` of a network that learns its embeddings from scratch."""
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
