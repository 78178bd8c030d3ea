"""`stoker.text_loader`: the texts of `data=text`, for any loop."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker.annotations import parameters_of
from stoker.data.loader import DataLoader, Device
from stoker.data.run_loader import loader_of, settings_of
from stoker.data.splits import Splits
from stoker.data.validation import SPLIT_KEYS, hold_out
from stoker.loading.cache_front import Key
from stoker.loading.plan import Shuffle
from stoker.loading.settings import Positive
from stoker.loading.stamps import stamp
from stoker.paths import absolute
from stoker.pretrained.tokenizers import stored_tokenizer, transformer_inputs
from stoker.readers.texts.read import TextOptions, read_texts
from stoker.readers.texts.tokens import choose_tokenizer, tokenise
from stoker.tables.table import Columns
from stoker.text.bpe import scratch_inputs
from stoker.text.collate import PadCollate, Padding
from stoker.text.tokenizer import MaxLength, Tokenizer

_BATCH_KEYS = {
    "max_length": (MaxLength, None),
    "padding": (Padding, "longest"),
    "pad_multiple": (Positive, 1),
    "bucket": (bool, True),
    "sampler": (object, Shuffle()),
}


def text_loader(
    root: str | os.PathLike[str] | None = None,
    split: str = "train",
    *,
    tokenizer: str | os.PathLike[str],
    device: Device = None,
    **settings: Any,
) -> DataLoader:
    """Dicts of `input_ids`, `attention_mask`, `label` and `index` from a table of labelled texts.

    `tokenizer` is a Hugging Face model's name or folder, or `text_scratch` to learn one from the
    training split; it becomes `loader.data.tokenizer`. Other keywords are the `data.*` and
    `loader.*` keys, and `seed`.
    """
    known = parameters_of(TextOptions)[0] | SPLIT_KEYS
    known |= {key: hint for key, (hint, _) in _BATCH_KEYS.items()}
    context, keys = settings_of({"batch_size": 32, **settings, "root": root}, known, device)
    max_length, padding, multiple, bucket, sampler = (
        keys.pop(key, default) for key, (_, default) in _BATCH_KEYS.items()
    )
    of_split = {key: keys.pop(key) for key in SPLIT_KEYS if key in keys}

    splits = read_texts(TextOptions(**keys), context)
    hold_out(splits, **of_split)
    chosen = _cached_tokenizer(splits, os.fspath(tokenizer), max_length)
    tokenise(splits, chosen, PadCollate.for_tokenizer(chosen, padding, multiple))
    return loader_of(splits, split, sampler, bucket)


def _cached_tokenizer(splits: Splits, name: str, max_length: int | None) -> Tokenizer:
    """To import transformers or to learn a vocabulary takes seconds, so the result is cached."""
    inputs = scratch_inputs() if name == "text_scratch" else transformer_inputs(name)
    make = partial(choose_tokenizer, splits, inputs, max_length)
    made_from: object
    if name == "text_scratch":
        made_from = splits.version, splits["train"].digest()
    elif files := _model_files(name):
        made_from = stamp(files), Columns(*splits.preprocessing["columns"]).pair is None
    else:  # It has yet to be downloaded.
        return make()

    def as_bytes() -> Iterator[np.ndarray]:
        yield np.frombuffer(json.dumps(make().as_plain_values()).encode(), np.uint8)

    entry = splits.cache.open(Key("tokenizer", name, (made_from, max_length)), as_bytes)
    return stored_tokenizer(json.loads(entry.values.tobytes()))


def _model_files(name: str) -> list[Path]:
    """Those in the model's folder, or in the revision of it that was last downloaded."""
    folder = absolute(name)
    if not folder.is_dir():
        from huggingface_hub.constants import HF_HUB_CACHE

        model = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        if not (model / "refs/main").is_file():
            return []
        folder = model / "snapshots" / (model / "refs/main").read_text("ascii").strip()
    return sorted(path for path in folder.glob("*") if path.is_file())
