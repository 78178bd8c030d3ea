"""`stoker.image_loader` and `stoker.text_loader`: the built-in readers, for any training loop."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker.cache.cache import Key
from stoker.cache.stamps import stamp
from stoker.core.annotations import parameters_of
from stoker.core.errors import UserError
from stoker.core.paths import absolute, is_url
from stoker.images.augment import Augment
from stoker.images.crops import Size
from stoker.images.device import ModelInputs
from stoker.loading.loader import DataLoader, Device
from stoker.loading.plan import Sampler, Shuffle
from stoker.loading.pool import WorkerPool
from stoker.loading.run_loader import _on_own_pool, settings_of
from stoker.loading.settings import Positive
from stoker.readers.images.find import read_folders, read_lists
from stoker.readers.images.read import ImageOptions, read_images
from stoker.readers.splits import SPLIT_KEYS, Splits, check, hold_out
from stoker.readers.tables.table import Columns
from stoker.readers.texts.read import TextOptions, read_texts
from stoker.readers.texts.tokens import choose_tokenizer, tokenise
from stoker.readers.tree import is_table
from stoker.text.collate import PadCollate, Padding
from stoker.text.pretrained import stored_tokenizer, transformer_inputs
from stoker.text.tokenizer import MaxLength, Tokenizer, scratch_inputs

_BATCH_KEYS = {
    "max_length": (MaxLength, None),
    "padding": (Padding, "longest"),
    "pad_multiple": (Positive, 1),
    "bucket": (bool, True),
    "sampler": (object, Shuffle()),
}


def loader_of(
    splits: Splits, split: str, sampler: Sampler, bucket: bool = False
) -> DataLoader[Any]:
    """Return a DataLoader for one of the splits that a reader has returned."""
    if split not in splits:
        raise UserError(f"{splits.name} has no split {split!r}. It has {', '.join(splits)}.")
    check(splits)
    pool = WorkerPool.for_samples(
        {split: splits[split]}, splits.context, splits.cache, on_sample_error=splits.on_sample_error
    )
    made = _on_own_pool(pool, sampler, bucket, keeps_index=False)
    made.data = splits
    return made


def image_loader(
    root: str | os.PathLike[str] | None = None,
    split: str = "train",
    *,
    image_size: Size = 224,
    augment: Augment | str = "imagenet",
    device: Device = None,
    **settings: Any,
) -> DataLoader:
    """Return a DataLoader for images in class folders, or in a table of paths and labels.

    The images are normalised `float32` tensors. The `train` split is shuffled and augmented.

    Args:
        root: A folder, a table or a URL.
        split: "train", "val" or "test". If the data has no validation split, one is held out from
            the training split.
        image_size: The height and width of the images in a batch.
        augment: "imagenet", "cifar", "none" or an `Augment`.
        device: If given, batches are moved to this device.
        **settings: The `data.*` and `loader.*` keys without their prefixes, and `seed`.
            `batch_size` is 32 by default.

    Returns:
        A DataLoader whose batches are dicts of `image`, `label` and `index`.

    Example:
        >>> loader = stoker.image_loader("photos", image_size=64, batch_size=128)
        >>> for batch in loader:
        ...     loss = criterion(model(batch["image"]), batch["label"])
    """
    place = os.fspath(root or settings.get("train") or "")
    is_list = is_table(place) if is_url(place) else absolute(place).is_file()
    is_list |= bool(settings.keys() & {"image_dir", "path_column", "label_column"})
    objects = {
        "reader": read_lists if is_list else read_folders,
        "inputs": ModelInputs(),
        "sampler": Shuffle(),
    }
    known = parameters_of(ImageOptions)[0] | SPLIT_KEYS | dict.fromkeys(objects, object)
    settings = {"batch_size": 32, **objects, **settings, "root": root, "image_size": image_size}
    context, keys = settings_of(settings, known, device)
    reader, inputs, sampler = map(keys.pop, objects)
    of_split = {key: keys.pop(key) for key in SPLIT_KEYS if key in keys}

    splits = read_images(reader, ImageOptions(**keys), inputs, context)
    hold_out(splits, **of_split)
    splits.update({name: samples.with_augment(augment) for name, samples in splits.items()})
    return loader_of(splits, split, sampler)


def text_loader(
    root: str | os.PathLike[str] | None = None,
    split: str = "train",
    *,
    tokenizer: str | os.PathLike[str],
    device: Device = None,
    **settings: Any,
) -> DataLoader:
    """Return a DataLoader for a table of labelled texts.

    Args:
        root: A table, a folder or a URL.
        split: "train", "val" or "test". If the data has no validation split, one is held out from
            the training split.
        tokenizer: The name or folder of a Hugging Face model, or "text_scratch" to train a
            tokenizer on the training split. The tokenizer is available as `loader.data.tokenizer`.
        device: If given, batches are moved to this device.
        **settings: The `data.*` and `loader.*` keys without their prefixes, and `seed`.
            `batch_size` is 32 by default.

    Returns:
        A DataLoader whose batches are dicts of `input_ids`, `attention_mask`, `label` and `index`.

    Example:
        >>> loader = stoker.text_loader("reviews.csv", tokenizer="text_scratch", batch_size=16)
        >>> for batch in loader:
        ...     logits = model(batch["input_ids"], batch["attention_mask"])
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
    """Return the tokenizer, from the cache if possible.

    Importing transformers or training a vocabulary takes seconds.
    """
    inputs = scratch_inputs() if name == "text_scratch" else transformer_inputs(name)
    make = partial(choose_tokenizer, splits, inputs, max_length)
    made_from: object
    if name == "text_scratch":
        made_from = splits.version, splits["train"].digest()
    elif files := _model_files(name):
        made_from = stamp(files), Columns(*splits.preprocessing["columns"]).pair is None
    else:
        # The model has not been downloaded yet.
        return make()

    def as_bytes() -> Iterator[np.ndarray]:
        yield np.frombuffer(json.dumps(make().as_plain_values()).encode(), np.uint8)

    entry = splits.cache.open(Key("tokenizer", name, (made_from, max_length)), as_bytes)
    return stored_tokenizer(json.loads(entry.values.tobytes()))


def _model_files(name: str) -> list[Path]:
    """List the files in a model's folder, or in its most recently downloaded revision."""
    folder = absolute(name)
    if not folder.is_dir():
        from huggingface_hub.constants import HF_HUB_CACHE

        model = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        if not (model / "refs/main").is_file():
            return []
        folder = model / "snapshots" / (model / "refs/main").read_text("ascii").strip()
    return sorted(path for path in folder.glob("*") if path.is_file())
