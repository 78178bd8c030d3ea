"""Plot metrics by epoch, the loss by learning rate, and the images of a batch."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.ticker import MaxNLocator

from stoker.reports.files import write_plot
from stoker.reports.page import Card

_DEFAULT = "DejaVu Sans"

COLUMNS = 8


def literal(text: str, limit: int = 200) -> str:
    """Shorten a text to one line, and escape it so that matplotlib does not parse a formula."""
    text = " ".join(text.split())
    return (text if len(text) <= limit else f"{text[: limit - 1]}…").replace("$", r"\$")


def legible(names: Sequence[str], limit: int = 28) -> tuple[list[str], list[str]]:
    """Return a plot label for each name, and the font families that the labels need.

    A name that no installed font can show becomes `#<index>`.
    """
    families, missing = [_DEFAULT], {ord(letter) for letter in "".join(" ".join(names).split())}
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: font.name != _DEFAULT)
    for font in fonts:
        usable = (
            font.style == "normal" and font.weight in (400, 500) and "Last Resort" not in font.name
        )
        if missing and usable and (found := missing & _letters(font.fname)):
            families.append(font.name)
            missing -= found
    labels = [
        literal(name, limit) if missing.isdisjoint(map(ord, name)) else f"#{number}"
        for number, name in enumerate(names)
    ]
    return labels, list(dict.fromkeys(families))


@cache
def _letters(font_file: str) -> frozenset[int]:
    with suppress(OSError, RuntimeError):
        return frozenset(FT2Font(font_file).get_charmap())
    return frozenset()


def plot_curves(epochs: list[dict[str, float]], best_epoch: int | None, path: Path) -> None:
    """Plot metrics by epoch, with one panel for each quantity.

    For example, `train_loss` and `val_loss` share the panel `loss`.
    """
    panels: dict[str, list[str]] = {}
    for name in sorted({name for metrics in epochs for name in metrics}):
        panels.setdefault(re.sub(r"^(train|val)[_/]", "", name), []).append(name)
    if not panels:
        return
    # The figure is created without pyplot, so that no window opens.
    figure = Figure(figsize=(4.5 * len(panels), 3.5), layout="constrained")
    for column, (quantity, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), column)
        for name in names:
            points = {n: metrics[name] for n, metrics in enumerate(epochs, 1) if name in metrics}
            axes.plot([*points], [*points.values()], ".-", label=literal(name))
        if best_epoch:
            axes.axvline(best_epoch, color="grey", linestyle=":", label="best checkpoint")
        axes.set(title=literal(quantity), xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    write_plot(path, figure, dpi=120)


def plot_rates(
    rates: list[float], losses: list[float], suggestion: float | None, path: Path
) -> None:
    """Plot the loss against the learning rate."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="learning rate", ylabel="training loss, smoothed"
    )
    axes.plot(rates, losses)
    if suggestion:
        axes.axvline(suggestion, color="darkred", linestyle=":", label=f"optim.lr={suggestion}")
        axes.legend()
    fall = max(losses[0] - min(losses), 0.1 * abs(losses[0]))
    # Limit the y axis, because the last losses may be far above the rest.
    axes.set_ylim(min(losses) - 0.1 * fall, losses[0] + fall)
    axes.grid(alpha=0.3)
    write_plot(path, figure)


def plot_cards(splits: dict[str, list[Card]], path: Path) -> None:
    """Plot the first pictures of each split, with their captions."""
    figure = Figure(figsize=(1.5 * COLUMNS, 3.7 * len(splits)), layout="constrained")
    panels = figure.subfigures(len(splits), 1, squeeze=False)[:, 0]
    for panel, (split, cards) in zip(panels, splits.items(), strict=True):
        panel.suptitle(split)
        captions, fonts = legible([card.caption for card in cards], limit=18)
        for at, card in enumerate(cards[: 2 * COLUMNS]):
            axes = panel.add_subplot(2, COLUMNS, at + 1)
            axes.imshow(np.asarray(card.picture), cmap="gray")
            axes.set_title(captions[at], family=fonts, size=8)
            axes.set_axis_off()
    write_plot(path, figure, dpi=100)
