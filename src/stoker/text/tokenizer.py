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

TYPE_SHIFT = 24  # A token's type, which tells the texts of a pair apart, is stored above its id.
MaxLength = Annotated[int, Ge(8)] | None  # The type of data.max_length.

DEFAULT_LENGTH = 512
TOKENIZER_TEXTS, TOKENIZER_CHARACTERS = 50_000, 500  # What the tokenizer learns from, at most.


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer as plain values, which a checkpoint or a worker can be given."""

    name: str  # Of the model that it belongs to.
    definition: str  # The JSON of a `tokenizers.Tokenizer`.
    vocab_size: int
    max_length: int
    pad_id: int
    pad_side: Literal["left", "right"] = "right"
    has_types: bool = False
    end_id: int | None = None  # The token that ends a document, if the model has one.

    def encode(self, records: Sequence[Record]) -> tuple[list[np.ndarray], list[bool]]:
        """The tokens of each record, and whether it was cut to `max_length`."""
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
        """The text as the model sees it, special and unknown tokens included."""
        return self.backend.decode(ids, skip_special_tokens=False)

    @cached_property
    def backend(self) -> Any:
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_padding()
        backend.no_truncation()  # Its own takes time and memory quadratic in a pair's length.
        return backend

    def as_inputs(self) -> "TextInputs":
        """For data that is to be tokenised with this very tokenizer."""
        return TextInputs(lambda _, limit: replace(self, max_length=limit or self.max_length))

    def as_plain_values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Tokenizer)}

    def for_checkpoint(self) -> dict[str, Any]:
        return {"model": self.name, "tokenizer": self.as_plain_values()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "backend"}


@dataclass(frozen=True)
class TextInputs:
    """What a network expects of its texts: how to get its tokenizer."""

    # From (a function that samples so many training records, data.max_length).
    tokenizer: Callable[[Callable[[int], list[Record]], int | None], Tokenizer]


def _kept(owners: list[int | None], limit: int) -> np.ndarray:
    """Which tokens stay: the special ones and the start of each text. The longer is cut first."""
    owner = np.array([-1 if text is None else text for text in owners])
    first, second = np.flatnonzero(owner == 0), np.flatnonzero(owner == 1)
    room = limit - (len(owner) - len(first) - len(second))
    short, long = (first, second) if len(first) <= len(second) else (second, first)
    share = min(len(short), room // 2)
    kept = np.ones(len(owner), bool)
    kept[short[share:]] = kept[long[room - share :]] = False
    return kept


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
