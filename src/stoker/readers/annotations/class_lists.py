"""Read the file in which a dataset of masks names its classes, such as `class_dict.csv`."""

import re
from pathlib import Path

from stoker.core.errors import UserError
from stoker.readers.data_files import DataFiles
from stoker.readers.tables.rows import read_text

_COMMA = r'"?\s*[,;\t]\s*"?'
_RGB = rf"(?P<r>\d+){_COMMA}(?P<g>\d+){_COMMA}(?P<b>\d+)"
# For each name of a file, the form of a line. The first of these files that exists is used.
_FORMS = {
    # CamVid, DeepGlobe and other datasets on Kaggle: `Sky,128,128,128`.
    r"(label_)?class_dict(_seg)?\.csv": rf'"?(?P<name>.+?){_COMMA}{_RGB}"?',
    # The original CamVid: `128 128 128 Sky`.
    r"label_colors\.txt": r"(?P<r>\d+)\s+(?P<g>\d+)\s+(?P<b>\d+)\s+(?P<name>.+)",
    # CVAT: `sky:128,128,128::`.
    r"labelmap\.txt": rf"(?P<name>[^:]+):{_RGB}(:.*)?",
    # Roboflow: `1, sky`.
    r"_classes\.csv": rf'"?(?P<value>\d+){_COMMA}(?P<name>.+?)"?',
    # One name on each line, in the order of the class numbers.
    r"(class_names|classes|codes)\.txt": r"(?P<name>.+)",
}


def declared_classes(files: DataFiles) -> tuple[Path, dict[str, int | list[int]]] | None:
    """Return the file that lists the classes, with the value or the colour of each class."""
    if not files.root.is_dir():
        return None
    paths = [Path(path) for path in files.locations.tree.files_under(files.root, depth=2)]
    for name, form in _FORMS.items():
        if found := [path for path in paths if re.fullmatch(name, path.name, re.I)]:
            classes = [_read(path, form) for path in found]
            for path, own in zip(found, classes, strict=True):
                if own != classes[0]:
                    raise UserError(
                        f"{found[0]} and {path} list different classes. Make them the same."
                    )
            files.take(found)
            return found[0], classes[0]
    return None


def _read(path: Path, form: str) -> dict[str, int | list[int]]:
    classes: dict[str, int | list[int]] = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.strip(" \t,;")
        if not line or line.startswith("#"):
            continue
        if not (match := re.fullmatch(form, line)):
            # The lines above the first class are a header.
            if not classes and path.suffix.lower() == ".csv":
                continue
            raise UserError(
                f"{path}, line {number}, does not describe a class: {line!r:.60}. Fix it."
            )
        parts = match.groupdict()
        if (name := parts["name"].strip()) in classes:
            raise UserError(f"{path}, line {number}, repeats the class {name}. Rename either.")
        if "r" in parts:
            classes[name] = [int(parts[band]) for band in "rgb"]
        elif name != "__ignore__":
            classes[name] = int(parts.get("value", len(classes)))
    if not classes:
        raise UserError(f"{path} lists no classes in a known form. Fix or remove it.")
    return classes
