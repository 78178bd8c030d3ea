"""Choose a tokenizer for some texts, and tokenise each split once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers

from stoker.console import say
from stoker.data.cache import Cache
from stoker.data.splits import Splits
from stoker.errors import UserError
from stoker.fields.samples import Samples
from stoker.fields.text import Text
from stoker.loading.cache import Entry, build_in_memory, entry_name
from stoker.loading.host import node_cores
from stoker.loading.parallel import in_parallel
from stoker.readers.texts.kept import KeptTexts
from stoker.readers.texts.read import ScannedTexts
from stoker.readers.texts.scan import Scan
from stoker.readers.texts.streamed import StreamedSamples
from stoker.tables.table import Columns, Record
from stoker.text.collate import PadCollate
from stoker.text.tally import TokenTally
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
        scan = scan_of(train)
        assert scan
        if isinstance(train, StreamedSamples):
            return [record for row, record in scan.pieces.spread(count) if train.has_row(row)]
        trains = np.zeros(len(scan), bool)
        trains[train.index_of(np.arange(len(train)))] = True
        return [record for row, record in scan.pieces.spread(count) if trains[row]]

    return inputs.tokenizer(training_records, max_length)


def tokenise(splits: Splits, tokenizer: Tokenizer, collate: PadCollate) -> None:
    """Give every split a `Text` field, whose tokens are in the cache. A stream caches none."""
    cache, has_pairs = splits.cache, Columns(*splits.preprocessing["columns"]).pair is not None
    fields: dict[Scan | None, Text] = {}  # A hold-out shares training's.
    for split, samples in splits.items():
        if isinstance(samples, StreamedSamples):
            splits[split] = samples.with_tokenizer(tokenizer, collate)
            continue
        if (scan := scan_of(samples)) not in fields:
            tokens = _tokens_of(scan, tokenizer, cache) if scan else build_in_memory(iter(()), {})
            texts = KeptTexts(scan, cache.store) if scan else []
            fields[scan] = Text.tokenised(texts, tokens, tokenizer, collate, has_pairs)
        splits[split] = samples.with_field("text", fields[scan])

    splits.tally = tally = TokenTally(tokenizer)
    if fields:
        cache.settle([field.entry for field in fields.values()])
        first = next(iter(fields.values())).entry
        tally.truncated_share = first.notes.get("truncated", 0) / max(1, first.rows)
    elif cache.mode != "device":  # Of that the loaders warn.
        cache.mode = "stream"
    splits.input_facts["tokenizer"] = tokenizer
    splits.preprocessing |= tokenizer.for_checkpoint()


def scan_of(samples: Samples) -> Scan | None:
    """That of the files which some untokenised samples are in."""
    field = samples.fields["text"]
    assert isinstance(field, ScannedTexts), "These texts have been tokenised already."
    return field.scan


def _tokens_of(scan: Scan, tokenizer: Tokenizer, cache: Cache) -> Entry:
    """Each row's tokens. The entry's note `truncated` counts the texts that were cut."""
    notes: dict[str, Any] = {"truncated": 0}
    # With a cache, one rank tokenises while the others wait.
    threads = node_cores() if cache.is_on else cache.context.host.cores

    def encode(piece: int) -> tuple[list[np.ndarray], list[bool]]:
        return tokenizer.encode(scan.pieces.read(piece))

    def arrays() -> Iterator[np.ndarray]:
        if not cache.context.new_input:
            say("cache", f"tokenising {len(scan):,} texts of {scan.where}")
        pieces = in_parallel(encode, len(scan.pieces), threads=threads, chunk=1, label="tokenising")
        for rows, are_cut in pieces:
            notes["truncated"] += sum(are_cut)
            yield from rows
        scan.pieces.close()

    contents = tokenizer.definition.encode(), tokenizer.max_length, tokenizer.has_types
    name = entry_name("tokens", scan.where, scan.texts_digest, *contents, tokenizers.__version__)
    expected = min(2 * scan.file_bytes, 4 * tokenizer.max_length * len(scan))
    return cache.store(name, arrays, expected, notes)
