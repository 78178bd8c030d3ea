"""What the recipes for images share."""

from pathlib import Path
from typing import Any, Literal

from stoker import fields
from stoker.images import Augment, Channels, Size, StoreFormat, TypedRange
from stoker.loading import Positive
from stoker.readers import ImageOptions
from stoker_project.recipes.base import RecipeData


class ImageRecipeData(RecipeData):
    """The base of the image recipes. The arguments are those of conf/data/_recipe_images.yaml."""

    def __init__(
        self,
        augment: Augment,
        image_size: Size,
        store_size: Positive | Literal["auto"] | None = "auto",
        store_format: StoreFormat = "raw",
        channels: Channels = "auto",
        pixel_range: TypedRange = "auto",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.augment, self.image_size = augment, image_size
        self.options = ImageOptions(
            image_size=image_size,
            store_size=store_size,
            store_format=store_format,
            channels=channels,
            pixel_range=pixel_range,
        )

    def images(self, paths: list[Path], views: int = 1) -> fields.Image:
        """Return a field that applies `augment.train` in training, and otherwise `augment.val`."""
        return self.options.field(paths, augment=self.augment, inputs=self.inputs, views=views)
