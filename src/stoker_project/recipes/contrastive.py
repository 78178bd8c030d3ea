"""`experiment=contrastive`: self-supervised learning from images without labels, as in SimCLR.

See Chen et al., arXiv 2002.05709.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Ge, Gt, Le
from torch import nn
from torch.nn.functional import cross_entropy, interpolate, normalize
from torchmetrics import MeanMetric

from stoker import Samples
from stoker.data import Splits
from stoker.images import denormalize, is_image
from stoker.readers import DataFiles
from stoker.reports import Card
from stoker.training import ImageTask, full_precision, last_layer
from stoker_project.recipes import generated
from stoker_project.recipes.base import ImageRecipeData, RecipeModule

# The number of outputs that the network of `model=` is built with. Its last layer then serves as
# the first layer of the projection head, and a later run replaces only that layer.
WIDTH = 256


class ContrastiveData(ImageRecipeData):
    """Images without labels. A batch is a dict of `image` (a list of two views) and `index`."""

    data_option = "recipe_contrastive"
    generate = staticmethod(generated.shapes)

    def read(self, files: DataFiles) -> Splits:
        paths = [path for path in files.under() if is_image(str(path))]
        found = files.by_split(paths, lambda path: files.split_of(path.parent) or "train", "images")
        # `task=predict` needs only one view.
        views = 2 if files.needs_labels else 1
        samples = {s: files.samples(image=self.images(own, views)) for s, own in found.items()}
        splits = files.splits(samples, is_image)
        splits.input_facts |= {"num_classes": WIDTH, "num_outputs": WIDTH}
        return splits

    def answers(self, samples: Samples, predictions: Iterable[tuple[int, Any]]) -> np.ndarray:
        """Return an array with the embedding of each image, for `stoker.load`."""
        return np.stack([outputs["embedding"] for _, outputs in predictions])

    def cards(self, split: str, batch: Any, nearest: torch.Tensor) -> Iterator[Card]:
        """Yield each image and its nearest neighbour within the batch, for the report."""
        pictures, rows = denormalize(batch["image"][0], self.inputs), batch["index"].tolist()
        for at, other in enumerate(nearest.tolist()):
            for caption, place in (("image", at), ("nearest neighbour", other)):
                yield Card(caption, self.splits[split].name(rows[place]), pictures[place])


class SimClr(RecipeModule):
    """The module that learns to match the two views of each image, within a device's batch.

    It logs the contrastive `loss` and the `accuracy` of the matches. Both depend on the batch size.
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
        """Return the similarity of every pair of views, and the index of each view's match."""
        embeddings, places = self(views), torch.arange(len(views), device=self.device)
        with full_precision(self.device):
            logits = embeddings @ embeddings.T / self.temperature
        matches = places.roll(len(views) // 2)
        return logits.masked_fill(places[:, None] == places, -torch.inf), matches

    def loss(self, batch: Any) -> torch.Tensor:
        views = torch.cat(batch["image"])
        # Colour alone would reveal most matches. The run seeds torch for each step.
        turns_grey = torch.rand(len(views), 1, 1, 1, device=self.device) < self.grey
        views = torch.where(turns_grey, views.mean(dim=1, keepdim=True), views)
        return cross_entropy(*self.similarities(views))

    def evaluate(self, batch: Any, batch_idx: int) -> torch.Tensor:
        # Evaluation does not augment, so the second view is a fixed crop, mirrored and grey.
        images, (height, width) = batch["image"][0], batch["image"][0].shape[2:]
        part = images[..., height // 4 :, width // 4 :].flip(3).mean(dim=1, keepdim=True)
        others = interpolate(part, (height, width), mode="bilinear").expand_as(images)
        logits, matches = self.similarities(torch.cat([images, others]))
        self.mean_loss.update(cross_entropy(logits, matches, reduction="none"))
        self.accuracy.update(logits.argmax(dim=1) == matches)
        count = len(batch["index"])
        return logits[:count, :count].argmax(dim=1)

    def scores(self) -> dict[str, torch.Tensor]:
        return {"loss": self.mean_loss.compute(), "accuracy": self.accuracy.compute()}

    def predict_step(self, batch: Any) -> dict[str, torch.Tensor]:
        """Return the embeddings. `predictions.csv` gets a column for each of their dimensions."""
        return {"embedding": self(batch["image"])}

    def for_export(self) -> ImageTask:
        """Export the embedding, and the backbone's `features` from before the projection head."""
        head = self.network.get_submodule(last_layer(self.network))

        def outputs(images: torch.Tensor) -> dict[str, torch.Tensor]:
            inputs: list[torch.Tensor] = []
            with head.register_forward_pre_hook(lambda layer, given: inputs.extend(given)):
                return {"embedding": self(images), "features": inputs[0].flatten(1)}

        return ImageTask("embeddings", outputs)
