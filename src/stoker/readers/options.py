"""The `data.*` keys that say where files are, and their resolution to local paths."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from stoker.cache.cache import Cache, CacheMode
from stoker.core.errors import UserError
from stoker.core.paths import data_path, is_url, pattern_path, refuse_inside_data
from stoker.loading.context import Context
from stoker.readers.layout import Locations
from stoker.readers.tables.columns import Choice
from stoker.readers.tables.sniff import Sniffer

MirrorOptions = Callable[[str], dict[str, Any]]


@dataclass(kw_only=True)
class DataOptions:
    """The `data.*` keys that all file readers share."""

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
        """Return the keys whose values are paths or URLs."""
        return {"root": self.root, "train": self.train, "val": self.val, "test": self.test}

    def sniffer(self) -> Sniffer:
        """Return a `Sniffer` with the keys that describe a table."""
        keys = {key.name for key in fields(Sniffer)}
        typed = {key: value for key, value in vars(self).items() if key in keys}
        if typed.get("tag_separator") and self.targets == "auto":
            typed["targets"] = "tags"
        return Sniffer(**typed)


@dataclass(kw_only=True)
class TableOptions(DataOptions):
    """The `data.*` keys for reading tables, which mean the same for images and for texts."""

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


def locate(
    options: DataOptions, context: Context, mirror_options: MirrorOptions | None = None
) -> Locations:
    """Resolve the paths and URLs in `options` to local paths.

    Data that is given by URL is first copied into the cache. New input for a trained model replaces
    the root. `mirror_options` returns the arguments of `Mirror.update` for a URL.
    """
    typed = {f"data.{key}": place for key, place in options.places().items() if place is not None}
    sniffer = replace(options.sniffer(), guesses=context.history.guesses)
    if new := context.new_input:
        typed |= {"input": new.place} if new.place is not None else {}
        sniffer = replace(sniffer, class_labels=new.model.class_labels())
        names = [column["name"] for column in new.model.preprocessing.get("features", ())]
        if len(sniffer.feature_columns or names) != len(names):
            raise UserError(
                f"This model was trained with data.feature_columns={names}. "
                "Pass the same columns, or leave the key out."
            )
        sniffer = replace(sniffer, feature_columns=sniffer.feature_columns or names or None)
        # Use the model's kind of targets, whatever the new labels look like.
        if new.needs_labels and new.model.kind != "classes":
            sniffer = replace(sniffer, targets=new.model.kind)

    cache = options.open_cache(context)
    paths = {key: _path_of(key, str(place)) for key, place in typed.items() if not is_url(place)}
    if options.cache != "none" and isinstance(options, TableOptions):
        refuse_inside_data("data.cache_dir", cache.folder, paths.values())
    mirrors: list[Any] = []
    for key, url in typed.items():
        if is_url(url):
            paths[key] = mirrored(key, url, cache, mirrors, mirror_options)
    root, image_dir = paths.pop("data.root", None), paths.pop("data.image_dir", None)
    root = paths.pop("input", root)
    named = {key.removeprefix("data."): path for key, path in paths.items()}
    return Locations(root, named, cache, sniffer, image_dir, mirrors=mirrors)


def mirrored(
    key: str, url: str, cache: Cache, mirrors: list[Any], options: MirrorOptions | None = None
) -> Path:
    """Copy a URL's files into the cache, add the copy to `mirrors`, and return its path."""
    # Imported here, so that local data does not pay for importing fsspec.
    from stoker.readers.mirror import Mirror

    mirrors.append(Mirror(key, url, cache.folder))
    return mirrors[-1].update(**(options(url) if options else {}))


def _path_of(key: str, place: str) -> Path:
    return data_path(key, place) if key == "data.image_dir" else pattern_path(key, place)
