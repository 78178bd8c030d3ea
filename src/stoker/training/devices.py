"""Choose and check the devices, control their precision, and gather results from every rank."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist

from stoker.core.errors import UserError

_SERVED_BY = {"cuda": ["cuda"], "gpu": ["cuda", "mps"], "mps": ["mps"]}


def device_type(accelerator: str) -> str:
    """The kind of device that `trainer.accelerator` comes to on this machine."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "cuda"
    return "mps" if accelerator != "cpu" and torch.backends.mps.is_available() else "cpu"


def named_devices(devices: Any) -> list[int] | None:
    """The devices' numbers, if `trainer.devices` lists them, as `[2,3]` and `"2,3"` do."""
    if isinstance(devices, str):
        return [*map(int, re.findall(r"[0-9]+", devices))] if "," in devices else None
    return None if devices is None or isinstance(devices, int) else list(devices)


def device_count(accelerator: str, devices: Any) -> int:
    """How many devices of this machine `trainer.devices` asks for."""
    if devices in ("auto", -1, "-1"):
        return torch.cuda.device_count() if device_type(accelerator) == "cuda" else 1
    if (named := named_devices(devices)) is not None:
        return len(named)
    return int(devices) if str(devices).isdecimal() else 0


def first_device(accelerator: str, devices: Any) -> torch.device:
    """The device of a task that runs in one process."""
    refuse_if_absent(accelerator)
    if (kind := device_type(accelerator)) != "cuda":
        return torch.device(kind)
    device = torch.device("cuda", (named_devices(devices) or [0])[0])
    if device.index >= (found := torch.cuda.device_count()):
        raise UserError(f"trainer.devices names GPU {device.index}, and there are {found}, from 0.")
    refuse_if_unusable(device)
    return device


def refuse_if_absent(accelerator: Any) -> None:
    """Refuse an accelerator that torch does not find."""
    if accelerator in _SERVED_BY and device_type(accelerator) not in _SERVED_BY[accelerator]:
        raise UserError(
            f"trainer.accelerator={accelerator}, and torch {torch.__version__} finds no such "
            "device. task=doctor says why, and trainer=cpu trains without one."
        )


def refuse_if_unusable(device: torch.device) -> None:
    """torch counts a GPU as available even if this build has no code for it."""
    if device.type == "cuda" and (fault := cuda_fault(device)):
        raise UserError(
            f"torch {torch.__version__} cannot use {device}: {fault}. Its CUDA 13 build needs "
            "compute capability 7.5, so for a V100 or a GTX 10xx install a CUDA 12.6 build. If the "
            "GPU is full, choose another, as in trainer.devices=[1]. trainer=cpu needs none."
        )


def cuda_fault(device: torch.device) -> str | None:
    """Why torch cannot compute on this GPU, or None if it can."""
    # The builds for AMD's GPUs serve them as `cuda` too.
    if not (torch.version.cuda or torch.version.hip):
        return "it was built without CUDA"
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def auto_precision(device: str) -> str:
    """Mixed precision pays on tensor cores and on CPUs that have bfloat16 instructions."""
    if device != "cuda":
        abilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # Older torch lacks it.
        native = device == "cpu" and (abilities.get("avx512_bf16") or abilities.get("amx_bf16"))
        return "bf16-mixed" if native else "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, and no TF32, to which cuDNN rounds the inputs of convolutions by default."""
    with without_tf32() if device.type == "cuda" else nullcontext():  # noqa: SIM117
        with torch.autocast(device.type, enabled=False):
            yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """torch has an old flag and new ones, and raises on reading the old if they disagree."""
    cudnn: Any = torch.backends.cudnn
    before, was_allowed = {op: op.fp32_precision for op in (cudnn.conv, cudnn.rnn)}, False
    with suppress(RuntimeError):
        was_allowed = cudnn.allow_tf32
    try:
        if was_allowed:
            cudnn.allow_tf32 = False
        for op in before:
            op.fp32_precision = "ieee"
        yield
    finally:
        if was_allowed:
            cudnn.allow_tf32 = True
        for op, precision in before.items():
            op.fp32_precision = precision


def refuse_half_precision(precision: str, what: str) -> None:
    """For what three digits would spoil."""
    if precision.endswith("16-true"):
        raise UserError(
            f"trainer.precision={precision} keeps too few digits for {what}. "
            f"Pass trainer.precision={precision.replace('true', 'mixed')}."
        )


def from_every_rank(value: Any) -> list[Any]:
    """Each rank's value, in the order of the ranks. Tensors in it must be on the CPU."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_state(state: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """For torchmetrics, whose own way hangs or mixes types if a rank has had no batch."""
    shares = from_every_rank(state.cpu())
    return [share.to(state.device) for share in shares if share.numel()] or [state]
