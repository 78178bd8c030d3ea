"""`experiment=tagging`: a tag for every word, such as its entity or its part of speech."""

import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import SumMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from stoker import UserError, fields
from stoker.data import Splits
from stoker.pretrained import from_hub, load_model
from stoker.readers import DataFiles, Sentence, SentenceReader, is_tagged_file
from stoker.reports import Card
from stoker.text import Tokenizer, entities, marked, marks_entities, stray_tags
from stoker_project.recipes import generated
from stoker_project.recipes.base import RecipeData, RecipeModule

NO_TAG = -100  # A batch's `labels` have this on all but the first token of each word.


class TaggingData(RecipeData):
    """A batch is a dict of `input_ids`, `attention_mask`, `labels` and `index`."""

    data_option = "recipe_tagging"
    generate = staticmethod(generated.tagged_sentences)

    def __init__(
        self,
        classes: list[str] | None = None,
        word_column: int | str | None = None,
        tag_column: int | str | None = None,
        encoding: str | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.names = [*map(str, classes or ())]
        self.columns = {"word_column": word_column, "tag_column": tag_column}
        self.encoding = encoding

    def read(self, files: DataFiles) -> Splits:
        # New files are read as training's were, unless the command says otherwise.
        for key, typed in self.columns.items():
            self.columns[key] = files.recorded.get(key) if typed is None else typed
        paths = [path for path in files.under() if is_tagged_file(path.name) or path == files.root]
        paths = [path for path in paths if ".conllu" in path.suffixes] or paths

        def split_of(path: Path) -> str | None:  # These two are CoNLL-2003's.
            return {".testa": "val", ".testb": "test"}.get(path.suffix) or files.split_of(path)

        found = {
            split: [sentence for path in own for sentence in self.sentences_of(files, split, path)]
            for split, own in files.by_split(paths, split_of, "tagged sentences").items()
        }
        tags = {tag for own in found.values() for sentence in own for tag in sentence.tags}
        classes = files.model.classes if files.model else self.names or sorted(tags)
        tokenizer, samples = self.inputs, {}
        for split, own in filter(lambda item: item[1], found.items()):
            given = [s.tags if files.needs_labels else classes[:1] * len(s.words) for s in own]
            words = fields.Words([s.words for s in own], given, tokenizer, classes, divide=True)
            samples[split], tokenizer = files.samples(words=words), words.tokenizer
        return files.splits(samples, is_tagged_file, words.classes, **self.columns)

    def sentences_of(self, files: DataFiles, split: str, path: Path) -> list[Sentence]:
        """A tag that is a number is a place in `data.classes`."""
        names = files.model.classes if files.model else self.names
        known_tags = () if files.needs_labels else names
        own = None
        with files.reading(path):
            own = SentenceReader(self.encoding, **self.columns, known_tags=known_tags).read(path)
        if own is None:
            return []
        if not own or (files.needs_labels and not all(sentence.tags for sentence in own)):
            if split != "test" or files.model:
                raise UserError(f"{path} has no sentences, or some with no tags. Check its form.")
            files.leave_out(path, "It has no tags to score.")
            return []
        by_number = {} if all(map(str.isdecimal, names)) else dict(enumerate(names))
        return [Sentence(words, [str(by_number.get(t, t)) for t in tags]) for words, tags in own]

    def cards(self, split: str, batch: Any, predicted: list[list[str]]) -> Iterator[Card]:
        """For the report: sentences that have entities, with those marked."""
        for row, labels, tags in zip(batch["index"], batch["labels"], predicted, strict=True):
            words, true = (
                self.splits[split].original(int(row)),
                tags_of(labels, labels, self.classes),
            )
            if len(words) > 5 and {*true} != {"O"}:
                yield Card(f"predicted: {marked(words, tags)}", f"true: {marked(words, true)}")

    def write_predictions(self, predictions: Iterable[tuple[int, Any]], folder: Path) -> Path:
        """CoNLL's columns: a word and its tag on each line, and a blank one after each sentence."""
        field: Any = self.splits["test"].fields["words"]
        # A long sentence was divided into several samples, which are joined again here.
        sentences = [*field.sentence_numbers, None]
        with open(folder / "predictions.conll", "w", encoding="utf-8") as file:
            for row, outputs in sorted(predictions, key=lambda pair: pair[0]):
                for word, tag in zip(
                    self.splits["test"].original(row), outputs["tags"], strict=True
                ):
                    print(re.sub(r"[\t\r\n]", " ", word), tag, sep="\t", file=file)
                if sentences[row + 1] != sentences[row]:
                    print(file=file)
        return folder / "predictions.conll"


def tags_of(numbers: torch.Tensor, labels: torch.Tensor, classes: list[str]) -> list[str]:
    """From a class number for each token of a sentence, to a name for each word."""
    return [classes[number] for number in numbers[labels != NO_TAG].tolist()]


class TokenClassifier(nn.Module):
    """Any Hugging Face encoder. A checkpoint's `definition` spares the download."""

    def __init__(
        self, classes: list[str], tokenizer: Tokenizer, name: str, definition: str | None = None
    ) -> None:
        from transformers import AutoModelForTokenClassification as Auto

        super().__init__()
        with from_hub(tokenizer.name, "a token classifier"):
            self.model = load_model(
                Auto, tokenizer.name, definition, classes, num_labels=len(classes)
            )
        self.definition = self.model.config.to_json_string(use_diff=False)
        self.model.get_input_embeddings().requires_grad_(False)  # Many, and rarely worth training.
        self.train()  # from_pretrained returns it in eval mode.

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


class Tagger(RecipeModule):
    """It logs `accuracy` by word, and `f1`: by entity for BIO tags, else the mean of the tags'."""

    def __init__(self, classes: list[str], **shared: Any) -> None:
        super().__init__(**shared)
        self.classes, self.by_entity = classes, marks_entities(classes)
        self.strays = stray_tags(classes)
        if self.by_entity and self.strays:
            warnings.warn(
                f"The tags {self.strays} are neither O nor part of an entity, as B-PER is. The F1 "
                "of entities counts them as O. If they are typing errors, correct them.",
                stacklevel=1,
            )
        if all(map(str.isdecimal, classes)):
            warnings.warn(
                "The tags are numbers. To score entities, name them in data.classes.", stacklevel=1
            )
        self.accuracy = MulticlassAccuracy(len(classes), average="micro", ignore_index=NO_TAG)
        self.word_f1 = MulticlassF1Score(len(classes), average="macro", ignore_index=NO_TAG)
        self.matched, self.entities = SumMetric(), SumMetric()  # Predicted and true ones together.

    def forward(self, batch: Any) -> torch.Tensor:
        return self.network(batch["input_ids"], batch["attention_mask"])

    def loss(self, batch: Any) -> torch.Tensor:
        return cross_entropy(self(batch).flatten(0, 1), batch["labels"].flatten())

    def evaluate(self, batch: Any, batch_idx: int) -> list[list[str]]:
        numbers, labels = self(batch).argmax(dim=2), batch["labels"]
        self.accuracy.update(numbers, labels)
        self.word_f1.update(numbers, labels)
        predicted = [tags_of(*pair, self.classes) for pair in zip(numbers, labels, strict=True)]
        for tags, own in zip(predicted, labels, strict=True):
            found, true = (
                entities(["O" if tag in self.strays else tag for tag in sentence])
                for sentence in (tags, tags_of(own, own, self.classes))
            )
            self.matched.update(2 * len(found & true))
            self.entities.update(len(found) + len(true))
        return predicted

    def scores(self) -> dict[str, torch.Tensor]:
        by_entity, by_word = (
            self.matched.compute() / self.entities.compute(),
            self.word_f1.compute(),
        )
        return {"f1": by_entity if self.by_entity else by_word, "accuracy": self.accuracy.compute()}

    def predict_step(self, batch: Any) -> dict[str, list[list[str]]]:
        pairs = zip(self(batch).argmax(dim=2), batch["labels"], strict=True)
        return {"tags": [tags_of(*pair, self.classes) for pair in pairs]}
