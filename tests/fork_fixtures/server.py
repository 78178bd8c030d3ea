"""Imports the libraries once, and forks for each client until its own input is closed."""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder

from fork_fixtures import NO_PLOTS

LIBRARIES = ["stoker.cli", "stoker.runs.roles", "stoker.runs.training", "torch._dynamo"]
LIBRARIES += ["torch.distributed.launcher", "matplotlib.figure", "matplotlib.backends.backend_agg"]


def reap(number, frame):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def next_client(listener):
    """Returns a connection, in a fork."""
    signal.signal(signal.SIGCHLD, reap)
    while 0 not in select.select([0, listener], [], [])[0]:
        client, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    os._exit(0)


def watch(pid, client):
    """Tell the client how its command ends, or end that along with a client that is killed."""

    def kill_when_gone():
        with suppress(OSError):
            client.recv(1)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_gone, daemon=True).start()
    with suppress(OSError):
        client.sendall(b"%d\n" % pid)
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def search_path():
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(folder) for folder in folders if folder]


def take_place_of_client(streams, folder, environment, cpus):
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.sched_setaffinity(0, cpus)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = search_path()
    invalidate_caches()
    signal.signal(signal.SIGINT, signal.default_int_handler)

    # What the libraries settle as they are imported. Ranks that drew alike would hide faults.
    import_module("multiprocessing.process").ORIGINAL_DIR = folder
    rank_zero = import_module("lightning.fabric.utilities.rank_zero")
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    import_module("numpy").random.seed()
    import_module("torch").default_generator.seed()
    if NO_PLOTS in environment:
        import_module("matplotlib.figure").Figure.savefig = lambda *given, **named: None


def forget_another_checkout(home):
    """A copy of the project has an engine of its own."""
    found = PathFinder.find_spec("stoker", [f"{home}/src", *sys.path])
    if not found or found.origin != sys.modules["stoker"].__file__:
        for name in [name for name in sys.modules if name.startswith("stoker")]:
            del sys.modules[name]


def run(flags, arguments):
    """Returns the exit status."""
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    home = os.getcwd() if is_module else os.path.dirname(os.path.realpath(arguments[0]))
    sys.path[:0] = [] if "-P" in flags else [home]
    forget_another_checkout(home)
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if not isinstance(stop.code, str):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def end(status):
    """As an interpreter ends, but for taking its modules apart, which is slow in a fork."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    __name__ = "server"  # The engine looks in the stack for the main script's guard.
    gc.disable()
    for name in LIBRARIES:
        import_module(name)
    gc.freeze()
    gc.enable()
    sys.path[:] = [folder for folder in sys.path if folder not in search_path()]
    sys.executable = sys.argv[2]

    with next_client(socket.socket(fileno=int(sys.argv[1]))) as client:
        streams = socket.recv_fds(client, 1, 3)[1]
        with client.makefile("rb") as lines:
            flags, arguments, *surroundings = json.loads(lines.readline())
        if pid := os.fork():
            for stream in streams:
                os.close(stream)
            watch(pid, client)
    take_place_of_client(streams, *surroundings)
    end(run(flags, arguments))
