"""The entry point of a child process: one job of a sweep, or one rank of a run.

    python -m stoker.runs.job FILE job|rank|warm|describe
    python -m stoker.runs.job MARK wait

Spawned workers import this file too, so its top level imports only `sys`.
"""

import sys

if __name__ == "__main__":
    from stoker.runs.children import end_with_parent

    end_with_parent()
    from stoker.runs.roles import run_role

    sys.exit(run_role(*sys.argv[1:]))
