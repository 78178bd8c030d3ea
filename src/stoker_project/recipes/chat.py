"""`experiment=chat`: fine-tune a chat model on conversations, with the loss on its replies only."""

import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
from annotated_types import Ge

from stoker import Samples, fields
from stoker.data import Splits
from stoker.readers import DataFiles, read_conversations
from stoker.reports import Card
from stoker.text import ChatTemplate, MaxLength
from stoker_project.recipes.base import RecipeData
from stoker_project.recipes.language import LanguageModel, rows_of

# A batch's `labels` have this value for every token that is not part of a reply.
NO_LABEL = -100
# The report shows this many tokens of each generated reply.
SHOWN_TOKENS = 48

Predictions = Iterable[tuple[int, dict[str, Any]]]


def sums(folder: Path) -> None:
    """Write a small dataset of conversations about addition."""
    pairs = [(left, right) for left in range(2, 14) for right in range(2, 14)]
    random.Random(0).shuffle(pairs)
    for split, own in {"train": pairs[32:], "val": pairs[16:32], "test": pairs[:16]}.items():
        with open(folder / f"{split}.jsonl", "w", encoding="utf-8") as file:
            for left, right in own:
                turns = [f"What is {left} + {right}?", f"It is {left + right}."]
                turns += ["And twice that?", f"It is {2 * (left + right)}."] * (left % 2)
                roles = ["user", "assistant"] * 2
                messages = [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]
                print(json.dumps({"messages": messages}), file=file)


class ChatData(RecipeData):
    """Conversations. A batch is a dict of `input_ids`, `attention_mask`, `labels` and `index`."""

    data_option = "recipe_chat"
    generate = staticmethod(sums)

    def __init__(
        self,
        max_length: MaxLength = None,
        chat_template: str | None = None,
        prompt_column: str | None = None,
        response_column: str | None = None,
        max_new_tokens: Annotated[int, Ge(1)] = 256,
        encoding: str | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.max_length, self.chat_template = max_length, chat_template
        self.columns = prompt_column, response_column
        self.max_new_tokens, self.encoding = max_new_tokens, encoding

    def read(self, files: DataFiles) -> Splits:
        return read_conversations(
            files, self.inputs, self.max_length, self.chat_template, self.encoding, *self.columns
        )

    def empty_input(self) -> dict[str, fields.Field]:
        return {"text": fields.Conversations([], self.inputs, as_prompts=True)}

    def answers(self, samples: Samples, predictions: Predictions) -> list[str]:
        """Return the reply to each prompt or conversation."""
        return [outputs["reply"] for _, outputs in sorted(predictions, key=lambda pair: pair[0])]

    def write_predictions(self, predictions: Predictions, folder: Path) -> Path:
        """Write a line of JSON for each input, with its `messages` and the model's `reply`."""
        samples, path = self.splits["test"], folder / "predictions.jsonl"
        # An index counts skipped lines too, as the rows of the field do.
        with open(path, "w", encoding="utf-8") as file:
            for index, outputs in sorted(predictions, key=lambda pair: pair[0]):
                record = {"messages": samples.inputs.original(index).messages, **outputs}
                print(json.dumps(record, ensure_ascii=False), file=file)
        return path

    def cards(self, split: str, batch: Any, written: list[tuple[str, str]]) -> Iterator[Card]:
        """Yield the first prompt of some conversations, with the reply that the model generated."""
        for prompt, reply in written:
            yield Card(f"reply: {reply}", prompt)

    def prediction_cards(self, samples: Samples, index: int, outputs: Any) -> Iterator[Card]:
        """Yield the last message of an input, with the model's reply."""
        prompt = samples.inputs.original(index).messages[-1]["content"]
        yield Card(f"reply: {outputs['reply']}", prompt)


class ChatModel(LanguageModel):
    """A language model that learns only the assistant's tokens, and logs their `perplexity`."""

    def __init__(self, **shared: Any) -> None:
        super().__init__(**shared)
        # Generation stops at the end of the assistant's turn. An export records these ids too.
        stop_ids = ChatTemplate(self.network.tokenizer).stop_ids
        self.network.model.generation_config.eos_token_id = stop_ids

    def is_target(self, batch: Any) -> torch.Tensor:
        return batch["labels"] != NO_LABEL

    def examples(self, batch: Any) -> list[tuple[str, str]]:
        starts = self.is_target(batch).int().argmax(dim=1).clamp(min=1).tolist()
        prompts = [row[:start] for row, start in zip(rows_of(batch), starts, strict=True)]
        replies = self.network.continued(prompts, SHOWN_TOKENS)
        return [*zip(map(self.network.tokenizer.decode, prompts), replies, strict=True)]

    def predict_step(self, batch: Any) -> dict[str, Any]:
        """Generate the reply to each prompt of the batch."""
        replies = self.network.continued(rows_of(batch), self.max_new_tokens)
        return {"reply": [reply.strip() for reply in replies]}
