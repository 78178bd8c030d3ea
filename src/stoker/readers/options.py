"""The `data.*` keys that say where files are and how to read them. conf/data explains each."""

from dataclasses import dataclass, fields
from typing import Literal

from stoker.data.context import Context
from stoker.loading.cache_front import Cache, CacheMode
from stoker.tables.columns import Choice
from stoker.tables.sniff import Sniffer


@dataclass(kw_only=True)
class DataOptions:
    """Those that every reader of files has."""

    root: str | None = None
    train: str | None = None
    val: str | None = None
    test: str | None = None
    targets: Literal["auto", "classes", "tags", "values"] = "auto"
    classes: list[str | int | float] | None = None
    ignore_labels: list[str | int] | None = None
    cache: CacheMode = "auto"
    cache_dir: str | None = None

    def open_cache(self, context: Context) -> Cache:
        """Return the cache that these keys describe."""
        return context.cache(self.cache, self.cache_dir)

    def places(self) -> dict[str, str | None]:
        """The keys that hold a path or a URL."""
        return {"root": self.root, "train": self.train, "val": self.val, "test": self.test}

    def sniffer(self) -> Sniffer:
        """The keys that describe a table."""
        keys = {key.name for key in fields(Sniffer)}
        typed = {key: value for key, value in vars(self).items() if key in keys}
        if typed.get("tag_separator") and self.targets == "auto":
            typed["targets"] = "tags"
        return Sniffer(**typed)


@dataclass(kw_only=True)
class TableOptions(DataOptions):
    """With those of a table, which mean the same for images and for texts."""

    label_column: Choice | list[int | str] = None
    id_column: Choice = None
    split_column: Choice | Literal[False] = None
    group_column: Choice | Literal[False] = None
    fold_column: Choice | Literal[False] = None
    feature_columns: list[int | str] | None = None
    tag_separator: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    quote: str | None = None
    sheet: int | str | None = None
    encoding: str | None = None
    on_error: Literal["raise", "skip"] = "raise"
