"""`experiment=contrastive`: learn from images that have no labels, as SimCLR does.

See Chen et al., arXiv 2002.05709.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
from annotated_types import Ge, Gt, Le
from torch import nn
from torch.nn.functional import cross_entropy, interpolate, normalize
from torchmetrics import MeanMetric

from stoker.data import Splits
from stoker.images import denormalize, is_image
from stoker.readers import DataFiles
from stoker.reports import Card
from stoker.training import full_precision
from stoker_project.recipes import generated
from stoker_project.recipes.base import RecipeModule
from stoker_project.recipes.images import ImageRecipeData

# The network of `model=` is built with so many outputs. Its last layer is then the first of the
# projection head, and a later probe or fine-tuning replaces just that layer.
WIDTH = 256


class ContrastiveData(ImageRecipeData):
    """A batch is a dict of `image`, which is a list of two views, and `index`."""

    data_option = "recipe_contrastive"
    generate = staticmethod(generated.shapes)

    def read(self, files: DataFiles) -> Splits:
        paths = [path for path in files.under() if is_image(str(path))]
        found = files.by_split(paths, lambda path: files.split_of(path.parent) or "train", "images")
        views = 2 if files.needs_labels else 1  # `task=predict` needs just one.
        samples = {s: files.samples(image=self.images(own, views)) for s, own in found.items()}
        splits = files.splits(samples, is_image)
        splits.input_facts |= {"num_classes": WIDTH, "num_outputs": WIDTH}
        return splits

    def cards(self, split: str, batch: Any, nearest: torch.Tensor) -> Iterator[Card]:
        """For the report: an image, and the other one of its batch that the model finds nearest."""
        pictures, rows = denormalize(batch["image"][0], self.inputs), batch["index"].tolist()
        for at, other in enumerate(nearest.tolist()):
            for caption, place in (("an image", at), ("its nearest", other)):
                yield Card(caption, self.splits[split].name(rows[place]), pictures[place])


class SimClr(RecipeModule):
    """Each view is to pick out its twin, among all the views of its device's batch.

    It logs that `loss`, and the `accuracy` of the picks. Both depend on the size of the batches.
    """

    def __init__(
        self,
        temperature: Annotated[float, Gt(0)] = 0.2,
        grey: Annotated[float, Ge(0), Le(1)] = 0.2,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.temperature, self.grey = temperature, grey
        self.projection = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, 128))
        self.mean_loss, self.accuracy = MeanMetric(), MeanMetric()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return normalize(self.projection(self.network(images)).float())

    def similarities(self, views: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """That of each view to every other, as logits, and the place of each view's twin."""
        embeddings, places = self(views), torch.arange(len(views), device=self.device)
        with full_precision(self.device):
            logits = embeddings @ embeddings.T / self.temperature
        return logits.masked_fill(places[:, None] == places, -torch.inf), places.roll(
            len(views) // 2
        )

    def loss(self, batch: Any) -> torch.Tensor:
        views = torch.cat(batch["image"])
        # Colours alone would give most twins away. The run seeds torch for each step.
        turns_grey = torch.rand(len(views), 1, 1, 1, device=self.device) < self.grey
        views = torch.where(turns_grey, views.mean(dim=1, keepdim=True), views)
        return cross_entropy(*self.similarities(views))

    def evaluate(self, batch: Any, batch_idx: int) -> torch.Tensor:
        # Here the two views are alike, so the twin is most of the image, mirrored and grey.
        images, side = batch["image"][0], batch["image"][0].shape[2]
        part = images[..., side // 4 :, side // 4 :].flip(3).mean(dim=1, keepdim=True)
        others = interpolate(part, side, mode="bilinear").expand_as(images)
        logits, twins = self.similarities(torch.cat([images, others]))
        self.mean_loss.update(cross_entropy(logits, twins, reduction="none"))
        self.accuracy.update(logits.argmax(dim=1) == twins)
        count = len(batch["index"])
        return logits[:count, :count].argmax(dim=1)

    def scores(self) -> dict[str, torch.Tensor]:
        return {"loss": self.mean_loss.compute(), "accuracy": self.accuracy.compute()}

    def predict_step(self, batch: Any) -> dict[str, torch.Tensor]:
        """`predictions.csv` has a column for each of an embedding's numbers."""
        return {"embedding": self(batch["image"])}
