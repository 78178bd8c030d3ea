"""Run on many devices: find the ranks that a launcher started, or start them."""

import atexit
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from stoker.core.console import say
from stoker.core.errors import UserError, status_of
from stoker.core.host import NODE_CPUS, own_cpus
from stoker.runs.children import handed_over, run_children
from stoker.runs.config.overrides import to_plain
from stoker.runs.folder import read_result, save_result

# SLURM gives the batch script and salloc's shell step ids from this number up.
_FIRST_RESERVED_STEP = 0xFFFFFFF0

ARRIVAL_S = 600
# Long enough for the slowest node to build its cache.
SET_UP_S = 48 * 3600
SPEAK_AFTER_S = 20

# Keeps the first rank's store alive until the other ranks have read it.
_held: list["Rendezvous"] = []


def srun_tasks(env: Mapping[str, str]) -> int:
    """Return the number of tasks that srun started, or 1 if srun did not start this process.

    SLURM_NTASKS is not enough, because a batch script has it too and runs only once.
    """
    if "SLURM_PROCID" not in env or not 0 <= _step(env) < _FIRST_RESERVED_STEP:
        return 1
    # The shell of `srun --pty` is a task, but a command typed into that shell is not. An srun
    # typed there passes SLURM_PTY_PORT on to real tasks, but those have no terminal.
    if "SLURM_PTY_PORT" in env and _has_terminal():
        return 1
    return int(env.get("SLURM_STEP_NUM_TASKS", 1))


def master_address(env: Mapping[str, str]) -> dict[str, str]:
    """Return `MASTER_ADDR` and `MASTER_PORT` for the ranks of this SLURM job."""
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


class Rendezvous:
    """A key-value store that all ranks share.

    The constructor blocks until every rank has started.
    """

    def __init__(self) -> None:
        from torch.distributed import PrefixStore, TCPStore

        env = os.environ
        self.rank, self.ranks = int(env["RANK"]), int(env["WORLD_SIZE"])
        serves = self.rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        address = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        timeout = timedelta(seconds=ARRIVAL_S)
        shared = TCPStore(
            *address, self.ranks, serves, timeout, wait_for_workers=False, multi_tenant=True
        )
        prefix = f"run/{env.get('TORCHELASTIC_RESTART_COUNT')}/{len(_held)}"
        self.store: Any = PrefixStore(prefix, shared)
        _held.append(self)
        self._pool_cpus()

    def from_first_rank(self, decide: Callable[[], Any]) -> Any:
        """Call `decide` on rank 0, and return its result on every rank.

        If `decide` raises a `UserError`, every rank raises it.
        """
        if self.rank == 0:
            try:
                self.store.set("decision", json.dumps({"value": decide()}))
            except UserError as error:
                self.store.set("decision", json.dumps({"error": str(error)}))
        answer = json.loads(self.store.get("decision"))
        if "error" in answer:
            raise UserError(answer["error"])
        return answer["value"]

    def wait_for_all(self, what: str, seconds: float, advice: str) -> None:
        started, has_spoken = time.monotonic(), False
        self.store.add(what, 1)
        while (count := self.store.add(what, 0)) < self.ranks:
            if self.store.check(["failure"]):
                raise UserError(self.store.get("failure").decode())
            waited, state = time.monotonic() - started, f"{count} of {self.ranks} ranks have {what}"
            if waited > seconds:
                raise UserError(f"Only {state}. {advice}")
            if waited > SPEAK_AFTER_S and not has_spoken:
                say("waiting", f"{state}. {advice}")
                has_spoken = True
            time.sleep(0.05)

    def _pool_cpus(self) -> None:
        """Record the CPUs of all ranks on this node.

        srun binds each rank to separate cores, but a rank that builds a cache may use them all.
        """
        self.store.append(f"cpus/{socket.gethostname()}", "".join(f"{n} " for n in own_cpus()))
        advice = "If none is on its way, start the command with srun or torchrun on every node."
        self.wait_for_all("started", ARRIVAL_S, advice)
        os.environ[NODE_CPUS] = self.store.get(f"cpus/{socket.gethostname()}").decode()


@contextmanager
def setting_up_together(what: str = "set up their data") -> Iterator[None]:
    """Run the block, then wait until every rank has finished it.

    A barrier of the process group would time out after 30 minutes.
    """
    if not _held:
        yield
        return
    rendezvous = _held[-1]
    try:
        yield
    except Exception as error:
        cause = str(error).encode(errors="backslashreplace").decode()
        # The first rank, which hosts the store, may have exited already.
        with suppress(RuntimeError):
            rendezvous.store.set("failure", f"Rank {rendezvous.rank} failed to set up: {cause}")
        raise
    rendezvous.wait_for_all(what, SET_UP_S, "Another node may be building its cache.")


def launched_ranks(cfg: DictConfig) -> int:
    """Return the number of ranks that torchrun or srun has started.

    Under srun, this also sets the environment variables that torchrun would set.
    """
    env = os.environ
    if "RANK" not in env and (tasks := srun_tasks(env)) > 1:
        nodes = int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1)))
        env.update(master_address(env))
        env.update(_rank(int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), nodes))
    ranks = int(env.get("WORLD_SIZE", 1)) if "RANK" in env else 1
    if ranks > 1 and not cfg.task.get("many_devices"):
        raise UserError("This task runs in one process. Start it without torchrun or srun.")
    return ranks


@contextmanager
def leaving_at_once_on_failure() -> Iterator[None]:
    """Make a rank that fails in this block skip the other exit handlers.

    At exit, Lightning destroys NCCL's process group. That blocks while the other ranks wait for
    this rank in a collective operation. So the failed rank exits first, and the launcher then ends
    the others.
    """
    atexit.unregister(_leave)
    try:
        yield
    except BaseException as error:
        # The handler that is registered last runs first.
        atexit.register(_leave, status_of(error))
        raise


def end_process_group() -> None:
    """Destroy the process group, which Lightning does at exit only for NCCL.

    A gloo thread that still holds a tensor when Python finalises aborts the process. A finished run
    would then count as failed.
    """
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def _leave(status: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def ranks_to_start(cfg: DictConfig) -> int:
    """Return the number of processes that `trainer.devices` needs on this machine."""
    from stoker.training.devices import device_count, device_type

    if not cfg.task.get("many_devices"):
        return 1
    if cfg.trainer.num_nodes > 1:
        raise UserError(
            f"trainer.num_nodes={cfg.trainer.num_nodes} needs a launcher on each node. "
            "Start the command with torchrun or srun; see docs/reference/training.md."
        )
    count = device_count(cfg.trainer.accelerator, to_plain(cfg.trainer)["devices"])
    kind = device_type(cfg.trainer.accelerator)
    if count > 1 and kind != "cpu" and count > (found := device_count(kind, "auto")):
        raise UserError(f"trainer.devices asks for {count} GPUs, and there are {found}. Use fewer.")
    return count


def run_ranks(cfg: DictConfig, folder: Path, count: int) -> dict[str, Any]:
    """Start one process per device, and return the run's result or raise its failure.

    Lightning's launcher would rerun the whole command, which may be a sweep or a notebook.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    # torch for Windows is built without libuv.
    rendezvous |= {"USE_LIBUV": "0"} if os.name == "nt" else {}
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
