"""Run a job in processes of its own, so that nothing leaks from it and a kill takes only it."""

import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

PARENT = "STOKER_PARENT_PID"
_STOPS = (130, 143)
_OWN_GROUP: dict[str, Any] = {"start_new_session": os.name == "posix"}


@contextmanager
def handed_over(config: dict[str, Any]) -> Iterator[Path]:
    """A file for `job.py` to read. It may hold secrets, so only this user can, and not for long."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps({"config": config}), "utf-8")
        yield path


def run_children(arguments: Sequence[str | Path], environments: Sequence[dict[str, str]]) -> int:
    """Start `job.py` once for each environment, and `supervise` those processes."""
    return supervise(start_child(arguments, variables) for variables in environments)


def start_child(arguments: Sequence[str | Path], variables: dict[str, str], **options: Any) -> Any:
    """A new interpreter that runs `job.py`, with these further environment variables."""
    search = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    shared = os.environ | {"PYTHONPATH": search, PARENT: str(os.getpid())}
    command = [sys.executable, "-P", "-m", "stoker.runs.job", *arguments]
    # Out of the terminal's group, a child hears of Ctrl-C once, from here.
    return psutil.Popen(command, env=shared | variables, **_OWN_GROUP, **options)


def supervise(starting: Iterable[psutil.Popen]) -> int:
    """Wait for these children. If one fails, the others are ended.

    Returns the first exit status that is not 0; a negative one is the signal that killed it.
    If this process is told to stop, it lets them save, and then stops.
    """
    children: list[psutil.Popen] = []
    try:
        with _passing_on_signals(children):
            for child in starting:
                children.append(child)
            while True:
                statuses = [child.poll() for child in children]
                if failed := [s for s in statuses if s and s not in _STOPS]:
                    return failed[0]
                if None not in statuses:
                    return max(status or 0 for status in statuses)
                if any(statuses):  # The others are saving, or were caught before they could.
                    psutil.wait_procs(children, timeout=60)
                    return max(status or 0 for status in statuses)
                time.sleep(0.05)
    finally:
        for child in children:
            end_child(child)


def end_child(child: psutil.Popen) -> None:
    """Kill it if it is still running, along with its own children."""
    if child.poll() is None:
        _kill_tree(child)
        child.wait()


def end_with_parent() -> None:
    """Let a child never outlive the process that started it, even one that was killed."""
    if pid := os.environ.pop(PARENT, None):

        def watch() -> None:
            with suppress(psutil.Error):
                parent = psutil.Process(int(pid))
                while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.5)
            _kill_tree(psutil.Process())

        threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def _kill_tree(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        for member in (*process.children(recursive=True), process):
            with suppress(psutil.Error):
                member.kill()


@contextmanager
def _passing_on_signals(children: list[psutil.Popen]) -> Iterator[None]:
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        for child in children if os.name == "posix" else ():  # Windows tells them all itself.
            with suppress(psutil.Error):
                child.send_signal(number)

    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(143)
