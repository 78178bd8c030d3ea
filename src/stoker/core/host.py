"""Detect the cores, RAM and shared memory that a loader may use on this machine."""

import math
import multiprocessing
import os
import platform
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

RAM_KEPT_FREE = 0.2
# A worker that is not forked imports torch for itself. Windows also commits memory for all of
# torch's DLLs in each one, and fails with error 1455 when that runs out.
PROCESS_RAM = {"Windows": 2_000_000_000, "other": 500_000_000}
# The environment variable in which the ranks list the CPUs of all ranks on this node.
NODE_CPUS = "STOKER_NODE_CPUS"


@dataclass(frozen=True)
class Host:
    """The properties of a machine from which loader settings are chosen."""

    os: str  # "Linux", "Darwin" or "Windows"
    # The platform's default start method comes first.
    start_methods: tuple[str, ...]
    # The number of cores that this process may use.
    cores: int
    available_ram: int
    # Free shared memory in bytes, or None if only RAM limits it.
    shared_memory: int | None
    accelerator: str  # "cpu", "cuda" or "mps"
    # True in a daemon process, such as a `Pool` worker, which cannot start child processes.
    in_a_daemon: bool = False

    def has_cuda(self) -> bool:
        """Return True if there is a CUDA GPU. After this call, a forked child cannot use CUDA."""
        import torch

        return torch.cuda.is_available()

    @property
    def kind(self) -> str:
        """A description of the host. Hosts of the same kind have the same best loader settings."""
        return f"{self.os} with {self.cores} cores, training on {self.accelerator}"

    @property
    def spare_ram(self) -> int:
        """The bytes of RAM that caches and prefetched batches may use."""
        return int(self.available_ram * (1 - RAM_KEPT_FREE))


def detect_host(accelerator: str = "cpu") -> Host:
    """Return this machine's resources, limited to the part that this rank may use."""
    cgroups = list(_cgroup_folders())
    ranks = local_ranks()
    has_shm = sys.platform == "linux" and os.path.isdir("/dev/shm")
    return Host(
        os=platform.system(),
        start_methods=tuple(multiprocessing.get_all_start_methods()),
        cores=usable_cores(),
        available_ram=min([psutil.virtual_memory().available, *cgroup_free_ram(cgroups)]) // ranks,
        shared_memory=shutil.disk_usage("/dev/shm").free // ranks if has_shm else None,
        accelerator=accelerator,
        in_a_daemon=multiprocessing.current_process().daemon,
    )


def local_ranks() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def usable_cores() -> int:
    """Return the number of cores for this rank, within its affinity mask and container quota."""
    return _cores(own_cpus(), local_ranks())


def node_cores() -> int:
    """Return the number of cores of all ranks on this node.

    Use this for work that one rank does while the other ranks wait.
    """
    return _cores(_node_cpus(), ranks=1)


def spread_over_node() -> None:
    """Let the calling thread run on the CPUs of all local ranks, even if its rank is pinned."""
    if hasattr(os, "sched_setaffinity") and NODE_CPUS in os.environ:
        with suppress(OSError):
            os.sched_setaffinity(0, _node_cpus())


def own_cpus() -> list[int]:
    """Return the ids of the CPUs that this process may run on."""
    process = psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
    return allowed or list(range(os.cpu_count() or 1))


def _node_cpus() -> set[int]:
    return {*own_cpus(), *map(int, os.environ.get(NODE_CPUS, "").split())}


def _cores(cpus: Collection[int], ranks: int) -> int:
    quotas = cgroup_quotas(list(_cgroup_folders()))
    return share_of_cores(os.cpu_count() or 1, len(cpus), quotas, ranks)


def share_of_cores(total: int, allowed: int, quotas: list[float], ranks: int) -> int:
    """Return the number of cores for one rank.

    An affinity mask that already limits the process to one rank's cores is not divided again.
    """
    return max(1, math.floor(min([allowed, total / ranks, *(quota / ranks for quota in quotas)])))


def cgroup_quotas(folders: list[Path]) -> list[float]:
    """Return the CPU limits, in cores, that cgroups v1 or v2 set in these folders."""
    quotas = []
    for folder in folders:
        limit = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and limit[0].isdigit():
            quotas.append(int(limit[0]) / int(limit[1]))
    return quotas


def cgroup_free_ram(folders: list[Path]) -> list[int]:
    """Return the free bytes under each cgroup memory limit.

    The page cache counts as free, because the kernel can reclaim it.
    """
    free = []
    for folder in folders:
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            stats = dict(zip(words[::2], words[1::2], strict=False))
            used = int(stats.get("anon") or stats.get("total_rss") or 0)
            free.append(max(0, int(limit[0]) - used))
    return free


def _cgroup_folders() -> Iterator[Path]:
    """Yield the folders of this process's cgroups and their parents. Each may set a limit."""
    for line in _words(Path("/proc/self/cgroup")):
        if line.count(":") >= 2:
            _, controller, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            yield from (
                Path("/sys/fs/cgroup", controller, part) for part in (group, *group.parents)
            )


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="ascii", errors="replace").split()
    except OSError:
        return []
