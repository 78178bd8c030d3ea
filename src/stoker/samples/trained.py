"""What a checkpoint knows of its labels and its preprocessing."""

from dataclasses import dataclass
from typing import Any

from stoker.samples.labels import NO_LABEL


@dataclass(frozen=True)
class Trained:
    """What a checkpoint recorded of the data that its model was trained on."""

    classes: list[str]
    preprocessing: dict[str, Any]
    facts: dict[str, Any]

    @property
    def kind(self) -> str:
        """`classes`, `tags` or `values`."""
        return self.facts.get("target_kind", "classes" if self.classes else "values")

    @property
    def names(self) -> list[str]:
        """Of the model's outputs: its classes, its tags or its values."""
        count, columns = self.facts.get("num_outputs", 1), self.preprocessing.get("label_columns")
        if self.classes or len(columns or ()) == count:
            return self.classes or columns or []
        return ["value"] if count == 1 else [f"value_{number}" for number in range(count)]

    @property
    def tag_separator(self) -> str:
        """What joins a sample's tags in a cell: that of the training data, if it had one."""
        return self.preprocessing.get("tag_separator") or "|"

    def label_numbers(self) -> dict[str, int]:
        """A label may be written as it was in training, or as the name that its class was given."""
        by_name = {name: number for number, name in enumerate(self.classes)}
        return by_name | self.preprocessing.get("label_numbers", {})

    def class_labels(self) -> dict[str, str]:
        """For each class's name, its label as the training data wrote it."""
        numbers = self.label_numbers().items()
        return {self.classes[number]: label for label, number in numbers if number != NO_LABEL}
