"""Tags that mark where entities begin and end: BIO, and its relatives BIOES, BILOU and BMES."""

import re
from collections.abc import Collection, Iterable, Sequence

_MARKED = re.compile(r"([BIESLUM])(?:[-_](.*))?")


def marks_entities(tags: Collection[str]) -> bool:
    """Return True if a tag set marks entities, and is not parts of speech or the like.

    A few stray tags, such as a zero in place of the letter O, do not change the answer.
    """
    has_kinds = any(tag[:2] in ("B-", "I-", "B_", "I_") for tag in tags)
    return not (strays := stray_tags(tags)) or (has_kinds and 2 * len(strays) < len(tags))


def stray_tags(tags: Iterable[str]) -> list[str]:
    """Return the tags that are neither `O` nor part of an entity."""
    return [tag for tag in tags if tag != "O" and not _MARKED.fullmatch(tag)]


def continues_entity(tag: str) -> bool:
    """Return True if a word with this tag belongs to the same entity as the word before it."""
    return bool(_MARKED.fullmatch(tag)) and tag[0] in "IELM"


def entities(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """The start, the end and the kind of each. As in CoNLL's script, a stray `I-` begins one."""
    found, is_open = list[tuple[int, int, str]](), False
    for at, tag in enumerate(tags):
        mark, kind = match.groups("") if (match := _MARKED.fullmatch(tag)) else ("S", tag)
        if is_open and mark in "IELM" and found[-1][2] == kind:
            found[-1] = found[-1][0], at + 1, kind
        elif tag != "O":
            found.append((at, at + 1, kind))
        is_open = mark in "BIM"
    return {*found}


def marked(words: Sequence[str], tags: Sequence[str]) -> str:
    """The sentence, as in `[Ada Lovelace: person] lived in [London: place]`."""
    shown = [*words]
    for start, end, kind in entities(tags):
        shown[start] = f"[{shown[start]}"
        shown[end - 1] += f": {kind}]" if kind else "]"
    return " ".join(shown)
