"""Where messages go: the console, the run's log file and progress bars."""

import io
import logging
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from stoker.core.secrets import hidden

log = logging.getLogger(__package__)
_HAS_QUOTES = re.compile(r"""(?=.*')[^"$`\\!]*""")  # And nothing that acts within double ones.
# Control characters apart from tab and line feed, and those that reverse the direction of text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
COMMAND = "STOKER_COMMAND"  # Tells a child process how the user starts this program.


def is_first_rank() -> bool:
    """Only it speaks. The others would say the same."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def say(topic: str, text: str) -> None:
    """Log one line of a run's account of itself, such as `data    cifar10 ...`."""
    log.info("%-7s %s", topic, text)


def tell(topic: str, text: str) -> None:
    """Log a line as `say` does, and print it even in a script that has set up no logging."""
    if log.hasHandlers() and log.isEnabledFor(logging.INFO):
        say(topic, text)
    elif is_first_rank():
        print(f"stoker: {printable(hidden(text))}", file=sys.stderr)


def printable(text: str) -> str:
    """Escape the control characters in a text, with which a name could command the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def size(count: float) -> str:
    """A number of bytes as people write it."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def figure(score: float | None) -> str:
    """A score of any size with enough digits. One that does not exist is no number."""
    if score is None or score != score:
        return "n/a"
    if abs(score) >= 1000:
        return f"{score:.7g}"
    return f"{score:.4f}" if abs(score) >= 0.01 or not score else f"{score:.4g}"


def as_command(words: Iterable[str]) -> str:
    """Words as this OS's shell wants them, so that each stays one word and none is run."""
    if os.name != "nt":
        return " ".join(f'"{w}"' if _HAS_QUOTES.fullmatch(w) else shlex.quote(w) for w in words)
    return " ".join(w if re.fullmatch(r"[\w=.:/\\+-]+", w) else f'"{w}"' for w in words)


def own_command(arguments: Iterable[str]) -> str:
    """The command that runs this program with these arguments."""
    words = as_command(map(hidden, arguments))
    return f"{os.environ.get(COMMAND, 'python train.py')} {words}".strip()


def progress_bar(label: str, total: int | None, **options: Any) -> tqdm:
    """A bar with the time left. It shows on terminals and in notebooks, and stays out of pipes."""
    is_off = False if "ipykernel" in sys.modules else None
    is_off = is_off if is_first_rank() else True
    options |= {"total": total, "disable": is_off, "leave": False, "dynamic_ncols": True}
    return tqdm(desc=printable(label), **options)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR and not is_first_rank():
            return
        text = printable(hidden(record.getMessage()))
        if record.levelno >= logging.WARNING:
            tqdm.write(f"{record.levelname.lower()}: {text}", file=sys.stderr)
        else:
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()


def log_to_console() -> None:
    """Show the package's messages, whatever the console's encoding. Safe to call again."""
    warnings.filterwarnings("ignore", "IProgress not found")  # Our bars need no notebook widgets.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if not any(isinstance(handler, _Console) for handler in log.handlers):
        log.addHandler(_Console(logging.INFO))
    log.setLevel(logging.DEBUG)
    log.propagate = False


@contextmanager
def quiet_console() -> Iterator[None]:
    """Show only errors, for a step that would repeat what has been said."""
    consoles = [handler for handler in log.handlers if isinstance(handler, _Console)]
    try:
        for console in consoles:
            console.setLevel(logging.ERROR)
        yield
    finally:
        for console in consoles:
            console.setLevel(logging.INFO)


class _File(logging.FileHandler):
    """A log that cannot be written, as on a full disk, ends no run and hides no other error."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        return printable(hidden(super().format(record)))

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Copy messages to a UTF-8 file, along with the debug ones that the console leaves out."""
    handler = _File(path, encoding="utf-8", errors="backslashreplace", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
