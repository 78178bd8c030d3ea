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

log = logging.getLogger("stoker")
# Matches a word that has a single quote, and no character that is special inside double quotes.
_HAS_QUOTES = re.compile(r"""(?=.*')[^"$`\\!]*""")
# Matches control characters other than tab and line feed, and text direction overrides.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# The environment variable that tells a child process which command starts this program.
COMMAND = "STOKER_COMMAND"


def is_first_rank() -> bool:
    """Return True on rank 0. Only rank 0 prints messages, as other ranks would repeat them."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def say(topic: str, text: str) -> None:
    """Log one status line under a topic, such as `data    cifar10 ...`."""
    log.info("%-7s %s", topic, text)


def tell(topic: str, text: str) -> None:
    """Log a line as `say` does, and print it even in a script that has set up no logging."""
    if log.hasHandlers() and log.isEnabledFor(logging.INFO):
        say(topic, text)
    elif is_first_rank():
        print(f"stoker: {printable(hidden(text))}", file=sys.stderr)


def printable(text: str) -> str:
    """Escape control characters, so that a name from the data cannot control the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def size(count: float) -> str:
    """Format a number of bytes, such as `184 MB`."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def figure(score: float | None) -> str:
    """Format a score with enough digits for its magnitude. None and NaN become `n/a`."""
    if score is None or score != score:
        return "n/a"
    if abs(score) >= 1000:
        return f"{score:.7g}"
    return f"{score:.4f}" if abs(score) >= 0.01 or not score else f"{score:.4g}"


def as_command(words: Iterable[str]) -> str:
    """Join words into a command line, quoted so that this OS's shell takes each word literally."""
    if os.name != "nt":
        return " ".join(f'"{w}"' if _HAS_QUOTES.fullmatch(w) else shlex.quote(w) for w in words)
    return " ".join(w if re.fullmatch(r"[\w=.:/\\+-]+", w) else f'"{w}"' for w in words)


def own_command(arguments: Iterable[str]) -> str:
    """Return the command that runs this program with these arguments, with secrets masked."""
    words = as_command(map(hidden, arguments))
    return f"{os.environ.get(COMMAND, 'python train.py')} {words}".strip()


def progress_bar(label: str, total: int | None, **options: Any) -> tqdm:
    """Return a progress bar that shows in terminals and notebooks, but not in piped output."""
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
    """Print the package's messages to a console of any encoding. Repeated calls are safe."""
    # The progress bars do not need notebook widgets.
    warnings.filterwarnings("ignore", "IProgress not found")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if not any(isinstance(handler, _Console) for handler in log.handlers):
        log.addHandler(_Console(logging.INFO))
    log.setLevel(logging.DEBUG)
    log.propagate = False


@contextmanager
def quiet_console() -> Iterator[None]:
    """Print only errors, for a step that would repeat earlier messages."""
    consoles = [handler for handler in log.handlers if isinstance(handler, _Console)]
    try:
        for console in consoles:
            console.setLevel(logging.ERROR)
        yield
    finally:
        for console in consoles:
            console.setLevel(logging.INFO)


class _File(logging.FileHandler):
    """A file handler that ignores write errors, such as those of a full disk.

    A failure to write the log must not end the run or hide another error.
    """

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
    """Copy messages to a UTF-8 file, including the debug messages that the console omits."""
    handler = _File(path, encoding="utf-8", errors="backslashreplace", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
