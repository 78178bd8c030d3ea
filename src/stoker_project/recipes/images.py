"""What the recipes for images share."""

from pathlib import Path
from typing import Any

from stoker import fields
from stoker.images import Augment, Channels, TypedRange
from stoker.loading import Positive
from stoker_project.recipes.base import RecipeData


class ImageRecipeData(RecipeData):
    """The arguments are those of conf/data/_recipe_images.yaml."""

    def __init__(
        self,
        augment: Augment,
        image_size: Positive,
        channels: Channels = "auto",
        pixel_range: TypedRange = "auto",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.augment, self.image_size = augment, image_size
        self.channels, self.pixel_range = channels, pixel_range

    def images(self, paths: list[Path], views: int = 1) -> fields.Image:
        """The split `train` gets the crop `augment.train`, and the others `augment.val`."""
        size, augment, inputs = self.image_size, self.augment, self.inputs
        return fields.Image(paths, size, augment, inputs, views, self.channels, self.pixel_range)
