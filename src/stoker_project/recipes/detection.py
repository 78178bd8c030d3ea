"""`experiment=detection`: object detection, which predicts a box and a class for every object."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torchvision.models.detection import fcos
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import clip_boxes_to_image

from stoker import Samples, UserError, fields
from stoker.data import Splits
from stoker.images import Placement, Size, is_image, sides_of
from stoker.loading import Positive
from stoker.pretrained import Pyramid
from stoker.readers import BoxFiles, DataFiles
from stoker.reports import Card, box_card
from stoker.training import ImageTask, from_every_rank, mean_average_precision
from stoker_project.recipes import generated
from stoker_project.recipes.base import ImageRecipeData, RecipeModule

# The boxes of one image: an array under each name, with one entry for each box.
Boxes = dict[str, np.ndarray]
# The report draws the predicted boxes that have at least this score.
CONFIDENT = 0.45


class DetectionData(ImageRecipeData):
    """Images with boxes. A batch is a dict of `image`, `targets` and `index`."""

    data_option = "recipe_detection"
    generate = staticmethod(generated.shapes_with_boxes)

    def __init__(
        self, image_dir: str | None = None, grid: fields.Grid = "upright", **shared: Any
    ) -> None:
        super().__init__(**shared)
        self.image_dir, self.grid = image_dir, grid

    def read(self, files: DataFiles) -> Splits:
        reader = BoxFiles(files, self.image_dir)
        found, samples = reader.splits(), {}
        self.annotations = {str(each.image): each for own in found.values() for each in own}
        names = sorted({name for own in found.values() for each in own for name in each.names})
        if not (classes := files.model.classes if files.model else names):
            raise UserError(f"No annotation in {files.root} has a box. Check the path.")
        for split, own in found.items():
            boxes = fields.Boxes(
                [each.boxes for each in own],
                [each.names for each in own],
                classes,
                [each.size for each in own],
                self.grid,
            )
            samples[split] = files.samples(image=self.images([e.image for e in own]), targets=boxes)
        ids = [reader.category_ids.get(name, number) for number, name in enumerate(classes, 1)]
        self.category_ids = files.model.preprocessing["category_ids"] if files.model else ids
        return files.splits(samples, is_image, classes, category_ids=self.category_ids)

    def annotation(self, samples: Samples, index: int) -> Any:
        """Return the annotation that a sample was read from."""
        return self.annotations[samples.inputs.name(samples.inputs.source_rows(index)) or ""]

    def truth(self, samples: Any, index: int) -> Boxes:
        """Return a sample's true boxes in its original pixels, with crowds and difficult boxes."""
        objects = [o for o in self.annotation(samples, index).objects if o.name in self.classes]
        return {
            "boxes": samples.fields["targets"].upright(index, [each.box for each in objects]),
            "labels": np.array([self.classes.index(each.name) for each in objects], int),
            "crowd": np.array([each.is_crowd for each in objects], bool),
            "difficult": np.array([each.is_difficult for each in objects], bool),
        }

    def answers(self, samples: Samples, predictions: Iterable[tuple[int, Any]]) -> list[Any]:
        """Return each image's `boxes`, class names as `labels`, and `scores`, for `stoker.load`."""
        found = (in_original(Placement.of(samples, index), own) for index, own in predictions)
        return [own | {"labels": [self.classes[n] for n in own["labels"]]} for own in found]

    def write_predictions(self, predictions: Iterable[tuple[int, Any]], folder: Path) -> Path:
        """Write COCO's results format, with the `file_name` of the image in each entry."""
        samples, results = self.splits["test"], []
        for index, outputs in predictions:
            found = in_original(Placement.of(samples, index), outputs)
            image = {"image_id": self.annotation(samples, index).image_id}
            image["file_name"] = samples.name(index)
            for box, label, score in zip(
                found["boxes"], found["labels"], found["scores"], strict=True
            ):
                result = image | {"category_id": self.category_ids[label]}
                result["score"] = round(float(score), 5)
                results.append(
                    result | {"bbox": np.r_[box[:2], box[2:] - box[:2]].round(4).tolist()}
                )
        (folder / "predictions.json").write_text(json.dumps(results), encoding="utf-8")
        return folder / "predictions.json"

    def cards(self, split: str, batch: Any, found: list[Boxes]) -> Iterator[Card]:
        """Yield the true boxes and the predicted boxes of each sample, for the report."""
        samples = self.splits[split]
        for index, own in zip(batch["index"].tolist(), found, strict=True):
            (picture, small), true = self.picture(samples, index), self.truth(samples, index)
            boxes = true["boxes"] * small.width / Placement.of(samples, index).width
            yield box_card(
                "true", samples.name(index), picture, boxes, true["labels"], self.classes
            )
            yield from self.prediction_cards(samples, index, own)

    def prediction_cards(self, samples: Samples, index: int, outputs: Any) -> Iterator[Card]:
        picture, placement = self.picture(samples, index)
        found = in_original(placement, outputs)
        confident = {key: values[found["scores"] >= CONFIDENT] for key, values in found.items()}
        caption = f"predicted, with a score of {CONFIDENT} or more"
        yield box_card(caption, samples.name(index), picture, classes=self.classes, **confident)


def in_original(placement: Placement, found: Boxes) -> Boxes:
    """Return detections with their boxes in the pixels of the original image."""
    return found | {"boxes": placement.boxes(found["boxes"])}


class FullPrecisionHead(fcos.FCOSHead):
    """FCOS's head with float32 outputs, because bfloat16 cannot tell pixel 300 from pixel 301."""

    def forward(self, maps: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: outputs.float() for name, outputs in super().forward(maps).items()}


class Fcos(fcos.FCOS):
    """torchvision's FCOS detector, with a method that can be exported to ONNX."""

    def candidates(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the box at every location, and its score for each class."""
        # The detector pads its input to a multiple of 32 pixels.
        size = height, width = images.shape[2], images.shape[3]
        padded = nn.functional.pad(images, (0, -width % 32, 0, -height % 32))
        maps = list(self.backbone(padded).values())
        [anchors], outputs = self.anchor_generator(ImageList(padded, [size]), maps), self.head(maps)
        boxes = self.box_coder.decode(outputs["bbox_regression"], anchors)
        scores = outputs["cls_logits"].sigmoid() * outputs["bbox_ctrness"].sigmoid()
        return clip_boxes_to_image(boxes, size), scores.sqrt()


def fcos_network(
    num_classes: int, name: str, pretrained: bool, width: Positive, image_size: Size
) -> nn.Module:
    """Build FCOS on a timm backbone. Its labels count from 0, and it has no background class."""
    pyramid = Pyramid(name, pretrained, width, levels=3)
    sizes = tuple((stride,) for stride in pyramid.strides)
    return Fcos(
        pyramid,
        num_classes,
        # The loader has already resized and normalised the images.
        min_size=min(sides_of(image_size)),
        max_size=max(sides_of(image_size)),
        image_mean=[0.0],
        image_std=[1.0],
        anchor_generator=AnchorGenerator(sizes, ((1.0,),) * len(sizes)),
        head=FullPrecisionHead(width, 1, num_classes, num_convs=2),
        score_thresh=0.1,
    ).to(memory_format=torch.channels_last)


class Detector(RecipeModule):
    """The module for detection. It logs the mAP at an IoU of 0.5 (`map_50`) and COCO's `map`."""

    def __init__(self, num_classes: int, **shared: Any) -> None:
        super().__init__(**shared)
        self.num_classes = num_classes
        # The index, the true boxes and the detections of each sample that this rank has scored.
        self.seen: list[tuple[int, Boxes, Boxes]] = []

    def loss(self, batch: Any) -> torch.Tensor:
        # A batch's labels count from 1, and the network's labels count from 0.
        targets = [own | {"labels": own["labels"] - 1} for own in batch["targets"]]
        return sum(self.network(batch["image"], targets).values(), torch.zeros(()))

    def evaluate(self, batch: Any, batch_idx: int) -> list[Boxes]:
        detections, samples = self.network(batch["image"]), self.scored_samples
        found = [{key: each.numpy(force=True) for key, each in own.items()} for own in detections]
        for index, own in zip(batch["index"].tolist(), found, strict=True):
            true = self.data.truth(samples, index)
            self.seen.append((index, true, in_original(Placement.of(samples, index), own)))
        return found

    def scores(self) -> dict[str, torch.Tensor]:
        seen, self.seen = [each for shard in from_every_rank(self.seen) for each in shard], []
        # The order of the images decides between equal scores, so it must not depend on the ranks.
        _, truths, detections = zip(*sorted(seen, key=lambda each: each[0]), strict=True)
        return mean_average_precision(truths, detections, self.num_classes)

    def predict_step(self, batch: Any) -> dict[str, list[torch.Tensor]]:
        found = self.network(batch["image"])
        return {key: [own[key] for own in found] for key in ("boxes", "labels", "scores")}

    def for_export(self) -> ImageTask:
        network: Any = self.network
        if not hasattr(network, "candidates"):
            raise UserError(
                f"{type(network).__name__} cannot be exported, because it has no `candidates` "
                "method. Add one, as the class Fcos in recipes/detection.py has."
            )

        def outputs(images: torch.Tensor) -> dict[str, torch.Tensor]:
            boxes, scores = network.candidates(images)
            return {"boxes": boxes, "scores": scores}

        keys = "score_thresh", "nms_thresh", "detections_per_img"
        return ImageTask("boxes", outputs, {"selection": {k: getattr(network, k) for k in keys}})
