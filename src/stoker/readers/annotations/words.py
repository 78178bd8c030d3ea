"""Read tagged sentences from CoNLL's columns, CoNLL-U or JSON Lines."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.readers.annotations.documents import json_records
from stoker.readers.tables.rows import read_text

_SUFFIXES = re.compile(
    r"\.(conllu?|txt|tsv|bio|bmes|iob2?|jsonl?|annotated|train|dev|valid|test[ab]?)(\.gz)?$", re.I
)
# Outside CoNLL-U, a `#` that starts a line may also be a word.
_COMMENT = re.compile(r"# (.*=|id |newdoc|newpar)")
_CONLLU_WORD = re.compile(r"^1(-\d+)?(\t[^\t\n]*){9}$", re.MULTILINE)
_JSON = re.compile(r'[\s\[]*\{\s*"')
# This value of `word_column` selects the first column that is not the tag column, whatever it
# contains.
FIRST = "first"
# A sentence's lines, each as its number in the file and its cells.
_Block = list[tuple[int, list[str]]]


class Sentence(NamedTuple):
    """The words of a sentence, and their tags.

    Args:
        words: The words.
        tags: The tag of each word, as a name or a number. Empty if the file has no tags.

    Example:
        >>> sentence = Sentence(["Ada", "writes"], ["B-PER", "O"])
    """

    words: list[str]
    tags: list[Any]


def is_tagged_file(name: str) -> bool:
    """Return True if the file name suggests tagged sentences.

    Args:
        name: The file's name or path.

    Example:
        >>> is_tagged_file("train.conllu")
        True
    """
    return bool(_SUFFIXES.search(name))


@dataclass
class SentenceReader:
    """A reader of tagged sentences in CoNLL's columns, CoNLL-U or JSON Lines.

    Args:
        encoding: The files' encoding, if it is not UTF-8 and they have no byte-order mark.
        word_column: The index of the column of words, from 0, or their JSON key. By default it is
            the first column that does not merely number the words or the sentences.
        tag_column: The index or JSON key of the tags. By default it is the last column, UPOS or
            `ner_tags`.
        known_tags: The tags of a trained model. If given, a file that mostly lacks these tags may
            be read as untagged text with one sentence per line.

    Example:
        >>> sentences = SentenceReader().read(Path("wnut17/train.conll"))
    """

    encoding: str | None = None
    word_column: int | str | None = None
    tag_column: int | str | None = None
    known_tags: Collection[str] = ()

    def read(self, path: Path) -> list[Sentence]:
        """Return the sentences of one file."""
        text = read_text(path, self.encoding)
        if text.strip() and ({".json", ".jsonl"} & {*path.suffixes} or _JSON.match(text)):
            return [self._of_json(path, *record) for record in json_records(path, text)]
        for key, column in (("tag_column", self.tag_column), ("word_column", self.word_column)):
            if isinstance(column, str) and column != FIRST:
                raise UserError(f"{path} has no named columns. Give data.{key} as a number from 0.")
        is_conllu = ".conllu" in path.suffixes or bool(_CONLLU_WORD.search(text[:100_000]))
        blocks = [*filter(None, _blocks(text, is_conllu))]
        rows = [cells for block in blocks for _, cells in block]
        is_conllu = bool(rows) and len(rows[0]) == 10 and rows[0][0][0] == "1"
        tag_at = (3 if is_conllu else -1) if self.tag_column is None else int(self.tag_column)
        width = max(map(len, rows), default=1)
        has_tags = width > 1
        if self.known_tags and has_tags and not is_conllu:
            has_column = all(len(cells) > max(1, tag_at) for cells in rows)
            known = has_column and sum(cells[tag_at] in self.known_tags for cells in rows)
            has_tags = 2 * known > len(rows)
            if not has_tags and not (width == 2 == min(map(len, rows)) and _counts(blocks, 0)):
                return [Sentence(line.split(), []) for line in text.split("\n") if line.strip()]
        for block in blocks:
            for number, cells in block:
                if len(cells) != len(rows[0]) or (has_tags and not -width <= tag_at < width):
                    raise UserError(
                        f"{path}, line {number}, has {len(cells)} columns, and the first word has "
                        f"{len(rows[0])}. Give every word its tag, in the column data.tag_column."
                    )
        if is_conllu:
            # Drop ids such as `1-2`, a multi-word token, and `1.1`, a word that is not written.
            blocks = [[line for line in block if line[1][0].isdecimal()] for block in blocks]
        others = [at for at in range(width) if not has_tags or at != tag_at % width]
        word_at = self._word_column(path, blocks, [1] if is_conllu else others, width)
        return [
            Sentence(
                [cells[word_at] for _, cells in block],
                [cells[tag_at] for _, cells in block] if has_tags else [],
            )
            for block in blocks
        ]

    def _word_column(self, path: Path, blocks: list[_Block], others: list[int], width: int) -> int:
        if self.word_column == FIRST:
            return others[0]
        # New input may be only words, whatever columns the training files had.
        if self.word_column is not None and width > 1:
            if not -width <= int(self.word_column) < width:
                raise UserError(
                    f"data.word_column={self.word_column}, and {path} has {width} columns, which "
                    "count from 0. Choose one of them."
                )
            return int(self.word_column)
        found = (at for at in others if not _counts(blocks, at) and not _is_an_id(blocks, at))
        column = next(found, others[0])
        if column != others[0]:
            say("words", f"column {column} of {path.name} has the words; see data.word_column")
        return column

    def _of_json(self, path: Path, place: str, row: object) -> Sentence:
        try:
            if not isinstance(row, dict):
                raise ValueError("it is not an object")
            usual = "words" if "words" in row and "tokens" not in row else "tokens"
            is_named = isinstance(self.word_column, str) and self.word_column != FIRST
            words = row[self.word_column if is_named else usual]
            usual_tags = row.get("ner_tags", row.get("tags", []))
            tags: Any = row[self.tag_column] if self.tag_column else usual_tags
            if not isinstance(words, list) or not words or len(tags) not in (0, len(words)):
                raise ValueError(f"it has {len(words)} tokens and {len(tags)} tags")
        except (ValueError, KeyError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{path}, {place}, cannot be read: {cause}. Each line needs a list of `tokens` and "
                "as many `ner_tags`. Name other keys with data.word_column and data.tag_column."
            ) from error
        return Sentence(words, tags)


def _counts(blocks: list[_Block], column: int) -> bool:
    """Return True if a column has nothing but whole numbers, such as each word's position."""
    return all(cells[column].isdecimal() for block in blocks for _, cells in block)


def _is_an_id(blocks: list[_Block], column: int) -> bool:
    """Return True if a column is constant within each sentence, as a document id is."""
    has_long_sentence = any(len(block) > 2 for block in blocks)
    return has_long_sentence and all(len({c[column] for _, c in block}) == 1 for block in blocks)


def _blocks(text: str, is_conllu: bool) -> Iterator[_Block]:
    """Yield each block of lines between blank lines."""
    lines = enumerate(text.split("\n"), 1)
    for is_filled, block in groupby(lines, key=lambda line: bool(line[1].strip())):
        rows: _Block = []
        for number, line in block if is_filled else ():
            is_comment = line.startswith("#") if is_conllu else not rows and _COMMENT.match(line)
            if not is_comment and not line.startswith("-DOCSTART-"):
                cells = line.strip(" \t")
                rows.append((number, re.split(" *\t *" if "\t" in cells else " +", cells)))
        # If the words are numbered, as in GermEval, a first line that starts with `#` is a header.
        has_header = rows[1:] and rows[0][1][0] == "#" and rows[1][1][0] == "1"
        yield rows[1:] if has_header and rows[-1][1][0] == str(len(rows) - 1) != "1" else rows
