"""Runs on many devices: finding the ranks that a launcher started, or starting them."""

import json
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from stoker.config.plain import to_plain
from stoker.errors import UserError
from stoker.tasks.children import run_children
from stoker.tasks.folder import read_result, save_result
from stoker.writing import write_text

MEETING_TIMEOUT = timedelta(minutes=10)
_stores: list[Any] = []  # The first rank's has to last until the others have read it.


def launched_ranks(cfg: DictConfig) -> int:
    """How many ranks torchrun or srun has started. SLURM's are described in torchrun's terms."""
    env = os.environ
    if "RANK" not in env and "SLURM_PROCID" in env:
        # A batch script has SLURM_NTASKS too, though only srun starts that many.
        devices = cfg.trainer.devices
        asked = cfg.trainer.num_nodes * (devices if isinstance(devices, int) else 1)
        tasks = int(env.get("SLURM_NTASKS", 1))
        tasks = int(env.get("SLURM_STEP_NUM_TASKS", tasks if tasks == asked else 1))
        if tasks > 1:
            from lightning.pytorch.plugins.environments import SLURMEnvironment

            nodes = env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1))
            names = env.get("SLURM_STEP_NODELIST", env.get("SLURM_NODELIST", "127.0.0.1"))
            env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(names))
            env.setdefault("MASTER_PORT", str(15000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))
            env.update(
                _rank(int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), int(nodes))
            )
    ranks = int(env.get("WORLD_SIZE", 1)) if "RANK" in env else 1
    if ranks > 1 and not cfg.task.get("many_devices"):
        raise UserError("This task runs in one process. Start it without torchrun or srun.")
    return ranks


def from_first_rank(decide: Callable[[], Any]) -> Any:
    """What the first rank decides, on every rank. Its mistakes reach them too."""
    from torch.distributed import TCPStore

    env, is_first = os.environ, os.environ["RANK"] == "0"
    serves = is_first and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = env["MASTER_ADDR"], int(env["MASTER_PORT"])
    store = TCPStore(*address, int(env["WORLD_SIZE"]), serves, MEETING_TIMEOUT, multi_tenant=True)
    key = f"run/{env.get('TORCHELASTIC_RESTART_COUNT')}/{len(_stores)}"
    _stores.append(store)
    if is_first:
        try:
            store.set(key, json.dumps({"value": decide()}))
        except UserError as error:
            store.set(key, json.dumps({"error": str(error)}))
    answer = json.loads(store.get(key))
    if "error" in answer:
        raise UserError(answer["error"])
    return answer["value"]


def ranks_to_start(cfg: DictConfig) -> int:
    from stoker.training.trainer import device_count, device_type

    if not cfg.task.get("many_devices"):
        return 1
    if cfg.trainer.num_nodes > 1:
        raise UserError(
            f"trainer.num_nodes={cfg.trainer.num_nodes} needs a launcher on each node. "
            "Start the command with torchrun or srun; see docs/resume.md."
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
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    meeting |= {"USE_LIBUV": "0"} if os.name == "nt" else {}  # torch for Windows lacks it.
    job = folder / ".ranks.json"
    write_text(job, json.dumps({"config": to_plain(cfg)}))
    try:
        status = run_children(
            [job, "rank"], [meeting | _rank(n, count, n, 1) for n in range(count)]
        )
    finally:
        job.unlink()
    result = read_result(folder)
    if status and result.get("status") == "running":
        result = save_result(folder, {"status": "failed", "error": f"A rank ended with {status}."})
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
