"""Has the server run a command line of Python's, passes on signals, and ends as that ended."""

import json
import os
import signal
import socket
import sys
from contextlib import suppress


def pass_on(number, frame):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


address, arguments, flags = sys.argv[1], sys.argv[2:], []
while arguments[0] in ("-P", "-u"):
    flags.append(arguments.pop(0))
if arguments[0].startswith("-") and arguments[0] != "-m":
    os.execv(sys.executable, [sys.executable, *flags, *arguments])

request = [flags, arguments, os.getcwd(), dict(os.environ), [*os.sched_getaffinity(0)]]
with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as answers:
    server.connect(address)
    socket.send_fds(server, [b" "], [0, 1, 2])
    server.sendall(json.dumps(request).encode() + b"\n")
    pid = int(answers.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    status = int(answers.readline())
if status < 0:
    with suppress(OSError):  # SIGKILL has no handler.
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
