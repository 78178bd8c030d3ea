"""Predict with the model.onnx in this folder. This script needs neither Stoker nor torch.

    python -m pip install numpy onnxruntime pillow tifffile tokenizers
    python predict.py FILE ...

It prints a line of JSON for each sample. For the format of FILE, see `samples_in` in features.py
if that exists, and otherwise in preprocess.py.
"""

import json
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

HERE = Path(__file__).resolve().parent
MODEL = json.loads((HERE / "model.json").read_bytes())
BATCH_SIZE = 32
preprocess = import_module("features" if "features" in MODEL else "preprocess")


@cache
def session() -> onnxruntime.InferenceSession:
    """Return the ONNX Runtime session, which is created on the first call."""
    return onnxruntime.InferenceSession(HERE / "model.onnx", providers=["CPUExecutionProvider"])


def outputs(samples: list[Any]) -> np.ndarray:
    """Return one row per sample: the probability of each class or label, or regression values."""
    starts = range(0, len(samples), BATCH_SIZE)
    batches = (preprocess.batch(samples[start : start + BATCH_SIZE]) for start in starts)
    return np.concatenate([session().run(None, inputs)[0] for inputs in batches])


def answer(row: np.ndarray) -> dict[str, Any]:
    """Convert one row of outputs to a label and its score, a set of labels, or named values."""
    names, numbers = MODEL["names"], row.tolist()
    if MODEL["targets"] == "classes":
        return {"label": names[row.argmax()], "score": max(numbers)}
    if MODEL["targets"] == "tags":
        return {"tags": {names[n]: numbers[n] for n in np.flatnonzero(row >= MODEL["thresholds"])}}
    return {"values": dict(zip(names, numbers, strict=True)) if names else numbers}


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for path in sys.argv[1:]:
        for row in outputs(preprocess.samples_in(Path(path))):
            print(json.dumps({"input": path, **answer(row)}))
