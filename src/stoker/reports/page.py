"""Write `report.html`, a single file that opens offline. All values are HTML-escaped."""

import base64
import io
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from stoker.core.console import figure, say, size
from stoker.core.paths import write_text
from stoker.reports.files import without_folders
from stoker.samples.info import Omission

MAX_ROWS, MAX_LEFT_OUT, MAX_SIDE = 200, 20, 224
# A picture that has a legend shows masks or boxes, which need more room.
MAX_SIDE_WITH_LEGEND = 512


class Card(NamedTuple):
    """A sample to show in `report.html`.

    Args:
        caption: The heading, such as the sample's label or the model's prediction.
        text: The sample's text, or its name if it is an image.
        picture: The image as a uint8 array in HWC order, or None for a text.
        legend: The name and the RGB colour of each class that is drawn on the picture.

    Example:
        >>> card = Card("predicted: cat", "pets/0412.jpg", np.zeros((64, 64, 3), np.uint8))
    """

    caption: str
    text: str
    picture: np.ndarray | None = None
    legend: Sequence[tuple[str, Sequence[int]]] | None = None


def write_run_page(
    path: Path,
    result: dict[str, Any],
    left_out: Sequence[Omission],
    columns: dict[str, list[Any]],
    **shown: Any,
) -> None:
    """Write a run's page, with the per-class scores in `columns` and the plots beside `path`."""
    columns = {name: column for name, column in columns.items() if name not in ("number", "group")}
    rows = list(zip(*columns.values(), strict=True))
    # Sort the weakest classes first. Classes that the split lacks come last.
    if "f1" in columns:
        rows = [rows[at] for at in np.argsort(columns["f1"], kind="stable")]
    table = {"header": list(columns), "rows": rows[:MAX_ROWS], "count": len(rows)}
    first = [[*map(without_folders, row)] for row in left_out[:MAX_LEFT_OUT]]
    write_page(path, "run.html", result=result, table=table, left_out=first, **shown)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render a template, and write the page atomically."""

    def plot(name: str) -> str | None:
        file = path.with_name(name)
        return _data_url("png", file.read_bytes()) if file.exists() else None

    page = _templates().get_template(template)
    write_text(path, page.render(name=path.parent.name, plot=plot, **values))


def say_report(folder: Path) -> None:
    """Print the path of `report.html`, unless the page could not be written."""
    if (path := folder / "report.html").exists():
        say("report", str(path))


@cache
def _templates() -> Any:
    import jinja2

    folder = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    templates = jinja2.Environment(
        loader=folder, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"cell": _cell, "picture": _picture, "size": size}
    templates.filters["without_folders"] = without_folders
    return templates


def _cell(value: object) -> object:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, float):
        return figure(value)
    return f"{value:,}" if isinstance(value, int) else str(value)[:300]


def _picture(card: Card) -> str:
    image, file = Image.fromarray(np.ascontiguousarray(card.picture)), io.BytesIO()
    side = MAX_SIDE if card.legend is None else MAX_SIDE_WITH_LEGEND
    image.thumbnail((side, side))
    # Small images are shown enlarged, so they need a lossless format.
    kind = "png" if max(image.size) <= 64 else "jpeg"
    image.save(file, kind, quality=85)
    return _data_url(kind, file.getvalue())


def _data_url(kind: str, contents: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(contents).decode()}"
