"""A picture of a few samples of each split, as the model gets them."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from stoker.reports.files import write_plot
from stoker.reports.fonts import legible

COLUMNS = 8


def plot_batches(
    splits: dict[str, tuple[np.ndarray, list[int]]], classes: list[str], path: Path
) -> None:
    """Each split has NCHW images in any range, and their labels if it has classes."""
    names, fonts = legible(classes, limit=18)
    figure = Figure(figsize=(1.5 * COLUMNS, 3.7 * len(splits)), layout="constrained")
    panels = figure.subfigures(len(splits), 1, squeeze=False)[:, 0]
    for panel, (split, (images, labels)) in zip(panels, splits.items(), strict=True):
        panel.suptitle(split)
        scaled = (images - images.min()) / max(np.ptp(images), 1e-9)
        for at, image in enumerate(scaled[: 2 * COLUMNS]):
            axes = panel.add_subplot(2, COLUMNS, at + 1)
            axes.imshow(image.transpose(1, 2, 0) if len(image) == 3 else image[0], cmap="gray")
            axes.set_title(names[labels[at]] if labels else "", family=fonts, size=8)
            axes.set_axis_off()
    write_plot(path, figure, dpi=100)
