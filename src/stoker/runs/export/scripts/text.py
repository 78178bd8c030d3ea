"""Tokenise texts for the network, as in training. This script needs NumPy and tokenizers."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

SETTINGS = json.loads(Path(__file__).with_name("model.json").read_bytes())["text"]
# This tokenizer also truncates and pads.
TOKENIZER = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))


def samples_in(path: Path) -> list[Any]:
    """Read one text from each line of a UTF-8 file. A tab separates the two texts of a pair."""
    lines = path.read_text("utf-8-sig").rstrip("\n").split("\n")
    return [tuple(line.split("\t")) if SETTINGS["pairs"] else line for line in lines]


def batch(texts: list[Any]) -> dict[str, np.ndarray]:
    """Return the network's inputs for a list of texts, or a list of tuples of two texts."""
    if any((1 if isinstance(text, str) else len(text)) != 1 + SETTINGS["pairs"] for text in texts):
        raise ValueError(f"This model takes {'pairs of' if SETTINGS['pairs'] else 'single'} texts.")
    stripped = [
        text.strip() if isinstance(text, str) else tuple(map(str.strip, text)) for text in texts
    ]
    encoded = TOKENIZER.encode_batch(stripped)
    inputs = {
        "input_ids": [encoding.ids for encoding in encoded],
        "attention_mask": [encoding.attention_mask for encoding in encoded],
        "token_type_ids": [encoding.type_ids for encoding in encoded],
    }
    return {name: np.array(inputs[name], np.int64) for name in SETTINGS["inputs"]}
