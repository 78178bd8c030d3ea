"""Detect a table's format from its first rows, and read each split from its tables."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.core.paths import is_url
from stoker.readers.tables import columnar
from stoker.readers.tables import rows as cut
from stoker.readers.tables.columns import Chooser, Column, ColumnKeys, Needs
from stoker.readers.tables.dialect import (
    EXCEL_HINT,
    DelimitedFile,
    Reading,
    header_of_list,
    named_header,
    reading_of,
    typed_header,
    unfamiliar_header,
)
from stoker.readers.tables.rows import (
    SAMPLE_ROWS,
    Dialect,
    Row,
    first_bytes,
    first_rows,
    open_lines,
)
from stoker.readers.tables.table import (
    DELIMITERS,
    IMAGE_BYTES,
    Columns,
    Table,
    as_label,
    class_names_in,
    image_or_value,
    split_of_path,
)
from stoker.samples.hold_out import SPLITS, split_named
from stoker.samples.labels import FLAGS, as_text

_QUOTES = {"double": '"', "single": "'", "none": ""}
_OTHER_JSON = re.compile(r'\[\s*\[\s*"|\{\s*\n|\{"[^"]*":\{"0":')


class NoRecords(UserError):
    """A table has no rows."""


class ImageNames(NamedTuple):
    """The two tests of whether a cell names an image."""

    # A regular expression for the suffixes of image files.
    suffix: str
    # A function that returns True if an image file has this name, ignoring the suffix.
    is_id: Callable[[str], bool]


@dataclass(frozen=True)
class Sniffer(ColumnKeys):
    """A detector of table formats.

    Its attributes are what is known before a file is opened: the user's settings, and what was
    found in the training table.
    """

    targets: str = "auto"
    tag_separator: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    quote: str | None = None
    sheet: int | str | None = None
    encoding: str | None = None
    needs: Needs = "labels"
    # Set only for a list of images.
    images: ImageNames | None = None
    # True if the list was given as data.root, and not as a single split.
    lists_all_splits: bool = False
    # The training table. Other splits most likely have the same format.
    like: Table | None = None
    # The labels of the training split.
    labels: Collection[str] = ()

    # The training label for each class name.
    class_labels: Mapping[str, str] = field(default_factory=dict)

    def table(self, path: Path) -> Table:
        if columnar.is_columnar(path):
            return self._columnar(path)
        if first_bytes(path, 4) == b"PK\x03\x04" and path.suffix.lower() in (".xlsx", ".xlsm"):
            rows = first_rows(r for r in cut.sheet_rows(path, self.sheet) if not r.is_blank())
            reading = reading_of(Dialect("\t", len(rows[0].cells) if rows else 1), rows)
            return replace(self._with_header(path, reading), kind="sheet", sheet=self.sheet)
        with open_lines(path, self.encoding) as lines:
            head = lines.file.read(4096).lstrip("\ufeff").lstrip() if self.delimiter is None else ""
            lines.file.seek(0)
            if _OTHER_JSON.match(head):
                raise UserError(
                    f"{path} is JSON, but neither an array of objects nor JSON Lines. Write one "
                    'object a sample, as pandas does with to_json(path, orient="records").'
                )
            if re.match(r'\[\s*\{\s*"', head):
                table = self._keyed(path, "json", first_rows(cut.json_array_rows(lines, None)))
            elif re.match(r'\{\s*"', head) or (head and ".jsonl" in path.suffixes):
                table = self._keyed(path, "jsonl", first_rows(cut.json_rows(lines, None)))
            else:
                table = self._delimited(path, EXCEL_HINT.fullmatch(next(lines, "").strip("\n")))
        return replace(table, encoding=lines.encoding)

    def _columnar(self, path: Path) -> Table:
        names = tuple(columnar.column_names(path))
        sampled = columnar.columns_to_sample(path, self.typed(), bool(self.images))
        rows = columnar.columnar_rows(path, sampled)
        if self.images:
            rows = (Row(row.line, [*map(image_or_value, row.cells)]) for row in rows)
        records = [dict(zip(sampled, row.cells, strict=True)) for row in first_rows(rows)]
        cells = [[record.get(name) for name in names] for record in records]
        is_image = self._image_test(path, cells) if cells else None
        return self._table(path, "columnar", names, cells, is_image)

    def _keyed(self, path: Path, kind: Literal["jsonl", "json"], rows: list[Row]) -> Table:
        records = [row.cells[0] for row in rows if not row.problem]
        names = tuple(dict.fromkeys(key for record in records for key in record))[:1000]
        cells = [[record.get(name) for name in names] for record in records]
        return self._table(path, kind, names, cells, self._image_test(path, cells))

    def _delimited(self, path: Path, hint: re.Match[str] | None) -> Table:
        quote = '"' if self.quote is None else _QUOTES.get(self.quote, self.quote)
        if len(quote) > 1:
            raise UserError(
                f"data.quote={quote} is neither one character nor one of {', '.join(_QUOTES)}."
            )
        file, images = DelimitedFile(path, self.encoding, quote), self.images
        if (given := self.delimiter or (hint and hint[1])) is not None:
            mark = DELIMITERS.get(given, given.replace("\\t", "\t"))
            reading = file.read_with(mark, images.suffix if images else None)
        elif images:
            by_suffix = file.of_paths(self._has_suffix, images.suffix)
            reading = by_suffix or file.of_paths(images.is_id, images.suffix) or file.read_with("")
        else:
            reading = file.of_texts(self.needs, self.labels, self._usual_names())
        table = self._with_header(path, reading)
        return replace(table, first_line=max(2, table.first_line)) if hint else table

    def _with_header(self, path: Path, reading: Reading) -> Table:
        dialect, rows, every_row = reading
        is_image = self._image_test(path, [row.cells for row in every_row])
        header, first_line = None, 1
        if self.header is not False and dialect.width > 1:
            header = typed_header(rows, self.typed_names())
        if is_image and not header and self.header is not False:
            # In a space-separated list, `# file label` is a comment and not a header.
            is_spaced = dialect.delimiter == " "
            plain = [r for r in every_row if not (is_spaced and r.cells[0].startswith("#"))]
            header, first_line = header_of_list(plain, is_image)
            if header and (is_spaced or len(header.cells) < dialect.width - 1):
                header = header if len(header.cells) == dialect.width else None
        elif rows and not header and self.header is not False:
            is_whole_lines = not dialect.delimiter
            if not (is_whole_lines and self.needs == "nothing"):
                header = named_header(rows, self._usual_names())
            if not header and not self.header and dialect.width > 1 and dialect.delimiter != " ":
                header = unfamiliar_header(path, rows)
        if self.header and not header and rows:
            header = rows[0]
        names: tuple[str, ...] = ()
        if header:
            names = tuple(cell.strip() for cell in [*header.cells, ""][: dialect.width])
            is_sheet = first_bytes(path, 2) == b"PK"
            first_line = header.line + 1 + (0 if is_sheet else "".join(header.cells).count("\n"))
        cells = [row.cells for row in rows if row.line >= first_line]
        table = self._table(path, "delimited", names, cells, is_image, dialect)
        return replace(table, header_line=header.line if header else 0, first_line=first_line)

    def _table(
        self,
        path: Path,
        kind: Literal["delimited", "jsonl", "json", "columnar"],
        names: tuple[str, ...],
        rows: Sequence[Sequence[Any]],
        is_image: Callable[[str], bool] | None,
        dialect: Dialect | None = None,
    ) -> Table:
        if not rows or not rows[0]:
            raise NoRecords(f"{path} holds no records. Each needs a sample and a label.")
        columns = [
            Column(at, names[at] if names else "", [*filter(None, (as_text(r[at]) for r in rows))])
            for at in range(len(rows[0]))
        ]
        if dialect and dialect.delimiter == " " and not is_image:
            chosen = Columns(1, None, None if self.needs == "nothing" else 0, None)
        elif len(columns) == 1 and self.needs != "labels":
            chosen = Columns(0, None, None, None)
        else:
            is_whole = len(rows) < SAMPLE_ROWS - 100 and path.stat().st_size < 4_000_000
            keys, count = self._keys_for(columns, dialect), len(rows) if is_whole else None
            exists = self.images.is_id if self.images else bool
            chooser = Chooser(path, columns, keys, self.needs, count, self.labels, is_image, exists)
            chosen = chooser.choose()
        if self._has_splits_in_paths(path, columns[chosen.text]) and chosen.split is None:
            chosen = chosen._replace(split=chosen.text)
        labels = [as_label(row[at]) for row in rows[:-1] for at in chosen.labels()[:1]]
        holds: Literal["paths", "texts"] = "paths" if is_image else "texts"
        marks = [[as_label(row[at]).lower() for at in chosen.labels()] for row in rows]
        marks = marks if len(chosen.labels()) > 1 else []
        return Table(
            path,
            kind,
            names,
            chosen,
            dialect=dialect,
            holds="images" if is_image and IMAGE_BYTES in columns[chosen.text].values else holds,
            usual_labels=tuple(sorted(set(labels))),
            targets=self._targets(marks),
            no_is_minus_one={mark for row in marks for mark in row} - {"1", ""} == {"-1"},
            flag=None if chosen.split is None else _flag_of(columns[chosen.split]),
            every_row=self.needs == "nothing",
        )

    def _targets(self, marks: list[list[str]]) -> str:
        """Return the kind of targets, which is "tags" if the columns of 0 and 1 overlap.

        In such a multi-label table, a row whose label columns are all blank has no tags.
        """
        if self.targets != "auto" or not self.guesses.tags:
            return self.targets
        overlap = any(sum(FLAGS.get(mark, False) for mark in row) > 1 for row in marks)
        return "tags" if overlap or (self.like and self.like.targets == "tags") else "auto"

    def _keys_for(self, columns: list[Column], dialect: Dialect | None) -> ColumnKeys:
        """Return the column keys that read this table like the training table, where possible.

        Otherwise, return the user's keys unchanged.
        """
        like, names = self.like, [column.name for column in columns]
        if like is None:
            return self
        text, pair, label = like.columns.text, like.columns.pair, like.columns.labels()
        sample = "path_column" if self.images else "text_column"
        found: dict[str, Any] = {}
        if like.names and like.names[text] in names:
            found = {
                sample: like.names[text],
                "pair_column": None if pair is None else like.names[pair],
            }
            found["label_column"] = [like.names[at] for at in label] or None
            if not self.images and not set(found["label_column"] or ()) <= set(names):
                found["label_column"] = None
        elif like.dialect and not (names[0] or like.names or self.images):
            same_form = like.dialect.width == len(columns) and like.dialect.delimiter != " "
            if same_form and not columns[text].is_numeric():
                found = {sample: text, "pair_column": pair, "label_column": list(label) or None}
        return replace(self, **found)

    def _has_splits_in_paths(self, path: Path, paths: Column) -> bool:
        """Return True if one table lists the images of folders such as `train/` and `test/`."""
        is_wanted = self.lists_all_splits and self.split_column is None and self.guesses.splits
        if not is_wanted or self.like or split_named(path.stem):
            return False
        splits = set(map(split_of_path, paths.values))
        return None not in splits and ("train" in splits or len(paths.values) > SAMPLE_ROWS / 2)

    def _usual_names(self) -> list[str]:
        return [*self.typed_names(), *(self.like.names if self.like else ())]

    def _has_suffix(self, cell: str) -> bool:
        assert self.images
        has_suffix = re.search(rf"{self.images.suffix}$", cell) is not None
        return cell == IMAGE_BYTES or (has_suffix and not is_url(cell))

    def _image_test(
        self, path: Path, rows: Sequence[Sequence[Any]]
    ) -> Callable[[str], bool] | None:
        """Return a function that tests whether a cell names an image, or None for texts.

        The function tests the suffix. If no cell has an image suffix, it looks the cell up as an
        image id.
        """
        if not self.images:
            return None
        cells = [as_text(cell) for row in rows[:200] for cell in row]
        for is_image in (self._has_suffix, self.images.is_id):
            if any(map(is_image, cells)):
                return is_image
        raise UserError(
            f"{path} names no image: no cell is a path such as cats/1.jpg, or the name of an image "
            "in the folders beside it. If the images are elsewhere, pass data.image_dir=PATH."
        )


class Labelled(Protocol):
    """The result of reading a split's tables."""

    def __len__(self) -> int: ...

    def label_names(self) -> list[str]: ...


Part = TypeVar("Part", bound=Labelled)


def read_splits(
    files: dict[str, list[Path]],
    sniffer: Sniffer,
    read: Callable[[list[Table], str], Part],
    elsewhere: Collection[str] = (),
) -> dict[str, Part]:
    """Read each split from its files, or from the rows that the training table marks for it.

    `elsewhere` lists the splits that come in another format, such as class folders.
    """
    found: dict[str, Part] = {}
    tables: dict[str, list[Table]] = {}
    for split in SPLITS:
        if split in files:
            tables[split] = _tables(files[split], replace(sniffer, needs=_needs(split)), split)
        elif split not in elsewhere:
            tables[split] = [t for t in tables.get("train", ()) if t.columns.split is not None]
        if split == "train" and split in files:
            named = {name: label for label, name in class_names_in(tables[split]).items()}
            sniffer = replace(sniffer, like=tables[split][0], class_labels=named)
        if not tables.get(split):
            continue
        shares = [_share_of(table, split, files, elsewhere) for table in tables[split]]
        part = _read_part(shares, split, sniffer.labels, read)
        is_own_file = split in files and (split == "train" or files[split] != files.get("train"))
        if not len(part) and is_own_file and split != "train" and any(t.only for t in shares):
            # No row is marked for this split, so use the whole file that was given for it.
            part = _read_part(tables[split], split, sniffer.labels, read)
        if split == "train":
            sniffer = replace(sniffer, labels=set(part.label_names()))
        elif split == "val" and len(part) and not any(part.label_names()):
            raise UserError(
                f"{shares[0].path} has no labels to validate with. Pass it as data.test instead."
            )
        found[split] = part
    return found


def read_input(
    paths: list[Path], sniffer: Sniffer, read: Callable[[list[Table], str], Part]
) -> Part:
    """Read tables for a trained model.

    If a table has several splits, only its test rows are read, or else its validation rows.
    """
    tables = _tables(paths, sniffer, "test")
    for split in ("test", "val") if any(t.columns.split is not None for t in tables) else ():
        others = tuple(other for other in SPLITS if other != split)
        if len(part := read([replace(t, only=split, counts=others) for t in tables], "test")):
            say("file", f"scoring the rows that are marked {split}")
            return part
    return read(tables, "test")


def _read_part(
    tables: list[Table],
    split: str,
    known: Collection[str],
    read: Callable[[list[Table], str], Part],
) -> Part:
    part = read(tables, split)
    # Benchmarks hide their test labels by leaving them empty, or by writing -1.
    is_class = "-1" in known and not tables[0].class_names
    is_hidden = set(part.label_names()) <= (set() if is_class else {"-1"})
    if split == "test" and is_hidden and tables[0].columns.label is not None:
        return read([replace(t, columns=t.columns._replace(label=None)) for t in tables], split)
    return part


def _share_of(
    table: Table, split: str, files: dict[str, list[Path]], elsewhere: Collection[str]
) -> Table:
    """Restrict a table to the rows of one split.

    The first split to read a file also counts the rows that no split reads.
    """
    if table.columns.split is None:
        return table
    is_trained_on = table.path in files.get("train", ())
    readers = [
        other
        for other in SPLITS
        if table.path in files.get(other, ())
        or (is_trained_on and other not in files and other not in elsewhere)
    ]
    unread = tuple(other for other in SPLITS if other not in readers)
    return replace(table, only=split, counts=unread if split == readers[0] else None)


def _tables(paths: list[Path], sniffer: Sniffer, split: str) -> list[Table]:
    """Detect the format of each file of one split.

    Files with no rows are skipped, because Spark and Dask write them for empty partitions.
    """
    tables: list[Table] = []
    labels = dict(sniffer.class_labels) or {label: label for label in sniffer.labels}
    for path in paths:
        try:
            table = (replace(sniffer, like=tables[0]) if tables else sniffer).table(path)
        except NoRecords:
            if tables or path != paths[-1]:
                continue
            raise
        tables.append(_with_class_names(table, labels, may_add=split == "train"))
    first = tables[0]
    more = f" (and {len(paths) - 1:,} more files)" if len(paths) > 1 else ""
    say("file", first.describe() + more)
    for table in tables:
        if (table.columns.label is None) != (first.columns.label is None):
            raise UserError(
                f"Only one of {first.path} and {table.path} has labels. Leave out the file without "
                "labels."
            )
    return tables


def _with_class_names(table: Table, labels: dict[str, str], may_add: bool) -> Table:
    """Map the class numbers of a Parquet or Arrow file to the training labels.

    Each file numbers its classes independently. `labels` has the training label for each class
    name.
    """
    if table.kind != "columnar" or not isinstance(table.columns.label, int):
        return table
    names = columnar.stored_class_names(table.path, table.names[table.columns.label])
    if may_add:
        for name in names:
            labels.setdefault(name, str(len(labels)))
    if labels.keys().isdisjoint(names) and all(map(str.isdecimal, labels)):
        # The training labels are plain numbers with no names, so keep the file's numbers.
        file_labels = [str(number) for number in range(len(names))]
    else:
        # A name that training lacks is rejected later, and must not be mistaken for a number.
        file_labels = [labels.get(name, repr(name) if name.isdecimal() else name) for name in names]
    return replace(table, class_names=tuple(zip(file_labels, names, strict=True)))


def _needs(split: str) -> Needs:
    return "maybe" if split == "test" else "labels"


def _flag_of(column: Column) -> tuple[str, str] | None:
    """Return the splits that "no" and "yes" stand for in a binary split column.

    "Yes" marks validation, unless the column's name says otherwise.
    """
    return column.flag() or (("train", "val") if column.is_binary() else None)
