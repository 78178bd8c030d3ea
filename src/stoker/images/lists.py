"""Read splits that are given as lists of images."""

import os
import unicodedata
from pathlib import Path

from stoker.console import say
from stoker.errors import UserError, some_of
from stoker.images.listfile import Line, ListFormat, parse_list
from stoker.images.sources import Files, Found, Listing
from stoker.labels import label_of_cell
from stoker.layout import Locations, by_split, contents
from stoker.paths import data_path

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")


def read_lists(locations: Locations, given: ListFormat, image_dir: Path | None) -> Found:
    """Each split's list, with its paths found on disk."""
    name, root, named = locations.dataset_name(), locations.root, locations.named
    splits: dict[str, Listing] = {}
    for split, path in ((_lists_in(root, named) if root else {}) | named).items():
        if path.is_dir():
            raise UserError(
                f"data.{split}={path} is a folder, not a list file. "
                "For class folders, pass data=image_folder."
            )
        lines = parse_list(path, given)
        folder = image_dir or _image_folder(path, lines, root)
        parts = {split: lines}
        if len({line.split for line in lines} - {None}) > 1:  # One table holds several splits.
            parts = {}
            for line in lines:
                parts.setdefault(line.split or split, []).append(line)
            if split != "train":
                parts = {split: parts.get(split, [])}
        for part, own in parts.items():
            if part == split or part not in named:
                splits[part] = _listing(path, own, folder, part)
    if "train" not in splits:
        raise UserError(f"No line of the list in {root or named['train']} is marked train.")
    return Found(name, splits)


def read_list(path: Path, given: ListFormat, image_dir: Path | None, labelled: bool) -> Listing:
    """One list, to score or to predict on. Of a table of all splits, the test rows are scored."""
    lines = parse_list(path, given)
    if labelled:
        lines = [line for line in lines if line.split == "test"] or lines
    else:
        lines = [line._replace(label="") for line in lines]
    return _listing(path, lines, image_dir or _image_folder(path, lines, None), "test")


def _lists_in(root: Path, named: dict[str, Path]) -> dict[str, Path]:
    if root.is_file():
        return {"train": root}
    lists = [Path(path) for path in contents(root)[1] if path.lower().endswith(_LIST_SUFFIXES)]
    lists = [path for path in lists if path not in named.values()]
    splits = by_split(lists, named)
    if "train" in splits or "train" in named:
        return splits
    others = [path for path in lists if path not in splits.values()]
    if len(others) != 1:
        found = f"holds {some_of(path.name for path in lists)}" if lists else "holds no list file"
        raise UserError(
            f"{root} {found}, and no train.txt or train.csv. Name the list with data.train=PATH."
        )
    return splits | {"train": others[0]}


def _image_folder(path: Path, lines: list[Line], root: Path | None) -> Path:
    """The folder that the listed paths start from: the likely one in which most of them exist."""
    home = path.parent
    likely = [home, *([root] if root and root.is_dir() else [])]
    likely += [home / path.stem, home / "images", home / f"{path.stem}_images"]
    likely += [home.parent, Path.cwd()]
    probes = lines[:: max(1, len(lines) // 50)]
    hits = {folder: sum(bool(_locate(folder, line.path)) for line in probes) for folder in likely}
    folder = max(hits, key=hits.__getitem__)
    if lines and not hits[folder]:
        raise UserError(
            f"The images that {path} lists are not in {home}: line {lines[0].number} names "
            f"{lines[0].path}. Give the folder that the paths start from as data.image_dir=PATH."
        )
    if folder != home:
        say("data", f"the paths in {path.name} start from {folder}")
    return folder


def _listing(path: Path, lines: list[Line], folder: Path, split: str) -> Listing:
    labelled = split != "test" or any(line.label not in ("", "-1") for line in lines)
    paths, labels, bad_lines = [], [], []
    for line in lines:
        located = _locate(folder, line.path)
        problem = line.problem
        if not located:
            problem = problem or f"there is no file {line.path!r} in {folder}"
        elif labelled and not line.label:
            problem = problem or f"{line.path} has no label"
        if problem or not located:
            bad_lines.append(f"{path}, line {line.number}: {problem}")
        else:
            paths.append(located)
            labels.append(label_of_cell(line.label))
    return Listing(str(path), Files(paths), labels if labelled else None, bad_lines)


def _locate(folder: Path, listed: str) -> str | None:
    """The file that a line means, even if the list was written on Windows or macOS."""
    portable = listed.replace("\\", "/")
    respelled = (unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))
    for spelling in (listed, *respelled):
        if os.path.isfile(path := os.path.join(folder, spelling)):
            return path
    return None


class ListReader:
    """Finds images by lists of their paths and labels. The arguments are the `data.*` keys."""

    KEYS = ("image_dir", "label_column", "encoding")

    def __init__(
        self,
        image_dir: str | None = None,
        label_column: int | str | None = None,
        encoding: str | None = None,
    ) -> None:
        self.folder = None if image_dir is None else data_path("data.image_dir", str(image_dir))
        self.format = ListFormat(encoding, label_column)

    def __call__(self, locations: Locations) -> Found:
        return read_lists(locations, self.format, self.folder)

    def read_one(self, path: Path, labelled: bool) -> Listing:
        """One list, for a trained model to score or label."""
        return read_list(path, self.format, self.folder, labelled)
