"""The roles that a child process can run, whether it is a new interpreter or a fork."""

import json
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from omegaconf import DictConfig

from stoker.core.console import log
from stoker.core.patches import COMPILER
from stoker.core.secrets import kept_from_libraries
from stoker.runs.config.overrides import from_plain
from stoker.runs.run import exit_status, import_libraries, run_job, run_rank
from stoker.runs.sweep_state import describe_data

WARM_UP_SECONDS = 60
# Modules that every job imports sooner or later. The user's code is left out, because importing it
# may crash.
_LATER_IMPORTS = ("stoker.runs.training", "stoker.runs.tasks.bench", COMPILER)


def run_role(file: str, role: str) -> int:
    """Run a role on the config in `file`, and return the exit status."""
    if role == "wait":
        file, role = _wait_for_job(Path(file))
    import_libraries()
    config = json.loads(Path(file).read_bytes())["config"]
    roles = {"job": run_job, "rank": run_rank, "warm": _warm_up, "describe": describe_data}
    with kept_from_libraries(config):
        return exit_status(lambda: roles[role](from_plain(config)), quiet=role == "rank")


def import_for_jobs() -> None:
    """Import the modules that every job needs, whatever its config."""
    import_libraries(*_LATER_IMPORTS)


def _wait_for_job(mark: Path) -> list[str]:
    """Import the libraries, then wait for a job's arguments on stdin and return them.

    Creating the folder `mark` tells the sweep that the imports are done.
    """
    try:
        import_for_jobs()
        mark.mkdir()
        return json.loads(sys.stdin.buffer.read())
    except (KeyboardInterrupt, OSError, ValueError):
        # The sweep has ended.
        sys.exit(130)


def _warm_up(cfg: DictConfig) -> None:
    """Read the first epoch's data to fill the OS page cache.

    Errors are ignored here, because the job itself reports them.
    """
    from stoker.runs.build import make_datamodule

    log.disabled = True
    with suppress(Exception), closing(make_datamodule(cfg)) as data:
        limit, deadline = cfg.trainer.limit_train_batches, time.monotonic() + WARM_UP_SECONDS
        for done, _ in enumerate(data.training_batches(0), 1):
            if (isinstance(limit, int) and done >= limit) or time.monotonic() > deadline:
                break
