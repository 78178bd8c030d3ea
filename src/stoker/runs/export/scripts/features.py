"""Adds a table's further columns to what preprocess.py makes, as in training."""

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
    """Each row of a UTF-8 CSV is a sample. Beside the features it has the column `input`.

    That is an image's path from the table's folder, or a text. A second text is in `pair`.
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
    """Each sample is a dict of `input`, as preprocess.py takes it, and of the columns."""
    rows = [
        [number for column in MODEL["features"]["columns"] for number in encoded(column, sample)]
        for sample in samples
    ]
    inputs = preprocess.batch([sample["input"] for sample in samples])
    return inputs | {"features": np.array(rows, np.float32)}


def encoded(column: dict[str, Any], sample: dict[Any, Any]) -> list[float]:
    """A standardised number, or a 1 for its category. The last says whether it is missing."""
    cell = {str(key): value for key, value in sample.items()}[str(column["name"])]
    text = "" if cell is None or cell != cell else str(cell).strip()
    if "categories" in column:
        text = re.sub(r"\A(-?[0-9]+)\.0+\Z", r"\1", text)
        marks = [text == category for category in column["categories"]]
        return [*marks, not any(marks)]
    if not text or GAP.fullmatch(text):
        return [0, 1]
    return [(float(text.replace(",", ".")) - column["mean"]) / column["std"], 0]
