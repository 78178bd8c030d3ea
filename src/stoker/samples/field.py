"""`Field`: one part of every sample, which knows how to store a value and how to make a batch."""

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

SPOT_CHECKS = 4  # So many cached values are read again whenever the cache is opened.
# A tensor or a list goes into the batch under the field's name. A dict's entries keep their own.
Batched = torch.Tensor | list[Any] | dict[str, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    """What the data says of the cost of its batches."""

    suits_threads: bool
    batch_bytes: int
    is_cheap: bool = False  # Making a batch costs less than handing it between threads.
    defined_in_notebook: bool = False  # It runs code that only a forked process would have.
    small_batches: bool = False  # So short that a second thread would only queue for the GIL.
    holds_gil: bool = False  # Threads work, but hold up each other and the training thread.
    makes_floats: bool = False  # Its workers make batches of bytes four times as large.
    is_resident: bool = False  # The device makes the batches.
    # Why no workers should be chosen, although the user may still ask for some.
    why_no_workers: str | None = None


class Field:
    """To add a kind of value, write `read` and `batch`. The rest has defaults.

    `sources` has an entry for each sample, such as the path of its file.
    """

    training = False  # Whether its batches are for training, and so may be augmented.
    suits_threads = True  # False if `batch` draws from a global generator, or is mostly Python.
    draws = True  # False if `batch` makes no use of its generator, which then is not seeded.
    follows_image = False  # True if it lies on the sample's image, whose field makes its batch.
    stands_alone = False  # True if its samples are not its sources, so that no other field fits.
    is_stored = False  # Whether its values are ready to be served.
    needs_entry = False  # True if its values are held in memory when there is no cache.
    # With a version, the cache is kept between runs until the version or a source's file changes.
    # Without one, the cache lasts for one run, as a change to `read` could not be detected.
    version: object = None
    entry: Entry | None = None  # The cached value of each source.
    rows: np.ndarray | None = None  # Which of the sources its samples are, if not all in order.
    _digests: np.ndarray | None = None  # Of each source's value.

    def __init__(self, sources: Sequence[Any] | np.ndarray) -> None:
        self.sources = sources

    def read(self, source: Any) -> np.ndarray:
        """One sample's value, which the cache then stores. Several threads may call this.

        Values may differ in shape, but not in dtype or in their number of axes.
        """
        raise NotImplementedError

    def batch(self, values: "StoredValues", rng: np.random.Generator) -> Batched:
        """Make a batch of these values, which must not be changed in place.

        Every field of a batch gets a generator in the same state. So fields that draw alike, as
        an image and its mask would, stay aligned.
        """
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.sources if self.rows is None else self.rows)

    def only(self, rows: np.ndarray) -> Self:
        """The same field for these of its samples. The stored values are shared."""
        part = copy.copy(self)
        part.rows = self.source_rows(rows)
        return part

    def for_training(self, training: bool) -> Self:
        """The same field, with `training` set."""
        changed = copy.copy(self)
        changed.training = training
        return changed

    def source_rows(self, rows: Any) -> Any:
        """Where among the sources these samples are."""
        return rows if self.rows is None else self.rows[rows]

    def of_samples(self, of_sources: np.ndarray) -> np.ndarray:
        """From an array with an entry for each source to one with an entry for each sample."""
        return of_sources if self.rows is None else of_sources[self.rows]

    def stored(self, source_row: int) -> np.ndarray:
        """A source's value, from the cache if that holds it."""
        return self.entry[source_row] if self.entry else self.read(self.sources[source_row])

    def name(self, source_row: int) -> str | None:
        """What to call a sample in a message, if this field can tell."""
        source = self.sources[source_row]
        return os.fspath(source) if isinstance(source, str | os.PathLike) else None

    def original(self, source_row: int) -> Any:
        """A sample's value as a user would give it to a trained model."""
        return self.sources[source_row]

    def digests(self) -> np.ndarray | None:
        """A digest of each sample's value, or None for a field that does not tell samples apart."""
        return None if self._digests is None else self.of_samples(self._digests)

    def target_digests(self) -> np.ndarray | None:
        """The same for what is to be learnt of each sample, which counts for the whole dataset."""
        return None

    def documents(self) -> tuple[np.ndarray, np.ndarray] | None:
        """If samples are cut from documents, return each document's hash and its first sample."""
        return None

    def bind_to_image(self, image: "ImageField", cache: Cache) -> Self:
        """For a field that `follows_image`: the same field, checked against these images."""
        return self

    def lengths(self) -> np.ndarray | None:
        """The length of each sample, if batching those of similar lengths saves padding."""
        return None

    def workload(self, batch_size: int, host: Host) -> Workload:
        """What its batches cost, from which `loader=auto` chooses the workers."""
        return Workload(self.suits_threads, batch_size * self.stored(self.source_rows(0)).nbytes)

    def from_inputs(self, items: Any) -> "Field":
        """A field of these settings, for values that a trained model is given in Python."""
        raise UserError(f"{type(self).__name__} cannot take samples that are given in Python.")

    def cached(self) -> Entry | None:
        """What it has in the cache."""
        return self.entry

    def for_checkpoint(self) -> dict[str, Any]:
        """Plain values that say how it was read, once it is stored."""
        return {}

    def read_like(self, known: Mapping[str, Any]) -> Self:
        """The same field, to be read as one was that gave these values `for_checkpoint`."""
        return self

    def model_facts(self) -> dict[str, Any]:
        """What a network or a module is given, if it has a parameter of that name."""
        return {}

    def with_augment(self, augment: Any) -> Self:
        """The same field with another `Augment`, if it is one that takes any."""
        return self

    def without_mixing(self) -> Self:
        """The same field, with no step that changes the labels."""
        return self

    def prepare(self, batch: Any, name: str, step: "DeviceStep") -> Any:
        """Do the work that is left to the model's device, without changing the given batch."""
        return batch

    def faults(self, is_thorough: bool) -> dict[int, str]:
        """Return the cause for each source that cannot be read, once the field is stored.

        Unless `is_thorough` is set, sources that the cache does not hold are not tried.
        """
        return {}

    def account(self, splits: Sequence[Self]) -> list[str] | None:
        """Say what reading changes in this field of these splits, and return any warnings."""
        return None

    def show(self, batch: Any, name: str) -> Sequence[np.ndarray | str] | None:
        """Return a picture or a text for each sample of a prepared batch, if the field has any."""
        return None

    def for_export(self, inputs: Mapping[str, torch.Tensor]) -> tuple[str, dict[str, Any]]:
        """Return the name of the exported script that makes these `inputs`, and its settings."""
        raise UserError(f"Cannot export a model whose input is a {type(self).__name__} field.")

    def store(self, cache: Cache) -> None:
        """Open this field's cache entry, and first read every source into it if need be."""
        count, kind = len(self.sources), type(self).__name__
        checked = range(0, count, count // SPOT_CHECKS + 1)
        fresh = {row: self._read_checked(row) for row in checked}

        def values() -> Iterator[np.ndarray]:
            threads = node_cores() if self.suits_threads else 1
            read = in_parallel(self._read_checked, count, threads=threads, chunk=16, label=kind)
            for row, value in enumerate(read):
                if (value.dtype, value.ndim) != (fresh[0].dtype, fresh[0].ndim):
                    raise UserError(
                        f"{kind}.read gives {value.dtype} {value.shape} for {self._named(row)}, "
                        f"and {fresh[0].dtype} {fresh[0].shape} for {self._named(0)}. Give every "
                        "value the same dtype and number of axes."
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
            tell("cache", f"{kind} is cached for this run only. To keep that, give it a `version`.")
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
                f"{kind}.read gives another value each time for one source, so its values cannot "
                "be cached. Move its random steps into `batch`."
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
                f"{kind}.read gives {value!r:.60} for {self._named(source_row)}. Return an array "
                "of numbers, with one axis or more."
            )
        return value

    def _named(self, source_row: int) -> str:
        return self.name(source_row) or f"sample {source_row}"


class StoredValues(Sequence[np.ndarray]):
    """The values of one batch. Each is looked up when it is asked for, and is not copied.

    A field that has a quicker way to many values at once can go by `rows`, which are source rows.
    `seed` is that of the batch's generator. If `may_prepare` is set, the field may already do the
    work of its `prepare`.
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
    """A batch of a field for each of an image's views."""


@runtime_checkable
class ImageField(Protocol):
    """A field of images, which others can follow."""

    area: int
    views: int

    def frames(self, cache: Cache) -> np.ndarray: ...

    def source_rows(self, rows: Any) -> Any: ...

    def name(self, source_row: int) -> str | None: ...

    def batch_with(self, values: StoredValues, followers: Sequence[Any]) -> Sequence[Batched]: ...


class FixedField(Field):
    """A field whose values are at hand, have one shape, and are served as they are."""

    draws, is_stored = False, True


class DeviceStep(NamedTuple):
    """What is known of a batch that has come to its device."""

    train: bool
    is_prepared: bool  # Whether the loader may already have done the device's work.
    seed: Callable[[], int | None]  # Call it only if there is something to draw.
    num_classes: int  # 0 unless the labels are classes.
