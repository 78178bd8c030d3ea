"""`experiment=language`: fine-tune a language model on plain text."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Annotated, Any

import torch
from annotated_types import Ge
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric

from stoker import Samples, UserError, fields
from stoker.data import Splits
from stoker.pretrained import from_hub, load_model
from stoker.readers import DataFiles, document_splits, is_document, read_documents
from stoker.reports import Card
from stoker.text import MaxLength, Tokenizer, TokenTally
from stoker_project.recipes import generated
from stoker_project.recipes.base import RecipeData, RecipeModule

# The report shows this many prompts, and the model continues each prompt by this many tokens.
PROMPTS, PROMPT_TOKENS = 6, 32
# A text that a trained model is given is not cut into rows, so it needs a higher limit.
WHOLE = 1 << 20


class LanguageData(RecipeData):
    """Text in full rows of tokens. A batch is a dict of `input_ids`, `attention_mask` and `index`.

    With `max_new_tokens`, the input of a trained model is a list of prompts to continue.
    """

    data_option = "recipe_language"
    generate = staticmethod(generated.plain_text)

    def __init__(
        self,
        max_length: MaxLength = None,
        encoding: str | None = None,
        text_column: str = "text",
        max_new_tokens: Annotated[int, Ge(1)] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.max_length, self.encoding, self.text_column = max_length, encoding, text_column
        self.max_new_tokens = max_new_tokens
        if self.folds:
            raise UserError("Folds would mix neighbouring rows of a text. Leave data.folds out.")

    def read(self, files: DataFiles) -> Splits:
        is_raw = files.recorded.get("is_raw_corpus", False)
        are_prompts = bool(self.max_new_tokens) and not files.needs_labels
        tokenizer, samples = self.inputs, {}
        length = files.model.facts["tokenizer"].max_length if files.model else self.max_length
        for split, own in document_splits(files, is_raw).items():
            texts = []
            for path in own:
                documents = []
                with files.reading(path):
                    settings = self.encoding, self.text_column, is_raw, are_prompts
                    documents = [*read_documents(path, *settings)]
                for name, document in documents:
                    if document and not document.isspace():
                        texts.append(document)
                    else:
                        files.leave_out(name, "It is empty.")
            if not texts:
                raise UserError(f"{own[0]} is empty. Give the {split} split some text.")
            size = {"max_length": WHOLE} if are_prompts else {"pack": length or 128}
            text = fields.Text(texts, tokenizer, None, **size)
            samples[split], tokenizer = files.samples(text=text), text.tokenizer
        splits = files.splits(samples, is_document, is_raw_corpus=is_raw)
        splits.tally = TokenTally(tokenizer, truncated_share=0)
        if "train" in splits and self.val_share:
            self.hold_out_the_end(splits)
        return splits

    def hold_out_the_end(self, splits: Splits) -> None:
        """Hold out the last rows of the text.

        Neighbouring rows are parts of one passage, so a random split would inflate the score.
        """
        count = max(1, round(self.val_share * len(splits["train"])))
        for split in ["test", "val"] if len(splits) == 1 else {"val"} - splits.keys():
            whole = splits["train"]
            if len(whole) <= count:
                raise UserError(
                    f"{splits.name} is too short to hold out its end. Give it more text, or lower "
                    "data.max_length or data.val_share."
                )
            splits["train"], splits[split] = map(whole.only, (slice(-count), slice(-count, None)))

    def empty_input(self) -> dict[str, fields.Field]:
        assert self.context.new_input
        tokenizer = self.context.new_input.model.facts["tokenizer"]
        return {"text": fields.Text([], replace(tokenizer, max_length=WHOLE))}

    def answers(self, samples: Samples, predictions: Iterable[tuple[int, Any]]) -> list[Any]:
        """Return the perplexity of each text, or its continuation if `max_new_tokens` is set."""
        ordered = [outputs for _, outputs in sorted(predictions, key=lambda pair: pair[0])]
        if self.max_new_tokens:
            return [outputs["continuation"] for outputs in ordered]
        return [float(outputs["perplexity"]) for outputs in ordered]

    def cards(self, split: str, batch: Any, written: list[tuple[str, str]]) -> Iterator[Card]:
        """Yield the start of some rows, each with the model's continuation."""
        for prompt, continuation in written:
            yield Card(prompt, continuation)


def rows_of(batch: Any) -> list[list[int]]:
    """Return the tokens of each row of a batch, without padding."""
    pairs = zip(batch["input_ids"].cpu(), batch["attention_mask"].cpu().bool(), strict=True)
    return [tokens[is_real].tolist() for tokens, is_real in pairs]


class CausalModel(nn.Module):
    """A Hugging Face causal language model.

    `definition` is the model's config as JSON, which checkpoints store. With a `definition`, the
    network is rebuilt without a download.
    """

    def __init__(self, tokenizer: Tokenizer, name: str, definition: str | None = None) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        with from_hub(tokenizer.name, "a causal language model"):
            self.model = load_model(AutoModelForCausalLM, tokenizer.name, definition)
        self.definition = self.model.config.to_json_string(use_diff=False)
        self.tokenizer = tokenizer
        # The most tokens that the model takes at once.
        self.positions = getattr(self.model.config, "max_position_embeddings", None) or WHOLE
        self.model.generation_config.update(
            eos_token_id=tokenizer.end_id, pad_token_id=tokenizer.pad_id
        )
        if definition is None and not self.is_causal():
            raise UserError(
                f"model.name={name} is not a causal language model, because its encoder sees the "
                "tokens that follow. Choose a decoder, such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        # `from_pretrained` returns the model in eval mode.
        self.train()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits

    @torch.no_grad()
    def is_causal(self) -> bool:
        """Return True if the model has no encoder, and its outputs ignore all later tokens."""
        tokens = torch.tensor([[5, 6, 7, 8], [5, 9, 10, 11]])
        first, second = self(tokens, torch.ones_like(tokens))[:, 0]
        has_encoder = hasattr(self.model.config, "encoder_layers")
        return not has_encoder and bool((first - second).abs().max() <= 1e-4 * first.abs().max())

    def continued(self, prompts: list[list[int]], max_new_tokens: int) -> list[str]:
        """Continue each prompt with the most likely tokens, until the model ends the text."""
        count = min(max_new_tokens, self.positions // 2)
        width = min(max(map(len, prompts)), self.positions - count)
        if any(len(prompt) > width for prompt in prompts):
            warnings.warn(f"The model sees only the last {width} tokens of a prompt.", stacklevel=1)
            prompts = [prompt[-width:] for prompt in prompts]
        # Generation appends to the right, so the prompts are padded on the left.
        padded = [[-1] * (width - len(prompt)) + prompt for prompt in prompts]
        tokens = torch.tensor(padded, device=self.model.device)
        generated = self.model.generate(
            tokens.where(tokens >= 0, self.tokenizer.pad_id),
            attention_mask=(tokens >= 0).long(),
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            max_length=width + count,
            max_new_tokens=None,
        )
        stops = self.model.generation_config.eos_token_id
        stops, texts = stops if isinstance(stops, list) else [stops], []
        for prompt, added in zip(prompts, generated[:, width:].tolist(), strict=True):
            added = [*takewhile(lambda token: token not in stops, added)]
            # Some tokenizers would drop the leading space if they decoded the new tokens alone.
            before, whole = map(self.tokenizer.decode, (prompt, prompt + added))
            texts.append(whole[len(before) :])
        return texts


class LanguageModel(RecipeModule):
    """A module that predicts each token from the earlier tokens of its row, and logs perplexity."""

    network: CausalModel

    def __init__(self, **shared: Any) -> None:
        super().__init__(**shared)
        self.token_loss = MeanMetric()

    @property
    def max_new_tokens(self) -> int:
        """The value of `data.max_new_tokens` in the current command, or 0."""
        return getattr(self.data, "max_new_tokens", None) or 0

    def is_target(self, batch: Any) -> torch.Tensor:
        """Return a mask of the tokens that the model has to predict."""
        return batch["attention_mask"].bool()

    def forward(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the sum of each row's token losses, and the number of those tokens."""
        tokens, is_real = batch["input_ids"], batch["attention_mask"].bool()
        # Shifting the targets instead of the logits avoids a copy of the largest tensor.
        is_scored = is_real & self.is_target(batch).roll(-1, dims=1)
        is_scored[:, -1] = False
        logits, targets = self.network(tokens, batch["attention_mask"]), tokens.roll(-1, dims=1)
        losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return (losses.view_as(tokens) * is_scored).sum(dim=1), is_scored.sum(dim=1)

    def loss(self, batch: Any) -> torch.Tensor:
        totals, counts = self(batch)
        return totals.sum() / counts.sum().clamp(min=1)

    def evaluate(self, batch: Any, batch_idx: int) -> list[tuple[str, str]]:
        totals, counts = self(batch)
        self.token_loss.update(totals / counts.clamp(min=1), counts)
        return [] if batch_idx else self.examples({k: v[:PROMPTS] for k, v in batch.items()})

    def examples(self, batch: Any) -> list[tuple[str, str]]:
        """Return a prompt from each row of a batch, with the text that the model adds to it."""
        length = max(1, min(PROMPT_TOKENS, batch["input_ids"].shape[1] // 2))
        prompts = [row[:length] for row in rows_of(batch)]
        continuations = self.network.continued(prompts, length)
        return [*zip(map(self.network.tokenizer.decode, prompts), continuations, strict=True)]

    def scores(self) -> dict[str, torch.Tensor]:
        return {"perplexity": self.token_loss.compute().exp()}

    def predict_step(self, batch: Any) -> dict[str, Any]:
        """Return each row's perplexity, or its continuation if `data.max_new_tokens` is set."""
        if self.max_new_tokens:
            return {"continuation": self.network.continued(rows_of(batch), self.max_new_tokens)}
        if (length := batch["input_ids"].shape[1]) > self.network.positions:
            raise UserError(
                f"A text has {length:,} tokens, and the model takes {self.network.positions:,}. "
                "Shorten the text, or score its file with task=predict."
            )
        totals, counts = self(batch)
        return {"perplexity": (totals / counts).exp()}
