"""Draw masks and boxes on pictures, as cards for `report.html`."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from stoker.images.compiled.instructions import IGNORE
from stoker.reports.page import Card

# The colour of each class: matplotlib's ten strong colours and then its ten pale ones, repeated.
COLOURS = colormaps["tab20"](range(20), bytes=True)[[*range(0, 20, 2), *range(1, 20, 2)] * 13, :3]


def mask_card(
    caption: str, name: str, picture: np.ndarray, mask: np.ndarray, classes: Sequence[str]
) -> Card:
    """Return a card that shows a mask over a picture, with a legend of the mask's classes.

    Args:
        caption: The card's heading.
        name: The name of the sample.
        picture: The image, as `uint8` in HWC order.
        mask: The class of each pixel, at any resolution. Pixels of 255 are drawn black.
        classes: The class names.

    Example:
        >>> card = mask_card("predicted", "a.png", picture, mask, ["road", "sky"])
    """
    size = picture.shape[1], picture.shape[0]
    mask = np.asarray(Image.fromarray(mask.astype(np.uint8)).resize(size, Image.Resampling.NEAREST))
    painted = (0.4 * picture + 0.6 * COLOURS[mask]).astype(np.uint8)
    painted[mask == IGNORE] = 0
    return Card(caption, name, painted, _legend(mask[mask != IGNORE], classes))


def box_card(
    caption: str,
    name: str,
    picture: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    scores: np.ndarray | None = None,
) -> Card:
    """Return a card that shows boxes on a picture, each with its class name and score.

    Args:
        caption: The card's heading.
        name: The name of the sample.
        picture: The image, as `uint8` in HWC order.
        boxes: Rows of x1, y1, x2, y2 in the pixels of `picture`.
        labels: For each box, an index into `classes`.
        classes: The class names.
        scores: The score of each box, if the boxes are predictions.

    Example:
        >>> card = box_card("true", "a.png", picture, boxes, np.array([1]), ["cat", "dog"])
    """
    image, font = Image.fromarray(np.ascontiguousarray(picture)), ImageFont.load_default(12)
    pen = ImageDraw.Draw(image)
    # Predictions are sorted by score, so the most confident box is drawn last and stays on top.
    for at in reversed(range(len(boxes))):
        colour, box = tuple(COLOURS[labels[at] % len(COLOURS)].tolist()), boxes[at].tolist()
        text = " ".join(classes[labels[at]].split())[:24]
        text += "" if scores is None else f" {scores[at]:.2f}"
        corner = box[0] + 2, box[1]
        pen.rectangle(box, outline=colour, width=2)
        pen.rectangle(
            (box[0], box[1], pen.textbbox(corner, text, font)[2] + 2, box[1] + 15), colour
        )
        pen.text(corner, text, "white", font)
    return Card(caption, name, np.asarray(image), _legend(labels, classes))


def _legend(numbers: np.ndarray, classes: Sequence[str]) -> list[tuple[str, Sequence[int]]]:
    return [(classes[n], COLOURS[n % len(COLOURS)].tolist()) for n in np.unique(numbers).tolist()]
