"""Samples: named fields of one length, and how they are split."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from stoker.cache.cache import Cache
from stoker.core.console import log
from stoker.core.errors import UserError, some_of
from stoker.core.hashing import digest_of, row_digests
from stoker.core.host import Host
from stoker.core.spawning import is_defined_in_notebook
from stoker.samples.fetcher import Fetcher, SampleFetcher
from stoker.samples.field import DeviceStep, Field, ImageField, Views, Workload
from stoker.samples.hold_out import HoldOut, SplitHistory, Splitter, is_among
from stoker.samples.info import SampleInfo, group_hashes
from stoker.samples.label_fields import Labels
from stoker.samples.labels import NO_LABEL, label_of_value

_MIXER = np.uint64(0x9E3779B97F4A7C15)  # Odd, so that multiplying by it loses nothing.


class Samples(Dataset):
    """A map-style Dataset of named fields. The one that is named `label` is what a model learns.

    Each field's values are read into the cache now, unless they are there already.
    """

    def __init__(
        self,
        origin: SampleInfo | None = None,
        /,
        *,
        cache_dir: str | os.PathLike[str] | Cache | None = None,
        **fields: Field,
    ) -> None:
        self.cache_dir = cache_dir
        self.fields = fields = self._stored(fields)
        self.origin = origin or SampleInfo(where="the samples", digests=digests_of(fields))
        self.rows: np.ndarray | None = None  # In the samples that these were taken from.

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def __getitem__(self, row: int) -> dict[str, Any]:
        """One sample, with no augmentation."""
        rows = np.array([range(len(self))[row]])
        batch = self.for_training(False).fetcher()(rows, 0)
        batch = self.prepare(batch, train=False)
        batch["index"] = torch.from_numpy(self.index_of(rows))
        return {
            name: [view[0] for view in each] if isinstance(each, Views) else each[0]
            for name, each in batch.items()
        }

    def __getitems__(self, rows: list[int]) -> "Rows":
        """torch's DataLoader hands these to its `collate_fn`."""
        return Rows(self, rows)

    # Taking some of them.

    def split(
        self,
        val_share: float = 0.1,
        seed: int = 0,
        groups: Iterable[Any] | None = None,
        folds: int | None = None,
        fold: int = 0,
    ) -> tuple[Self, Self]:
        """Those to train on, and those to validate on: `val_share` of each class, or one `fold`.

        Identical samples stay on one side, and so do those that have the same entry in `groups`.
        """
        if not 0 <= val_share < 1:
            raise UserError(f"val_share={val_share} is no share. Give one from 0 to below 1.")
        grouped = self if groups is None else self._with_groups(groups)
        splitter = Splitter(val_share, folds, fold, seed)
        is_grouped = grouped.origin.groups is not None
        train, val, repeats = grouped.divided(HoldOut(splitter, SplitHistory(), is_grouped))
        if len(repeats):
            log.warning(
                f"{len(repeats):,} samples are left out of validation, as another group has the "
                f"same in training, such as {self.name(repeats[0])[-100:]!r}."
            )
        return train, val

    def divided(self, hold_out: HoldOut) -> tuple[Self, Self, np.ndarray]:
        """Those that train, those that validate, and the rows that do neither.

        A sample does neither if its group is held out, and another group has a copy of it.
        """
        ids, groups, folds = map(
            self.entries_in, (self.origin.ids, self.origin.groups, self.origin.folds)
        )
        strata = np.zeros(len(self), int)
        if self.labels is not None:
            strata = self.labels.strata()
        is_held = hold_out.held(strata, ids, groups, folds)
        is_repeat = is_held & (is_among(ids, ids[~is_held]) if hold_out.is_grouped else False)
        return self.only(~is_held), self.only(is_held & ~is_repeat), np.flatnonzero(is_repeat)

    def without(self, ids: np.ndarray) -> tuple[Self, list[str]]:
        """The samples that have none of these ids, and the names of the others."""
        is_listed = is_among(self.entries_in(self.origin.ids), ids)
        return self.only(~is_listed), [*map(self.name, np.flatnonzero(is_listed).tolist())]

    def only(self, rows: Any) -> Self:
        """These samples. Their `index` stays what it is here."""
        rows = np.arange(len(self))[rows]
        part = self.with_fields(lambda field: field.only(rows))
        part.rows = self.index_of(rows)
        return part

    # Changing their fields.

    def with_augment(self, augment: Any) -> Self:
        """The same samples, whose images have this `Augment`, or the one of this name."""
        return self.with_fields(lambda field: field.with_augment(augment))

    def for_training(self, training: bool) -> Self:
        """The same samples, with `training` set in every field."""
        return self.with_fields(lambda field: field.for_training(training))

    def with_field(self, name: str, field: Field) -> Self:
        """Add or replace a field, which has a value for each sample before any split."""
        if self.rows is not None and field.follows_image:
            raise UserError(f"`{name}` is checked against every image, so add it before a split.")
        others = self.fields if self.rows is None else {}
        field = self._stored(others | {name: field})[name]
        changed = copy.copy(self)
        changed.fields = self.fields | {name: field if self.rows is None else field.only(self.rows)}
        return changed

    def with_fields(self, change: Callable[[Field], Field]) -> Self:
        changed = copy.copy(self)
        changed.fields = {name: change(field) for name, field in self.fields.items()}
        return changed

    # Telling them apart.

    def index_of(self, rows: Any) -> Any:
        """The rows that these samples have in the `Samples` that was split."""
        return rows if self.rows is None else self.rows[rows]

    def entries_in(self, column: np.ndarray | None) -> Any:
        """From an array with an entry for each sample before any split, those of these samples."""
        return column if column is None or self.rows is None else column[self.rows]

    def ids(self) -> np.ndarray | None:
        """What a checkpoint knows each sample by, or None if it cannot list them."""
        return self.entries_in(self.origin.ids)

    def comparable(self) -> "Samples | None":
        """As many of them as can be checked for copies in other splits."""
        return self

    def digest(self) -> str:
        """That of all the samples in their order, with their labels."""
        labels = (field for field in self.fields.values() if isinstance(field, Labels))
        contents = (part for field in labels for part in field.hashed_parts())
        targets = (own for f in self.fields.values() if (own := f.target_digests()) is not None)
        return digest_of(self.entries_in(self.origin.digests), *contents, *targets)

    def name(self, row: int) -> str:
        """A sample's path or its text, if it has one."""
        names = (field.name(field.source_rows(int(row))) for field in self.fields.values())
        return self.origin.as_given(next(filter(None, names), f"sample {self.index_of(int(row))}"))

    def original(self, row: int) -> Any:
        """The first field of a sample, as a user would give it to a trained model."""
        return self.inputs.original(self.inputs.source_rows(row))

    @property
    def inputs(self) -> Field:
        """The first field."""
        return next(iter(self.fields.values()))

    # Their labels.

    @property
    def labels(self) -> Labels | None:
        """The field that a model learns."""
        field = self.fields.get("label")
        return field if isinstance(field, Labels) else None

    @property
    def kind(self) -> str | None:
        """`classes`, `tags` or `values`, if that is known."""
        return None if self.labels is None else self.labels.kind

    @property
    def classes(self) -> list[str]:
        """The names of the classes, or of the tags."""
        return [] if self.labels is None else self.labels.classes

    @property
    def targets(self) -> np.ndarray:
        """Each sample's class. For tags and values, it is a row of the labels' table."""
        return np.full(len(self), NO_LABEL) if self.labels is None else self.labels.numbers

    def label_counts(self) -> np.ndarray:
        """How many samples have each of the numbers in `targets`. It is empty with no labels."""
        if self.labels is None or (self.targets == NO_LABEL).any():
            return np.empty(0, int)
        table = self.labels.table
        return np.bincount(self.targets, minlength=len(self.classes if table is None else table))

    # Loading them.

    def fetcher(self) -> Fetcher:
        """What makes a batch of some of their rows."""
        return SampleFetcher(self.fields)

    def prepare(
        self,
        batch: Any,
        train: bool,
        is_prepared: bool = False,
        seed: Callable[[], int | None] | None = None,
    ) -> Any:
        """Let each field finish a batch on its device.

        `is_prepared` says that the loader has normalised the batch, even if the batch does not
        say so. `seed` returns the batch's seed, for a batch that may have lost it.
        """
        is_prepared |= getattr(batch, "is_prepared", False)
        num_classes = len(self.classes) if self.kind == "classes" else 0
        own_seed = getattr(batch, "seed", None)
        step = DeviceStep(train, is_prepared, seed or (lambda: own_seed), num_classes)
        for name, field in self.fields.items():
            batch = field.prepare(batch, name, step)
        return batch

    def show(self, batch: Any) -> list[np.ndarray | str] | None:
        """Return a picture or a text for each sample of a prepared batch, if a field has any."""
        shown = (field.show(batch, name) for name, field in self.fields.items())
        return next(([*each] for each in shown if each is not None), None)

    def lengths(self) -> np.ndarray | None:
        """Those by which the samples are best batched, if a field has any."""
        found = (field.lengths() for field in self.fields.values())
        return next((lengths for lengths in found if lengths is not None), None)

    def workload(self, batch_size: int, host: Host) -> Workload:
        """What their batches cost, which is mostly what the largest field's do."""
        costs = [field.workload(batch_size, host) for field in self.fields.values()]
        own = (c for c, f in zip(costs, self.fields.values(), strict=True) if not f.follows_image)
        return replace(
            max(own, key=lambda cost: cost.batch_bytes),
            suits_threads=all(cost.suits_threads for cost in costs),
            batch_bytes=sum(cost.batch_bytes for cost in costs),
            defined_in_notebook=any(map(is_defined_in_notebook, self.fields.values())),
        )

    def faults(self, is_thorough: bool) -> dict[int, tuple[str, str]]:
        """Return the name and the cause for the index of each sample that cannot be read."""
        found: dict[int, tuple[str, str]] = {}
        for field in self.fields.values():
            if causes := field.faults(is_thorough):
                sources = field.source_rows(np.arange(len(field)))
                for row in np.flatnonzero(np.isin(sources, [*causes])).tolist():
                    name = field.name(sources[row]) or self.name(row)
                    found.setdefault(row, (name, causes[sources[row]]))
        return dict(sorted(found.items()))

    def _stored(self, fields: dict[str, Field]) -> dict[str, Field]:
        """Store any fields that no reader has stored, and refuse values that cannot be read."""
        _check_fields(fields)
        if not (names := [name for name, f in fields.items() if not f.is_stored and len(f)]):
            return fields
        chosen = self.cache_dir
        fields = stored_fields(
            fields, chosen if isinstance(chosen, Cache) else Cache("auto", chosen)
        )
        for name in names:
            field = fields[name]
            for warning in field.account([field]) or ():
                log.warning(warning)
            if causes := field.faults(any(f.follows_image for f in fields.values())):
                faults = (
                    f"{field.name(row) or f'sample {row}'} ({cause})"
                    for row, cause in causes.items()
                )
                raise UserError(
                    f"{len(causes):,} of the {len(field):,} values of `{name}` cannot be read: "
                    f"{some_of(faults)}. Replace them, or leave those samples out."
                )
        return fields

    def _with_groups(self, groups: Iterable[Any]) -> Self:
        names = [label_of_value(group) for group in np.asarray(list(groups)).tolist()]
        if len(names) != len(self):
            raise UserError(f"There are {len(self):,} samples, and `groups` has {len(names):,}.")
        digests, grouped = self.origin.digests, copy.copy(self)
        hashes = digests.copy()
        hashes[self.index_of(np.arange(len(self)))] = group_hashes(names, self.entries_in(digests))
        grouped.origin = replace(self.origin, groups=hashes, group_column="group")
        return grouped


class Rows(Sequence[Any]):
    """Some samples, which are made only if they are asked for one by one."""

    def __init__(self, samples: Samples, rows: list[int]) -> None:
        self.samples, self.rows = samples, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: Any) -> Any:
        return self._made[place]

    @cached_property
    def _made(self) -> list[Any]:
        return [self.samples[row] for row in self.rows]


def stored_fields(fields: Mapping[str, Field], cache: Cache) -> dict[str, Field]:
    """Read the fields into the cache. Masks and boxes come last, as they need the images' sizes."""
    _check_fields(fields)
    stored = dict(fields)
    for name, field in sorted(fields.items(), key=lambda item: item[1].follows_image):
        if not field.is_stored and len(field):
            if field.follows_image:
                image = next(each for each in fields.values() if isinstance(each, ImageField))
                stored[name] = field = field.bind_to_image(image, cache)
            field.store(cache)
            field.is_stored = True
    return stored


def digests_of(fields: Mapping[str, Field]) -> np.ndarray:
    """One for each sample's inputs.

    Classes, tags and values count only where there is nothing else, so two samples of one image
    are the same whatever numbers stand beside them. With no inputs at all, the index has to do.
    """
    rows = np.arange(len(next(iter(fields.values()))))
    each = [found for field in fields.values() if (found := field.digests()) is not None]
    if not each and len(rows):
        inputs = (f for name, f in fields.items() if name != "label" and isinstance(f, Labels))
        each = [row_digests(field.values_of(field.numbers)) for field in inputs]
    return reduce(lambda mixed, more: mixed * _MIXER + more, each or [rows.astype(np.uint64)])


def _check_fields(fields: Mapping[str, Field]) -> None:
    if not fields or "index" in fields:
        raise UserError("Samples needs a field, under any name but `index`, which a batch has.")
    for name, field in fields.items():
        if not isinstance(field, Field):
            raise UserError(
                f"`{name}` is a {type(field).__name__}, and no field. Wrap it in one of "
                f"stoker.fields, as in {name}=fields.Classes(names)."
            )
        if field.follows_image and not any(
            isinstance(each, ImageField) for each in fields.values()
        ):
            raise UserError(f"`{name}` lies on an image, and there is none. Add an Image field.")
        if field.stands_alone and len(fields) > 1:
            raise UserError(
                f"`{name}` joins or divides its texts, so no other field has a value for each "
                "sample. Leave the others out, or leave out `pack` or `divide`."
            )
    if len({len(field) for field in fields.values()}) > 1:
        counts = ", ".join(f"`{name}` has {len(field):,}" for name, field in fields.items())
        raise UserError(
            f"The fields differ in length: {counts}. Give each a value for each sample."
        )
