"""What this machine offers a loader."""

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
NODE_CPUS = "STOKER_NODE_CPUS"  # The ranks set this to the CPUs that they have between them.


@dataclass(frozen=True)
class Host:
    """The facts about a machine that loader settings follow from."""

    os: str  # "Linux", "Darwin" or "Windows"
    start_methods: tuple[str, ...]  # The platform's default comes first.
    cores: int  # Usable by this process.
    available_ram: int
    shared_memory: int | None  # None where it is limited only by RAM.
    accelerator: str  # "cpu", "cuda" or "mps"
    in_a_daemon: bool = False  # Such as a Pool's worker, which may start no process.

    def has_cuda(self) -> bool:
        """Return True if there is a CUDA GPU. After this call, a forked child cannot use CUDA."""
        import torch

        return torch.cuda.is_available()

    @property
    def kind(self) -> str:
        """Hosts of one kind have the same best loader settings."""
        return f"{self.os} with {self.cores} cores, training on {self.accelerator}"

    @property
    def spare_ram(self) -> int:
        """What caches and prefetched batches may take."""
        return int(self.available_ram * (1 - RAM_KEPT_FREE))


def detect_host(accelerator: str = "cpu") -> Host:
    """This machine, as far as this rank may use it."""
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
    """How many ranks share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def usable_cores() -> int:
    """This rank's cores, within its affinity mask and any container's quota."""
    return _cores(own_cpus(), local_ranks())


def node_cores() -> int:
    """Those of all this node's ranks, for work that one of them does while the others wait."""
    return _cores(_node_cpus(), ranks=1)


def spread_over_node() -> None:
    """Let the calling thread run on `node_cores`, even if its rank is bound to some of them."""
    if hasattr(os, "sched_setaffinity") and NODE_CPUS in os.environ:
        with suppress(OSError):
            os.sched_setaffinity(0, _node_cpus())


def own_cpus() -> list[int]:
    """The numbers of the CPUs that this process may run on."""
    process = psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
    return allowed or list(range(os.cpu_count() or 1))


def _node_cpus() -> set[int]:
    return {*own_cpus(), *map(int, os.environ.get(NODE_CPUS, "").split())}


def _cores(cpus: Collection[int], ranks: int) -> int:
    quotas = cgroup_quotas(list(_cgroup_folders()))
    return share_of_cores(os.cpu_count() or 1, len(cpus), quotas, ranks)


def share_of_cores(total: int, allowed: int, quotas: list[float], ranks: int) -> int:
    """One rank's cores. An affinity mask that is already a rank's share is not divided again."""
    return max(1, math.floor(min([allowed, total / ranks, *(quota / ranks for quota in quotas)])))


def cgroup_quotas(folders: list[Path]) -> list[float]:
    """The CPU limits, in cores, that cgroups of version 2 or 1 set in these folders."""
    quotas = []
    for folder in folders:
        limit = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and limit[0].isdigit():
            quotas.append(int(limit[0]) / int(limit[1]))
    return quotas


def cgroup_free_ram(folders: list[Path]) -> list[int]:
    """What is left under each memory limit. File pages count as free: the kernel drops them."""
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
    """This process's cgroups and all their parents, any of which may hold a limit."""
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
