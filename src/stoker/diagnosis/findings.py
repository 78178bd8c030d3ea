"""What a check reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    status: Literal["pass", "warn", "fail"]
    text: str  # What was found, and if it is no pass, the fix.
