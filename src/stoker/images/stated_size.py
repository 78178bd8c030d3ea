"""Relate the image size that an annotation states to the pixels of the image's file."""

from collections.abc import Sequence

from stoker.core.errors import UserError
from stoker.images.spatial import Grid

# The stated size of an annotation whose coordinates are fractions of the image's sides.
FRACTIONS = (1, 1)


def grid_of(
    frame: Sequence[int], stated: Sequence[float] | None, grid: Grid, image: str
) -> tuple[float, float, int]:
    """Return the width and height that coordinates refer to, and the EXIF orientation to apply.

    Args:
        frame: The height, width and EXIF orientation of the image's file.
        stated: The width and height that the annotation states, or None.
        grid: Whether the coordinates refer to the upright image or to the stored pixels.
        image: The name of the image, for an error.
    """
    height, width, orientation = frame
    if stated is not None and tuple(stated) == FRACTIONS:
        return *FRACTIONS, orientation if grid == "stored" else 1
    if grid == "stored":
        return width, height, orientation
    upright = (height, width) if orientation > 4 else (width, height)
    if stated is None or not all(stated):
        return *upright, 1
    for sides, turn in ((upright, 1), ((width, height), orientation)):
        # Each side was rounded to whole pixels when the image was resized.
        error = abs(stated[0] * sides[1] - stated[1] * sides[0])
        if min(stated) > 0 and error <= sum(stated) + sum(sides):
            return stated[0], stated[1], turn
    raise UserError(
        f"The annotation of {image} states a size of {stated[0]:g} x {stated[1]:g}, but the "
        f"image is {upright[0]} x {upright[1]}, so its objects would be misplaced. Restore the "
        "image that was labelled, or correct the annotation."
    )
