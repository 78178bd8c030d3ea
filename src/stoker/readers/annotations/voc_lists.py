"""Pascal VOC's lists of which image is in which split."""

from pathlib import Path

from stoker.readers.own import DataFiles
from stoker.tables.textfile import read_text


def listed_splits(files: DataFiles, paths: list[Path], task: str) -> dict[str, str]:
    """The split of each stem in `ImageSets/<task>/train.txt` and its like. It may be empty."""
    splits: dict[str, str] = {}
    for name in ("trainval", "train", "val", "test"):  # A later list overrules an earlier one.
        for path in paths:
            if path.name == f"{name}.txt" and path.parts[-3:-1] == ("ImageSets", task):
                stems = filter(None, map(str.strip, read_text(path).splitlines()))
                splits |= dict.fromkeys(stems, "train" if name == "trainval" else name)
                files.take([path])
    return splits
