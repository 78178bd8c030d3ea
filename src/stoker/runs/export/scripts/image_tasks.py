"""Predict with the model.onnx in this folder. This script needs neither Stoker nor torch.

    python -m pip install numpy onnxruntime pillow tifffile
    python predict.py IMAGE ...

It prints a line of JSON for each image. Boxes and masks are in the pixels of the upright image.
Masks are saved as PNG files in the folder `masks` beside this script.
"""

import json
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import preprocess
from PIL import Image

HERE = Path(__file__).resolve().parent
MODEL = json.loads((HERE / "model.json").read_bytes())


@cache
def session() -> onnxruntime.InferenceSession:
    """Return the ONNX Runtime session, which is created on the first call."""
    return onnxruntime.InferenceSession(HERE / "model.onnx", providers=["CPUExecutionProvider"])


def outputs(images: np.ndarray) -> dict[str, np.ndarray]:
    """Run the network on a batch of images from `preprocess.batch`."""
    names = [output.name for output in session().get_outputs()]
    return dict(zip(names, session().run(names, {"image": images}), strict=True))


def predict(file: Any) -> dict[str, Any]:
    """Return the prediction for a path or an open file."""
    image = preprocess.batch([file])["image"]
    return answer(
        {name: each[0] for name, each in outputs(image).items()}, preprocess.size_of(file)
    )


def answer(found: dict[str, np.ndarray], size: tuple[int, int]) -> dict[str, Any]:
    """Convert the network's outputs for one image, given the original's width and height."""
    if MODEL["targets"] == "masks":
        return {"mask": mask_of(found["logits"], size)}
    if MODEL["targets"] == "boxes":
        return boxes_of(found["boxes"], found["scores"], size)
    return found


def mask_of(logits: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Upsample the logits, and return the class of each pixel."""
    scale = (logits.shape[2] / size[0], 0, 0, 0, logits.shape[1] / size[1], 0)
    mask, best = np.zeros(size[::-1], np.uint8), np.full(size[::-1], -np.inf, np.float32)
    for number, plane in enumerate(map(Image.fromarray, logits)):
        upsampled = plane.transform(size, Image.Transform.AFFINE, scale, Image.Resampling.BILINEAR)
        mask[np.asarray(upsampled) > best] = number
        best = np.maximum(best, np.asarray(upsampled))
    return mask


def boxes_of(boxes: np.ndarray, scores: np.ndarray, size: tuple[int, int]) -> dict[str, Any]:
    """Select the best candidates by non-maximum suppression within each class."""
    rules = MODEL["selection"]
    places, labels = np.nonzero(scores > rules["score_thresh"])
    boxes, scores = boxes[places], scores[places, labels]
    left, kept = np.argsort(-scores, kind="stable"), list[int]()
    while len(left) and len(kept) < rules["detections_per_img"]:
        best, left = left[0], left[1:]
        kept.append(best)
        is_repeat = overlaps(boxes[best], boxes[left]) > rules["nms_thresh"]
        left = left[~is_repeat | (labels[left] != labels[best])]
    scale = np.divide(size, np.broadcast_to(MODEL["images"]["size"], 2)[::-1])
    names = [MODEL["names"][label] for label in labels[kept]]
    return {"boxes": boxes[kept] * np.tile(scale, 2), "labels": names, "scores": scores[kept]}


def overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the intersection over union (IoU) of a box with each of the other boxes."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(axis=1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1)
    return shared / (areas - shared).clip(1e-9)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for number, path in enumerate(sys.argv[1:]):
        result = predict(path)
        if "mask" in result:
            (HERE / "masks").mkdir(exist_ok=True)
            saved = HERE / "masks" / f"{number}_{Path(path).stem}.png"
            Image.fromarray(result["mask"]).save(saved)
            result["mask"] = str(saved)
        print(json.dumps({"input": path, **result}, default=np.ndarray.tolist))
