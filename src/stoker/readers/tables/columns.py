"""Find the role of each column of a table, from the user's keys, its name or its contents."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NoReturn

from stoker.core.errors import UserError
from stoker.readers.tables.table import IMAGE_BYTES, Columns, as_label
from stoker.samples.hold_out import ALL_GUESSES, Guesses, split_named
from stoker.samples.labels import are_marks, is_number

# A name in an earlier set takes precedence over a name in a later set.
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
_IMAGE_LABEL = [{"label", "labels"}, {"class", "classname", "labelname", "category", "target"}]
_PAIRS = [("premise", "hypothesis"), ("question", "sentence"), ("text", "textpair")]
_PAIRS += [("texta", "textb"), ("1string", "2string")]
_PAIRS += [(f"{name}1", f"{name}2") for name in ("sentence", "question", "text")]
_INDEX = {"id", "index", "idx", "no", "unnamed0", "indexlevel0", "nulldaskindex"}
_KNOWN = set().union(*_TEXT, *_LABEL, *_PAIRS, _INDEX)
# A column with one of these names is the split column if any of its values names a split.
_SPLIT = {"split", "set", "subset", "partition"}
_IMAGE_SPLIT = {*_SPLIT, "dataset", "phase"}
_FLAG = re.compile(r"(is|in|for|usefor)?(train|val|test|holdout)(id|idation|ing)?(set|image|img)?")
_PERSON = "patient|subject|participant|person|user|author|writer|reviewer|speaker|customer"
_GROUP = re.compile(
    f"(({_PERSON})|lesion|study|case|session|video|slide|scene|group|family|document"
    "|conversation|dialog|dialogue|thread)(id|no|number|name)?"
)
_FOLD = re.compile(r"(k|cv|val|valid|test|strat)?folds?(id|idx|index|no|number)?")

# A column's name, or its index from 0.
Choice = int | str | None
# Whether a split must have labels, may have labels, or is only predicted on.
Needs = Literal["labels", "maybe", "nothing"]


@dataclass(frozen=True)
class ColumnKeys:
    """The `data.*` keys that name columns."""

    text_column: Choice = None
    pair_column: Choice = None
    path_column: Choice = None
    label_column: Choice | Sequence[int | str] = None
    id_column: Choice = None
    split_column: Choice | Literal[False] = None
    group_column: Choice | Literal[False] = None
    fold_column: Choice | Literal[False] = None
    feature_columns: Sequence[int | str] | None = None
    guesses: Guesses = ALL_GUESSES

    def typed(self) -> list[int | str]:
        choices = [self.text_column, self.pair_column, self.path_column, self.id_column]
        choices += [self.split_column, self.group_column, self.fold_column]
        choices += self.feature_columns or ()
        return [choice for typed in (*choices, self.label_column) for choice in _listed(typed)]

    def typed_names(self) -> list[str]:
        return [choice for choice in self.typed() if isinstance(choice, str)]


@dataclass(frozen=True)
class Column:
    """The name of one column, and its values in the first rows."""

    at: int
    # The name is empty if there is no header.
    name: str
    # The non-empty values in the first rows.
    values: list[str]

    @property
    def key(self) -> str:
        return _plain(self.name)

    def is_numeric(self) -> bool:
        return all(map(is_number, self.values))

    def repeats(self) -> bool:
        """Return True if the values repeat as often as labels do."""
        return len(set(self.values)) <= 0.5 * len(self.values)

    def is_unique(self) -> bool:
        return len(set(self.values)) == len(self.values)

    def is_index(self) -> bool:
        counts_rows = self.is_unique() and all(map(str.isdecimal, self.values))
        return self.key in _INDEX or (counts_rows and len(self.values) > 2)

    def is_binary(self) -> bool:
        return bool(self.values) and are_marks({as_label(v).lower() for v in set(self.values)})

    def numbers_folds(self) -> bool:
        are_numbered = all(
            re.fullmatch(r"(fold)?[-_ ]?\d+", as_label(v), re.I) for v in self.values
        )
        return bool(_FOLD.fullmatch(self.key) and self.values) and are_numbered

    def names_splits(self) -> bool:
        kinds = set(self.values)
        named = [value for value in self.values if len(value) < 20 and split_named(value)]
        return len(kinds) <= 8 and len(named) > 0.5 * len(self.values)

    def flag(self) -> tuple[str, str] | None:
        """Return the splits that "no" and "yes" stand for in a column such as `is_valid`."""
        match = _FLAG.fullmatch(self.key)
        if not match or not self.is_binary():
            return None
        return {"train": ("test", "train"), "test": ("train", "test")}.get(
            match[2], ("train", "val")
        )

    def mean_length(self) -> float:
        return sum(len(value.encode(errors="replace")) for value in self.values) / len(self.values)


@dataclass
class Chooser:
    """A helper that assigns roles to a table's columns, and raises an error if one is ambiguous."""

    path: Path
    columns: list[Column]
    keys: ColumnKeys
    needs: Needs
    # The number of rows in the table, if the first rows are the whole table.
    rows: int | None
    known_labels: Collection[str] = ()
    # Set only for a list of images.
    is_image: Callable[[str], bool] | None = None
    image_exists: Callable[[str], bool] = bool
    found: dict[str, list[int]] = field(default_factory=dict)

    def choose(self) -> Columns:
        keys, sample = self.keys, "path" if self.is_image else "text"
        self._typed(sample, keys.path_column if self.is_image else keys.text_column)
        self._typed("pair", keys.pair_column)
        self._typed("id", keys.id_column, is_optional=self.needs == "maybe")
        self._typed("label", keys.label_column, is_optional=self.needs != "labels")
        self._typed("feature", keys.feature_columns)
        self._typed("group", keys.group_column, is_optional=self.needs != "labels")
        self._typed("fold", keys.fold_column, is_optional=bool(self.known_labels))
        if keys.split_column is not False:
            self._typed("split", keys.split_column, is_optional=bool(self.known_labels))
            usual = _IMAGE_SPLIT if self.is_image else _SPLIT
            named = (c for c in self._free() if c.key in usual and any(map(split_named, c.values)))
            self._take("split", [*named][:1])

        if self.is_image:
            self._take("path", self._most_like_paths(self.is_image))
        else:
            self._find_texts_by_name()
        finds_label = keys.label_column is None and self.needs != "nothing"
        if finds_label:
            self._take("label", _named(self._free(), _IMAGE_LABEL if self.is_image else _LABEL))
        if not self.is_image:
            self._take(
                "text", _like_text([c for c in self._free() if c.values and not c.is_numeric()])
            )
        if sample not in self.found:
            self._refuse(
                f"no column holds {'paths of images' if self.is_image else 'text'}", sample
            )
        if finds_label and "label" not in self.found:
            self._find_label_by_contents()
        if "label" not in self.found and self.needs == "labels" and not self.is_image:
            self._refuse("no column looks like labels", "label")
        if keys.split_column is None and keys.guesses.splits and self.needs != "nothing":
            self._find_split_by_contents()
        if keys.fold_column is None:
            self._take("fold", [column for column in self._free() if column.numbers_folds()])
        free = self._free()
        if keys.group_column is None:
            features = [self.columns[at] for at in self.found.get("feature", ())]
            self._take("group", self._most_like_groups([*free, *features]))
        ids = [c for c in free if c.key in _INDEX or (c.key.endswith("id") and c.is_unique())]
        self._take("id", sorted(ids, key=lambda column: column.key != "id")[:1])
        if self.needs == "nothing":
            kept = sample, "pair", "id", "feature"
            self.found = {role: at for role, at in self.found.items() if role in kept}
        one = {role: places[0] for role, places in self.found.items()}
        labels = tuple(self.found.get("label", ()))
        label = labels if len(labels) > 1 else one.get("label")
        split, name, group, fold = map(one.get, ("split", "id", "group", "fold"))
        further = tuple(self.found.get("feature", ())) or None
        return Columns(one[sample], one.get("pair"), label, split, name, group, fold, further)

    def _typed(
        self, role: str, choices: Choice | Sequence[int | str], is_optional: bool = False
    ) -> None:
        # The column that names a sample, or its group, may have another role as well.
        is_shared = role in ("id", "group", "fold")
        chosen = [_chosen(self.columns if is_shared else self._free(), c) for c in _listed(choices)]
        for choice, columns in zip(_listed(choices), chosen, strict=True):
            if len(columns) > 1:
                self._refuse(f"more than one column is called {choice}", role)
            if not columns and not is_optional:
                self._refuse(
                    f"{_key_of(role)}={choice} is not a column, or already has another role", role
                )
        if chosen and all(chosen):
            self.found[role] = [columns[0].at for columns in chosen]

    def _find_texts_by_name(self) -> None:
        by_key = {column.key: column.at for column in self._free()}
        both = next((names for names in _PAIRS if by_key.keys() >= set(names)), None)
        if both and not self.found.keys() & {"text", "pair"}:
            self.found |= {"text": [by_key[both[0]]], "pair": [by_key[both[1]]]}
        self._take("text", _named(self._free(), _TEXT))

    def _most_like_paths(self, is_image: Callable[[str], bool]) -> list[Column]:
        """Return the columns in which the most cells name an image.

        Row numbers and labels may happen to be image ids too, but they match fewer images.
        """
        ids = self.found.get("id", [])
        free = [c for c in self.columns if c in self._free() or c.at in ids]
        if stored := [column for column in free if IMAGE_BYTES in column.values]:
            # A path beside stored images usually refers to the author's machine.
            return stored[:1]
        hits = [
            (sum(map(is_image, set(c.values[:200]))), c.key not in ("", "unnamed0")) for c in free
        ]
        best = [c for c, hit in zip(free, hits, strict=True) if hit[0] and hit == max(hits)]
        if len(best) > 1 and all("." in column.values[0] for column in best):
            return [max(best, key=lambda c: sum(map(self.image_exists, c.values[:20])))]
        return best

    def _most_like_groups(self, columns: list[Column]) -> list[Column]:
        """Return the column that looks most like groups, in a list of at most one.

        A column of people is preferred, because all of a patient's studies or a user's sessions
        belong together.
        """
        named = [(column, _GROUP.fullmatch(column.key)) for column in columns if column.values]
        # In a long table, the first rows may show no repeat.
        found = [(c, match) for c, match in named if match and not (self.rows and c.is_unique())]
        return [column for column, _ in sorted(found, key=lambda pair: not pair[1][2])][:1]

    def _find_label_by_contents(self) -> None:
        # If the header names no label column, the split may be unlabelled, so do not guess from its
        # other columns.
        if self.needs == "maybe" and self.columns[0].name and not self.is_image:
            return
        filled = [column for column in self._free() if column.values]
        if self.is_image:
            counts_rows = [c for c in filled if c.is_unique() and all(map(str.isdecimal, c.values))]
            is_named = any(column.name for column in self.columns)
            others = [c for c in filled if c not in counts_rows]
            others = others or [c for c in filled if not is_named or c.key not in ("", *_INDEX)]
        else:
            others = [column for column in filled if not column.is_index()]
            others = [c for c in others if c.repeats()] or [
                c for c in others if len(set(c.values)) < 50
            ]
        # With a binary column for each class, such as `bus` and `car`, `train` is another class.
        has_marks = sum(column.is_binary() for column in others) > 2
        tests: list[Callable[[Column], object]] = [
            lambda c: not c.names_splits(),
            lambda c: not c.flag() or (has_marks and split_named(c.name, exactly=True)),
            lambda c: not _GROUP.fullmatch(c.key) and not c.numbers_folds(),
            lambda c: all(as_label(value) in self.known_labels for value in c.values),
        ]
        for is_likely in tests:
            others = [column for column in others if is_likely(column)] or others
        if len(others) > 1 and all(column.is_binary() and column.name for column in others):
            self.found["label"] = [column.at for column in others]
            return
        # Columns of notes are mostly empty or constant. Labels can look the same in the first rows
        # of a long table, so this test needs the whole table.
        if self.rows:
            varied = [c for c in others if len(set(c.values)) > 1 and 2 * len(c.values) > self.rows]
            others = varied or others
        self._take("label", others)

    def _find_split_by_contents(self) -> None:
        marking = [column for column in self._free() if column.names_splits() or column.flag()]
        if "split" in self.found or not marking:
            return
        first = marking[0]
        # A column called just `valid` or `test` could also say that a row is correct, or give the
        # result of a test.
        if len(marking) == 1 and (
            first.names_splits() or not split_named(first.name, exactly=True)
        ):
            self.found["split"] = [first.at]
        else:
            names = " or ".join(repr(column.name or column.at) for column in marking)
            self._refuse(
                f"{names} may say which split a row is in",
                "split",
                ", or pass data.split_column=false",
            )

    def _free(self) -> list[Column]:
        taken = {at for places in self.found.values() for at in places}
        return [column for column in self.columns if column.at not in taken]

    def _take(self, role: str, candidates: Sequence[Column]) -> None:
        if role in self.found or not candidates:
            return
        if len(candidates) > 1:
            also = ", and the second of a pair with data.pair_column" if role == "text" else ""
            self._refuse(f"more than one column could hold the {role}", role, also)
        self.found[role] = [candidates[0].at]

    def _refuse(self, cause: str, role: str, also: str = "") -> NoReturn:
        seen = "".join(
            f"\n  {c.at}  {c.name or '(no name)'}: {c.values[0][:60] if c.values else ''!r}"
            for c in self.columns[:30]
        )
        raise UserError(
            f"In {self.path}, {cause}. The columns and their first values are:{seen}\n"
            f"Choose one by name or number with {_key_of(role)}{also}."
        )


def is_known_name(cell: str) -> bool:
    """Return True if a cell is a common column name."""
    return _plain(cell) in _KNOWN


def is_text_name(cell: str) -> bool:
    """Return True if a cell is a common name for a column of texts."""
    return any(_plain(cell) in names for names in _TEXT)


def _key_of(role: str) -> str:
    return "data.feature_columns" if role == "feature" else f"data.{role}_column"


def _listed(choices: Choice | Sequence[int | str]) -> list[int | str]:
    if choices is None or choices is False:
        return []
    return [choices] if isinstance(choices, int | str) else list(choices)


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
    # With few rows or repeated texts, only their length tells texts from labels.
    if len(worded) == 2 and min(len(set(column.values)) for column in worded) < 50:
        short, long = sorted(worded, key=Column.mean_length)
        if long.mean_length() > 1.5 * short.mean_length():
            return [long]
    return worded


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
