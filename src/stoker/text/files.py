"""Find the files of each split from the paths and globs that the user gave."""

import glob
import os
import re
from contextlib import suppress
from pathlib import Path

from stoker.errors import UserError, some_of
from stoker.layout import by_split, contents, split_named
from stoker.paths import absolute, data_path

CLASS_FILES = ("class.txt", "classes.txt", "class_names.txt", "label_names.txt", "labels.txt")
_TABLE = re.compile(
    r".*\.(csv|tsv|tab|txt|jsonl?|ndjson|parquet|train|valid|dev|test)(\.gz)?", re.I
)
_NOTES = re.compile(r"(readme|licen[cs]e|dataset_infos?)\b.*", re.I)


def find_files(root: str | None, named: dict[str, str]) -> dict[str, list[Path]]:
    """The files of each split, training's first. `named` holds data.train, .val and .test."""
    splits = {split: _one_split(f"data.{split}", text) for split, text in named.items()}
    if root is not None and not os.path.isdir(absolute(root)):
        if "train" in splits:
            raise UserError("data.root and data.train both name the training split. Remove one.")
        splits["train"] = _one_split("data.root", root)
    elif root is not None:
        folder = data_path("data.root", root)
        taken = {path for paths in splits.values() for path in paths}
        folders, files = [Path(path) for path in contents(folder)[0]], _tables_in(folder)
        shards = _shards([path for path in files if path not in taken])
        titles: dict[Path, list[Path]] = {}
        for paths in shards:  # With both train.csv and train.csv.gz, either will do.
            titles.setdefault(_title(paths[0]), paths)
        titles |= {path: _tables_in(path) for path in folders if split_named(path.name)}
        found = by_split([title for title, paths in titles.items() if paths], named)
        splits |= {split: titles[title] for split, title in found.items()}
        if "train" not in splits:
            splits["train"] = _only(
                folder, [g for g in shards if not _split_of(g[0])], "data.train"
            )
    if "train" not in splits:
        raise UserError("Say where the training texts are, with data.root=PATH or data.train=PATH.")
    return {split: splits[split] for split in ("train", "val", "test") if split in splits}


def files_to_score(text: str) -> list[Path]:
    """The files of a path or glob. Of a folder of splits, they are the test split's."""
    if os.path.isdir(absolute(text)):
        with suppress(UserError, KeyError):
            return find_files(text, {})["test"]
    return _one_split("input", text)


def _one_split(key: str, text: str) -> list[Path]:
    pattern = absolute(text)
    if not os.path.exists(pattern) and re.search(r"[*?[]", text):
        found = [Path(path) for path in sorted(glob.glob(str(pattern), recursive=True))]
        if files := [path for path in found if path.is_file() and _is_data(path)]:
            return files
        raise UserError(f"{key}={text} matches no file (looked for {pattern}). Check the pattern.")
    path = data_path(key, text)
    return _only(path, _shards(_tables_in(path)), key) if path.is_dir() else [path]


def _only(folder: Path, shards: list[list[Path]], key: str) -> list[Path]:
    if len(shards) == 1:
        return shards[0]
    if not shards:
        raise UserError(
            f"{folder} holds no table to train on, such as train.csv, train.tsv, train.txt, "
            f"train.jsonl or train.parquet. Name the file with {key}=FILE."
        )
    raise UserError(
        f"{folder} holds several tables: {some_of(paths[0].name for paths in shards)}. "
        f"Name one with {key}=FILE, or several with a pattern such as {key}='{folder.name}/*.csv'."
    )


def _tables_in(folder: Path) -> list[Path]:
    paths = map(Path, contents(folder)[1])
    return [path for path in paths if _TABLE.fullmatch(path.name) and _is_data(path)]


def _is_data(path: Path) -> bool:
    return path.name.lower() not in CLASS_FILES and not _NOTES.fullmatch(path.name)


def _shards(paths: list[Path]) -> list[list[Path]]:
    """Files whose names differ only in their numbers are parts of one table."""
    groups: dict[str, list[Path]] = {}
    for path in paths:
        groups.setdefault(re.sub(r"-[0-9a-f]{16}(?=\.)|[0-9]+", "#", path.name), []).append(path)
    return list(groups.values())


def _title(path: Path) -> Path:
    """A path whose stem says which split the file is, for `train.csv.gz` and `news.train` too."""
    name = re.sub(r"\.gz$", "", path.name, flags=re.I)
    return path.with_name(f"{name}.txt" if split_named(Path(name).suffix) else name)


def _split_of(path: Path) -> str | None:
    return split_named(_title(path).stem)
