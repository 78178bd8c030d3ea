"""Turn the flood of tracebacks from a script with no main guard into one message."""

import os
import sys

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
