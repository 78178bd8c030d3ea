"""Count the tokens that a run trains on."""

from dataclasses import dataclass
from typing import Any

from stoker.text.tokenizer import Tokenizer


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
