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
    """Return the device type that `trainer.accelerator` selects on this machine."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "cuda"
    return "mps" if accelerator != "cpu" and torch.backends.mps.is_available() else "cpu"


def named_devices(devices: Any) -> list[int] | None:
    """Return the device indices if `trainer.devices` lists them, as `[2,3]` and `"2,3"` do."""
    if isinstance(devices, str):
        return [*map(int, re.findall(r"[0-9]+", devices))] if "," in devices else None
    return None if devices is None or isinstance(devices, int) else list(devices)


def device_count(accelerator: str, devices: Any) -> int:
    """Return the number of devices that `trainer.devices` requests on this machine."""
    if devices in ("auto", -1, "-1"):
        return torch.cuda.device_count() if device_type(accelerator) == "cuda" else 1
    if (named := named_devices(devices)) is not None:
        return len(named)
    return int(devices) if str(devices).isdecimal() else 0


def first_device(accelerator: str, devices: Any) -> torch.device:
    """Return the device for a task that runs in one process, and check that the device works."""
    refuse_if_absent(accelerator)
    if (kind := device_type(accelerator)) != "cuda":
        return torch.device(kind)
    device = torch.device("cuda", (named_devices(devices) or [0])[0])
    if device.index >= (found := torch.cuda.device_count()):
        raise UserError(
            f"trainer.devices names GPU {device.index}, and there are {found} GPUs, numbered from "
            "0. Choose a lower number."
        )
    refuse_if_unusable(device)
    return device


def refuse_if_absent(accelerator: Any) -> None:
    """Raise a `UserError` if torch does not find the accelerator."""
    if accelerator in _SERVED_BY and device_type(accelerator) not in _SERVED_BY[accelerator]:
        raise UserError(
            f"trainer.accelerator={accelerator} was requested, but torch {torch.__version__} finds "
            "no such device. Run task=doctor to see why, or pass trainer=cpu to train on the CPU."
        )


def refuse_if_unusable(device: torch.device) -> None:
    """Raise a `UserError` if torch cannot compute on a GPU.

    torch reports a GPU as available even if the installed build has no kernels for that GPU.
    """
    if device.type == "cuda" and (fault := cuda_fault(device)):
        raise UserError(
            f"torch {torch.__version__} cannot use {device}: {fault}. Its CUDA 13 build needs "
            "compute capability 7.5, so for a V100 or a GTX 10xx install a CUDA 12.6 build. If the "
            "GPU is full, choose another, as in trainer.devices=[1]. To train without a GPU, "
            "pass trainer=cpu."
        )


def cuda_fault(device: torch.device) -> str | None:
    """Return the reason why torch cannot compute on a GPU, or None if the GPU works."""
    # The ROCm builds of torch also call AMD GPUs `cuda`.
    if not (torch.version.cuda or torch.version.hip):
        return "it was built without CUDA"
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def auto_precision(device: str) -> str:
    """Choose the precision for `trainer.precision=auto`.

    Mixed precision is faster on tensor cores, and on CPUs that have bfloat16 instructions.
    """
    if device != "cuda":
        # Older versions of torch have no `get_capabilities`.
        abilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
        native = device == "cpu" and (abilities.get("avx512_bf16") or abilities.get("amx_bf16"))
        return "bf16-mixed" if native else "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast and TF32 inside a `with` block.

    By default, cuDNN rounds the inputs of convolutions to TF32, even without autocast.

    Args:
        device: The device on which the block computes.

    Example:
        >>> with full_precision(images.device):
        ...     logits = network(images)
    """
    with without_tf32() if device.type == "cuda" else nullcontext():  # noqa: SIM117
        with torch.autocast(device.type, enabled=False):
            yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Disable TF32 in cuDNN inside a `with` block.

    torch has an old flag, `allow_tf32`, and new flags, `fp32_precision`. Reading the old flag
    raises an error if it disagrees with the new flags, so both kinds are set.
    """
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
    """Raise a `UserError` for `16-true` or `bf16-true`, whose three digits would spoil `what`."""
    if precision.endswith("16-true"):
        raise UserError(
            f"trainer.precision={precision} keeps too few digits for {what}. "
            f"Pass trainer.precision={precision.replace('true', 'mixed')}."
        )


def from_every_rank(value: Any) -> list[Any]:
    """Gather a value from every rank. Every rank must call this function.

    Args:
        value: Any picklable value. Tensors in the value must be on the CPU.

    Returns:
        The values in rank order. Without distributed training, the list contains only `value`.

    Example:
        >>> total = sum(from_every_rank(len(predictions)))
    """
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_state(state: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """Gather the state of a torchmetrics `Metric` from every rank.

    The default function of torchmetrics hangs or mixes dtypes if a rank has had no batch.
    """
    shares = from_every_rank(state.cpu())
    return [share.to(state.device) for share in shares if share.numel()] or [state]
