"""Pad texts into a batch, and count how much of the batches is padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import default_collate

from stoker.samples.batch import Batch
from stoker.text.tokenizer import TYPE_SHIFT, Tokenizer

Padding = Literal["longest", "max_length"]


@dataclass(frozen=True)
class PadCollate:
    """Pads each batch to its own longest text. It is also a `collate_fn` for any `DataLoader`."""

    pad_id: int
    side: Literal["left", "right"] = "right"
    multiple: int = 1  # 8 suits tensor cores.
    min_length: int = 0
    max_length: int | None = None  # Rounding up to the multiple never goes beyond this.

    @classmethod
    def for_tokenizer(cls, tokenizer: Tokenizer, padding: Padding, multiple: int) -> "PadCollate":
        """With `padding=max_length`, every batch is as wide as the tokenizer's limit."""
        limit = tokenizer.max_length
        least = limit if padding == "max_length" else 0
        return cls(tokenizer.pad_id, tokenizer.pad_side, multiple, least, limit)

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        """Each sample has `input_ids`, and may have `token_type_ids`, a `label` and so on."""
        rows = [np.asarray(sample["input_ids"], np.int64) for sample in samples]
        if has_types := "token_type_ids" in samples[0]:
            types = (np.asarray(sample["token_type_ids"], np.int64) for sample in samples)
            rows = [row | kinds << TYPE_SHIFT for row, kinds in zip(rows, types, strict=True)]
        batch = self.stack(rows, has_types)
        for key in samples[0]:
            if key not in batch:
                batch[key] = default_collate([sample[key] for sample in samples])
        return batch

    def stack(self, rows: Sequence[np.ndarray], has_types: bool) -> Batch:
        lengths = np.array([len(row) for row in rows])
        return self.gather(np.concatenate(rows), lengths.cumsum() - lengths, lengths, has_types)

    def gather(
        self, tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray, has_types: bool
    ) -> Batch:
        """A batch of the runs of `tokens` that have these starts and lengths."""
        longest = max(lengths.tolist())
        rounded = -(-max(longest, self.min_length) // self.multiple) * self.multiple
        width = max(longest, min(rounded, self.max_length or rounded))
        if self.side == "right":
            places = np.arange(width)
            real = places < lengths[:, None]
        else:
            places, starts = np.arange(-width, 0), starts + lengths
            real = places >= -lengths[:, None]
        ids = np.where(
            real, tokens.take(starts[:, None] + places, mode="clip"), np.int64(self.pad_id)
        )
        batch = Batch(
            input_ids=torch.from_numpy(ids & (1 << TYPE_SHIFT) - 1 if has_types else ids),
            attention_mask=torch.from_numpy(real.astype(np.int64)),
        )
        if has_types:
            batch["token_type_ids"] = torch.from_numpy(ids >> TYPE_SHIFT)
        return batch


@dataclass
class TokenTally:
    """How much of the training batches is padding, and how many of their texts were cut."""

    tokenizer: Tokenizer
    truncated_share: float | None = None  # A stream knows it only from its batches.
    texts: int = 0
    truncated: int = 0
    real_tokens: int = 0
    tokens: int = 0

    def count(self, batch: Any) -> None:
        mask = batch["attention_mask"].numpy()
        self.texts += len(mask)
        self.truncated += getattr(batch, "truncated", 0)
        self.real_tokens += int(mask.sum())
        self.tokens += mask.size

    def report(self) -> dict[str, Any]:
        share = self.truncated_share
        text = {
            "model": self.tokenizer.name,
            "max_length": self.tokenizer.max_length,
            # A probe trains on no tokens.
            "real_token_share": self.real_tokens / self.tokens if self.tokens else None,
            "truncated_share": self.truncated / max(1, self.texts) if share is None else share,
        }
        return {"text": text}
