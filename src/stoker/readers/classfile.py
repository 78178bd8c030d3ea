"""A file that gives names to numbered classes."""

import re
from pathlib import Path

from stoker.console import log, say
from stoker.errors import UserError, some_of
from stoker.samples.labels import is_integer, one_spelling
from stoker.tables.textfile import read_text

# One mark follows the number, so that `3 .NET` keeps its dot. `1.5` is a name, and has no number.
_NUMBERED = re.compile(r"(-?[0-9]+)(?:\t|\s*[,:](?=\s)|[,:]|\.(?![0-9])|\s)\s*(.+)")
_BREAKS = re.compile(r"[\n\r\ud800-\udfff]")


def class_file_text(classes: list[str]) -> str:
    """The file that names the labels from 0 with these classes."""
    if odd := [name for name in classes if name != name.strip() or _BREAKS.search(name)]:
        raise UserError(
            f"A class file cannot hold the name {some_of(map(ascii, odd))}: it has a line break, a "
            "space at its edge, or bytes that are no text. Rename the class."
        )
    return "".join(f"{number}\t{name}\n" for number, name in enumerate(classes))


def named_classes(
    labels: list[str], path: Path, encoding: str | None, way_out: str
) -> dict[str, str]:
    """Each label and its class name, in the order of the file. `labels` are training's."""
    lines = [one_spelling(line.strip()) for line in read_text(path, encoding).split("\n")]
    names = [line for line in lines if line]
    numbered = [_NUMBERED.fullmatch(name) for name in names]
    trailing = [re.fullmatch(r"(.+?)\s*[\t,:]\s*(-?[0-9]+)", name) for name in names]
    if set(labels) <= set(names):
        classes = {name: name for name in names}
    elif all(numbered):
        classes = {match[1]: match[2] for match in numbered if match}
    elif all(trailing):
        classes = {match[2]: match[1] for match in trailing if match}
    else:
        spelt = {int(label) if is_integer(label) else -1: label for label in labels}  # 1 or 01.
        starts = [n for n in (0, 1) if spelt.keys() <= set(range(n, n + len(names)))]
        if len(starts) > 1:
            raise UserError(
                f"The labels, {some_of(labels)}, could count the {len(names)} names in {path} from "
                f"0 or from 1. Start each line with its number, or {way_out}."
            )
        classes = {spelt.get(n, str(n)): name for at in starts for n, name in enumerate(names, at)}
    if not classes.keys() >= set(labels) or len(set(classes.values())) != len(names):
        raise UserError(
            f"{path} does not give one name to each of the labels {some_of(labels)}. It holds "
            f"{some_of(names)}. Write one name a line, or {way_out}."
        )
    say("classes", f"named by {path}")
    if unused := sorted(classes[label] for label in classes.keys() - set(labels)):
        log.warning(f"These classes have no training sample: {some_of(unused)}.")
    return classes
