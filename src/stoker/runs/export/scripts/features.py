"""Add a table's feature columns to the inputs that preprocess.py makes, as in training."""

import csv
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import preprocess

MODEL = json.loads(Path(__file__).with_name("model.json").read_bytes())
GAP = re.compile(MODEL["features"]["gap"], re.IGNORECASE)


def samples_in(path: Path) -> list[Any]:
    """Read one sample from each row of a UTF-8 CSV file.

    Besides the feature columns, the file needs the column `input`. It contains a text, or an
    image's path relative to the file's folder. For pairs of texts, the second text is in the column
    `pair`.
    """
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows: list[Any] = [*csv.DictReader(file)]
    for row in rows:
        if "images" in MODEL:
            row["input"] = path.parent / row["input"]
        elif MODEL["text"]["pairs"]:
            row["input"] = row["input"], row["pair"]
    return rows


def batch(samples: list[dict[Any, Any]]) -> dict[str, np.ndarray]:
    """Return the network's inputs for a list of samples.

    Each sample is a dict of the feature columns and `input`, which is passed to preprocess.py.
    """
    rows = [
        [number for column in MODEL["features"]["columns"] for number in encoded(column, sample)]
        for sample in samples
    ]
    inputs = preprocess.batch([sample["input"] for sample in samples])
    return inputs | {"features": np.array(rows, np.float32)}


def encoded(column: dict[str, Any], sample: dict[Any, Any]) -> list[float]:
    """Encode one cell as a standardised number, or as a one-hot category.

    The last element is 1 if the value is missing or the category is unknown.
    """
    cell = {str(key): value for key, value in sample.items()}[str(column["name"])]
    text = "" if cell is None or cell != cell else str(cell).strip()
    if "categories" in column:
        text = re.sub(r"\A(-?[0-9]+)\.0+\Z", r"\1", text)
        marks = [text == category for category in column["categories"]]
        return [*marks, not any(marks)]
    if not text or GAP.fullmatch(text):
        return [0, 1]
    return [(float(text.replace(",", ".")) - column["mean"]) / column["std"], 0]
