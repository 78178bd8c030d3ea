"""`Field`, the base class that stores one part of every sample and makes batches of that part."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, overload, runtime_checkable

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from stoker.cache.cache import Cache, Key
from stoker.cache.entries import Entry
from stoker.cache.stamps import stamp_of_sources
from stoker.core.console import tell
from stoker.core.errors import UserError
from stoker.core.hashing import digest_of
from stoker.core.host import Host, node_cores
from stoker.core.parallel import in_parallel

# The number of cached values that are compared with a fresh read when the cache is opened.
SPOT_CHECKS = 4
# A tensor or a list goes into the batch under the field's name. A dict's entries are added to the
# batch under their own keys.
Batched = torch.Tensor | list[Any] | dict[str, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    """The cost of making a dataset's batches, from which `loader=auto` chooses the workers."""

    suits_threads: bool
    batch_bytes: int
    # Making a batch takes less time than passing it between threads.
    is_cheap: bool = False
    # The data runs code from a notebook cell, which only a forked process can see.
    defined_in_notebook: bool = False
    # Batches are so quick to make that a second thread would only wait for the GIL.
    small_batches: bool = False
    # Threads give correct results, but block each other and the training thread on the GIL.
    holds_gil: bool = False
    # The workers convert `uint8` batches to `float32`, which is four times as large.
    makes_floats: bool = False
    # The data is kept on the device, which also makes the batches.
    is_resident: bool = False
    # If set, the reason why `auto` chooses no workers. The user may still ask for workers.
    why_no_workers: str | None = None


class Field:
    """The base class of a named part of every sample, such as its image, text or label.

    To add a kind of data, subclass `Field` and write `read` and `batch`. `read` runs once for each
    sample, and its result is cached. `batch` runs in every epoch, so random augmentation goes
    there. All other methods have defaults.

    Args:
        sources: One entry for each sample, such as the path of the sample's file.

    Attributes:
        training: True if the batches are for training, and so may be augmented.
        suits_threads: Set this to False if `batch` uses a global random generator or is mostly
            Python code. The loader then uses worker processes.
        version: Set this to keep the cache between runs, and change it whenever `read` changes. The
            cache is also rebuilt when a source file changes. With None, the cache lasts for one
            run, because a change to `read` cannot be detected.

    Example:
        >>> class Signal(Field):
        ...     version = 1
        ...
        ...     def read(self, source):
        ...         return np.load(source)
        ...
        ...     def batch(self, values, rng):
        ...         return torch.from_numpy(np.stack([value[:1000] for value in values]))
        >>> samples = stoker.Samples(signal=Signal(paths))
    """

    training = False
    suits_threads = True
    version: object = None
    # False if `batch` does not use its `rng`, which saves the time of seeding a generator.
    draws = True
    # True for masks and boxes. The image field makes their batches, so that they stay aligned.
    follows_image = False
    # True if samples and sources do not correspond one to one, so no other field can be added.
    stands_alone = False
    # True once the values are ready to be made into batches.
    is_stored = False
    # True if the values must be kept in memory when there is no disk cache.
    needs_entry = False
    # If True, batches of similar length are formed over the whole epoch, for the least padding.
    sorts_whole_epoch = False
    # The cache entry, which contains the value of each source.
    entry: Entry | None = None
    # Indices into `sources` for a subset. None means all the sources, in order.
    rows: np.ndarray | None = None
    # The content hash of each source's value.
    _digests: np.ndarray | None = None

    def __init__(self, sources: Sequence[Any] | np.ndarray) -> None:
        self.sources = sources

    def read(self, source: Any) -> np.ndarray:
        """Read one sample's value, which is then cached. Several threads may call this at once.

        Args:
            source: One entry of `sources`.

        Returns:
            An array of numbers. Values may differ in shape, but not in dtype or in their number of
            dimensions.
        """
        raise NotImplementedError

    def batch(self, values: "StoredValues", rng: np.random.Generator) -> Batched:
        """Make a batch from the stored values of some samples.

        Args:
            values: The arrays that `read` returned. Do not change them in place.
            rng: The generator for random augmentation. Every field of a batch gets a generator in
                the same state, so two fields that make the same random calls stay aligned.

        Returns:
            A tensor, which the batch has under the field's name, or a dict of tensors, which are
            added to the batch under their own keys.
        """
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.sources if self.rows is None else self.rows)

    def only(self, rows: np.ndarray) -> Self:
        """Return a copy of the field for a subset of its samples. The stored values are shared."""
        part = copy.copy(self)
        part.rows = self.source_rows(rows)
        return part

    def for_training(self, training: bool) -> Self:
        """Return a copy of the field with `training` set."""
        changed = copy.copy(self)
        changed.training = training
        return changed

    def source_rows(self, rows: Any) -> Any:
        """Convert indices of this field's samples to indices into `sources`."""
        return rows if self.rows is None else self.rows[rows]

    def of_samples(self, of_sources: np.ndarray) -> np.ndarray:
        """Select this field's samples from an array that has an entry for each source."""
        return of_sources if self.rows is None else of_sources[self.rows]

    def stored(self, source_row: int) -> np.ndarray:
        """Return a source's value from the cache, or read the source if there is no cache."""
        return self.entry[source_row] if self.entry else self.read(self.sources[source_row])

    def name(self, source_row: int) -> str | None:
        """Return a sample's name for messages, such as its path, or None if it has no name."""
        source = self.sources[source_row]
        return os.fspath(source) if isinstance(source, str | os.PathLike) else None

    def original(self, source_row: int) -> Any:
        """Return a sample in the format in which a user would pass it to a trained model."""
        return self.sources[source_row]

    def digests(self) -> np.ndarray | None:
        """Return each sample's content hash, or None if this field does not identify samples."""
        return None if self._digests is None else self.of_samples(self._digests)

    def target_digests(self) -> np.ndarray | None:
        """Return a content hash of each sample's target, for the hash of the whole dataset."""
        return None

    def documents(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return each document's hash and first sample, if samples are cut from documents."""
        return None

    def bind_to_image(self, image: "ImageField", cache: Cache) -> Self:
        """Return a mask or box field after checking it against the images that it belongs to."""
        return self

    def lengths(self) -> np.ndarray | None:
        """Return each sample's length, if batching samples of similar lengths saves padding."""
        return None

    def workload(self, batch_size: int, host: Host) -> Workload:
        """Estimate the cost of this field's batches, so that `loader=auto` can choose workers."""
        return Workload(self.suits_threads, batch_size * self.stored(self.source_rows(0)).nbytes)

    def from_inputs(self, items: Any) -> "Field":
        """Return a field with the same settings, for values that are passed to a trained model."""
        raise UserError(f"{type(self).__name__} cannot take samples that are given in Python.")

    def cached(self) -> Entry | None:
        """Return this field's cache entry, if it has one."""
        return self.entry

    def for_checkpoint(self) -> dict[str, Any]:
        """Return the preprocessing settings of a stored field, as plain values for a checkpoint."""
        return {}

    def read_like(self, known: Mapping[str, Any]) -> Self:
        """Return a copy of the field that uses the settings which `for_checkpoint` returned."""
        return self

    def model_facts(self) -> dict[str, Any]:
        """Return values to pass to a network or a module that has parameters of these names."""
        return {}

    def with_augment(self, augment: Any) -> Self:
        """Return a copy that uses another `Augment`. Fields without images return themselves."""
        return self

    def without_mixing(self) -> Self:
        """Return a copy of the field without the steps that change labels, such as MixUp."""
        return self

    def prepare(self, batch: Any, name: str, step: "DeviceStep") -> Any:
        """Run the steps that belong on the model's device. Do not change `batch` in place."""
        return batch

    def faults(self, is_thorough: bool) -> dict[int, str]:
        """Return the error message for each source that cannot be read. Call `store` first.

        Sources that are not in the cache are tried only if `is_thorough` is True.
        """
        return {}

    def account(self, splits: Sequence[Self]) -> list[str] | None:
        """Report how reading changes this field's values in these splits, and return warnings."""
        return None

    def show(self, batch: Any, name: str) -> Sequence[np.ndarray | str] | None:
        """Return a picture or a text for each sample of a prepared batch, if the field has any."""
        return None

    def for_export(self, inputs: Mapping[str, torch.Tensor]) -> tuple[str, dict[str, Any]]:
        """Return the name of the exported script that makes these `inputs`, and its settings."""
        raise UserError(f"Cannot export a model whose input is a {type(self).__name__} field.")

    def store(self, cache: Cache) -> None:
        """Open this field's cache entry. If there is no valid entry, read every source into one."""
        count, kind = len(self.sources), type(self).__name__
        checked = range(0, count, count // SPOT_CHECKS + 1)
        fresh = {row: self._read_checked(row) for row in checked}

        def values() -> Iterator[np.ndarray]:
            threads = node_cores() if self.suits_threads else 1
            read = in_parallel(self._read_checked, count, threads=threads, chunk=16, label=kind)
            for row, value in enumerate(read):
                if (value.dtype, value.ndim) != (fresh[0].dtype, fresh[0].ndim):
                    raise UserError(
                        f"{kind}.read returns {value.dtype} {value.shape} for {self._named(row)}, "
                        f"but {fresh[0].dtype} {fresh[0].shape} for {self._named(0)}. Return the "
                        "same dtype and number of axes for every sample."
                    )
                yield value

        def still_valid(entry: Entry) -> bool:
            return all(entry[row].tobytes() == value.tobytes() for row, value in fresh.items())

        def digests() -> Iterator[np.ndarray]:
            stored = map(entry.__getitem__, range(count)) if entry else values()
            each = (xxh3_64_intdigest(value.tobytes()) for value in stored)
            yield np.fromiter(each, np.uint64, count)

        place, spot_check = (kind, self.name(0)), digest_of(*fresh.values())
        size = count * sum(value.nbytes for value in fresh.values()) // len(fresh)
        # A subclass of a built-in field may read its values in any way.
        is_built_in = type(self).__module__.startswith("stoker.")
        version = None
        if is_built_in or self.version is not None:
            version = self.version, self.contents(), spot_check
        if not is_built_in and version:
            tell("cache", f"{kind} is cached until its files or its version change.")
        elif not is_built_in:
            advice = "To keep the cache between runs, give the class a `version`."
            tell("cache", f"{kind} is cached for this run only. {advice}")
        key = (
            Key("values", (*place, count), version)
            if version
            else Key("values", (place, count, spot_check), None)
        )
        if self.needs_entry:
            entry: Entry | None = cache.open(key, values, size, still_valid=still_valid)
        else:
            instead = f"Reading {kind} in every epoch"
            entry = cache.open_on_disk(key, values, lambda: size, instead, still_valid=still_valid)
        if entry and not still_valid(entry):
            raise UserError(
                f"{kind}.read returns a different value each time it reads the same source, so "
                "its values cannot be cached. Move its random steps into `batch`."
            )
        self.entry = entry
        self._digests = cache.open_small(key._replace(kind="digests"), digests, 8 * count).values

    def contents(self) -> object:
        """Return a hash of the sources, and of the files that they name."""
        return stamp_of_sources(self.sources)

    def _read_checked(self, source_row: int) -> np.ndarray:
        kind = type(self).__name__
        try:
            value = np.asarray(self.read(self.sources[source_row]))
        except Exception as error:
            error.add_note(f"This happened while {kind} read {self._named(source_row)}")
            raise
        if value.dtype.kind not in "biufc" or not value.ndim:
            raise UserError(
                f"{kind}.read returns {value!r:.60} for {self._named(source_row)}. Return an "
                "array of numbers, with one axis or more."
            )
        return value

    def _named(self, source_row: int) -> str:
        return self.name(source_row) or f"sample {source_row}"


class StoredValues(Sequence[np.ndarray]):
    """The stored values of one batch. Each value is looked up on access, and is not copied.

    Args:
        field: The field that the values belong to.
        rows: The indices into the field's `sources`. A field that can read many values at once may
            use these directly.
        seed: The seed of the batch's generator.
        may_prepare: If True, the field's `batch` may also do the work of its `prepare`.
    """

    def __init__(
        self, field: Field, rows: np.ndarray, seed: int, may_prepare: bool = False
    ) -> None:
        self.field, self.rows, self.seed, self.may_prepare = field, rows, seed, may_prepare

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, place: int) -> np.ndarray: ...

    @overload
    def __getitem__(self, place: slice) -> "StoredValues": ...

    def __getitem__(self, place: int | slice) -> "np.ndarray | StoredValues":
        if isinstance(place, slice):
            return StoredValues(self.field, self.rows[place], self.seed, self.may_prepare)
        return self.field.stored(self.rows[place])


class Views(list[Any]):
    """A list with one batch for each augmented view of the images."""


@runtime_checkable
class ImageField(Protocol):
    """An image field, which masks and boxes can be aligned with."""

    area: int
    views: int

    def frames(self, cache: Cache) -> np.ndarray: ...

    def source_rows(self, rows: Any) -> Any: ...

    def name(self, source_row: int) -> str | None: ...

    def batch_with(self, values: StoredValues, followers: Sequence[Any]) -> Sequence[Batched]: ...


class FixedField(Field):
    """A field whose values are in memory, all have one shape, and are batched unchanged."""

    draws, is_stored = False, True


class DeviceStep(NamedTuple):
    """The information that `Field.prepare` gets about a batch on the device."""

    train: bool
    # True if a worker may already have done the work of `prepare`.
    is_prepared: bool
    # Returns the batch's seed. Call it only if random numbers are needed.
    seed: Callable[[], int | None]
    num_classes: int  # 0 unless the labels are classes.
