"""From the paths and URLs that the user typed to places on this machine."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.data.context import Context
from stoker.errors import UserError
from stoker.loading.cache_front import Cache
from stoker.paths import data_path, is_url, pattern_path, refuse_inside_data
from stoker.readers.layout import Locations
from stoker.readers.options import DataOptions, TableOptions

MirrorOptions = Callable[[str], dict[str, Any]]


def locate(
    options: DataOptions, context: Context, mirror_options: MirrorOptions | None = None
) -> Locations:
    """What is given by URL is first copied into the cache. New input takes the place of the root.

    `mirror_options` gives those of `Mirror.update` for a URL.
    """
    typed = {f"data.{key}": place for key, place in options.places().items() if place is not None}
    sniffer = replace(options.sniffer(), guesses=context.seen.guesses)
    if new := context.new_input:
        typed |= {"input": new.place} if new.place is not None else {}
        sniffer = replace(sniffer, class_labels=new.model.class_labels())
        names = [column["name"] for column in new.model.preprocessing.get("features", ())]
        if len(sniffer.feature_columns or names) != len(names):
            raise UserError(
                f"This model was trained with data.feature_columns={names}. Match that."
            )
        sniffer = replace(sniffer, feature_columns=sniffer.feature_columns or names or None)
        if new.needs_labels and new.model.kind != "classes":  # Whatever the labels look like.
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
    # Local data is spared the import of fsspec.
    from stoker.readers.remote.mirror import Mirror

    mirrors.append(Mirror(key, url, cache.folder))
    return mirrors[-1].update(**(options(url) if options else {}))


def _path_of(key: str, place: str) -> Path:
    return data_path(key, place) if key == "data.image_dir" else pattern_path(key, place)
