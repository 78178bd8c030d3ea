"""The entry point of a child process: one job of a sweep, or one rank of a run.

    python -m stoker.job FILE job|rank|warm|describe
    python -m stoker.job MARK wait

Spawned workers import this file too, so its top level imports next to nothing.
"""

import json
import sys
from pathlib import Path


def run_role(file: str, role: str) -> int:
    """Do what the role says with the config in the file, and return the exit status."""
    from stoker.config.plain import from_plain
    from stoker.runs.job_processes import wait_for_job
    from stoker.runs.run import exit_status, import_libraries, run_job, run_rank
    from stoker.runs.sweep import warm_up
    from stoker.runs.sweep_state import describe_data
    from stoker.secrets import kept_from_libraries

    if role == "wait":
        file, role = wait_for_job(Path(file))
    import_libraries()
    config = json.loads(Path(file).read_bytes())["config"]
    roles = {"job": run_job, "rank": run_rank, "warm": warm_up, "describe": describe_data}
    with kept_from_libraries(config):
        return exit_status(lambda: roles[role](from_plain(config)), quiet=role == "rank")


if __name__ == "__main__":
    from stoker.runs.children import end_with_parent

    end_with_parent()
    sys.exit(run_role(*sys.argv[1:]))
