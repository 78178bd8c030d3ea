"""Run jobs in child processes, so that a job leaks no state and can be killed alone."""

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

from stoker.core.project import PROJECT_VARIABLE, current_project

PARENT = "STOKER_PARENT_PID"
_STOPS = (130, 143)
_OWN_GROUP: dict[str, Any] = {"start_new_session": os.name == "posix"}


@contextmanager
def handed_over(config: dict[str, Any]) -> Iterator[Path]:
    """Write the config to a temporary file for `job.py`, and yield the file's path.

    The config may contain secrets, so only this user can read the file, and it is deleted on exit.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps({"config": config}), "utf-8")
        yield path


def run_children(arguments: Sequence[str | Path], environments: Sequence[dict[str, str]]) -> int:
    """Start `job.py` once for each environment, and `supervise` those processes."""
    return supervise(start_child(arguments, variables) for variables in environments)


def start_child(
    arguments: Sequence[str | Path], variables: dict[str, str], **options: Any
) -> psutil.Popen:
    """Start `job.py` in a new interpreter, with `variables` added to its environment."""
    search = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    shared = os.environ | {"PYTHONPATH": search, PARENT: str(os.getpid())}
    if not (project := current_project()).is_fallback:
        shared[PROJECT_VARIABLE] = str(project.root)
    command = [sys.executable, "-P", "-m", "stoker.runs.job", *arguments]
    # The child is outside the terminal's process group, so it receives Ctrl-C only once, forwarded
    # by this process.
    return psutil.Popen(command, env=shared | variables, **_OWN_GROUP, **options)


def supervise(starting: Iterable[psutil.Popen]) -> int:
    """Wait for the child processes, and kill the others if one fails.

    If this process receives SIGINT or SIGTERM, it lets the children save before it stops.

    Returns:
        The first exit status that is not 0, or else 0. A negative status is the number of the
        signal that killed the child.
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
                if any(statuses):
                    # A child was stopped. The others are saving, or were interrupted before they
                    # could save.
                    psutil.wait_procs(children, timeout=60)
                    return max(status or 0 for status in statuses)
                time.sleep(0.05)
    finally:
        for child in children:
            end_child(child)


def end_child(child: psutil.Popen) -> None:
    """Kill a child process and its descendants, if the child is still running."""
    if child.poll() is None:
        _kill_tree(child)
        child.wait()


def end_with_parent() -> None:
    """Start a thread that kills this process when its parent ends, even if the parent is killed."""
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
        # Windows itself delivers the signal to every child.
        for child in children if os.name == "posix" else ():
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
