"""The scores of boxes and masks, against their reference libraries, and their original pixels."""

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate
from torchmetrics.functional.classification import multiclass_jaccard_index

import stoker
from stoker import fields
from stoker.images import Augment, CenterCrop, Placement, Resize
from stoker.training import mean_average_precision
from stoker_project.recipes.segmentation import Segmenter

from fixtures import noise
from vision_fixtures import coco_scores


def random_boxes(rng, count):
    corners = rng.integers(0, 4, (count, 2)) * 20 + rng.normal(0, 2, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(18, 40, (count, 2))])
    return {"boxes": boxes, "labels": rng.integers(0, 3, count)}


def as_annotations(images, key, name):
    return [
        {
            "image_id": number,
            "category_id": int(label),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            key: value,
        }
        for number, own in enumerate(images)
        for (x1, y1, x2, y2), label, value in zip(
            own["boxes"], own["labels"], own[name], strict=True
        )
    ]


@pytest.mark.parametrize("seed", range(3))
def test_map_is_that_of_pycocotools(seed):
    rng, truths, detections = np.random.default_rng(seed), [], []
    for count in (0, 5, 9, 12):
        marks = {"crowd": rng.random(count) < 0.3, "difficult": np.zeros(count, bool)}
        truths.append(random_boxes(rng, count) | marks)
        detections.append(random_boxes(rng, 120) | {"scores": rng.random(120)})
    truth = {
        "images": [{"id": number} for number in range(4)],
        "categories": [{"id": number} for number in range(4)],
        "annotations": as_annotations(truths, "iscrowd", "crowd"),
    }
    expected = coco_scores(truth, as_annotations(detections, "score", "scores"))
    scores = mean_average_precision(truths, detections, num_classes=4)
    assert expected[0] > 0 and [scores["map"], scores["map_50"]] == pytest.approx(expected[:2])
    assert scores["ap"][3].isnan() and scores["count"][3] == 0


@pytest.mark.parametrize(
    ("first", "expected"),
    [([[50, 50, 90, 90]] * 2, 1), ([[50, 50, 60, 60]], 0.5), ([], 1)],
    ids=["matches are ignored", "a part is a false positive", "a miss is not counted"],
)
def test_a_difficult_box_follows_the_rules_of_voc(first, expected):
    easy = [0, 0, 20, 20]
    truth = {"boxes": np.array([easy, [50, 50, 90, 90]]), "labels": np.zeros(2, int)}
    truth |= {"crowd": np.zeros(2, bool), "difficult": np.array([False, True])}
    found = {"boxes": np.array([*first, easy]), "labels": np.zeros(len(first) + 1, int)}
    found["scores"] = np.linspace(0.9, 0.5, len(first) + 1)
    assert mean_average_precision([truth], [found], 1)["map_50"] == pytest.approx(expected)


def test_miou_is_that_of_torchmetrics():
    generator = torch.Generator().manual_seed(0)
    # Class 3 is only predicted, and class 4 does not occur.
    predicted, true = (torch.randint(n, (2, 9, 9), generator=generator) for n in (4, 3))
    true[0, 0] = 255
    module = Segmenter(5, network=torch.nn.Identity(), optim=None)
    module.confusion.update(predicted.byte(), true.byte())
    expected = multiclass_jaccard_index(predicted, true, 5, ignore_index=255)
    assert module.scores()["miou"] == pytest.approx(expected)


def placement_of(crop):
    image = fields.Image([noise(120, 200, 0)], size=crop.size, augment=Augment(crop, crop))
    return Placement.of(stoker.Samples(image=image), 0)


def test_a_mask_comes_from_upsampled_logits(monkeypatch):
    monkeypatch.setattr("stoker.images.placement._STRIP", 10_000)
    logits = torch.randn(5, 24, 32, generator=torch.Generator().manual_seed(0))
    expected = interpolate(logits[None], (120, 200), mode="bilinear")[0].argmax(dim=0)
    assert (placement_of(Resize([24, 32])).mask(logits) == expected).float().mean() > 0.9999


def test_boxes_return_to_the_original_pixels_after_a_crop():
    [box] = placement_of(CenterCrop(42, share=1.0)).boxes(np.array([[0, 0, 42, 21]]))
    assert box == pytest.approx([40, 0, 160, 60], abs=1)
