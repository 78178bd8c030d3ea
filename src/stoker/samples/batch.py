"""The `Batch` type, and functions that inspect, pin and move batches."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from typing import Any

import torch

from stoker.core.hashing import digest_of
from stoker.core.patches import with_attributes


class Batch(dict[str, torch.Tensor]):
    """A dict of tensors that also carries the seed for augmentation on the device."""

    seed: int | None = None
    # For a streamed batch, the number of texts that were truncated.
    truncated = 0
    # True if the worker was allowed to do the steps that otherwise run on the device.
    is_prepared = False


def map_tensors(batch: Any, change: Callable[[Any], Any], method: str = "") -> Any:
    """Copy nested mappings, lists, tuples and dataclasses, and apply `change` to each tensor.

    An object that has a method named `method`, such as a `PackedSequence`, handles its tensors
    itself. Such an object is passed to `change` whole.
    """
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        values = {key: map_tensors(value, change, method) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return values
        changed = copy.copy(batch)
        for key, value in values.items():
            changed[key] = value
        return changed
    if callable(getattr(batch, method, None)):
        return change(batch)
    if isinstance(batch, list | tuple):
        items = [map_tensors(item, change, method) for item in batch]
        # Named tuples have _make.
        return getattr(batch, "_make", type(batch))(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return with_attributes(
            batch,
            {
                field.name: map_tensors(getattr(batch, field.name), change, method)
                for field in dataclasses.fields(batch)
                if hasattr(batch, field.name)
            },
        )
    return batch


def tensors_in(batch: Any) -> list[torch.Tensor]:
    """Return all the tensors in nested dicts, lists and tuples."""
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(batch, note)
    return found


def same_tensors(left: Any, right: Any) -> bool:
    """Return True if two batches contain equal tensors. NaNs compare as equal."""
    ours, theirs = tensors_in(left), tensors_in(right)
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and ((a == b) | ((a != a) & (b != b))).all()
        for a, b in zip(ours, theirs, strict=True)
    )


def batch_digest(batch: Any) -> str:
    """Return a content hash of a batch's dense tensors."""
    dense = (t for t in tensors_in(batch) if t.layout == torch.strided and not t.is_nested)
    return digest_of(
        *(t.detach().cpu().flatten().contiguous().view(torch.uint8).numpy() for t in dense)
    )


def samples_in(batch: Any) -> int:
    """Return the batch size, which is the length of the first non-scalar tensor, or else 0."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else 0
    parts = batch.values() if isinstance(batch, Mapping) else batch
    is_nest = isinstance(batch, Mapping | list | tuple)
    return next(filter(None, map(samples_in, parts)), 0) if is_nest else 0


def tensor_bytes(batch: Any) -> int:
    """Return the total size of a batch's tensors in bytes."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))


def pin(batch: Any) -> Any:
    """Copy a batch into pinned memory. Tensors that are already on a GPU stay there."""

    # torch's allocator reuses a pinned buffer only after the copies from it have ended.
    def pinned(part: Any) -> Any:
        return part.pin_memory() if getattr(part, "is_cpu", True) else part

    return map_tensors(batch, pinned, "pin_memory")


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch to a device.

    On CUDA, the copy runs on a separate stream, so it overlaps the previous training step.
    """
    # The fields already create a `Batch` on the CPU.
    if device.type == "cpu" and isinstance(batch, Batch):
        return batch
    # MPS does not support float64, which is the default for NumPy and Python floats.
    if device.type == "mps":
        batch = map_tensors(batch, lambda t: t.float() if t.dtype == torch.float64 else t)
    if device.type != "cuda":
        return map_tensors(batch, lambda part: part.to(device), "to")
    compute, copies = torch.cuda.current_stream(device), _copy_stream(device)

    def move(part: Any) -> Any:
        # A GPU tensor may still be being computed, and the tensors inside other objects cannot be
        # tracked. Both are therefore moved on the compute stream.
        if not isinstance(part, torch.Tensor) or not part.is_cpu:
            with torch.cuda.stream(compute):
                return part.to(device)
        moved = part.to(device, non_blocking=True)
        # Without this, the tensor's memory could be reused while the training step reads it.
        moved.record_stream(compute)
        return moved

    with torch.cuda.stream(copies):
        batch = map_tensors(batch, move, "to")
    compute.wait_stream(copies)
    return batch


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def sizes_in(batch: Any, num_classes: int) -> dict[str, Any]:
    """Infer a network's `input_shape` and `num_outputs` from a batch, where possible."""
    inputs, targets = batch, None
    if isinstance(batch, Mapping):
        inputs = batch.get("image", batch.get("input"))
        targets = batch.get("label", batch.get("target"))
    elif isinstance(batch, list | tuple):
        inputs, targets = batch[0], batch[1] if len(batch) > 1 else None
    sizes: dict[str, Any] = {}
    if isinstance(inputs, torch.Tensor):
        sizes["input_shape"] = list(inputs.shape[1:])
    if num_classes:
        sizes["num_outputs"] = num_classes
    elif isinstance(targets, torch.Tensor):
        sizes["num_outputs"] = targets[0].numel()
    return sizes
