"""Predict with model.onnx, which lies beside this file. It needs neither Stoker nor torch.

    python -m pip install numpy onnxruntime pillow tifffile tokenizers
    python predict.py FILE ...

It prints a line of JSON for each sample. features.py if there is one, or else preprocess.py,
says what a file may hold.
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
def session() -> Any:
    """The network, loaded once."""
    return onnxruntime.InferenceSession(HERE / "model.onnx", providers=["CPUExecutionProvider"])


def outputs(samples: list[Any]) -> np.ndarray:
    """A row for each sample: the probability of each class or tag, or the values."""
    starts = range(0, len(samples), BATCH_SIZE)
    batches = (preprocess.batch(samples[start : start + BATCH_SIZE]) for start in starts)
    return np.concatenate([session().run(None, inputs)[0] for inputs in batches])


def answer(row: np.ndarray) -> dict[str, Any]:
    """What one row of outputs means."""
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
