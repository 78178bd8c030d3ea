"""`experiment=tagging`: a tag for every word, such as its entity or its part of speech."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from stoker import Samples, UserError, fields
from stoker.data import Splits
from stoker.pretrained import from_hub, load_model
from stoker.readers import DataFiles, Sentence, SentenceReader, is_tagged_file
from stoker.reports import Card
from stoker.text import Tokenizer, entities, marked, marks_entities, stray_tags
from stoker_project.recipes import generated
from stoker_project.recipes.base import RecipeData, RecipeModule

# A batch's `labels` have this value for every token except the first token of each word.
NO_TAG = -100

Predictions = Iterable[tuple[int, dict[str, Any]]]


class TaggingData(RecipeData):
    """Tagged sentences. A batch has `input_ids`, `attention_mask`, `labels` and `index`."""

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
        # New files are read with the columns of the training files, unless the command sets others.
        for key, typed in self.columns.items():
            self.columns[key] = files.recorded.get(key) if typed is None else typed
        paths = [path for path in files.under() if is_tagged_file(path.name) or path == files.root]
        paths = [path for path in paths if ".conllu" in path.suffixes] or paths

        def split_of(path: Path) -> str | None:
            # CoNLL-2003 names its splits with these two suffixes.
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
        """Read the sentences of a file. A tag that is a number is an index into `data.classes`."""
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
        """Yield sentences that have entities, with the predicted and the true entities marked."""
        for row, labels, tags in zip(batch["index"], batch["labels"], predicted, strict=True):
            words, true = (
                self.splits[split].original(int(row)),
                tags_of(labels, labels, self.classes),
            )
            if len(words) > 5 and {*true} != {"O"}:
                yield Card(f"predicted: {marked(words, tags)}", f"true: {marked(words, true)}")

    def prediction_cards(self, samples: Samples, index: int, outputs: Any) -> Iterator[Card]:
        """Yield a sentence with its predicted entities marked."""
        yield Card("predicted", marked(samples.original(index), outputs["tags"]))

    def empty_input(self) -> dict[str, fields.Field]:
        assert self.context.new_input
        model = self.context.new_input.model
        return {"words": fields.Words([], [], model.facts["tokenizer"], model.classes)}

    def answers(self, samples: Samples, predictions: Predictions) -> list[list[tuple[str, str]]]:
        """Return a list of (word, tag) pairs for each sentence."""
        field: Any = samples.inputs
        # A long sentence was divided into several samples, which are joined again here.
        sentences = defaultdict[int, list[tuple[str, str]]](list)
        for row, outputs in sorted(predictions, key=lambda pair: pair[0]):
            tagged = zip(samples.original(row), outputs["tags"], strict=True)
            sentences[field.sentence_numbers[row]] += tagged
        return [*sentences.values()]

    def write_predictions(self, predictions: Predictions, folder: Path) -> Path:
        """Write a word and its tag on each line, and a blank line after each sentence."""
        with open(folder / "predictions.conll", "w", encoding="utf-8") as file:
            for sentence in self.answers(self.splits["test"], predictions):
                for word, tag in sentence:
                    print(re.sub(r"[\t\r\n]", " ", word), tag, sep="\t", file=file)
                print(file=file)
        return folder / "predictions.conll"


def tags_of(numbers: torch.Tensor, labels: torch.Tensor, classes: list[str]) -> list[str]:
    """Convert the class number of each token of a sentence into the tag of each word."""
    return [classes[number] for number in numbers[labels != NO_TAG].tolist()]


class TokenClassifier(nn.Module):
    """A Hugging Face encoder with a head that classifies each token.

    `definition` is the model's config as JSON, which checkpoints store. With a `definition`, the
    network is rebuilt without a download.
    """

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
        # The embeddings are a large part of the weights, and are rarely worth training.
        self.model.get_input_embeddings().requires_grad_(False)
        # `from_pretrained` returns the model in eval mode.
        self.train()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


class Matches(Metric):
    """A metric that counts the correct, the predicted and the true items of each class."""

    counts: torch.Tensor

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names
        self.add_state("counts", torch.zeros(3, len(names), dtype=torch.long), "sum")

    def update(self, found: set[Any], true: set[Any]) -> None:
        """Count the items of a batch. An item is a tuple that ends with the name of its class."""
        tallies = (Counter(item[-1] for item in items) for items in (found & true, found, true))
        self.counts += self.counts.new_tensor([[each[n] for n in self.names] for each in tallies])

    def compute(self) -> torch.Tensor:
        return self.counts.clone()


class Tagger(RecipeModule):
    """A module that tags words. It logs the `accuracy` by word, and `f1`.

    For BIO tags, `f1` counts whole entities. For other tags, it is the mean of each tag's F1.
    """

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
        kinds = {kind for tag in classes if tag not in self.strays for *_, kind in entities([tag])}
        self.scored_classes = sorted(kinds) if self.by_entity else classes
        self.matches = Matches(self.scored_classes)

    def forward(self, batch: Any) -> torch.Tensor:
        return self.network(batch["input_ids"], batch["attention_mask"])

    def loss(self, batch: Any) -> torch.Tensor:
        return cross_entropy(self(batch).flatten(0, 1), batch["labels"].flatten())

    def evaluate(self, batch: Any, batch_idx: int) -> list[list[str]]:
        numbers, labels = self(batch).argmax(dim=2), batch["labels"]
        self.accuracy.update(numbers, labels)
        predicted = [tags_of(*pair, self.classes) for pair in zip(numbers, labels, strict=True)]
        true = [tags_of(own, own, self.classes) for own in labels]
        self.matches.update(self.items_in(predicted), self.items_in(true))
        return predicted

    def items_in(self, sentences: list[list[str]]) -> set[tuple[Any, ...]]:
        """Return the entities of the sentences, or their tagged words if there are no entities."""
        if not self.by_entity:
            return {(row, *word) for row, tags in enumerate(sentences) for word in enumerate(tags)}
        cleaned = (["O" if tag in self.strays else tag for tag in tags] for tags in sentences)
        return {(row, *entity) for row, tags in enumerate(cleaned) for entity in entities(tags)}

    def scores(self) -> dict[str, torch.Tensor]:
        correct, found, true = self.matches.compute()
        class_f1, overall = 2 * correct / (found + true), 2 * correct.sum() / (found + true).sum()
        return {
            "f1": overall if self.by_entity else class_f1.nanmean(),
            "accuracy": self.accuracy.compute(),
            "count": true,
            "precision": correct / found,
            "recall": correct / true,
            "class_f1": class_f1,
        }

    def predict_step(self, batch: Any) -> dict[str, list[list[str]]]:
        pairs = zip(self(batch).argmax(dim=2), batch["labels"], strict=True)
        return {"tags": [tags_of(*pair, self.classes) for pair in pairs]}
