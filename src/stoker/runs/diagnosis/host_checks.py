"""The doctor's checks of the machine, and the finding that every check returns."""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from stoker.core.console import size
from stoker.core.host import Host
from stoker.core.paths import CACHE_VARIABLE
from stoker.loading.settings import Room, Settings

FILES_A_BATCH, FILES_OTHERWISE = 4, 64


class Finding(NamedTuple):
    """The outcome of one of the doctor's checks."""

    status: Literal["pass", "warn", "fail"]
    # What the check found, followed by the fix unless the check passed.
    text: str


def cores(host: Host, settings: Settings) -> Finding:
    """Compare the number of workers with the number of cores."""
    found = f"{host.cores} usable, for {settings.num_workers} workers"
    if settings.num_workers > 8 * host.cores and settings.engine == "processes":
        return Finding("fail", f"{found}. They would crowd out training: lower loader.num_workers.")
    if settings.num_workers > 2 * host.cores:
        return Finding("warn", f"{found}. Unless storage is slow, lower loader.num_workers.")
    if host.cores < 2:
        return Finding("warn", f"{found}. Loading cannot overlap training: ask for more cores.")
    return Finding("pass", found)


def memory(host: Host, settings: Settings, batch_bytes: int) -> Finding:
    """Compare the RAM that the workers and their batches need with the available RAM."""
    found = f"{size(host.available_ram)} available"
    room = Room(replace(host, shared_memory=None), batch_bytes, settings.start_method)
    if room.short_of(settings.num_workers, settings.prefetch_factor or 0):
        fix = "Lower loader.num_workers, loader.prefetch_factor or loader.batch_size."
        return Finding("fail", f"{found}, which is too little for the workers' batches. {fix}")
    if host.available_ram < 2_000_000_000:
        return Finding("warn", f"{found}. Close other programs, or pass loader=low_memory.")
    return Finding("pass", found)


def shared_memory(host: Host, settings: Settings, batch_bytes: int) -> Finding:
    """Compare the size of the worker processes' batches with the free shared memory."""
    if host.shared_memory is None:
        return Finding("pass", "limited only by RAM")
    found, fix = f"{size(host.shared_memory)} free", "Start the container with --shm-size=2g"
    room = Room(replace(host, available_ram=2**62), batch_bytes, settings.start_method)
    if room.short_of(settings.num_workers, settings.prefetch_factor or 0):
        return Finding(
            "fail", f"{found}: workers would die of a bus error. {fix}, or use fewer workers."
        )
    if host.shared_memory < 256_000_000:
        return Finding("warn", f"{found}, which limits worker processes. {fix}.")
    return Finding("pass", found)


def open_files(limit: int | None, settings: Settings) -> Finding:
    """Compare the number of files that the workers keep open with the process's limit."""
    processes = settings.num_workers if settings.start_method else 0
    needed = FILES_OTHERWISE + processes * (8 + FILES_A_BATCH * (settings.prefetch_factor or 0))
    if limit is not None and limit < needed:
        return Finding(
            "fail", f"{limit} allowed, about {needed} needed. Run `ulimit -n 4096` first."
        )
    return Finding("pass", "no limit that matters" if limit is None else f"{limit:,} allowed")


def cache_disk(folder: Path, free: int | None) -> Finding:
    """Check the free space for the cache folder. `free` is None if the folder is not writable."""
    fix = f"Free some space, or set data.cache_dir or {CACHE_VARIABLE} to another folder."
    if free is None:
        return Finding("fail", f"{folder} cannot be written. Set data.cache_dir to another folder.")
    found = f"{size(free)} free for {folder}"
    if free >= 2_000_000_000:
        return Finding("pass", found)
    return Finding("fail" if free < 100_000_000 else "warn", f"{found}. {fix}")


def cache_entries(folder: Path) -> Finding:
    """Report the size of the cache folder, and its largest entries."""
    sizes = {}
    for entry in filter(Path.is_dir, folder.glob("*")):
        # Another run may be building or removing this entry.
        with suppress(OSError):
            sizes[entry.name] = sum(p.stat().st_size for p in entry.rglob("*") if p.is_file())
    if not sizes:
        return Finding("pass", "empty")
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:10]
    listed = "".join(f"\n{size(sizes[name]):>10}  {name}" for name in largest)
    return Finding(
        "pass",
        f"{len(sizes):,} entries, {size(sum(sizes.values()))}. To clear it, delete {folder} while "
        f"no run is using it. The largest:{listed}",
    )


def gpu(present: list[str], fault: str | None) -> Finding:
    """Fail if the machine has a GPU that torch cannot use."""
    if not present:
        return Finding("pass", "no NVIDIA GPU")
    if fault:
        fix = "Install the build that pytorch.org gives for it: CUDA 12.6 for a V100 or GTX 10xx."
        return Finding(
            "fail", f"torch {torch.__version__} cannot use the {present[0]}: {fault}. {fix}"
        )
    return Finding("pass", ", ".join(present))


def open_file_limit() -> int | None:
    """Return this process's limit on open files, or None if it has no limit."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else None


def free_space(folder: Path) -> int | None:
    """Return the free bytes on the folder's disk, or None if the folder is not writable."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return shutil.disk_usage(nearest).free if writable else None


def nvidia_gpus() -> list[str]:
    """Return the GPU names from `nvidia-smi`, which finds GPUs even when torch cannot."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(command, capture_output=True, check=True, timeout=20).stdout
        return listed.decode(errors="replace").strip().splitlines()
    return []
