"""How fields make a batch, on the CPU or on a device, and how a batch is moved and pinned."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import torch

from stoker.core.errors import UserError
from stoker.core.hashing import digest_of
from stoker.core.patches import with_attributes
from stoker.samples.field import Field, FixedField, ImageField, StoredValues, Views

_CHUNK = 256

# Passed to fields that use no random numbers. Seeding a generator takes as long as making a whole
# batch of texts.
_UNUSED_RNG = np.random.default_rng(0)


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


class Fetcher(Protocol):
    """A callable that makes a batch from sample indices and a seed."""

    @property
    def suits_threads(self) -> bool:
        """False if the fetcher uses global random generators or is mostly Python code."""

    def __call__(self, rows: np.ndarray, seed: int) -> Any: ...


class HeldCrops(Protocol):
    """An image field that is kept on the device, where four integers describe each crop."""

    nbytes: int

    def upload(self, device: torch.device) -> None: ...

    def draw(self, rows: np.ndarray, seed: int) -> np.ndarray: ...

    def batch(self, rows: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor: ...


@runtime_checkable
class HoldsCrops(Protocol):
    """A field that can be kept on the device, unless `why_not_held` returns a reason."""

    def why_not_held(self) -> str | None: ...

    def held(self) -> HeldCrops: ...


@dataclass
class HeldRows:
    """A split that is kept on the device, for `data.cache=device`.

    A batch takes its samples from `tensors` unchanged, and its images from `crops`.
    """

    tensors: dict[str, torch.Tensor]
    crops: dict[str, HeldCrops]

    def draw(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """Return a table of integers for one step: each sample's index, and then its crops."""
        return np.column_stack([rows, *(crops.draw(rows, seed) for crops in self.crops.values())])

    def batch(self, drawn: torch.Tensor) -> Batch:
        """Make a batch on the device from the table of `draw`, without synchronising the device."""
        rows, batch = drawn[:, 0], Batch()
        for number, (name, crops) in enumerate(self.crops.items()):
            batch[name] = crops.batch(rows, drawn[:, 1 + 4 * number : 5 + 4 * number])
        batch.update({name: tensor[rows] for name, tensor in self.tensors.items()})
        return batch


@runtime_checkable
class Holdable(Protocol):
    """A fetcher whose data can be kept on the device, for `data.cache=device`.

    If the data cannot be kept there, `why_not_held` returns the cause and the fix.
    """

    def why_not_held(self) -> str | None: ...

    def held_bytes(self) -> int: ...

    def hold(self, device: torch.device) -> HeldRows: ...


def uploaded(
    fetch: Callable[[np.ndarray], Mapping[str, torch.Tensor]], count: int, device: torch.device
) -> dict[str, torch.Tensor]:
    """Copy a whole split to the device in chunks, so that it never has to fit in host memory."""
    tensors: dict[str, torch.Tensor] = {}
    for start in range(0, count, _CHUNK):
        for name, part in fetch(np.arange(start, min(start + _CHUNK, count))).items():
            if name not in tensors:
                tensors[name] = torch.empty(count, *part.shape[1:], dtype=part.dtype, device=device)
            tensors[name][start : start + len(part)] = part
    return tensors


@dataclass(frozen=True)
class SampleFetcher:
    """Makes a batch of `Samples`: a dict with each field's batch, and the indices as `index`."""

    fields: Mapping[str, Field]

    @cached_property
    def suits_threads(self) -> bool:
        return all(field.suits_threads for field in self.fields.values())

    @cached_property
    def _followers(self) -> dict[str, list[str]]:
        """Map the name of the first image field to the names of the mask and box fields."""
        names = [name for name, field in self.fields.items() if field.follows_image]
        images = [
            name for name, field in self.fields.items() if names and isinstance(field, ImageField)
        ]
        return dict.fromkeys(images[:1], names)

    def __call__(self, rows: np.ndarray, seed: int, prepare: bool = False) -> Batch:
        batch: Any = Batch()
        batch.is_prepared = prepare
        for name, field in self.fields.items():
            if field.follows_image and self._followers:
                continue
            rng = np.random.default_rng(seed) if field.draws else _UNUSED_RNG
            values = StoredValues(field, field.source_rows(rows), seed, prepare)
            if names := self._followers.get(name):
                others = [self.fields[other] for other in names]
                followers = [StoredValues(f, f.source_rows(rows), seed) for f in others]
                together = cast(ImageField, field).batch_with(values, followers)
                batch.update(zip([name, *names], together, strict=True))
                continue
            made = field.batch(values, rng)
            if name in batch:
                raise _unusable(name, field, {name: made})
            if isinstance(made, torch.Tensor | Views):
                batch[name] = made
            elif isinstance(made, dict) and batch.keys().isdisjoint(made):
                batch.update(made)
            else:
                raise _unusable(name, field, made)
        batch["index"], batch.seed = torch.from_numpy(rows.astype(np.int64)), seed
        return batch

    def why_not_held(self) -> str | None:
        for field in self.fields.values():
            if isinstance(field, HoldsCrops):
                if cause := field.why_not_held():
                    return cause
            elif not isinstance(field, FixedField):
                return "only images and arrays can be held there."
        return None

    def held_bytes(self) -> int:
        fixed, crops = self._held_parts()
        count = len(next(iter(self.fields.values())))
        return count * tensor_bytes(fixed(np.arange(1), 0)) + sum(c.nbytes for c in crops.values())

    def hold(self, device: torch.device) -> HeldRows:
        fixed, crops = self._held_parts()
        count = len(next(iter(self.fields.values())))
        for held in crops.values():
            held.upload(device)
        return HeldRows(uploaded(lambda rows: fixed(rows, 0), count, device), crops)

    def _held_parts(self) -> tuple["SampleFetcher", dict[str, HeldCrops]]:
        crops = {name: f.held() for name, f in self.fields.items() if isinstance(f, HoldsCrops)}
        return SampleFetcher({n: f for n, f in self.fields.items() if n not in crops}), crops


def _unusable(name: str, field: Field, made: object) -> UserError:
    if isinstance(made, dict):
        return UserError(
            f"The field `{name}` adds {', '.join(made)} to the batch, but another field adds the "
            "same key. Rename one of them. For two texts per sample, pass `pairs` to a single "
            "Text field."
        )
    return UserError(
        f"{type(field).__name__}.batch returns a {type(made).__name__}. Return a tensor or a dict "
        "of tensors. torch.from_numpy converts an array."
    )
