"""From arrays to what the network takes, as in training. It needs NumPy."""

import json
from pathlib import Path
from typing import Any

import numpy as np

SETTINGS = json.loads(Path(__file__).with_name("model.json").read_bytes())["arrays"]


def samples_in(path: Path) -> list[Any]:
    """A `.npy` file, whose first axis counts the samples."""
    return list(np.load(path, allow_pickle=False))


def batch(samples: list[Any]) -> dict[str, np.ndarray]:
    """Each of `samples` is an array of the shape that training's had."""
    values = np.stack(samples)
    if "mean" not in SETTINGS:
        return {"input": values.astype(SETTINGS["dtype"])}
    images = values[..., None] if values.ndim == 3 else values  # Bytes that are shaped as images.
    images = images if images.shape[3] in (1, 3) else images.transpose(0, 2, 3, 1)
    normalised = (images / 255 - SETTINGS["mean"]) / SETTINGS["std"]
    return {"image": np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)}
