"""`experiment=segmentation`: a class for every pixel."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from matplotlib import colormaps
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy, interpolate
from torchmetrics import Metric

from stoker import Samples, UserError, fields
from stoker.data import Splits
from stoker.images import denormalize, is_image
from stoker.loading import Positive
from stoker.readers import DataFiles, images_with_masks
from stoker.reports import Card
from stoker_project.recipes import generated
from stoker_project.recipes.base import RecipeModule
from stoker_project.recipes.images import ImageRecipeData
from stoker_project.recipes.pyramid import Pyramid

IGNORE = 255  # In a batch's masks: padding, and the pixels of `data.ignore`.
COLOURS = colormaps["tab20"](range(20), bytes=True)[[*range(0, 20, 2), *range(1, 20, 2)] * 13, :3]


class SegmentationData(ImageRecipeData):
    """A batch is a dict of `image`, `mask` and `index`."""

    data_option = "recipe_segmentation"
    generate = staticmethod(generated.shapes_with_masks)

    def __init__(
        self,
        image_dir: str | None = None,
        mask_dir: str | None = None,
        classes: list[str] | None = None,
        palette: list[Any] | Literal["numbers"] | None = None,
        ignore: int | str | list[int] | None = None,
        grid: fields.Grid = "upright",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.root = self.root or image_dir
        self.folders, self.grid = (image_dir, mask_dir), grid
        self.names, self.palette, self.ignore = [*map(str, classes or ())], palette, ignore

    def read(self, files: DataFiles) -> Splits:
        names = files.model.classes if files.model else self.names
        void = self.ignore
        if isinstance(void, str):
            if void not in names:
                raise UserError(f"data.ignore={void} is none of data.classes. Give its number.")
            number = names.index(void)
            void = self.palette[number] if isinstance(self.palette, list) else number
        # A class that is ignored by its name shows that the masks hold class numbers.
        palette = self.palette or ("numbers" if isinstance(self.ignore, str) else None)
        samples = {}
        for split, (images, masks) in images_with_masks(files, *self.folders).items():
            mask = {"mask": fields.Mask(masks, palette, void, self.grid)} if masks else {}
            samples[split] = files.samples(image=self.images(images), **mask)
        names = class_names(samples.values(), names) if files.needs_labels else names
        return files.splits(samples, is_image, names)

    def cards(self, split: str, batch: Any, predicted: torch.Tensor) -> Iterator[Card]:
        """For the report: the true mask and the predicted one, drawn over the image."""
        for at, picture in enumerate(denormalize(batch["image"], self.inputs)):
            name = self.splits[split].name(int(batch["index"][at]))
            for caption, masks in (("true", batch["mask"]), ("predicted", predicted)):
                mask = masks[at].numpy(force=True)
                painted = picture // 2 + COLOURS[mask] // 2
                painted[mask == IGNORE] = 0
                yield Card(caption, name, painted)

    def write_predictions(self, predictions: Iterable[tuple[int, Any]], folder: Path) -> Path:
        """A PNG for each image, of its size. The palette's indices are the classes."""
        images: Any = self.splits["test"].fields["image"]
        paths = [Path(self.splits["test"].name(row)) for row in range(len(images))]
        top = os.path.commonpath([path.parent for path in paths])
        are_unlike = len({path.with_suffix("") for path in paths}) == len(paths)
        for row, outputs in predictions:
            inner = paths[row].relative_to(top)
            path = folder / "predictions" / f"{inner.with_suffix('') if are_unlike else inner}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            height, width = images.upright_shape(row)
            mask = Image.fromarray(outputs["mask"]).resize(
                (width, height), Image.Resampling.NEAREST
            )
            mask.putpalette(COLOURS[:256].tobytes())
            mask.save(path)
        return folder / "predictions"


def class_names(splits: Iterable[Samples], names: list[str]) -> list[str]:
    """The names that are given, or else the numbers up to the highest in any mask."""
    masks: list[Any] = [samples.fields["mask"] for samples in splits]
    if isinstance(palette := masks[0].palette, list) and len(names) > len(palette):
        raise UserError(
            f"data.classes names {len(names)} classes, and the masks were read as {len(palette)}: "
            f"{palette}. List each class's grey or colour in data.palette. If the values are class "
            "numbers, pass data.palette=numbers."
        )
    highest, example = max((field.highest_class() for field in masks), key=lambda pair: pair[0])
    if names and highest >= len(names):
        raise UserError(
            f"{example} holds the class {highest}, and the {len(names)} classes count from 0. "
            f"Name it in data.classes, or pass data.ignore={masks[0].value_of(highest)}."
        )
    return names or [str(number) for number in range(max(1, highest) + 1)]


class SemanticFpn(nn.Module):
    """Adds up a feature pyramid at its finest level, and gives logits for every pixel."""

    def __init__(self, num_classes: int, name: str, pretrained: bool, width: Positive) -> None:
        super().__init__()
        self.pyramid = Pyramid(name, pretrained, width, levels=4)
        self.head = nn.Sequential(nn.ReLU(), nn.Conv2d(width, num_classes, 1))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        finest, *coarser = self.pyramid(images).values()
        total = sum((interpolate(m, finest.shape[2:], mode="bilinear") for m in coarser), finest)
        return interpolate(self.head(total).float(), images.shape[2:], mode="bilinear")


class PixelCounts(Metric):
    """A confusion matrix. On some devices, torchmetrics' own takes pixels x classes squared."""

    counts: torch.Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(num_classes, num_classes, dtype=torch.int64), "sum")

    def update(self, predicted: torch.Tensor, masks: torch.Tensor) -> None:
        cells = (masks * len(self.counts) + predicted)[masks != IGNORE].cpu()
        counts = torch.bincount(cells, minlength=self.counts.numel())
        self.counts += counts.view_as(self.counts).to(self.counts.device)

    def compute(self) -> torch.Tensor:
        return self.counts


class Segmenter(RecipeModule):
    """Cross-entropy on each pixel. It logs `miou` and `accuracy`."""

    def __init__(self, num_classes: int, **shared: Any) -> None:
        super().__init__(**shared)
        self.confusion = PixelCounts(num_classes)

    def loss(self, batch: Any) -> torch.Tensor:
        logits, masks = self.network(batch["image"]), batch["mask"]
        total = cross_entropy(logits, masks, ignore_index=IGNORE, reduction="sum")
        return total / (masks != IGNORE).sum().clamp(min=1)  # A batch may be all void.

    def evaluate(self, batch: Any, batch_idx: int) -> torch.Tensor:
        predicted = self.predict_step(batch)["mask"].long()
        self.confusion.update(predicted, batch["mask"])
        return predicted

    def scores(self) -> dict[str, torch.Tensor]:
        """The mean IoU is over the classes that the split's masks have."""
        counts = self.confusion.compute()
        hits, true, predicted = counts.diag(), counts.sum(dim=1), counts.sum(dim=0)
        iou = hits / (true + predicted - hits)
        return {"miou": iou[true > 0].mean(), "accuracy": hits.sum() / true.sum()}

    def predict_step(self, batch: Any) -> dict[str, torch.Tensor]:
        return {"mask": self.network(batch["image"]).argmax(dim=1).byte()}
