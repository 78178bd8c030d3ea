"""`experiment=language`: fine-tune a language model on plain text."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric

from stoker import UserError, fields
from stoker.data import Splits
from stoker.pretrained import from_hub, load_model
from stoker.readers import DataFiles, document_splits, is_document, read_documents
from stoker.reports import Card
from stoker.text import MaxLength, Tokenizer, TokenTally
from stoker_project.recipes import generated
from stoker_project.recipes.base import RecipeData, RecipeModule

PROMPTS, PROMPT_TOKENS = 6, 32  # What the report shows of the model's writing.
Written = list[tuple[list[int], list[int]]]  # Prompts, and the tokens that it adds to each.


class LanguageData(RecipeData):
    """A batch is a dict of `input_ids`, `attention_mask` and `index`. Its rows are full."""

    data_option = "recipe_language"
    generate = staticmethod(generated.plain_text)

    def __init__(
        self,
        max_length: MaxLength = None,
        encoding: str | None = None,
        text_column: str = "text",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.max_length, self.encoding, self.text_column = max_length, encoding, text_column
        if self.folds:
            raise UserError("Folds would mix neighbouring rows of a text. Leave data.folds out.")

    def read(self, files: DataFiles) -> Splits:
        is_raw = files.recorded.get("is_raw_corpus", False)
        tokenizer, samples = self.inputs, {}
        length = files.model.facts["tokenizer"].max_length if files.model else self.max_length
        for split, own in document_splits(files, is_raw).items():
            texts = []
            for path in own:
                documents = []
                with files.reading(path):
                    documents = [*read_documents(path, self.encoding, self.text_column, is_raw)]
                for name, document in documents:
                    if document and not document.isspace():
                        texts.append(document)
                    else:
                        files.leave_out(name, "It is empty.")
            if not texts:
                raise UserError(f"{own[0]} is empty. Give the {split} split some text.")
            text = fields.Text(texts, tokenizer, pack=length or 128)
            samples[split], tokenizer = files.samples(text=text), text.tokenizer
        splits = files.splits(samples, is_document, is_raw_corpus=is_raw)
        splits.tally = TokenTally(tokenizer, truncated_share=0)
        if "train" in splits and self.val_share:
            self.hold_out_the_end(splits)
        return splits

    def hold_out_the_end(self, splits: Splits) -> None:
        """Neighbouring rows are parts of one passage, so drawn ones would flatter the score."""
        count = max(1, round(self.val_share * len(splits["train"])))
        for split in ["test", "val"] if len(splits) == 1 else {"val"} - splits.keys():
            whole = splits["train"]
            if len(whole) <= count:
                raise UserError(
                    f"{splits.name} is too short to hold out its end. Give it more text, or lower "
                    "data.max_length or data.val_share."
                )
            splits["train"], splits[split] = map(whole.only, (slice(-count), slice(-count, None)))

    def cards(self, split: str, batch: Any, written: Written) -> Iterator[Card]:
        """For the report: how the model goes on from the starts of some rows."""
        decode = self.splits.tokenizer.decode
        for prompt, continuation in written:
            yield Card(decode(prompt), decode(continuation))


class CausalModel(nn.Module):
    """Any Hugging Face language model. A checkpoint's `definition` spares the download."""

    def __init__(self, tokenizer: Tokenizer, name: str, definition: str | None = None) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        with from_hub(tokenizer.name, "a language model"):
            self.model = load_model(AutoModelForCausalLM, tokenizer.name, definition)
        self.definition = self.model.config.to_json_string(use_diff=False)
        config, self.pad_id = self.model.config, tokenizer.pad_id
        if not getattr(config, "is_decoder", True) and hasattr(config, "type_vocab_size"):
            raise UserError(f"model.name={name} sees the tokens that follow. Choose a decoder.")
        self.train()  # from_pretrained returns it in eval mode.

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits

    def continued(self, prompts: torch.Tensor) -> torch.Tensor:
        """The likeliest tokens to follow each prompt, and as many as it has."""
        length, is_real = prompts.shape[1], torch.ones_like(prompts)
        settings = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False}
        tokens = self.model.generate(
            prompts, attention_mask=is_real, pad_token_id=self.pad_id, **settings
        )
        return tokens[:, length:]


class LanguageModel(RecipeModule):
    """Predicts each token from those before it in its row. It logs `perplexity`."""

    network: CausalModel

    def __init__(self, **shared: Any) -> None:
        super().__init__(**shared)
        self.token_loss = MeanMetric()

    def forward(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """For each row: the sum of its tokens' losses, and their number."""
        tokens, is_real = batch["input_ids"], batch["attention_mask"].bool()
        # Moving the targets, and not the logits, spares a copy of the largest tensor.
        is_scored = is_real & is_real.roll(-1, dims=1)
        is_scored[:, -1] = False
        logits, targets = self.network(tokens, batch["attention_mask"]), tokens.roll(-1, dims=1)
        losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return (losses.view_as(tokens) * is_scored).sum(dim=1), is_scored.sum(dim=1)

    def loss(self, batch: Any) -> torch.Tensor:
        totals, counts = self(batch)
        return totals.sum() / counts.sum().clamp(min=1)

    def evaluate(self, batch: Any, batch_idx: int) -> Written:
        totals, counts = self(batch)
        self.token_loss.update(totals / counts.clamp(min=1), counts)
        length = min(PROMPT_TOKENS, batch["input_ids"].shape[1] // 2)
        prompts = batch["input_ids"][counts == counts.max()][:PROMPTS, :length]
        if batch_idx or not length:
            return []
        return [*zip(prompts.tolist(), self.network.continued(prompts).tolist(), strict=True)]

    def scores(self) -> dict[str, torch.Tensor]:
        return {"perplexity": self.token_loss.compute().exp()}

    def predict_step(self, batch: Any) -> dict[str, torch.Tensor]:
        """`predictions.csv` has the text of each row, and this."""
        totals, counts = self(batch)
        return {"perplexity": (totals / counts).exp()}
