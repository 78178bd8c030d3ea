"""Build Lightning's Trainer, and keep its console quiet."""

import logging
import math
import os
import re
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.profilers import PyTorchProfiler
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch._dynamo.exc import ShortenTraceback

from stoker.errors import UserError
from stoker.training.progress import RunBar
from stoker.training.saving import WholeCheckpointIO

_SERVED_BY = {"cuda": ["cuda"], "gpu": ["cuda", "mps"], "mps": ["mps"]}
_HARMLESS = [
    "You're resuming from a checkpoint that ended before",  # The loader takes the Trainer's place.
    "Be aware that when using `ckpt_path`",
    "It is recommended to use `self.log.*sync_dist=True",  # The scores are already shared.
    "The ``compute`` method of metric .* was called before",  # A rank had no share of a split.
    "Using DistributedSampler with the dataloaders",
    "Grad strides do not match bucket view strides",
    "The number of training batches .* is smaller than the logging interval",
    "`isinstance\\(treespec, LeafSpec\\)` is deprecated",
    "Precision .* is not supported by the model summary",
    "You defined a `validation_step` but have no",
    "Total length of `list` across ranks is zero",  # There is no validation split.
]


def device_type(accelerator: str) -> str:
    """The kind of device that `trainer.accelerator` comes to on this machine."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "cuda"
    return "mps" if accelerator != "cpu" and torch.backends.mps.is_available() else "cpu"


def auto_precision(device: str) -> str:
    """Mixed precision pays on tensor cores and on CPUs that have bfloat16 instructions."""
    if device != "cuda":
        abilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # Older torch lacks it.
        native = device == "cpu" and (abilities.get("avx512_bf16") or abilities.get("amx_bf16"))
        return "bf16-mixed" if native else "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def device_count(accelerator: str, devices: Any) -> int:
    """How many devices of this machine `trainer.devices` asks for."""
    if devices in ("auto", -1, "-1"):
        return torch.cuda.device_count() if device_type(accelerator) == "cuda" else 1
    if isinstance(devices, str):
        return int(devices) if devices.isdecimal() else len(re.findall(r"[0-9]+", devices))
    return devices if isinstance(devices, int) else len(devices or ())


def make_trainer(options: dict[str, Any], run_dir: Path, callbacks: list[Callback]) -> Trainer:
    options = {
        "default_root_dir": run_dir,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
        **options,
    }
    options["callbacks"] = [*callbacks, *options.get("callbacks", ())]
    options |= _ranks(options)
    if options.get("enable_progress_bar", True):
        options["callbacks"].append(RunBar())
    if options["precision"] == "auto":
        options["precision"] = auto_precision(device_type(options["accelerator"]))
    if options["profiler"] in (True, "pytorch"):
        options["profiler"] = _tracer(run_dir)
    if options["max_epochs"] is None:
        options["max_epochs"] = -1
    if options["max_epochs"] < 0 and options["max_steps"] < 0:
        raise UserError("The schedule needs an end. Set trainer.max_epochs or trainer.max_steps.")
    for limit in ("max_epochs", "max_steps"):
        if options[limit] == 0:
            raise UserError(f"trainer.{limit}=0 would train nothing. Make it 1 or more.")
    kind = options["accelerator"]
    if kind in ("cuda", "gpu", "mps") and device_type(kind) not in _SERVED_BY[kind]:
        raise UserError(
            f"trainer.accelerator={kind}, and torch {torch.__version__} finds no such device. "
            "task=doctor says why, and trainer=cpu trains without one."
        )
    try:
        return Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"The trainer.* settings are not valid: {error}") from error


def scoring_trainer(options: dict[str, Any], run_dir: Path) -> Trainer:
    """A Trainer with the run's devices and limits, which logs and saves nothing."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    bare = options | quiet | {"callbacks": [], "profiler": None}
    return make_trainer(bare | {"inference_mode": False}, run_dir, [])  # As while it trains.


def _ranks(options: dict[str, Any]) -> dict[str, Any]:
    """The ranks are already running, so Lightning is to start none, and to leave SLURM alone."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    plugins = [WholeCheckpointIO(), *(options.get("plugins") or ())]
    if ranks == 1:
        strategy = "auto" if options["strategy"] == "ddp" else options["strategy"]
        return {"plugins": [*plugins, LightningEnvironment()], "strategy": strategy}
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    asked = device_count(options["accelerator"], options["devices"])
    strategy = options["strategy"]
    if isinstance(strategy, str):
        strategy = re.sub(r"^auto$|^ddp_(spawn|fork|notebook)", "ddp", strategy)
    if asked not in (1, here) and options["devices"] not in ("auto", -1):
        raise UserError(
            f"trainer.devices={options['devices']}, but the launcher started {here} processes on "
            "this node. Make them agree, or leave trainer.devices out."
        )
    return {
        "plugins": [*plugins, TorchElasticEnvironment()],
        "devices": options["devices"]
        if asked == here and isinstance(options["devices"], list)
        else here,
        "num_nodes": ranks // here,
        "strategy": strategy,
    }


def _tracer(run_dir: Path) -> PyTorchProfiler:
    """It writes a trace of a few steps, with the loader's threads in it where torch can."""
    options = {}
    with suppress(TypeError):
        options["experimental_config"] = torch.profiler._ExperimentalConfig(
            profile_all_threads=True
        )
    return PyTorchProfiler(run_dir, "profile", **options)  # type: ignore[arg-type]


def planned_epochs(trainer: Trainer, batches: int) -> int:
    """How many epochs the run will start, if the loader has this many batches in each."""
    limit = trainer.limit_train_batches
    batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    steps = max(1, math.ceil(batches / trainer.accumulate_grad_batches))
    limits = [trainer.max_epochs or -1, math.ceil(trainer.max_steps / steps)]
    return min(epochs for epochs in limits if epochs > 0)


@contextmanager
def lightning_tamed() -> Iterator[None]:
    """Hide Lightning's banners, and turn its exits into the exceptions that caused them."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # Their reports.
    on_interrupt = signal.getsignal(signal.SIGINT)
    with warnings.catch_warnings():
        for message in _HARMLESS:
            warnings.filterwarnings("ignore", message)
        try:
            yield
        except MisconfigurationException as error:
            raise UserError(f"Lightning refused the settings: {error}") from error
        except ShortenTraceback as error:
            raise UserError(
                f"torch.compile failed: {getattr(error, 'inner_exception', error)}\nIt needs a C++ "
                "compiler for a CPU, and Triton for a GPU. Install that, or pass compile=false."
            ) from error
        except SIGTERMException:  # This would exit with 0.
            raise SystemExit(143) from None
        except SystemExit as exit:
            if not isinstance(exit.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, on_interrupt)  # Lightning leaves it ignored.
            raise KeyboardInterrupt from None
