"""Every use of another library's private names. Look here first when an upgrade breaks something.

Worker processes import this file, so it imports nothing until it is asked to.
"""

import atexit
import multiprocessing
from contextlib import suppress
from typing import Any

COMPILED_PREFIX = "_orig_mod."  # `torch.compile(network)` puts this into the names of its weights.
EXTRA_STATE = "_extra_state"  # How the key of a module's `get_extra_state` ends.
COMPILER = "torch._dynamo"  # torch imports it with the first optimiser, which takes a second.


def run_exit_handlers() -> None:
    """A forked process ends without them, and trackers would lose what they have yet to send."""
    atexit._run_exitfuncs()


def is_importing_main_in_child() -> bool:
    """Whether this is a spawned process that is still running its parent's script."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def workers_of(iterator: Any) -> list[multiprocessing.Process]:
    """The processes of a DataLoader's iterator."""
    return getattr(iterator, "_workers", [])


def shut_down_workers(iterator: Any) -> None:
    """Dropping a DataLoader's iterator would do this too, but a traceback may keep it alive."""
    iterator._shutdown_workers()


def batch_norm_base() -> Any:
    """The class that all of torch's batch norm layers derive from."""
    from torch.nn.modules.batchnorm import _BatchNorm

    return _BatchNorm


def compile_error() -> Any:
    """The class of the errors that `torch.compile` raises."""
    from torch._dynamo.exc import ShortenTraceback

    return ShortenTraceback


def trace_all_threads() -> dict[str, Any]:
    """The profiler's options that put the loader's threads in a trace, where torch has them."""
    from torch import profiler

    with suppress(TypeError):
        return {"experimental_config": profiler._ExperimentalConfig(profile_all_threads=True)}
    return {}


def allow_gradient_clipping(optimizer: Any) -> None:
    """Lightning refuses to clip gradients for a fused optimiser that would unscale them itself."""
    optimizer._step_supports_amp_scaling = False


def start_epoch_afresh(fit_loop: Any) -> None:
    """Make a Trainer that resumes between two epochs act as one that never stopped."""
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        loop._restarting = loop._resuming_from_checkpoint = False
        loop.reset_restart_stage()


def end_restart(fit_loop: Any) -> None:
    """Lightning would leave out the step of a plateau scheduler in the epoch that it resumed in."""
    fit_loop._restarting = False


def logger_step(trainer: Any) -> int:
    """The step that loggers are given. `global_step` counts each of several optimisers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def stored_logger_step(checkpoint: dict[str, Any]) -> int:
    """The `logger_step` that a run goes on from. In mid-epoch, the last one is not counted yet."""
    loop = checkpoint["loops"]["fit_loop"]
    batches = loop["epoch_loop.batch_progress"]["total"]
    uncounted = batches["processed"] - batches["completed"]
    return loop["epoch_loop.state_dict"]["_batches_that_stepped"] + uncounted


def expect_unused_parameters(strategy: Any) -> None:
    """Tell DDP that a backward pass may reach only some of the weights."""
    getattr(strategy, "_ddp_kwargs", {}).setdefault("find_unused_parameters", True)


def lists_folder_by_folder(filesystem: Any) -> bool:
    """Whether an fsspec file system has no way of its own to list a whole tree."""
    name = "_find" if filesystem.async_impl else "find"
    return getattr(type(filesystem), name).__module__ in ("fsspec.spec", "fsspec.asyn")
