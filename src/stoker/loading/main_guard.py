"""Turn the flood of tracebacks from a script with no main guard into one message."""

import ast
import os
import sys
import traceback
from pathlib import Path

from stoker.errors import UserError
from stoker.private import is_importing_main_in_child

UNGUARDED_STATUS = 86


def exit_if_unguarded() -> None:
    """In a worker that is rerunning the user's script, exit with a status that its parent knows."""
    if is_importing_main_in_child():
        os._exit(UNGUARDED_STATUS)


def unguarded_error() -> UserError:
    """The message for a script whose workers have run it again."""
    script = getattr(sys.modules["__main__"], "__file__", "your script")
    return UserError(
        f"{script} has no main guard, so each worker process ran it again as it started.\n"
        "Put the lines that load data or train under the guard:\n\n"
        '    if __name__ == "__main__":\n'
        "        stoker.run(...)\n\n"
        "Or pass loader=notebook, which starts no process."
    )


def is_guarded() -> bool:
    """Whether a spawned process can import the main script without coming to this call again."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None:  # A notebook or a prompt, which no process imports.
        return True

    frames = (frame for frame, _ in traceback.walk_stack(None))
    top = [
        f
        for f in frames
        if f.f_code.co_name == "<module>" and f.f_globals["__name__"] == "__main__"
    ]
    try:
        tree = ast.parse(Path(script).read_bytes())
    except (OSError, SyntaxError):
        return False
    tests = (node for node in tree.body if isinstance(node, ast.If))
    guards = [node for node in tests if "__name__ == '__main__'" in ast.unparse(node.test)]
    lines = [frame.f_lineno for frame in top[-1:]]
    # From another thread, the script's line cannot be seen.
    return any(g.lineno <= line <= (g.body[-1].end_lineno or 0) for g in guards for line in lines)
