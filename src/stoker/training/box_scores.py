"""Mean average precision (mAP) for object detection, computed by pycocotools."""

from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

# The boxes of one image: an array under each name, with one entry for each box.
Boxes = Mapping[str, np.ndarray]


def mean_average_precision(
    truths: Sequence[Boxes], detections: Sequence[Boxes], num_classes: int
) -> dict[str, torch.Tensor]:
    """Score detections by COCO's rules.

    A detection inside a crowd is neither right nor wrong. The same holds for a detection that
    matches a difficult box, as in Pascal VOC. A score with no true boxes is NaN.

    Args:
        truths: For each image, `boxes` as rows of x1, y1, x2, y2, `labels` counted from 0, and the
            boolean arrays `crowd` and `difficult`.
        detections: For each image, `boxes`, `labels` and `scores`.
        num_classes: The number of classes.

    Returns:
        `map_50`, which is the mAP at an IoU of 0.5, and `map`, which is the mean over the IoUs from
        0.5 to 0.95. `ap_50`, `ap` and `count` (of true boxes) have one entry for each class.

    Example:
        >>> scores = mean_average_precision(truths, detections, num_classes=3)
    """
    # pycocotools prints its progress.
    with redirect_stdout(None):
        true = _as_coco(truths, num_classes, iscrowd="crowd", difficult="difficult")
        scorer = _Scorer(true, _as_coco(detections, num_classes, score="scores"), "bbox")
        scorer.params.areaRng, scorer.params.maxDets = [[0, np.inf]], [100]
        scorer.params.imgIds = sorted(true.imgs)
        scorer.evaluate()
        scorer.accumulate()
    # The axes are the IoU threshold, the recall and the class. A class with no true box has -1.
    precision = torch.from_numpy(scorer.eval["precision"][..., 0, 0]).float()
    precision[precision < 0] = torch.nan
    at_50, overall = precision[0].mean(dim=0), precision.mean(dim=(0, 1))
    counted = [box["category_id"] for box in true.dataset["annotations"] if not box["iscrowd"]]
    return {
        "map_50": at_50.nanmean(),
        "map": overall.nanmean(),
        "count": torch.from_numpy(np.bincount(np.array(counted, int), minlength=num_classes)),
        "ap_50": at_50,
        "ap": overall,
    }


class _Scorer(COCOeval):
    def computeIoU(self, image: int, label: int) -> Any:
        """Give a difficult box the ordinary IoU, and afterwards let it be matched like a crowd."""
        overlaps = super().computeIoU(image, label)
        for box in self.cocoGt.imgToAnns[image]:
            if box["category_id"] == label and box["difficult"]:
                box["iscrowd"] = box["ignore"] = True
        return overlaps


def _as_coco(images: Sequence[Boxes], num_classes: int, **keys: str) -> Any:
    """Build a COCO dataset. `keys` maps each further key of an annotation to a key of `images`."""
    annotations: list[dict[str, Any]] = []
    for number, image in enumerate(images):
        for at, (x1, y1, x2, y2) in enumerate(image["boxes"].tolist()):
            annotation = {"id": len(annotations) + 1, "image_id": number}
            annotation |= {"category_id": int(image["labels"][at]), "area": (x2 - x1) * (y2 - y1)}
            further = {key: image[name][at].item() for key, name in keys.items()}
            annotations.append(annotation | further | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    coco: Any = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(len(images))],
        "categories": [{"id": number} for number in range(num_classes)],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
