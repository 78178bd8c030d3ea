"""A stand-in for `python` that has already imported torch and Lightning, which takes seconds.

In a slow test, `sys.executable` is a script that runs `client.py`. That asks `server.py` for a
fork, which runs the command with the client's streams, folder and environment. So each command,
job and rank is still a process of its own, which has run nothing else.

Mark a test `new_interpreters` if it is about imports, an interpreter's settings, how a process
ends, or a tree of processes. Spawned workers and commands with an option, such as `-c`, always get
new interpreters, and so does every command on Windows and macOS.
"""

import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
NO_PLOTS = "TESTS_SAVE_NO_PLOTS"


@contextmanager
def serving():
    """Yields what to run in place of the interpreter. A client waits for the server's imports."""
    if sys.platform != "linux":
        yield sys.executable
        return
    with tempfile.TemporaryDirectory() as folder:
        address, script = f"{folder}/socket", Path(folder, "python")
        client = shlex.join([sys.executable, "-I", "-S", str(HERE / "client.py"), address])
        script.write_text(f'#!/bin/sh\nexec {client} "$@"\n', "utf-8")
        script.chmod(0o700)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            server = subprocess.Popen(
                [sys.executable, "-P", HERE / "server.py", str(listener.fileno()), script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[listener.fileno()],
                cwd=folder,
            )
        with server:
            yield str(script)
            assert server.poll() is None, server.stdout.read().decode()
            server.kill()
