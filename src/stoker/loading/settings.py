"""Resolve the `loader.*` keys and presets into settings that suit this machine."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import yaml
from annotated_types import Ge

from stoker.cache.cache import CacheMode
from stoker.core.console import size
from stoker.core.errors import UserError, did_you_mean
from stoker.core.host import PROCESS_RAM, Host
from stoker.core.project import conf_folders
from stoker.samples.field import Workload

Auto = Literal["auto"]
StartMethod = Literal["spawn", "fork", "forkserver"]
Count = Annotated[int, Ge(0)]
Positive = Annotated[int, Ge(1)]

WORKERS_A_DEVICE = 4
_RESIDENT = "the data is on the device"
_CELL_ADVICE = (
    "a Dataset from a notebook's cell gets processes once it is moved to a .py file, or threads "
    "if it uses no global random generator and sets suits_threads = True"
)


@dataclass(frozen=True)
class Preferences:
    """The settings that a preset prefers.

    Unlike explicit settings, they are lowered to fit the host.

    Args:
        num_workers: The preferred number of workers.
        max_processes: The largest number of worker processes. With 0, only threads are used.
        prefetch_factor: The preferred number of prefetched batches for each worker.
        start_method: The preferred start method of worker processes.
        cache: The preferred cache mode, which applies if `data.cache` is "auto".

    Example:
        >>> request = LoaderRequest(prefer=Preferences(num_workers=8, prefetch_factor=4))
    """

    num_workers: Count | Auto = "auto"
    max_processes: Count | None = None
    prefetch_factor: Positive = 2
    start_method: StartMethod | None = None
    cache: CacheMode = "auto"


@dataclass(frozen=True)
class LoaderRequest:
    """The `loader.*` keys.

    A value of "auto" is chosen for the host, and any other is used as it is.

    Args:
        batch_size: The number of samples in a batch, on each device.
        drop_last: If True, the last training batch is dropped if it is incomplete.
        engine: Whether the workers are threads or processes. This does not change the batches.
        num_workers: The number of workers. With 0, the calling thread loads the data.
        prefetch_factor: The number of batches that each worker prefetches.
        pin_memory: If True, batches are copied into pinned memory when there is a CUDA GPU.
        persistent_workers: If True, worker processes keep their copy of the data between epochs.
        start_method: The start method of worker processes.
        timeout: The number of seconds to wait for a batch from the workers. 0 means no limit.
        worker_init_fn: The import path of a function that each worker calls with its id.
        prefer: The preset's preferences for the values that are "auto".
        backend: The import path of another executor class, such as `stoker.data.DaliEngine`.
        tuned_for: The description of the host on which `task=tune` wrote this preset.

    Example:
        >>> request = LoaderRequest(batch_size=256, num_workers=4)
    """

    batch_size: Positive = 128
    drop_last: bool = False
    engine: Literal["auto", "threads", "processes"] = "auto"
    num_workers: Count | Auto = "auto"
    prefetch_factor: Positive | Auto | None = "auto"
    pin_memory: bool | Auto = "auto"
    persistent_workers: bool | Auto = "auto"
    start_method: StartMethod | Auto | None = "auto"
    timeout: Annotated[float, Ge(0)] = 0
    worker_init_fn: str | None = None
    prefer: Preferences = field(default_factory=Preferences)
    backend: str | None = None
    tuned_for: dict[str, object] | None = None


@dataclass(frozen=True)
class Settings:
    """The loader settings in use, with the reason for each."""

    engine: Literal["threads", "processes"]
    num_workers: int  # 0 loads in the calling thread, whatever the engine.
    prefetch_factor: int | None
    pin_memory: bool
    persistent_workers: bool
    start_method: str | None
    timeout: float
    worker_init_fn: str | None
    reasons: dict[str, str]
    warnings: list[str]
    # Whether worker processes get a new copy of the user's Dataset and transforms for each pass.
    renews_workers: bool = False
    # If False, a finished batch may be returned before an earlier one, as in torch.
    in_order: bool = True

    def brief(self) -> str:
        """Summarise the settings for the console."""
        pinned = "pinned" if self.pin_memory else "not pinned"
        if not self.num_workers:
            return f"no workers, {pinned}"
        one, many = ("process", "processes") if self.start_method else ("thread", "threads")
        workers = f"{self.num_workers} {one if self.num_workers == 1 else many}"
        if self.start_method:
            workers += f" by {self.start_method}"
        return f"{workers}, {self._prefetched()} each, {pinned}"

    def describe(self) -> str:
        """Describe the settings and the reason for each, for the log."""
        why = self.reasons
        pinned = f"{'pinned' if self.pin_memory else 'not pinned'} ({why['pin_memory']})"
        if not self.num_workers:
            return f"no workers ({why['num_workers']}), {pinned}"
        kind = "threads"
        if self.engine == "processes":
            life = "persistent" if self.persistent_workers else "restarted each pass"
            kind = f"processes, by {self.start_method}, {life}"
        return (
            f"{kind} ({why['engine']}), {self.num_workers} of them ({why['num_workers']}), "
            f"{self._prefetched()} each ({why['prefetch_factor']}), {pinned}"
        )

    def _prefetched(self) -> str:
        return f"{self.prefetch_factor} prefetched batch{'' if self.prefetch_factor == 1 else 'es'}"


def resolve(request: LoaderRequest, host: Host, workload: Workload) -> Settings:
    """Replace every "auto" with a value that suits the host and the workload."""
    engine, why_engine = _engine(request, host, workload)
    start_method = _start_method(request, host) if engine == "processes" else None
    widening = 4 if workload.makes_floats and engine == "threads" else 1
    room = Room(host, workload.batch_bytes * widening, start_method)
    workers, why_workers = _workers(request, host, workload, room)
    prefetch, why_prefetch = _prefetch(request, workers, room)
    pinned, why_pinned = (False, _RESIDENT) if workload.is_resident else _pinning(request, host)

    warnings = []
    if request.tuned_for and request.tuned_for.get("host") != host.kind:
        warnings.append(
            f"This loader preset was tuned on {request.tuned_for.get('host')}, and this host is "
            f"{host.kind}. Run task=tune here, or pass loader=auto."
        )
    if workers > 2 * host.cores and not request.tuned_for:
        warnings.append(
            f"loader.num_workers={workers} is far above the {host.cores} usable cores. "
            "That helps only when workers wait for slow storage."
        )
    if workers and (short_of := room.short_of(workers, prefetch)):
        warnings.append(
            f"{workers} workers with {prefetch} prefetched batches each need more than the "
            f"{short_of}. Lower loader.num_workers or loader.prefetch_factor."
        )
    if workers and engine == "threads" and not workload.suits_threads:
        warnings.append(
            "These transforms use global random generators, so with threads the run is not "
            "repeatable. Pass loader.engine=processes or loader.num_workers=0."
        )
    return Settings(
        engine=engine,
        num_workers=workers,
        prefetch_factor=prefetch if workers else None,
        pin_memory=pinned,
        persistent_workers=workers > 0
        and (engine == "threads" or bool(request.persistent_workers)),
        start_method=start_method if workers else None,
        timeout=request.timeout if workers else 0,
        worker_init_fn=request.worker_init_fn,
        reasons={
            "engine": why_engine,
            "num_workers": why_workers,
            "prefetch_factor": why_prefetch,
            "pin_memory": why_pinned,
        },
        warnings=warnings,
        renews_workers=request.persistent_workers == "auto",
    )


@dataclass(frozen=True)
class Room:
    """Checks whether workers and their prefetched batches fit in the host's memory."""

    host: Host
    batch_bytes: int
    start_method: str | None  # None for threads.

    def short_of(self, workers: int, prefetch: int) -> str | None:
        """Describe the memory that is too small for these settings, or return None if they fit."""
        # The training loop uses one more batch.
        batches = (workers * prefetch + 1) * self.batch_bytes
        shared = self.host.shared_memory
        kept = workers * (prefetch + 1) * self.batch_bytes  # A worker keeps its shared buffers.
        if self.start_method and shared is not None and max(batches / 0.8, kept) > shared:
            return f"{size(shared)} of shared memory"
        each = PROCESS_RAM.get(self.host.os, PROCESS_RAM["other"])
        processes = workers * each if self.start_method not in (None, "fork") else 0
        if batches + processes > self.host.spare_ram:
            return f"{size(self.host.available_ram)} of available RAM"
        return None


def has_room_for_floats(settings: Settings, host: Host, workload: Workload) -> bool:
    """Return True if workers may normalise batches, which makes them four times as large.

    Worker processes that are short of memory send `uint8` batches instead.
    """
    room = Room(host, 4 * workload.batch_bytes, settings.start_method)
    # The training loop keeps one more batch while the next one arrives.
    ahead = (settings.prefetch_factor or 0) + 1
    return not settings.start_method or not room.short_of(settings.num_workers, ahead)


def _engine(
    request: LoaderRequest, host: Host, workload: Workload
) -> tuple[Literal["threads", "processes"], str]:
    if request.engine != "auto":
        return request.engine, "as asked"
    if request.prefer.max_processes == 0:
        return "threads", "this preset starts no process"
    if request.start_method not in ("auto", None) or request.persistent_workers != "auto":
        return "processes", "a setting was given that applies only to processes"
    # Forking is quick, and needs no `if __name__ == "__main__"` guard.
    forks = _start_method(request, host) == "fork"
    if workload.holds_gil and forks and not host.in_a_daemon:
        return "processes", "decoding small images holds the GIL"
    if workload.suits_threads:
        return "threads", "this pipeline releases the GIL"
    if workload.defined_in_notebook and not forks:
        return "threads", "a spawned process cannot see what a notebook's cell defined"
    return "processes", "this pipeline may use global random generators"


def _start_method(request: LoaderRequest, host: Host) -> str:
    method = request.start_method if request.start_method != "auto" else None
    chosen = method or request.prefer.start_method or host.start_methods[0]
    if chosen not in host.start_methods:
        raise UserError(
            f"loader.start_method={chosen} does not exist on {host.os}. "
            f"Use {' or '.join(host.start_methods)}."
        )
    return chosen


def _workers(request: LoaderRequest, host: Host, workload: Workload, room: Room) -> tuple[int, str]:
    if workload.is_resident:
        return 0, _RESIDENT
    if request.num_workers != "auto":
        return request.num_workers, "as asked"
    if workload.why_no_workers:
        return 0, workload.why_no_workers
    limits = [
        _wanted_workers(request, host, workload, room),
        (host.cores, "1 usable core" if host.cores == 1 else f"{host.cores} usable cores"),
    ]
    if room.start_method and request.prefer.max_processes:
        limits.append((request.prefer.max_processes, "the preset's limit on processes"))
    if request.engine == "auto" and not room.start_method and not workload.suits_threads:
        why = "threads would make these transforms unrepeatable"
        limits.append((0, _CELL_ADVICE if workload.defined_in_notebook else why))
    workers, why = min(limits, key=lambda limit: limit[0])

    least_prefetch = request.prefetch_factor if isinstance(request.prefetch_factor, int) else 1
    while workers and (short_of := room.short_of(workers, least_prefetch)):
        workers, why = workers - 1, f"limited by {short_of}"
    return workers, why


def _wanted_workers(
    request: LoaderRequest, host: Host, workload: Workload, room: Room
) -> tuple[int, str]:
    if request.prefer.num_workers != "auto":
        return request.prefer.num_workers, "the preset's choice"
    if workload.small_batches and not room.start_method:
        if host.accelerator == "cpu" and request.engine == "auto":
            return 0, "these small batches take less time to make than to hand over"
        return 1, "a second thread would only slow these small batches"
    if not workload.is_cheap:
        return WORKERS_A_DEVICE, "the preset's choice"
    # One worker moves pinning off the training thread. An explicit engine also needs a worker.
    needs_one = host.accelerator == "cuda" or request.engine != "auto" or bool(room.start_method)
    return int(needs_one), "these batches are nearly free"


def _prefetch(request: LoaderRequest, workers: int, room: Room) -> tuple[int, str]:
    if isinstance(request.prefetch_factor, int):
        return request.prefetch_factor, "as asked"
    prefetch, why = request.prefer.prefetch_factor, "the preset's choice"
    while prefetch > 1 and (short_of := room.short_of(workers, prefetch)):
        prefetch, why = prefetch - 1, f"limited by {short_of}"
    return prefetch, why


def _pinning(request: LoaderRequest, host: Host) -> tuple[bool, str]:
    # If the user's loop moves the batches itself, `pin_memory=True` is the only sign of a GPU.
    if host.accelerator != "cuda" and not (request.pin_memory is True and host.has_cuda()):
        return False, "no CUDA GPU"
    if request.pin_memory != "auto":
        return request.pin_memory, "as asked"
    return True, "copies to the GPU then overlap compute"


def preset_named(name: str) -> LoaderRequest:
    """Load a built-in preset, or a preset from your `conf/loader`, which `task=tune` writes to."""
    # A later folder takes priority, as it does in a run.
    folders = [folder / "loader" for folder in reversed(conf_folders())]
    files = {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}

    def keys_of(name: str) -> dict[str, Any]:
        if name not in files:
            raise UserError(
                f"There is no preset {name!r}.{did_you_mean(name, files)} "
                f"The presets are {', '.join(files)}."
            )
        keys, merged = yaml.safe_load(files[name].read_text("utf-8-sig")), dict[str, Any]()
        bases = [base for base in keys.pop("defaults", ()) if base != "_self_"]
        for layer in (*map(keys_of, bases), keys):
            merged |= layer | {"prefer": merged.get("prefer", {}) | layer.get("prefer", {})}
        return merged

    keys = keys_of(name)
    for node in (keys, keys["prefer"]):
        node.pop("_target_", None)
    return LoaderRequest(prefer=Preferences(**keys.pop("prefer")), **keys)
