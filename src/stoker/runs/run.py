"""Run any task in a run folder, which gets its config, its log and `result.json`."""

import atexit
import gc
import os
import re
import sys
import traceback
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra.utils import get_method
from omegaconf import DictConfig

from stoker.core.console import (
    is_first_rank,
    log,
    log_to_console,
    log_to_file,
    own_command,
    printable,
)
from stoker.core.errors import Ambiguous, UserError
from stoker.core.paths import DISK_FULL, WriteError
from stoker.core.secrets import hidden, kept_from_libraries
from stoker.runs import ranks, resume
from stoker.runs.config.check import check_config
from stoker.runs.config.overrides import as_typed, escaped, from_plain, on_top_of, to_plain
from stoker.runs.folder import (
    claimed,
    in_use,
    last_checkpoint,
    read_result,
    record_start,
    refuse_if_taken_from_run,
    refuse_inside_own_data,
    save_config,
    save_result,
)
from stoker.runs.ranks import Rendezvous


def import_libraries(*others: str) -> None:
    """Import the heavy libraries, and exempt their objects from garbage collection.

    The collector would otherwise scan about a million objects repeatedly: during the imports, in
    training and at exit. Call this only in a process that Stoker started, not in a user's script.
    """
    gc.disable()
    for name in ("stoker.runs.build", *others):
        import_module(name)
    gc.freeze()
    gc.enable()


def run_task(cfg: DictConfig, job_folder: Path | None = None) -> dict[str, Any]:
    """Run `cfg.task` and return its result. A sweep passes each job's folder as `job_folder`."""
    log_to_console()
    with ExitStack() as held:
        if ranks.launched_ranks(cfg) > 1:
            begun = Rendezvous().from_first_rank(lambda: to_plain(_begin(cfg, job_folder, held)))
            return run_rank(from_plain(begun))
        cfg = _begin(cfg, job_folder, held)
        count = ranks.ranks_to_start(cfg)
        if count == 1 and not job_folder and os.environ.get("SLURM_NTASKS", "1") != "1":
            log.warning(
                "This SLURM job has several tasks, but the run uses one process. To use them all, "
                "start it by srun."
            )
        return ranks.run_ranks(cfg, Path(cfg.run_dir), count) if count > 1 else run_here(cfg)


def run_job(cfg: DictConfig) -> dict[str, Any]:
    """Run one job of a sweep, and record any `UserError` in the job's folder."""
    folder = Path(cfg.run_dir)
    try:
        return run_task(cfg, folder)
    except UserError as error:
        with log_to_file(folder / "run.log"):
            log.debug(error)
        note_early_end(folder, error)
        raise


def run_rank(cfg: DictConfig) -> dict[str, Any]:
    """Run the task as one rank of several."""
    atexit.register(ranks.end_process_group)
    with ranks.leaving_at_once_on_failure():
        return run_here(cfg)


def run_here(cfg: DictConfig) -> dict[str, Any]:
    """Run the task in this process, which may be one rank of several."""
    folder, first = Path(cfg.run_dir), is_first_rank()
    with log_to_file(folder / ("run.log" if first else f"rank{os.environ['RANK']}.log")):
        try:
            result = {"status": "finished", **_call_task(cfg, folder)}
        except BaseException as error:
            log.debug("The run ended early.", exc_info=error)
            note_early_end(folder, error)
            raise
    if not first:
        return result
    try:
        return save_result(folder, result)
    except WriteError:
        # The task may have saved its result before its reports filled the disk.
        if (saved := read_result(folder)).get("status") == "finished":
            return saved
        raise


def _call_task(cfg: DictConfig, folder: Path) -> dict[str, Any]:
    def command(keys: list[str]) -> str:
        return own_command(on_top_of([*map(as_typed, cfg.overrides)], keys))

    try:
        with kept_from_libraries(to_plain(cfg)):
            return get_method(cfg.task._target_)(cfg, folder)
    except Ambiguous as question:
        raise question.with_commands(command) from None
    except RuntimeError as error:
        # CUDA, ROCm and Apple GPUs each raise a different error when out of memory.
        if not re.search("out of memory|_STATUS_ALLOC_FAILED", str(error)):
            raise
        raise UserError(
            f"The GPU ran out of memory. {'. '.join(str(error).split('. ')[:2]).rstrip('.')}.\n"
            f"Lower loader.batch_size, which is {cfg.loader.batch_size}. To train with the same "
            "effective batch size, raise trainer.accumulate_grad_batches by the same factor."
        ) from error


def note_early_end(folder: Path, error: BaseException) -> None:
    """Record in `result.json` that the run failed or was stopped.

    Only the first rank to fail is recorded, because the other ranks fail as a consequence.
    """
    if (result := read_result(folder)).get("status", "running") == "running":
        status = "failed" if isinstance(error, Exception) else "stopped"
        data = {"data": result["data"]} if "data" in result else {}
        mistake = {"is_mistake": True} if isinstance(error, UserError) else {}
        # A full disk may be the reason that the run ended.
        with suppress(OSError):
            save_result(folder, {"status": status, "error": str(error), **mistake, **data})


def exit_status(work: Callable[[], dict[str, Any] | None], quiet: bool = False) -> int:
    """Call `work`, print any error that it raises, and return the exit status."""
    log_to_console()
    try:
        result = work()
    except UserError as error:
        if not quiet:
            log.error(error)
        return 2
    except KeyboardInterrupt:
        if not quiet:
            log.warning("Stopped by Ctrl-C.")
        return 130
    except Exception as error:
        # Other libraries write files too, such as an experiment tracker.
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            log.error(f"{error}. Make room on the disk, or choose another run_dir.")
            return 2
        print(printable(hidden(traceback.format_exc())), end="", file=sys.stderr)
        return 1
    return 2 if result and result["status"] == "failed" else 0


def _begin(cfg: DictConfig, job_folder: Path | None, held: ExitStack) -> DictConfig:
    """Choose and lock the run folder, finalise the config, and save the config there."""
    if folder := resume.folder_to_continue(cfg, job_folder) or job_folder:
        # Lock the folder before reading anything in it.
        held.enter_context(in_use(folder))
    is_resumed = folder is not None and last_checkpoint(folder).exists()
    cfg = resume.continued(cfg, folder) if folder and is_resumed else resume.started(cfg)
    check_config(cfg)
    from stoker.runs.build import settle_targets

    settle_targets(cfg)
    if "RANK" not in os.environ:
        # Check the devices now, so that a mistake in them leaves no folder behind.
        ranks.ranks_to_start(cfg)
    if job_folder:
        refuse_inside_own_data("run_dir", job_folder, cfg)
    if folder is None:
        refuse_if_taken = partial(refuse_if_taken_from_run, cfg=cfg)
        folder = held.enter_context(claimed(cfg.run_dir, cfg, refuse_if_taken))
    cfg.run_dir, cfg.run_id = escaped(str(folder)), cfg.run_id or uuid.uuid4().hex[:12]
    # Write provenance.json first, because that file marks the folder as a run folder.
    record_start(cfg, folder)
    # A resumed run saves its config later, once the resume checks have passed.
    if not is_resumed:
        save_config(cfg, folder)
    held.enter_context(resume.result_kept_if_refused(folder))
    # Keep the earlier speed and data entries. A resumed run may have no step left to time, or may
    # end before it has read its data.
    earlier = read_result(folder) if is_resumed else {}
    kept = {name: part for name, part in earlier.items() if name in ("speed", "data")}
    save_result(folder, {"status": "running", **kept})
    return cfg
