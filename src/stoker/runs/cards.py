"""Samples as `report.html` and the doctor show them: a picture or a text, with a caption."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from stoker.errors import UserError
from stoker.fields.image import Image
from stoker.images.device import as_pictures
from stoker.loading.batch import tensors_in
from stoker.reports.page import Card
from stoker.samples.trained import Trained
from stoker.training.batches import inputs_of, targets_of
from stoker.training.plain_data import Data


def sample_cards(data: Data, split: str, rows: np.ndarray, captions: list[str]) -> list[Card]:
    """Return cards for these samples of a split. Images are cropped as for evaluation."""
    samples = data.splits[split].for_training(False)
    pictures: Sequence[Any] = [None] * len(rows)
    if isinstance(samples.inputs, Image) and len(rows):
        pictures = samples.show(samples.prepare(samples.fetcher()(rows, 0), train=False)) or []
    # A table is read only once if its rows are asked for in order.
    by_row = {row: samples.name(row) for row in sorted(rows.tolist())}
    names = map(by_row.__getitem__, rows.tolist())
    return [Card(*parts) for parts in zip(captions, names, pictures, strict=True)]


def batch_cards(data: Data, trained: Trained, batch: Any, split: str) -> list[Card]:
    """Return cards for a batch as the model is given it, with the normalisation undone."""
    captions: list[str] = []
    # A user's batch may hold anything.
    with suppress(UserError, AttributeError, TypeError, IndexError):
        captions = [_caption(target, trained) for target in targets_of(batch)]
    if data.gives_features and isinstance(batch, dict):
        return sample_cards(data, split, batch["index"].numpy(), captions)
    shown = None
    if split in data.splits:
        # A hook of the user's may have changed the batch's form.
        with suppress(KeyError, TypeError):
            shown = data.splits[split].show(batch)
    shown = shown or _shown_by_shape(batch, has_targets=bool(captions))
    captions = captions if len(captions) == len(shown) else [""] * len(shown)
    return [
        Card(caption, each) if isinstance(each, str) else Card(caption, "", each)
        for caption, each in zip(captions, shown, strict=True)
    ]


def _shown_by_shape(batch: Any, has_targets: bool) -> list[np.ndarray | str]:
    """Show a batch that no field has made: as pictures if it seems to hold any, or as numbers."""
    if images := [t.float() for t in tensors_in(batch) if t.ndim == 4 and t.shape[1] in (1, 3)]:
        low, high = images[0].min(), images[0].max()
        return [*as_pictures(255 * (images[0] - low) / (high - low + 1e-9))]
    tensors = tensors_in(inputs_of(batch) if has_targets else batch)
    rows = torch.atleast_1d(tensors[0]).double().numpy(force=True) if tensors else []
    return [np.array2string(row, 80, 3, threshold=12) for row in rows]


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
