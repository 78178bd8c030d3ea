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
    """A `collate_fn` that pads each batch to its longest text. It works with any `DataLoader`.

    Args:
        pad_id: The id of the padding token.
        side: The side on which short texts are padded.
        multiple: The padded length is rounded up to a multiple of this. 8 suits tensor cores.
        min_length: Every batch is padded to at least this length.
        max_length: Padding never goes beyond this length. Longer texts are not truncated.

    Example:
        >>> batch = PadCollate(pad_id=0)([{"input_ids": [5, 6, 7]}, {"input_ids": [8]}])
        >>> batch["input_ids"].tolist()
        [[5, 6, 7], [8, 0, 0]]
    """

    pad_id: int
    side: Literal["left", "right"] = "right"
    multiple: int = 1
    min_length: int = 0
    max_length: int | None = None

    @classmethod
    def for_tokenizer(cls, tokenizer: Tokenizer, padding: Padding, multiple: int) -> "PadCollate":
        """Return the collate function for a tokenizer.

        With `padding="max_length"`, every batch is padded to the tokenizer's `max_length`.
        """
        limit = tokenizer.max_length
        least = limit if padding == "max_length" else 0
        return cls(tokenizer.pad_id, tokenizer.pad_side, multiple, least, limit)

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        """Collate dicts that have `input_ids`, and optionally `token_type_ids` and other keys."""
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
        """Return a padded batch of the slices of `tokens` with these starts and lengths."""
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
    """A running count of the padding and the truncated texts in the training batches.

    Assign it to `Splits.tally`, and the run reports the counts under `text` in `result.json`.

    Args:
        tokenizer: The tokenizer, whose name and `max_length` are reported.
        truncated_share: The fraction of texts that were truncated. With None, as for a stream,
            the fraction is measured on the batches.

    Example:
        >>> tally = TokenTally(tokenizer)
        >>> tally.count({"attention_mask": torch.tensor([[1, 1], [1, 0]])})
        >>> tally.report()["text"]["real_token_share"]
        0.75
    """

    tokenizer: Tokenizer
    truncated_share: float | None = None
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
            # A linear probe trains on cached features, so it counts no tokens.
            "real_token_share": self.real_tokens / self.tokens if self.tokens else None,
            "truncated_share": self.truncated / max(1, self.texts) if share is None else share,
        }
        return {"text": text}
