"""Every patch of another library, and every use of another library's private names.

Look here first when an upgrade breaks something. Lightning is pinned to the minor release that
these patches are tested on.

Worker processes import this module, so third-party libraries are imported inside the functions.
"""

import atexit
import copy
import multiprocessing
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

# `torch.compile(network)` adds this prefix to the names of the network's weights.
COMPILED_PREFIX = "_orig_mod."
# The suffix of the state dict key that stores a module's `get_extra_state`.
EXTRA_STATE = "_extra_state"
# torch imports this module when the first optimiser is created, which takes a second.
COMPILER = "torch._dynamo"


_pillow_lock = threading.Lock()


@contextmanager
def without_pillows_limit() -> Iterator[None]:
    """Lift Pillow's limit on an image's pixels, and restore it on exit because it is global."""
    from PIL import Image

    with _pillow_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def imported_as(name: str, module: Any) -> Iterator[None]:
    """Make `import name` return `module`, even if the user has a module of the same name."""
    replaced, sys.modules[name] = sys.modules.get(name), module
    try:
        yield
    finally:
        del sys.modules[name]
        if replaced:
            sys.modules[name] = replaced


def run_exit_handlers() -> None:
    """Run the `atexit` handlers.

    A forked process exits without running them, so experiment trackers would lose unsent data.
    """
    atexit._run_exitfuncs()


def is_importing_main_in_child() -> bool:
    """Return True in a spawned process that is still importing its parent's main script."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def workers_of(iterator: Any) -> list[multiprocessing.Process]:
    """Return the worker processes of a DataLoader's iterator."""
    return getattr(iterator, "_workers", [])


def set_worker_dataset(dataset: object) -> None:
    """Set `get_worker_info().dataset` in a DataLoader's worker."""
    from torch.utils.data import get_worker_info

    object.__setattr__(get_worker_info(), "dataset", dataset)


def seed_worker(base_seed: int) -> None:
    """Seed the global generators of a DataLoader's worker, as torch does when a worker starts."""
    import random

    import numpy as np
    import torch
    from torch.utils.data._utils.worker import _generate_state

    info: Any = torch.utils.data.get_worker_info()
    object.__setattr__(info, "seed", base_seed + info.id)
    random.seed(info.seed)
    torch.manual_seed(info.seed)
    np.random.seed(_generate_state(base_seed, info.id))


def current_error_of_worker(worker_id: int) -> Any:
    """Wrap the current exception, so that it unpickles as the error that torch would raise."""
    from torch._utils import ExceptionWrapper

    return _WorkerError(ExceptionWrapper(where=f"in DataLoader worker process {worker_id}"))


class _WorkerError:
    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrapped, (self.wrapper,)


def _unwrapped(wrapper: Any) -> Exception | None:
    try:
        return wrapper.reraise()
    except Exception as error:
        return error


def is_lightnings_worker_init_fn(function: object) -> bool:
    """Return True for the function that `seed_everything(workers=True)` adds to each loader."""
    return getattr(getattr(function, "func", None), "__name__", "") == "pl_worker_init_function"


def call_at_exit(
    function: Callable[[], object], owner: object = None, before_others: bool = False
) -> Callable[[], object]:
    """Call a function once: at exit, when `owner` is collected, or through the returned callable.

    Unlike `atexit`, this also works in a child of `multiprocessing`, and it runs before the
    process waits for its own children. A forked child never makes its parent's call.
    """
    from multiprocessing.util import Finalize

    return Finalize(owner, function, exitpriority=2 if before_others else 1)


def shut_down_workers(iterator: Any) -> None:
    """Stop the workers of a DataLoader's iterator.

    Deleting the iterator would also stop them, but a traceback may keep the iterator alive.
    """
    iterator._shutdown_workers()


def batch_norm_base() -> Any:
    """Return the base class of all of torch's batch norm layers."""
    from torch.nn.modules.batchnorm import _BatchNorm

    return _BatchNorm


def compile_error() -> type[Exception]:
    """Return the class of the errors that `torch.compile` raises."""
    from torch._dynamo.exc import ShortenTraceback

    return ShortenTraceback


def trace_all_threads() -> dict[str, Any]:
    """Return the profiler options that trace the loader's threads, if torch supports them."""
    from torch import profiler

    with suppress(TypeError):
        return {"experimental_config": profiler._ExperimentalConfig(profile_all_threads=True)}
    return {}


def allow_gradient_clipping(optimizer: Any) -> None:
    """Let Lightning clip gradients for a fused optimiser under mixed precision.

    Lightning refuses to clip for an optimiser that unscales the gradients itself, so this function
    turns that feature of the optimiser off.

    Args:
        optimizer: The optimiser, which is changed in place.

    Example:
        >>> optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        >>> allow_gradient_clipping(optimizer)
    """
    optimizer._step_supports_amp_scaling = False


def callbacks_of(trainer: Any) -> list[Any]:
    """Return the Trainer's list of callbacks. Changing the list changes which callbacks run."""
    return trainer.callbacks


def attach_datamodule(trainer: Any, datamodule: Any) -> None:
    """Link a Trainer and a data module to each other, as `fit` and `test` do when they start."""
    datamodule.trainer, trainer.datamodule = trainer, datamodule


def attach_for_predicting(trainer: Any, module: Any) -> None:
    """Attach a module to a Trainer in prediction mode, without calling `Trainer.predict`."""
    trainer.strategy.connect(module)
    module.trainer, trainer.predicting = trainer, True


def replace_hooks(datamodule: Any, **hooks: Callable[..., Any]) -> None:
    """Replace methods on one data module instance, without changing its class."""
    vars(datamodule).update(hooks)


def keep_attributes_when_converting(precision_plugin: Any, batch_type: type) -> None:
    """Make a precision plugin keep the attributes of the batches that it converts.

    With `bf16-true` and similar precisions, Lightning rebuilds each dict without its attributes.
    """
    convert = precision_plugin.convert_input

    def convert_input(batch: Any) -> Any:
        converted = convert(batch)
        if isinstance(batch, batch_type) and converted is not batch:
            vars(converted).update(vars(batch))
        return converted

    precision_plugin.convert_input = convert_input


def watch_fetching(
    trainer: Any, before: Callable[[], None], after: Callable[[], None]
) -> Callable[[], None]:
    """Call `before` and `after` around each wait for a training batch.

    Lightning has no callback hook for this wait. Call the returned function to undo the patch.
    """
    loop = trainer.fit_loop.epoch_loop
    originals = {name: getattr(loop, name) for name in ("_on_before_fetch", "_on_after_fetch")}

    def both(original: Callable[[], None], notify: Callable[[], None]) -> None:
        original()
        notify()

    for (name, original), notify in zip(originals.items(), (before, after), strict=True):
        setattr(loop, name, partial(both, original, notify))
    return partial(vars(loop).update, originals)


def skip_idle_hooks(callbacks: list[Any]) -> None:
    """Set the per-step hooks that a callback does not override to None, so Lightning skips them.

    Lightning enters its profiler around each hook of each callback, even if the hook does nothing.
    With a dozen callbacks, that overhead is a tenth of a short step.
    """
    from lightning.pytorch import Callback

    for moment in (
        "before_zero_grad",
        "before_backward",
        "after_backward",
        "before_optimizer_step",
        "train_batch_start",
        "train_batch_end",
    ):
        hook = f"on_{moment}"
        for callback in callbacks:
            if getattr(getattr(callback, hook), "__func__", None) is getattr(Callback, hook):
                setattr(callback, hook, None)


def is_between_epochs(fit_loop: Any) -> bool:
    """Return True if the Trainer has finished training every epoch that it has started."""
    epochs = fit_loop.epoch_progress.current
    return epochs.processed == epochs.started


def start_epoch_afresh(fit_loop: Any) -> None:
    """Make a Trainer that resumes between two epochs behave as if it had never stopped."""
    # If max_steps is set, Lightning mistakes the end of an epoch for the middle of that epoch.
    epochs = fit_loop.epoch_progress
    epochs.current.completed = epochs.total.completed = epochs.current.processed
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        loop._restarting = loop._resuming_from_checkpoint = False
        loop.reset_restart_stage()


def end_restart(fit_loop: Any) -> None:
    """Clear the fit loop's restart flag.

    Lightning would otherwise skip the step of a plateau scheduler in the epoch that it resumed in.
    """
    fit_loop._restarting = False


def logger_step(trainer: Any) -> int:
    """Return the step that loggers receive.

    This differs from `global_step`, which counts a step for each optimiser.
    """
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def stored_logger_step(checkpoint: dict[str, Any]) -> int:
    """Return the `logger_step` from which a run resumes.

    A mid-epoch checkpoint has not yet counted its last batch, so that batch is added here.
    """
    loop = checkpoint["loops"]["fit_loop"]
    batches = loop["epoch_loop.batch_progress"]["total"]
    uncounted = batches["processed"] - batches["completed"]
    return loop["epoch_loop.state_dict"]["_batches_that_stepped"] + uncounted


def expect_unused_parameters(strategy: Any) -> None:
    """Tell DDP that a backward pass may reach only some of the weights."""
    getattr(strategy, "_ddp_kwargs", {}).setdefault("find_unused_parameters", True)


def skip_next_buffer_broadcast(ddp_model: Any) -> None:
    """Stop DDP from broadcasting buffers at the next forward pass, which a rank may never run."""
    ddp_model.require_forward_param_sync = False


def lists_folder_by_folder(filesystem: Any) -> bool:
    """Return True if an fsspec file system has no native way to list a tree recursively."""
    name = "_find" if filesystem.async_impl else "find"
    return getattr(type(filesystem), name).__module__ in ("fsspec.spec", "fsspec.asyn")


def with_attributes(instance: Any, attributes: dict[str, Any]) -> Any:
    """Copy an object and replace some of its attributes, even if it is a frozen dataclass."""
    changed = copy.copy(instance)
    for name, value in attributes.items():
        object.__setattr__(changed, name, value)
    return changed


def index_sampler(loader: Any) -> Any:
    """Return the sampler that a DataLoader iterates: its batch sampler, or else its sampler."""
    return loader._index_sampler


def is_being_rebuilt_by_lightning() -> bool:
    """Return True if Lightning or Fabric is calling this constructor to replace the sampler."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return any(f.f_code.co_name == "_reinstantiate_wrapped_cls" for f in islice(frames, 6))


def collate_with(samples: Any, stack: Callable[[list[Any]], Any]) -> Any:
    """Collate samples as `default_collate` does, but stack each list of tensors with `stack`.

    If `stack` returns None, torch stacks that list in the default way.
    """
    from torch import Tensor
    from torch.utils.data._utils.collate import collate, default_collate_fn_map

    def of_tensors(tensors: list[Any], **options: Any) -> Any:
        stacked = stack(tensors)
        return default_collate_fn_map[Tensor](tensors, **options) if stacked is None else stacked

    return collate(samples, collate_fn_map=default_collate_fn_map | {Tensor: of_tensors})


def auto_augment_policies(transform: Any) -> Any:
    """Return the sub-policies of torchvision's AutoAugment, which v2 keeps under a private name."""
    return getattr(transform, "policies", None) or transform._policies


def flattened_inputs(sample: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Return a sample's leaves as torchvision v2 finds them, and a function that rebuilds it."""
    from torch.utils._pytree import tree_flatten, tree_unflatten

    leaves, structure = tree_flatten(sample)
    return leaves, lambda changed: tree_unflatten(changed, structure)
