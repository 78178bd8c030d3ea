"""`experiment=detection`: a box and a class for every object."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import fcos
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.utils import draw_bounding_boxes

from stoker import UserError, fields
from stoker.data import Splits
from stoker.images import denormalize, is_image
from stoker.loading import Positive
from stoker.readers import BoxFiles, DataFiles
from stoker.reports import Card
from stoker.training import from_every_rank
from stoker_project.recipes import generated
from stoker_project.recipes.base import RecipeModule
from stoker_project.recipes.images import ImageRecipeData
from stoker_project.recipes.pyramid import Pyramid

Found = list[dict[str, torch.Tensor]]  # For each image: `boxes`, `labels` from 1, and any `scores`.
COLOURS = ["white", "yellow", "blue", "red", "lime", "cyan", "magenta", "orange"]
SURE = 0.45  # The report draws the boxes that have this score.


class DetectionData(ImageRecipeData):
    """A batch is a dict of `image`, `targets` and `index`."""

    data_option = "recipe_detection"
    generate = staticmethod(generated.shapes_with_boxes)

    def __init__(
        self, image_dir: str | None = None, grid: fields.Grid = "upright", **shared: Any
    ) -> None:
        super().__init__(**shared)
        self.image_dir, self.grid = image_dir, grid

    def read(self, files: DataFiles) -> Splits:
        annotations = BoxFiles(files, self.image_dir)
        found, samples = annotations.splits(), {}
        names = sorted({name for own in found.values() for each in own for name in each.names})
        if not (classes := files.model.classes if files.model else names):
            raise UserError(f"No annotation in {files.root} has a box. Check the path.")
        for split, own in found.items():
            image = self.images([each.image for each in own])
            sizes = [each.size for each in own]
            boxes = fields.Boxes(
                [each.boxes for each in own],
                [each.names for each in own],
                classes,
                sizes,
                self.grid,
            )
            samples[split] = files.samples(image=image, targets=boxes)
        ids = [annotations.category_ids.get(name, number) for number, name in enumerate(classes, 1)]
        self.category_ids = files.model.preprocessing["category_ids"] if files.model else ids
        return files.splits(samples, is_image, classes, category_ids=self.category_ids)

    def cards(self, split: str, batch: Any, found: Found) -> Iterator[Card]:
        """For the report: the true boxes and the predicted ones, drawn over the image."""
        for at, picture in enumerate(denormalize(batch["image"], self.inputs)):
            image, name = torch.from_numpy(picture).permute(2, 0, 1), self.splits[split].name
            sure = {key: each[found[at]["scores"] > SURE] for key, each in found[at].items()}
            for caption, own in (("true", batch["targets"][at]), ("predicted", sure)):
                colours = [COLOURS[label % len(COLOURS)] for label in own["labels"].tolist()]
                drawn = image
                if colours:
                    drawn = draw_bounding_boxes(image, own["boxes"].cpu(), colors=colours, width=2)
                yield Card(caption, name(int(batch["index"][at])), drawn.permute(1, 2, 0).numpy())

    def write_predictions(self, predictions: Iterable[tuple[int, Any]], folder: Path) -> Path:
        """COCO's JSON, in the pixels of the upright images, with a `score` for each box."""
        field: Any = self.splits["test"].fields["image"]
        images, annotations = [], list[dict[str, Any]]()
        for row, found in predictions:
            (height, width), name = field.upright_shape(row), self.splits["test"].name(row)
            images.append({"id": row + 1, "file_name": name, "width": width, "height": height})
            boxes = (found["boxes"] / self.image_size * ([width, height] * 2)).round(2)
            boxes[:, 2:] = (boxes[:, 2:] - boxes[:, :2]).round(2)
            for box, label, score in zip(boxes, found["labels"], found["scores"], strict=True):
                ids = {"id": len(annotations) + 1, "image_id": row + 1, "iscrowd": 0}
                ids["category_id"] = self.category_ids[label - 1]
                sizes = {"bbox": box.tolist(), "area": box[2] * box[3]}
                annotations.append(ids | sizes | {"score": round(float(score), 4)})
        named = zip(self.category_ids, self.classes, strict=True)
        categories = [{"id": number, "name": name} for number, name in named]
        coco = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "predictions.json").write_text(json.dumps(coco), encoding="utf-8")
        return folder / "predictions.json"


class FullPrecisionHead(fcos.FCOSHead):
    """bfloat16 cannot tell pixel 300 from 301, so the boxes are worked out in 32 bits."""

    def forward(self, maps: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: outputs.float() for name, outputs in super().forward(maps).items()}


def fcos_network(
    num_classes: int, name: str, pretrained: bool, width: Positive, image_size: int
) -> nn.Module:
    """torchvision's FCOS on a timm backbone. Its labels count from 0, and it has no background."""
    pyramid = Pyramid(name, pretrained, width, levels=3)
    sizes = tuple((stride,) for stride in pyramid.strides)
    return fcos.FCOS(
        pyramid,
        num_classes,
        min_size=image_size,  # The loader has resized and normalised the images already.
        max_size=image_size,
        image_mean=[0.0],
        image_std=[1.0],
        anchor_generator=AnchorGenerator(sizes, ((1.0,),) * len(sizes)),
        head=FullPrecisionHead(width, 1, num_classes, num_convs=2),
        score_thresh=0.1,
    ).to(memory_format=torch.channels_last)


class Detector(RecipeModule):
    """It logs `map_50`, and `map`, which is COCO's mean over the IoUs from 0.5 to 0.95."""

    def __init__(self, **shared: Any) -> None:
        super().__init__(**shared)
        self.seen: list[tuple[Found, Found]] = []  # This rank's predictions and targets.

    def forward(self, images: torch.Tensor) -> Found:
        return [own | {"labels": own["labels"] + 1} for own in self.network(images)]

    def loss(self, batch: Any) -> torch.Tensor:
        targets = [own | {"labels": own["labels"] - 1} for own in batch["targets"]]
        return sum(self.network(batch["image"], targets).values(), torch.zeros(()))

    def evaluate(self, batch: Any, batch_idx: int) -> Found:
        found, true = (
            [{key: values.to("cpu", copy=True) for key, values in own.items()} for own in each]
            for each in (self(batch["image"]), batch["targets"])
        )
        self.seen.append((found, true))
        return found

    def scores(self) -> dict[str, torch.Tensor]:
        # The metric's own way to join the ranks hangs unless all have as many images.
        metric = MeanAveragePrecision(sync_on_compute=False)
        metric.warn_on_many_detections = False
        for share in from_every_rank(self.seen):
            for found, true in share:
                metric.update(found, true)
        self.seen, scores = [], metric.compute()
        # With no true box there is no score, which it gives as -1.
        return {k: scores[k].where(scores[k] >= 0, torch.nan) for k in ("map_50", "map")}

    def predict_step(self, batch: Any) -> dict[str, list[torch.Tensor]]:
        found = self(batch["image"])
        return {key: [own[key] for own in found] for key in ("boxes", "labels", "scores")}
