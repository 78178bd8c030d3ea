"""Turn texts into tokens. This needs only the `tokenizers` library, which imports quickly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import numpy as np
import tokenizers
from annotated_types import Ge, Le
from tokenizers import normalizers, pre_tokenizers, processors, trainers

from stoker.samples.info import Record

# A token's type id tells the two texts of a pair apart. It is stored in the bits above the id.
TYPE_SHIFT = 24
# The type of `data.max_length`.
MaxLength = Annotated[int, Ge(8)] | None

DEFAULT_LENGTH = 512
# A new tokenizer is trained on at most this many texts, and this many characters of each text.
TOKENIZER_TEXTS, TOKENIZER_CHARACTERS = 50_000, 500


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer stored as plain values, so that it can go into a checkpoint or to a worker.

    You usually get a `Tokenizer` from a `Text` field, or as an argument of your network.

    Args:
        name: The name of the model that the tokenizer belongs to.
        definition: The JSON of a `tokenizers.Tokenizer`.
        vocab_size: The number of tokens in the vocabulary.
        max_length: Longer texts are truncated to this many tokens.
        pad_id: The id of the padding token.
        pad_side: The side on which short texts are padded.
        has_types: Whether batches include `token_type_ids`.
        end_id: The id of the token that ends a document, if the model has such a token.
        chat_template: The Jinja template that turns a conversation into text, if the model has one.
        special_tokens: Pairs of a name and a token, such as `("bos_token", "<s>")`.

    Example:
        >>> tokenizer = fields.Text(["a fine film", "dull"], "text_scratch").tokenizer
        >>> embedding = nn.Embedding(tokenizer.vocab_size, 64, padding_idx=tokenizer.pad_id)
    """

    name: str
    definition: str
    vocab_size: int
    max_length: int
    pad_id: int
    pad_side: Literal["left", "right"] = "right"
    has_types: bool = False
    end_id: int | None = None
    chat_template: str | None = None
    special_tokens: tuple[tuple[str, str], ...] = ()

    def encode(self, records: Sequence[Record]) -> tuple[list[np.ndarray], list[bool]]:
        """Return each record's tokens, and whether each record was truncated to `max_length`."""
        inputs = [record.as_input() for record in records]
        rows, cut = [], []
        for encoding in self.backend.encode_batch_fast(inputs):
            row = np.array(encoding.ids, np.int32)
            if self.has_types:
                row |= np.array(encoding.type_ids, np.int32) << TYPE_SHIFT
            cut.append(len(row) > self.max_length)
            rows.append(row[_kept(encoding.sequence_ids, self.max_length)] if cut[-1] else row)
        return rows, cut

    def decode(self, ids: list[int]) -> str:
        """Return the text as the model sees it, including special and unknown tokens."""
        return self.backend.decode(ids, skip_special_tokens=False)

    def named_tokens(self) -> dict[str, str]:
        """Return the special tokens under the names that transformers uses, such as `eos_token`."""
        end = {} if self.end_id is None else {"eos_token": self.backend.id_to_token(self.end_id)}
        return end | dict(self.special_tokens)

    @cached_property
    def backend(self) -> Any:
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_padding()
        # The library's truncation takes time and memory that are quadratic in a pair's length.
        backend.no_truncation()
        return backend

    def as_inputs(self) -> "TextInputs":
        """Return `TextInputs` that always choose this tokenizer."""
        return TextInputs(lambda _, limit: replace(self, max_length=limit or self.max_length))

    def as_plain_values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Tokenizer)}

    def for_checkpoint(self) -> dict[str, Any]:
        return {"model": self.name, "tokenizer": self.as_plain_values()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "backend"}


@dataclass(frozen=True)
class TextInputs:
    """The text input that a network expects, which is given by how to get its tokenizer.

    `scratch_inputs` and `stoker.pretrained.transformer_inputs` return the usual choices.

    Args:
        tokenizer: A function `(sample, max_length)` that returns the `Tokenizer`. `sample(n)`
            returns up to `n` training records. `max_length` is `data.max_length`, or None.

    Example:
        >>> inputs = TextInputs(lambda sample, max_length: my_tokenizer)
        >>> field = fields.Text(["a fine film", "dull"], inputs)
    """

    tokenizer: Callable[[Callable[[int], list[Record]], int | None], Tokenizer]


def _kept(owners: list[int | None], limit: int) -> np.ndarray:
    """Return a mask of the tokens that are kept when a text or a pair is truncated to `limit`.

    The special tokens and the start of each text are kept. The longer text is truncated first.
    """
    owner = np.array([-1 if text is None else text for text in owners])
    first, second = np.flatnonzero(owner == 0), np.flatnonzero(owner == 1)
    room = limit - (len(owner) - len(first) - len(second))
    short, long = (first, second) if len(first) <= len(second) else (second, first)
    share = min(len(short), room // 2)
    kept = np.ones(len(owner), bool)
    kept[short[share:]] = kept[long[room - share :]] = False
    return kept


def scratch_inputs(vocab_size: Annotated[int, Ge(300), Le(1_000_000)] = 16_000) -> TextInputs:
    """Return the `inputs` of a network that learns its embeddings from scratch.

    The tokenizer is a lower-casing, byte-level BPE that is trained on the training texts.

    Args:
        vocab_size: The maximum number of tokens in the vocabulary.

    Returns:
        `TextInputs` that train the tokenizer once the texts are known.

    Example:
        >>> field = fields.Text(["a fine film", "dull"], scratch_inputs(vocab_size=8000))
    """
    return TextInputs(partial(_train_tokenizer, vocab_size))


def _train_tokenizer(
    vocab_size: int, sample: Callable[[int], list[Record]], max_length: int | None
) -> Tokenizer:
    """Train a byte-level BPE tokenizer, which needs no unknown token in any language."""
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
