"""Choose a tokenizer for some texts, and tokenise each split once."""

from typing import cast

import numpy as np

from stoker.core.errors import UserError
from stoker.readers.splits import Splits
from stoker.readers.texts.scan import Scan
from stoker.readers.texts.stream import StreamedSamples
from stoker.samples.info import Record
from stoker.samples.samples import Samples
from stoker.text.collate import PadCollate, TokenTally
from stoker.text.field import Text
from stoker.text.tokenizer import TextInputs, Tokenizer


def choose_tokenizer(splits: Splits, inputs: TextInputs, max_length: int | None) -> Tokenizer:
    """Load or train the tokenizer that a network expects.

    The tokenizer sees only training texts, so call `hold_out` first.

    Args:
        splits: The result of `read_texts` or `stream_texts`.
        inputs: The network's description of its text inputs.
        max_length: The maximum number of tokens in a sample. None uses the model's limit, up to
            512.

    Returns:
        The tokenizer, to pass to `tokenise`.

    Example:
        >>> tokenizer = choose_tokenizer(splits, scratch_inputs(), max_length=128)
    """
    if not isinstance(inputs, TextInputs):
        raise UserError(
            "This model has no tokenizer. Pass model=transformer or model=text_scratch, or "
            "give your own model the `inputs` that conf/model/text_scratch.yaml has."
        )

    def training_records(count: int) -> list[Record]:
        train = splits["train"]
        scan = _text_of(train).texts
        assert isinstance(scan, Scan)
        if isinstance(train, StreamedSamples):
            return [record for row, record in scan.pieces.spread(count) if train.has_row(row)]
        trains = np.zeros(len(scan), bool)
        trains[train.index_of(np.arange(len(train)))] = True
        return [record for row, record in scan.pieces.spread(count) if trains[row]]

    return inputs.tokenizer(training_records, max_length)


def tokenise(splits: Splits, tokenizer: Tokenizer, collate: PadCollate) -> None:
    """Tokenise the `text` field of every split, and cache the tokens.

    `splits` is changed in place. A stream caches no tokens, and is tokenised as it is read.

    Args:
        splits: The result of `read_texts` or `stream_texts`.
        tokenizer: The result of `choose_tokenizer`.
        collate: The collate function that pads the tokens of a batch.

    Example:
        >>> tokenise(splits, tokenizer, PadCollate.for_tokenizer(tokenizer, "longest", 1))
    """
    # A held-out validation split shares the field of the training split.
    cache, fields = splits.cache, dict[int, Text]()
    for split, samples in splits.items():
        texts = _text_of(samples).texts
        if isinstance(samples, StreamedSamples):
            splits[split] = samples.with_tokenizer(tokenizer, collate)
            continue
        if id(texts) not in fields:
            fields[id(texts)] = _text_of(samples).with_tokenizer(tokenizer, collate)
        splits[split] = samples.with_field("text", fields[id(texts)])
        if isinstance(texts, Scan):
            texts.keep(cache)
    splits.tally = tally = TokenTally(tokenizer)
    if fields:
        splits.settle_cache()
        first = next(iter(fields.values())).entry
        tally.truncated_share = first.notes["truncated"] / first.rows if first else 0
    elif cache.mode != "device":
        # The mode "device" is kept, so that the loaders can warn about it.
        cache.mode = "stream"
    splits.input_facts["tokenizer"] = tokenizer
    splits.preprocessing |= tokenizer.for_checkpoint()


def _text_of(samples: Samples) -> Text:
    return cast(Text, samples.fields["text"])
