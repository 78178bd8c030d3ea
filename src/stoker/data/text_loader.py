"""`stoker.text_loader`: the texts of `data=text`, for any loop."""

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.loader import DataLoader, Device, make_data
from stoker.data.text import TextData
from stoker.loading.cache import entry_name, fingerprint
from stoker.loading.plan import Shuffle
from stoker.loading.stamps import stamp
from stoker.paths import absolute
from stoker.pretrained.tokenizers import choose_tokenizer, stored_tokenizer
from stoker.samples.table import Record
from stoker.text.bpe import scratch_inputs
from stoker.text.tokenizer import TextInputs, Tokenizer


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
    settings = {"batch_size": 32, "sampler": Shuffle(), **settings, "root": root}
    data: Any = make_data(TextData, device, settings, inputs=scratch_inputs())
    data.inputs = TextInputs(partial(_cached_tokenizer, data, os.fspath(tokenizer)))
    return DataLoader.of(data, split, device)


def _cached_tokenizer(
    data: TextData, name: str, sample: Callable[[int], list[Record]], max_length: int | None
) -> Tokenizer:
    """To import transformers or to learn a vocabulary takes seconds, so the result is cached."""
    make: Callable[..., Tokenizer] = partial(choose_tokenizer, name)
    made_from: object
    if name == "text_scratch":
        rows = data.selections["train"].rows
        make, made_from = scratch_inputs().tokenizer, (data.version(), fingerprint(rows.tobytes()))
    elif files := _model_files(name):
        made_from = stamp(files), data.scans["train"].tables[0].columns.pair is None
    else:  # It has yet to be downloaded.
        return make(sample, max_length)

    def as_bytes() -> Iterator[np.ndarray]:
        values = make(sample, max_length).as_plain_values()
        yield np.frombuffer(json.dumps(values).encode(), np.uint8)

    key = entry_name("tokenizer", name, made_from, max_length)
    return stored_tokenizer(json.loads(data.store(key, as_bytes, 0, {}).values.tobytes()))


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
