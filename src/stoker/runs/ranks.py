"""Runs on many devices: finding the ranks that a launcher started, or starting them."""

import atexit
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from stoker.config.plain import to_plain
from stoker.errors import UserError, status_of
from stoker.runs import slurm
from stoker.runs.children import handed_over, run_children
from stoker.runs.folder import read_result, save_result


def launched_ranks(cfg: DictConfig) -> int:
    """How many ranks torchrun or srun has started. SLURM's are described in torchrun's terms."""
    env = os.environ
    if "RANK" not in env and (tasks := slurm.srun_tasks(env)) > 1:
        nodes = int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1)))
        env.update(slurm.master_address(env))
        env.update(_rank(int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), nodes))
    ranks = int(env.get("WORLD_SIZE", 1)) if "RANK" in env else 1
    if ranks > 1 and not cfg.task.get("many_devices"):
        raise UserError("This task runs in one process. Start it without torchrun or srun.")
    return ranks


@contextmanager
def leaving_at_once_on_failure() -> Iterator[None]:
    """At exit, Lightning destroys NCCL's process group, which blocks while the other ranks wait
    for this one in a collective. So a rank that fails leaves before that, and they are ended."""
    atexit.unregister(_leave)
    try:
        yield
    except BaseException as error:
        atexit.register(_leave, status_of(error))  # The last to be registered is the first to run.
        raise


def end_process_group() -> None:
    """Lightning does this at exit for NCCL only. A thread of gloo's that still holds a tensor when
    Python finalises aborts the process, and a finished run would then count as failed."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def _leave(status: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def ranks_to_start(cfg: DictConfig) -> int:
    """How many processes `trainer.devices` asks this machine for."""
    from stoker.training.devices import device_count, device_type

    if not cfg.task.get("many_devices"):
        return 1
    if cfg.trainer.num_nodes > 1:
        raise UserError(
            f"trainer.num_nodes={cfg.trainer.num_nodes} needs a launcher on each node. "
            "Start the command with torchrun or srun; see docs/runs.md."
        )
    count = device_count(cfg.trainer.accelerator, to_plain(cfg.trainer)["devices"])
    kind = device_type(cfg.trainer.accelerator)
    if count > 1 and kind != "cpu" and count > (found := device_count(kind, "auto")):
        raise UserError(f"trainer.devices asks for {count} GPUs, and there are {found}. Use fewer.")
    return count


def run_ranks(cfg: DictConfig, folder: Path, count: int) -> dict[str, Any]:
    """Start a process for each device, and end as they did.

    Lightning would start them by running the whole command again: the whole sweep, or notebook.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    rendezvous |= {"USE_LIBUV": "0"} if os.name == "nt" else {}  # torch for Windows lacks it.
    with handed_over(to_plain(cfg)) as job:
        status = run_children(
            [job, "rank"], [rendezvous | _rank(n, count, n, 1) for n in range(count)]
        )
    result = read_result(folder)
    if status and result.get("status") == "running":
        failure = {"status": "failed", "error": f"A rank ended with {status}."}
        result = save_result(folder, result | failure)
    if status in (130, -2):
        raise KeyboardInterrupt
    if status in (143, -15):
        raise SystemExit(143)
    if result.get("is_mistake"):
        raise UserError(result["error"])
    if status:
        raise RuntimeError(f"A rank failed: {result.get('error')} See the logs in {folder}.")
    return result


def _rank(rank: int, ranks: int, local_rank: int, nodes: int) -> dict[str, str]:
    facts = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": local_rank}
    facts |= {"LOCAL_WORLD_SIZE": ranks // nodes, "GROUP_RANK": rank // (ranks // nodes)}
    return {name: str(value) for name, value in facts.items()}
