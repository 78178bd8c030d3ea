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
    """That of the network whose `inputs` these are. It sees none but training's texts."""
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
    """Give every split a `Text` field, whose tokens are in the cache. A stream caches none."""
    # A hold-out shares the field of the training split.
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
    elif cache.mode != "device":  # Of that the loaders warn.
        cache.mode = "stream"
    splits.input_facts["tokenizer"] = tokenizer
    splits.preprocessing |= tokenizer.for_checkpoint()


def _text_of(samples: Samples) -> Text:
    return cast(Text, samples.fields["text"])
