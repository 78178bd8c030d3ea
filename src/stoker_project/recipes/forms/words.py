"""Read tagged sentences from CoNLL's columns, CoNLL-U or JSON Lines."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from stoker import UserError
from stoker.tables import read_text

SUFFIXES = re.compile(
    r"\.(conllu?|txt|tsv|bio|bmes|iob2?|jsonl?|annotated|train|dev|valid|test[ab]?)(\.gz)?$", re.I
)
_COMMENT = re.compile(r"# (.*=|id |newdoc|newpar)")  # Otherwise `#` is a word.
_JSON = re.compile(r'[\s\[]*\{\s*"')
Line = tuple[int, str]


class Sentence(NamedTuple):
    words: list[str]
    tags: list[Any]  # It is empty if the file has none.


def read_sentences(
    path: Path, encoding: str | None, column: int | str | None, known_tags: Collection[str] = ()
) -> list[Sentence]:
    """`column` has the tags. With `known_tags`, a file that has none may have a sentence a line."""
    lines = [*enumerate(read_text(path, encoding).split("\n"), 1)]
    filled = [(number, line) for number, line in lines if line.strip()]
    if filled and ({".json", ".jsonl"} & {*path.suffixes} or _JSON.match(filled[0][1])):
        return [_of_json(path, number, line, column) for number, line in filled]
    if isinstance(column, str):
        raise UserError(f"{path} has no named columns. Give data.tag_column as a number from 0.")

    blocks = [*filter(None, _blocks(lines))]
    rows = [cells for block in blocks for _, cells in block]
    is_conllu = bool(rows) and len(rows[0]) == 10 and rows[0][0][0] == "1"
    tag_at = (3 if is_conllu else -1) if column is None else column
    word_at = 1 if is_conllu or tag_at == 0 else 0
    is_wide = any(len(cells) > 1 for cells in rows)
    has_tags = all(len(cells) > max(1, tag_at) for cells in rows)
    is_tagged = has_tags and 2 * sum(cells[tag_at] in known_tags for cells in rows) > len(rows)
    if known_tags and is_wide and not is_conllu and not is_tagged:
        return [Sentence(line.split(), []) for _, line in filled]

    sentences = []
    for block in blocks:
        for number, cells in block:
            if len(cells) != len(rows[0]) or (is_wide and len(cells) <= tag_at):
                raise UserError(
                    f"{path}, line {number}, has {len(cells)} columns, and the first word has "
                    f"{len(rows[0])}. Give every word its tag, in the column data.tag_column."
                )
        # In CoNLL-U, `1-2` spans the words that follow, and `1.1` is one that is not written.
        own = [cells for _, cells in block if not is_conllu or cells[0].isdecimal()]
        tags = [cells[tag_at] for cells in own] if is_wide else []
        sentences.append(Sentence([cells[word_at] for cells in own], tags))
    return sentences


def _blocks(lines: list[Line]) -> Iterator[list[tuple[int, list[str]]]]:
    """The number and the cells of each line, for each stretch between blank lines."""
    for is_filled, block in groupby(lines, key=lambda line: bool(line[1].strip())):
        rows: list[tuple[int, list[str]]] = []
        for number, line in block if is_filled else ():
            if not line.startswith("-DOCSTART-") and (rows or not _COMMENT.match(line)):
                text = line.strip(" \t")
                rows.append((number, re.split(" *\t *" if "\t" in text else " +", text)))
        yield rows


def _of_json(path: Path, number: int, line: str, key: int | str | None) -> Sentence:
    try:
        row = json.loads(line)
        words, tags = row["tokens"], row[key] if key else row.get("ner_tags", row.get("tags", []))
        if not isinstance(words, list) or not words or len(tags) not in (0, len(words)):
            raise ValueError(f"it has {len(words)} tokens and {len(tags)} tags")
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path}, line {number}, cannot be read: {cause}. Each line needs a list of `tokens`, "
            "and as many `ner_tags`, or tags under the key data.tag_column."
        ) from error
    return Sentence(words, tags)
