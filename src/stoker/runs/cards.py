"""Samples as `report.html` shows them: a picture or a text, with a caption."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from stoker.errors import UserError
from stoker.images.device import ModelInputs, as_pictures, denormalize
from stoker.loading.batch import tensors_in
from stoker.reports.page import Card
from stoker.samples.trained import Trained
from stoker.training.batches import inputs_of, targets_of
from stoker.training.plain_data import Data


def sample_cards(data: Data, split: str, rows: np.ndarray, captions: list[str]) -> list[Card]:
    """These rows of a split. Images are cropped as for evaluation."""
    pictures: Any = [None] * len(rows)
    if data.splits.preprocessing.get("kind") == "images" and len(rows):
        batch = data.splits[split].for_training(False).fetcher()(rows, 0)
        pictures = as_pictures(batch["image"])
    by_row = {row: data.splits[split].name(row) for row in sorted(rows.tolist())}  # One reading.
    names = map(by_row.__getitem__, rows.tolist())
    return [Card(*parts) for parts in zip(captions, names, pictures, strict=True)]


def batch_cards(data: Data, trained: Trained, batch: Any, split: str) -> list[Card]:
    """A batch as the model is given it, with the normalising undone."""
    captions: list[str] = []
    with suppress(UserError, AttributeError, TypeError, IndexError):  # A user's may hold anything.
        captions = [_caption(target, trained) for target in targets_of(batch)]
    if data.gives_features and isinstance(batch, dict):
        return sample_cards(data, split, batch["index"].numpy(), captions)

    cards, depths = [], (1, 3, trained.preprocessing.get("channels"))
    if tokenizer := data.splits.tokenizer:
        texts = inputs_of(batch) if batch else {"input_ids": (), "attention_mask": ()}
        pairs = zip(texts["input_ids"], texts["attention_mask"], strict=True)
        cards = [Card("", tokenizer.decode(ids[mask.bool()].tolist())) for ids, mask in pairs]
    elif images := [t for t in tensors_in(batch) if t.ndim == 4 and t.shape[1] in depths]:
        cards = [
            Card("", "", picture) for picture in _pictures(images[0].float(), trained.preprocessing)
        ]
    elif tensors := tensors_in(inputs_of(batch) if captions else batch):
        rows = torch.atleast_1d(tensors[0]).double().numpy()
        cards = [Card("", np.array2string(row, 80, 3, threshold=12)) for row in rows]
    if len(captions) == len(cards):
        cards = [card._replace(caption=text) for card, text in zip(cards, captions, strict=True)]
    return cards


def _pictures(images: torch.Tensor, preprocessing: dict[str, Any]) -> np.ndarray:
    if "mean" in preprocessing:
        return denormalize(images, ModelInputs.among(preprocessing))
    return as_pictures(255 * (images - images.min()) / (images.max() - images.min() + 1e-9))


def _caption(target: torch.Tensor, trained: Trained) -> str:
    if not trained.classes:
        return ", ".join(f"{value:.7g}" for value in target.flatten()[:6].tolist())
    if target.shape not in ((), (len(trained.classes),)):  # Such as a mask.
        return ""
    if target.ndim and trained.kind != "tags" and not target.is_floating_point():  # Tokens' tags.
        return ""
    if not target.ndim:
        return trained.classes[int(target)]
    shares = {trained.classes[n]: float(target[n]) for n in target.nonzero()[:6, 0].tolist()}
    named = (name if share > 0.995 else f"{name} {share:.0%}" for name, share in shares.items())
    return ", ".join(named) or "no tag"
