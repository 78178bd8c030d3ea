"""Run an export's own scripts on real samples, and compare with what `task=predict` gives."""

import io
import runpy
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from stoker.errors import UserError
from stoker.private import imported_as

NEAR_TIE = 0.05  # A label may differ if its lead, or its distance from a threshold, is below this.
MAX_PIXEL_GAP = 4.0  # The mean difference of an image, in levels of 255.


def scripts_in(folder: Path) -> tuple[Any, Any]:
    """As modules: the exported script that makes batches and, if there is one, `predict.py`."""
    scripts: dict[str, Any] = {}
    with ExitStack() as imported:
        for name in ("preprocess", "features", "predict"):
            if (path := folder / f"{name}.py").exists():
                scripts[name] = SimpleNamespace(**runpy.run_path(str(path)))
                imported.enter_context(imported_as(name, scripts[name]))
    return scripts.get("features", scripts["preprocess"]), scripts.get("predict")


def as_file(sample: Any) -> Any:
    """An image as a user of the scripts would have it."""
    if isinstance(sample, dict):
        return sample | {"input": as_file(sample["input"])}
    file = io.BytesIO(sample if isinstance(sample, bytes) else b"")
    if not isinstance(sample, bytes):  # From a store of pixels.
        Image.fromarray(sample).save(file, "PNG")
    return file


def check_pixels(ours: np.ndarray, theirs: np.ndarray, std: list[float]) -> None:
    """An untrained or very sure model would hide a wrong crop, so the images are compared too."""
    gap = np.inf
    if ours.shape == theirs.shape:
        gap = (255 * np.abs(ours - theirs).mean(axis=(2, 3)) * std).mean()
    if gap > MAX_PIXEL_GAP:
        raise UserError(
            f"preprocess.py cannot repeat the run's augment.val: the images differ by {gap:.3g} "
            "levels of 255. It knows a resize and a centre crop, so predict with stoker.load."
        )


def compare(expected: np.ndarray, found: np.ndarray, description: dict[str, Any]) -> dict[str, Any]:
    """The `export` part of `result.json`. Labels that differ beyond a near tie are an error."""
    if found.shape != expected.shape or not np.isfinite(found).all():
        raise UserError(
            f"The exported model gives the shape {found.shape} where task=predict gives "
            f"{expected.shape}, or numbers that are not finite. Predict with stoker.load instead."
        )
    gaps = np.abs(found.astype(float) - expected)
    if description["targets"] == "classes":
        chosen = np.take_along_axis(expected, found.argmax(axis=1)[:, None], axis=1)[:, 0]
        margins = expected.max(axis=1) - chosen
    elif description["targets"] == "tags":
        cuts = np.array(description["thresholds"], np.float32)
        margins = (np.abs(expected - cuts) * ((found >= cuts) != (expected >= cuts))).max(axis=1)
    else:  # A value has no label, so its difference counts in standard deviations.
        spread = description.get("value_std") or max(expected.std(), 1e-3 * np.abs(expected).max())
        margins = (gaps / np.maximum(spread, 1e-12)).reshape(len(gaps), -1).max(axis=1)
        margins = np.where(margins > NEAR_TIE, margins, 0)
    if wrong := int((margins > NEAR_TIE).sum()):
        raise UserError(
            f"The exported model disagrees with task=predict on {wrong} of {len(margins)} samples, "
            f"by up to {gaps.max():.3g}, so nothing is kept. A hook of your own may change the "
            "inputs, which an export cannot repeat. Predict with stoker.load instead."
        )
    return {
        "samples": len(margins),
        "largest_difference": float(gaps.max()),
        "near_ties_changed": int((margins > 0).sum()),
    }
