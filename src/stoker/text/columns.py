"""Find the columns that hold the text and the label: by name, or else by what is in them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from stoker.errors import UserError
from stoker.layout import split_named
from stoker.text.table import Columns

# A name in an earlier set wins over one in a later set.
_TEXT = [
    {"text", "texts", "文本"},
    {"sentence", "review", "reviewtext", "content", "comment", "commenttext", "tweet", "message"}
    | {"utterance", "query", "phrase", "document", "内容", "正文", "评论", "句子"},
]
_LABEL = [
    {"label", "labels", "goldlabel", "标签"},
    {"class", "category", "target", "intent", "sentiment", "polarity", "topic", "y"}
    | {"classindex", "isduplicate", "quality", "类别", "分类"},
]
_PAIRS = [("premise", "hypothesis"), ("question", "sentence"), ("text", "textpair")]
_PAIRS += [("texta", "textb"), ("1string", "2string")]
_PAIRS += [(f"{name}1", f"{name}2") for name in ("sentence", "question", "text")]
_SPLIT = {"split", "set", "subset", "partition"}
_INDEX = {"id", "index", "idx", "no", "unnamed0"}
_KNOWN = set().union(*_TEXT, *_LABEL, *_PAIRS, _INDEX)
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+")

Choice = int | str | None  # A column's name, or its number from 0.


@dataclass(frozen=True)
class Column:
    """What the first rows show of one column."""

    at: int
    name: str  # Empty if there is no header.
    values: list[str]  # Those of the first rows that are not empty.

    @property
    def key(self) -> str:
        return _plain(self.name)

    def is_numeric(self) -> bool:
        return all(map(is_number, self.values))

    def repeats(self) -> bool:
        """Whether values recur as labels do."""
        return len(set(self.values)) <= 0.5 * len(self.values)

    def is_index(self) -> bool:
        unique = len(set(self.values)) == len(self.values) > 2
        return self.key in _INDEX or (unique and all(map(str.isdecimal, self.values)))

    def mean_length(self) -> float:
        return sum(len(value.encode(errors="replace")) for value in self.values) / len(self.values)


def is_known_name(cell: str) -> bool:
    """Whether a cell is a usual name of a column."""
    return _plain(cell) in _KNOWN


def is_number(cell: str) -> bool:
    """Whether a cell holds a number."""
    return _NUMBER.fullmatch(cell) is not None


def choose_columns(
    path: Path, columns: list[Column], text: Choice, pair: Choice, label: Choice, needs_label: bool
) -> Columns:
    """Which columns hold the text, its pair, the label and the split."""

    def refuse(cause: str, role: str) -> NoReturn:
        seen = "".join(
            f"\n  {c.at}  {c.name or '(no name)'}: {c.values[0][:60] if c.values else ''!r}"
            for c in columns[:30]
        )
        also = ", and the second of a pair with data.pair_column" if role == "text" else ""
        raise UserError(
            f"In {path}, {cause}. The columns and their first values are:{seen}\n"
            f"Choose one by name or number with data.{role}_column{also}."
        )

    def take(role: str, candidates: Sequence[Column]) -> None:
        if len(candidates) > 1:
            refuse(f"more than one column could hold the {role}", role)
        if candidates:
            found[role] = candidates[0].at

    def free() -> list[Column]:
        return [column for column in columns if column.at not in found.values()]

    found: dict[str, int] = {}
    for role, choice in {"text": text, "pair": pair, "label": label}.items():
        if choice is not None:
            take(role, _chosen(free(), choice))
            if role not in found and (needs_label or role != "label"):
                refuse(f"data.{role}_column={choice} is not a free column", role)
    take("split", [c for c in free() if c.key in _SPLIT and any(map(split_named, c.values))][:1])

    by_key = {column.key: column.at for column in free()}
    both = next((names for names in _PAIRS if by_key.keys() >= set(names)), None)
    if both and text is None and pair is None:
        found["text"], found["pair"] = by_key[both[0]], by_key[both[1]]
    if "text" not in found:
        take("text", _named(free(), _TEXT))
    if label is None:
        take("label", _named(free(), _LABEL))

    if "text" not in found:
        take("text", _like_text([c for c in free() if c.values and not c.is_numeric()]))
    if "text" not in found:
        refuse("no column holds text", "text")
    # Beside a header that names no label, an unlabelled split may have any other columns.
    if "label" not in found and label is None and (needs_label or not columns[0].name):
        others = [column for column in free() if column.values and not column.is_index()]
        few_rows = [column for column in others if len(set(column.values)) < 50]
        take("label", [column for column in others if column.repeats()] or few_rows)
    if "label" not in found and needs_label:
        refuse("no column looks like labels", "label")
    return Columns(found["text"], found.get("pair"), found.get("label"), found.get("split"))


def _chosen(columns: list[Column], choice: int | str) -> list[Column]:
    if isinstance(choice, int):
        return [c for c in columns if c.at == choice] or _chosen(columns, str(choice))
    exact = [column for column in columns if column.name == choice]
    return exact or [column for column in columns if column.name.lower() == choice.lower()]


def _named(columns: list[Column], tiers: list[set[str]]) -> list[Column]:
    matches = ([column for column in columns if column.key in names] for names in tiers)
    return next(filter(None, matches), [])


def _like_text(columns: list[Column]) -> list[Column]:
    columns = [column for column in columns if not column.is_index()]
    varied = [column for column in columns if not column.repeats()] or columns
    worded = [c for c in varied if any(" " in v or not v.isascii() for v in c.values)] or varied
    # With few rows, or with texts that recur, it is their length that tells texts from labels.
    if len(worded) == 2 and min(len(set(column.values)) for column in worded) < 50:
        short, long = sorted(worded, key=Column.mean_length)
        if long.mean_length() > 1.5 * short.mean_length():
            return [long]
    return worded


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
