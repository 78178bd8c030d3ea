"""Users' words in a plot: never a formula, and never a row of empty boxes."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_DEFAULT = "DejaVu Sans"


def literal(text: str, limit: int = 200) -> str:
    """Text on one line, shortened, which matplotlib will not read as a formula."""
    text = " ".join(text.split())
    return (text if len(text) <= limit else f"{text[: limit - 1]}…").replace("$", r"\$")


def legible(names: Sequence[str], limit: int = 28) -> tuple[list[str], list[str]]:
    """Labels and the fonts for them. A name that no installed font can show becomes `#number`."""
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
