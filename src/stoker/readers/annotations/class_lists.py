"""Read the file in which a dataset of masks names its classes, such as `class_dict.csv`."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from stoker.core.errors import UserError
from stoker.readers.annotations.objects import class_name
from stoker.readers.data_files import DataFiles
from stoker.readers.tables.rows import read_text

# The pixel value or the colour of each class, by its name.
Classes = dict[str, int | list[int]]
# For each name of a file, the columns of its table or the form of its lines.
_FORMS: dict[str, tuple[str, ...] | str] = {
    # CamVid, DeepGlobe and other datasets on Kaggle.
    r"(label_)?class_dict(_seg)?\.csv": ("name", "r", "g", "b"),
    # The original CamVid, as in `128 128 128 Sky`.
    r"label_colors\.txt": r"(?P<r>\d+)\s+(?P<g>\d+)\s+(?P<b>\d+)\s+(?P<name>.+)",
    # CVAT, as in `sky:128,128,128::`.
    r"labelmap\.txt": r"(?P<name>[^:]+):(?P<r>[^,]+),(?P<g>[^,]+),(?P<b>[^:]+)(:.*)?",
    # Roboflow.
    r"_classes\.csv": ("value", "name"),
    # One name on each line, in the order of the class numbers.
    r"(class_names|classes|codes)\.txt": r"(?P<name>.+)",
}
_COLUMNS = {"class": "name", "class_name": "name", "class_names": "name", "pixel value": "value"}
_COLUMNS |= {"red": "r", "green": "g", "blue": "b"}


def declared_classes(files: DataFiles) -> tuple[Path, Classes] | None:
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
                        f"{found[0]} and {path} list different classes. Make them agree."
                    )
            files.take(found)
            return found[0], classes[0]
    return None


def _read(path: Path, form: tuple[str, ...] | str) -> Classes:
    lines, classes = read_text(path).splitlines(), Classes()
    rows = _matches(lines, form) if isinstance(form, str) else _table_rows(lines, form)
    for number, row in rows:
        try:
            name = class_name(row["name"])
            numbers = [float(row[key]) for key in ("value", *"rgb") if key in row]
            if not name or not all(each.is_integer() for each in numbers):
                raise ValueError
        except (KeyError, ValueError):
            raise UserError(
                f"{path}, line {number}, does not describe a class: {lines[number - 1]!r:.60}. Fix "
                "or remove the line."
            ) from None
        if name in classes:
            raise UserError(
                f"{path}, line {number}, repeats the class {name}. Rename either class."
            )
        # LabelMe lists this label before class 0.
        if name != "__ignore__":
            values = [*map(int, numbers)] or [len(classes)]
            classes[name] = values if values[1:] else values[0]
    if not classes:
        columns = "" if isinstance(form, str) else f" under the columns {', '.join(form)}"
        raise UserError(f"{path} lists no classes{columns}. Fix or remove it.")
    return classes


def _matches(lines: list[str], form: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the number and the parts of each line that is neither blank nor a comment."""
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            yield number, match.groupdict() if (match := re.fullmatch(form, line)) else {}


def _table_rows(lines: list[str], columns: tuple[str, ...]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the number and the cells of each row below the header that has these columns."""
    for delimiter in ",;\t|":
        rows, header = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), list[str]()
        for cells in rows:
            if not {*columns} <= {*header}:
                header = [
                    _COLUMNS.get(cell.strip().lower(), cell.strip().lower()) for cell in cells
                ]
            elif "".join(cells).strip() and not cells[0].startswith("#"):
                row = dict(zip(header, cells, strict=False))
                yield rows.line_num, {column: row.get(column, "") for column in columns}
        if {*columns} <= {*header}:
            return
