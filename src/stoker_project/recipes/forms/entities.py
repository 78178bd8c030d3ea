"""Tags that mark where entities begin and end: BIO, and its relatives BIOES, BILOU and BMES."""

import re
from collections.abc import Iterable, Sequence

_MARKED = re.compile(r"([BIESLUM])(?:[-_](.*))?")


def mark_entities(tags: Iterable[str]) -> bool:
    """Whether all of these are such tags, and not parts of speech or the like."""
    return all(tag == "O" or _MARKED.fullmatch(tag) for tag in tags)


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
