"""Tell whether srun started this process as one of several, and say so in torchrun's terms."""

import os
from collections.abc import Mapping
from contextlib import suppress

_FIRST_RESERVED_STEP = 0xFFFFFFF0  # The batch script and salloc's shell are steps from here on.


def srun_tasks(env: Mapping[str, str]) -> int:
    """A batch script has SLURM_NTASKS too, though only srun starts that many."""
    if "SLURM_PROCID" not in env or not 0 <= _step(env) < _FIRST_RESERVED_STEP:
        return 1
    # The shell of `srun --pty` is a task, and what is typed into it is not. An srun that is typed
    # there passes the variable on to real tasks, but they have no terminal.
    if "SLURM_PTY_PORT" in env and _has_terminal():
        return 1
    return int(env.get("SLURM_STEP_NUM_TASKS", 1))


def master_address(env: Mapping[str, str]) -> dict[str, str]:
    """Where the ranks of this SLURM job meet."""
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    names = env.get("SLURM_STEP_NODELIST", env.get("SLURM_NODELIST", "127.0.0.1"))
    port = 15000 + int(env.get("SLURM_JOB_ID", 0)) % 10000
    return {
        "MASTER_ADDR": env.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(names),
        "MASTER_PORT": env.get("MASTER_PORT") or str(port),
    }


def _step(env: Mapping[str, str]) -> int:
    with suppress(ValueError):
        return int(env.get("SLURM_STEP_ID", 0))
    return -1


def _has_terminal() -> bool:
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    return False
