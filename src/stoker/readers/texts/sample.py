"""A generated stand-in for real texts: short requests to a help desk, on six topics."""

from pathlib import Path

import numpy as np

from stoker.paths import write_text

NOTE = (
    "This run uses a generated sample of help-desk requests, NOT real data. "
    "For your own, pass data.root=FILE."
)
_THINGS = {
    "account": ["password", "login", "profile", "user name", "email address"],
    "billing": ["invoice", "payment", "refund", "card", "subscription"],
    "delivery": ["parcel", "order", "courier", "tracking number", "shipment"],
    "hardware": ["screen", "battery", "keyboard", "charger", "printer"],
    "network": ["router", "connection", "signal", "modem", "wifi"],
    "software": ["app", "update", "installer", "browser", "plugin"],
}
_OPENINGS = ["", "Hello. ", "Sorry to bother you again, but ", "Quick question: ", "Please help! "]
# Some requests name a second topic, so it takes more than spotting a word.
_REQUESTS = [
    "there is a problem with my {0}",
    "who can I ask about the {0}?",
    "something is wrong with the {0}, and it has been for days",
    "the {1} is fine now, but I still need help with my {0}",
    "I am writing about my {0}, not about the {1}",
]


def write_sample(folder: Path) -> None:
    """Write a training and a test table into an empty folder."""
    rng = np.random.default_rng(0)
    for split, count in {"train": 1500, "test": 300}.items():
        lines = "".join(_line(rng) for _ in range(count))
        write_text(folder / f"{split}.csv", "text,label\n" + lines)


def _line(rng: np.random.Generator) -> str:
    topics = rng.choice(list(_THINGS), 2, replace=False)
    request = rng.choice(_REQUESTS).format(*(rng.choice(_THINGS[topic]) for topic in topics))
    return f'"{rng.choice(_OPENINGS)}{request}",{topics[0]}\n'
