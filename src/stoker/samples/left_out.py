"""The files and rows that are not used, each with its reason."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from stoker.console import log, say
from stoker.errors import UserError

FAULTS_SHOWN = 50


class Reason(StrEnum):
    """Why something is left out. The values are the keys of `data.left_out` in `result.json`."""

    UNREADABLE = "cannot be read"  # This one stops the run, unless data.on_error=skip.
    BROKEN_LINK = "a broken link"
    REPEATED_LINK = "a link up the tree, or to what is read already"
    CLOSED_FOLDER = "a folder that cannot be listed"
    UNREAD_TABLE = "a table that is not read"
    UNUSED_SAMPLE = "in no class, list or split that is read"
    OTHER_SPLIT = "marked for a split that comes from elsewhere"
    OTHER_GROUP = "held out with its group, but repeats a training sample"
    TRAINED_ON = "in validation, but the starting checkpoint was trained on it"
    EMPTY = "has nothing to predict on"
    UNUSABLE = "cannot be used"
    # The rest are ordinary, and get no warning.
    IGNORED_LABEL = "has one of data.ignore_labels"
    NO_SAMPLE = "a file of another kind"
    TITLE = "a title, or a repeat of the header"
    COMMENT = "a comment"
    TOTAL = "a total row"
    HIDDEN = "a hidden or system file"


NO_ROWS = (
    Reason.TITLE,
    Reason.COMMENT,
    Reason.TOTAL,
    Reason.OTHER_SPLIT,
)  # Lines that are no sample.
_ORDINARY = list(Reason)[list(Reason).index(Reason.IGNORED_LABEL) :]


class Omission(NamedTuple):
    """One file or row that is left out."""

    name: str
    reason: str
    detail: str = ""


@dataclass
class LeftOut:
    """A count for each reason, and the names. A huge table names only its first rows."""

    counts: Counter[str] = field(default_factory=Counter)
    listed: list[Omission] = field(default_factory=list)
    limit: float = math.inf  # On the names.

    def add(self, name: object, reason: Reason, detail: str = "", count: int = 1) -> None:
        self.counts[reason.value] += count
        if len(self.listed) < self.limit:
            self.listed.append(Omission(str(name), reason.value, detail))

    def add_row(self, where: str, problem: str) -> None:
        """A record's `problem` is a reason, or else says why the row cannot be read."""
        if isinstance(problem, Reason):
            self.add(where, problem)
        else:
            self.add(where, Reason.UNREADABLE, problem)

    def add_faults(self, lines: Iterable[str]) -> None:
        """Samples that cannot be read, each as `name: cause`."""
        for line in lines:
            name, _, cause = line.partition(": ")
            self.add(name, Reason.UNREADABLE, cause)

    def extend(self, other: "LeftOut") -> None:
        self.counts += other.counts
        self.listed += other.listed

    def faults(self) -> list[str]:
        """A line for each sample that cannot be read."""
        return [f"{o.name}: {o.detail}" for o in self.listed if o.reason == Reason.UNREADABLE]

    def warnings(self) -> list[str]:
        """A line for each reason that may mean that data is lost."""
        expected = (Reason.UNREADABLE, *_ORDINARY)
        return [f"Left out {self._line(r)}" for r in self.counts if r not in expected]

    def say_ordinary(self) -> None:
        for reason in self.counts:
            if reason in _ORDINARY and reason != Reason.HIDDEN:
                say("unused", self._line(reason))

    def _line(self, reason: str) -> str:
        count, first = self.counts[reason], [o for o in self.listed if o.reason == reason][:3]
        more = f" and {count - len(first):,} more in left_out.csv" if count > len(first) else ""
        advice = f" {first[0].detail}" if first and first[0].detail else ""
        names = "; ".join(" ".join(omission.name.split())[-90:] for omission in first)
        return f"{count:,} ({reason}): {names}{more}.{advice}"


def report_faults(faults: list[str], skip: bool = False, count: int | None = None) -> None:
    """Refuse the samples that cannot be read, or warn. `count` is for a list that was cut short."""
    if not faults:
        return
    count = count or len(faults)
    samples = "1 sample" if count == 1 else f"{count:,} samples"
    lines = [f"{samples} that cannot be read:", *faults[:FAULTS_SHOWN]]
    if count > FAULTS_SHOWN:
        log.debug("\n  ".join(["The unreadable samples:", *faults]))
        lines.append(f"and {count - FAULTS_SHOWN:,} more; a run's log lists {len(faults):,}")
    listed = "\n  ".join(lines)
    if not skip:
        raise UserError(
            f"The data has {listed}\n"
            "Mend or replace them, or pass data.on_error=skip to go on without them."
        )
    log.warning(f"Skipping {listed}")
