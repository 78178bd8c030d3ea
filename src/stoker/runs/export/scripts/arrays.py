"""Preprocess arrays for the network, as in training. This script needs NumPy."""

import json
from pathlib import Path

import numpy as np

SETTINGS = json.loads(Path(__file__).with_name("model.json").read_bytes())["arrays"]


def samples_in(path: Path) -> list[np.ndarray]:
    """Read the samples of a `.npy` file, whose first axis is the sample axis."""
    return list(np.load(path, allow_pickle=False))


def batch(samples: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Return the network's inputs for a list of arrays, each shaped like a training sample."""
    values = np.stack(samples)
    if "mean" not in SETTINGS:
        return {"input": values.astype(SETTINGS["dtype"])}
    ends = SETTINGS["pixel_range"]
    if values.dtype.kind not in "iu" or (values.dtype == np.uint8) == bool(ends):
        raise ValueError(f"The images are {values.dtype}. Use the training images' dtype.")
    if ends:
        values = np.rint(((values - ends[0]) * (255 / (ends[1] - ends[0]))).clip(0, 255))
    images = values[..., None] if values.ndim == 3 else values
    images = images if images.shape[3] in (1, 3) else images.transpose(0, 2, 3, 1)
    normalised = (images / 255 - SETTINGS["mean"]) / SETTINGS["std"]
    return {"image": np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)}
