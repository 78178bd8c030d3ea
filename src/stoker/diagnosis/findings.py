"""What a check reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """The outcome of one of the doctor's checks."""

    status: Literal["pass", "warn", "fail"]
    text: str  # What was found, and if it is no pass, the fix.
