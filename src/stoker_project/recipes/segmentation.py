"""`experiment=segmentation`: semantic segmentation, which predicts a class for every pixel."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from annotated_types import Gt
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy, interpolate
from torchmetrics import Metric

from stoker import Samples, UserError, fields
from stoker.data import Splits
from stoker.images import Placement, is_image
from stoker.loading import Positive
from stoker.pretrained import Pyramid
from stoker.readers import DataFiles, images_with_masks
from stoker.reports import COLOURS, Card, mask_card
from stoker.training import ImageTask
from stoker_project.recipes import generated
from stoker_project.recipes.base import ImageRecipeData, RecipeModule

# In a batch's masks, this value marks padding and the pixels of `data.ignore`.
IGNORE = 255


class SegmentationData(ImageRecipeData):
    """Images with masks. A batch is a dict of `image`, `mask` and `index`."""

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
        found = images_with_masks(files, *self.folders, classes=self.names)
        names, palette = found.classes, self.palette or found.palette
        void: Any = self.ignore
        if isinstance(void, str):
            if void not in names:
                raise UserError(f"data.ignore={void} is not in data.classes. Give its number.")
            void = palette[names.index(void)] if isinstance(palette, list) else names.index(void)
            # Without a palette, a class that is ignored by name implies masks of class numbers.
            palette = palette or "numbers"
        samples = {}
        for split, (images, masks) in found.items():
            mask = {"mask": fields.Mask(masks, palette, void, self.grid)} if masks else {}
            samples[split] = files.samples(image=self.images(images), **mask)
        names = class_names(samples.values(), names) if files.needs_labels else names
        return files.splits(samples, is_image, names)

    def answers(self, samples: Samples, predictions: Iterable[tuple[int, Any]]) -> list[np.ndarray]:
        """Return the class number of each pixel of each image, for `stoker.load`."""
        return [Placement.of(samples, i).mask(own["logits"]).numpy() for i, own in predictions]

    def write_predictions(self, predictions: Iterable[tuple[int, Any]], folder: Path) -> Path:
        """Write a palette PNG for each image, whose pixel values are the class numbers."""
        samples = self.splits["test"]
        paths = [Path(samples.name(index)) for index in range(len(samples))]
        top = os.path.commonpath([path.parent for path in paths])
        has_unique_stems = len({path.with_suffix("") for path in paths}) == len(paths)
        for index, outputs in predictions:
            name = paths[index].relative_to(top)
            path = (
                folder / "predictions" / f"{name.with_suffix('') if has_unique_stems else name}.png"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            mask = Image.fromarray(Placement.of(samples, index).mask(outputs["logits"]).numpy())
            mask.putpalette(COLOURS[:256].tobytes())
            mask.save(path)
        return folder / "predictions"

    def cards(self, split: str, batch: Any, logits: torch.Tensor) -> Iterator[Card]:
        """Yield the true mask and the predicted mask of each sample, for the report."""
        samples: Any = self.splits[split]
        for index, own in zip(batch["index"].tolist(), logits, strict=True):
            picture, true = self.picture(samples, index)[0], samples.fields["mask"].upright(index)
            yield mask_card("true", samples.name(index), picture, true, self.classes)
            yield from self.prediction_cards(samples, index, {"logits": own.cpu()})

    def prediction_cards(self, samples: Samples, index: int, outputs: Any) -> Iterator[Card]:
        picture, placement = self.picture(samples, index)
        mask = placement.mask(outputs["logits"]).numpy()
        yield mask_card("predicted", samples.name(index), picture, mask, self.classes)


def class_names(splits: Iterable[Samples], names: list[str]) -> list[str]:
    """Check `names` against the masks. Without names, return the numbers that the masks use."""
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
    """A network that sums a feature pyramid at its finest level, and classifies every pixel."""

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
    """A confusion matrix of pixels.

    In deterministic mode and on MPS, torchmetrics' own needs memory for pixels x classes squared.
    """

    counts: torch.Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(num_classes, num_classes, dtype=torch.int64), "sum")

    def update(self, predicted: torch.Tensor, masks: torch.Tensor) -> None:
        cells = (masks.long() * len(self.counts) + predicted)[masks != IGNORE].cpu()
        counts = torch.bincount(cells, minlength=self.counts.numel())
        self.counts += counts.view_as(self.counts).to(self.counts.device)

    def compute(self) -> torch.Tensor:
        return self.counts


class Segmenter(RecipeModule):
    """The module for segmentation. It logs the mean IoU (`miou`) and the pixel `accuracy`.

    Args:
        num_classes: The number of classes.
        loss: A function of NCHW logits and NHW class numbers. The default is cross-entropy.
        class_weights: A weight for each class in the default loss.
    """

    weights: torch.Tensor

    def __init__(
        self,
        num_classes: int,
        loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        class_weights: list[Annotated[float, Gt(0)]] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        if class_weights and (loss or len(class_weights) != num_classes):
            raise UserError(
                f"module.class_weights needs one weight for each of the {num_classes} classes, and "
                "works only with the default loss. Correct the list, or leave out module.loss."
            )
        weights = torch.tensor(class_weights or [1.0] * num_classes, dtype=torch.float32)
        self.register_buffer("weights", weights, persistent=False)
        self.pixel_loss, self.confusion = loss, PixelCounts(num_classes)

    def loss(self, batch: Any) -> torch.Tensor:
        logits, masks = self.network(batch["image"]), batch["mask"]
        is_labelled = masks != IGNORE
        if self.pixel_loss is None or not is_labelled.any():
            weights = self.weights.to(logits.dtype)
            total = cross_entropy(logits, masks, weights, ignore_index=IGNORE, reduction="sum")
            # The clamp is for a batch in which every pixel is ignored.
            return total / (weights[masks * is_labelled] * is_labelled).sum().clamp(min=1e-6)
        if not is_labelled.all():
            # The loss may not know about IGNORE, so it gets the labelled pixels as one image row.
            logits = logits.transpose(0, 1)[:, is_labelled][None, :, None]
            masks = masks[is_labelled][None, None]
        return self.pixel_loss(logits, masks)

    def evaluate(self, batch: Any, batch_idx: int) -> torch.Tensor:
        logits = self.network(batch["image"])
        # Validation during training is scored at `data.image_size`, which is much faster.
        if self.optim is not None and not self.trainer.testing:
            self.confusion.update(logits.max(dim=1).indices, batch["mask"])
            return logits
        samples: Any = self.scored_samples
        for index, own in zip(batch["index"].tolist(), logits, strict=True):
            true = torch.tensor(samples.fields["mask"].upright(index), device=self.device)
            self.confusion.update(Placement.of(samples, index).mask(own), true)
        return logits

    def scores(self) -> dict[str, torch.Tensor]:
        """Return the scores. As in torchmetrics, the mean is over the true or predicted classes."""
        counts = self.confusion.compute()
        hits, true, predicted = counts.diag(), counts.sum(dim=1), counts.sum(dim=0)
        iou = hits / (true + predicted - hits)
        per_class = {
            "pixels": true,
            "iou": iou,
            "recall": hits / true,
            "precision": hits / predicted,
        }
        return {"miou": iou.nanmean(), "accuracy": hits.sum() / true.sum(), **per_class}

    def predict_step(self, batch: Any) -> dict[str, torch.Tensor]:
        return {"logits": self.network(batch["image"])}

    def for_export(self) -> ImageTask:
        return ImageTask("masks", lambda images: {"logits": self.network(images)})
