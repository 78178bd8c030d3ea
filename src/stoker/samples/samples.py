"""`Samples`, a Dataset of named fields of equal length, and the ways to split it."""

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
from stoker.samples.batch import Fetcher, SampleFetcher
from stoker.samples.field import DeviceStep, Field, ImageField, Views, Workload
from stoker.samples.hold_out import HoldOut, SplitHistory, Splitter, is_among
from stoker.samples.info import SampleInfo, group_hashes
from stoker.samples.label_fields import Labels
from stoker.samples.labels import NO_LABEL, label_of_value

# The multiplier is odd, so that multiplying a hash by it modulo 2**64 loses no information.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Samples(Dataset):
    """A map-style Dataset of named fields. The field named `label` is the training target.

    The constructor reads each field's values into the cache, unless they are already cached.

    Args:
        origin: The samples' content hashes, groups and folds. Readers pass this. By default, the
            hashes are computed from the fields.
        cache_dir: The cache folder. The default is `$STOKER_CACHE`, or the user's cache folder.
        **fields: The fields, from `stoker.fields`. Each has one value for each sample. The name
            `index` is reserved.

    Example:
        >>> samples = stoker.Samples(
        ...     image=fields.Image(files, size=64),
        ...     label=fields.Classes([file.parent.name for file in files]),
        ... )
        >>> train, val = samples.split(val_share=0.2)
        >>> loader = stoker.DataLoader(train, batch_size=32, shuffle=True)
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
        # For a subset, the indices into the original samples. None means all of them.
        self.rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def __getitem__(self, row: int) -> dict[str, Any]:
        """Return one sample as a dict, without augmentation."""
        rows = np.array([range(len(self))[row]])
        batch = self.for_training(False).fetcher()(rows, 0)
        batch = self.prepare(batch, train=False)
        batch["index"] = torch.from_numpy(self.index_of(rows))
        return {
            name: [view[0] for view in each] if isinstance(each, Views) else each[0]
            for name, each in batch.items()
        }

    def __getitems__(self, rows: list[int]) -> "Rows":
        """Return a lazy list of samples, which torch's DataLoader passes to its `collate_fn`."""
        return Rows(self, rows)

    # Subsets.

    def split(
        self,
        val_share: float = 0.1,
        seed: int = 0,
        groups: Iterable[Any] | None = None,
        folds: int | None = None,
        fold: int = 0,
    ) -> tuple[Self, Self]:
        """Split the samples into training and validation sets, stratified by label.

        Identical samples stay in the same set.

        Args:
            val_share: The fraction of each class to hold out for validation.
            seed: The seed of the split.
            groups: A group for each sample, such as a patient id. A group stays in one set.
            folds: The number of cross-validation folds. If given, `val_share` is not used.
            fold: The fold to hold out, counted from 0.

        Returns:
            The training samples and the validation samples.
        """
        if not 0 <= val_share < 1:
            raise UserError(
                f"val_share={val_share} is out of range. Give a fraction from 0 to below 1."
            )
        grouped = self if groups is None else self._with_groups(groups)
        splitter = Splitter(val_share, folds, fold, seed)
        is_grouped = grouped.origin.groups is not None
        train, val, repeats = grouped.divided(HoldOut(splitter, SplitHistory(), is_grouped))
        if len(repeats):
            log.warning(
                f"{len(repeats):,} samples are left out of validation, because a training group "
                f"has copies of them. An example is {self.name(repeats[0])[-100:]!r}."
            )
        return train, val

    def divided(self, hold_out: HoldOut) -> tuple[Self, Self, np.ndarray]:
        """Return the training samples, the validation samples and the indices of the rest.

        A sample is in neither set if its group is held out and a training group has a copy of it.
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
        """Return the samples whose ids are not in `ids`, and the names of the removed samples."""
        is_listed = is_among(self.entries_in(self.origin.ids), ids)
        return self.only(~is_listed), [*map(self.name, np.flatnonzero(is_listed).tolist())]

    def only(self, rows: Any) -> Self:
        """Return the subset that `rows` selects. Each sample keeps its original `index`."""
        rows = np.arange(len(self))[rows]
        part = self.with_fields(lambda field: field.only(rows))
        part.rows = self.index_of(rows)
        return part

    # Changing the fields.

    def with_augment(self, augment: Any) -> Self:
        """Return a copy whose images use this augmentation, which is an `Augment` or a name."""
        return self.with_fields(lambda field: field.with_augment(augment))

    def for_training(self, training: bool) -> Self:
        """Return a copy with `training` set in every field."""
        return self.with_fields(lambda field: field.for_training(training))

    def with_field(self, name: str, field: Field) -> Self:
        """Return a copy with a field added or replaced.

        The field must have a value for each of the original samples, from before any split.
        """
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

    # Identifying samples.

    def index_of(self, rows: Any) -> Any:
        """Map indices into this subset to indices into the original `Samples`."""
        return rows if self.rows is None else self.rows[rows]

    def entries_in(self, column: np.ndarray | None) -> Any:
        """Select this subset's entries from an array that covers all the original samples."""
        return column if column is None or self.rows is None else column[self.rows]

    def ids(self) -> np.ndarray | None:
        """Return the id that a checkpoint stores for each sample, or None if there are no ids."""
        return self.entries_in(self.origin.ids)

    def comparable(self) -> "Samples | None":
        """Return the samples that can be checked for duplicates in other splits."""
        return self

    def digest(self) -> str:
        """Return a content hash of all the samples and their labels, in order."""
        labels = (field for field in self.fields.values() if isinstance(field, Labels))
        contents = (part for field in labels for part in field.hashed_parts())
        hashes = (field.target_digests() for field in self.fields.values())
        targets = (each for each in hashes if each is not None)
        return digest_of(self.entries_in(self.origin.digests), *contents, *targets)

    def name(self, row: int) -> str:
        """Return a sample's path or text for use in messages, or else `sample <index>`."""
        names = (field.name(field.source_rows(int(row))) for field in self.fields.values())
        return self.origin.as_given(next(filter(None, names), f"sample {self.index_of(int(row))}"))

    def original(self, row: int) -> Any:
        """Return a sample's first field, in the form that a user would pass to a trained model."""
        return self.inputs.original(self.inputs.source_rows(row))

    @property
    def inputs(self) -> Field:
        """The first field."""
        return next(iter(self.fields.values()))

    # Labels.

    @property
    def labels(self) -> Labels | None:
        """The `label` field, or None if there is no label field."""
        field = self.fields.get("label")
        return field if isinstance(field, Labels) else None

    @property
    def kind(self) -> str | None:
        """The kind of label: `classes`, `tags` (multi-label), `values` (regression) or None."""
        return None if self.labels is None else self.labels.kind

    @property
    def classes(self) -> list[str]:
        """The names of the classes, or of the tags."""
        return [] if self.labels is None else self.labels.classes

    @property
    def targets(self) -> np.ndarray:
        """The class index of each sample. For tags and values, an index into `labels.table`."""
        return np.full(len(self), NO_LABEL) if self.labels is None else self.labels.numbers

    def label_counts(self) -> np.ndarray:
        """Count the samples for each value of `targets`, or return no counts if unlabelled."""
        if self.labels is None or (self.targets == NO_LABEL).any():
            return np.empty(0, int)
        table = self.labels.table
        return np.bincount(self.targets, minlength=len(self.classes if table is None else table))

    # Loading batches.

    def fetcher(self) -> Fetcher:
        """Return the callable that makes a batch from an array of indices."""
        return SampleFetcher(self.fields)

    def prepare(
        self,
        batch: Any,
        train: bool,
        is_prepared: bool = False,
        seed: Callable[[], int | None] | None = None,
    ) -> Any:
        """Run each field's on-device steps, such as normalisation, and return the batch.

        Set `is_prepared` if the loader has normalised the batch, even if the batch has no such
        flag. `seed` returns the batch's seed, for a batch that may have lost its `seed` attribute.
        """
        is_prepared |= getattr(batch, "is_prepared", False)
        num_classes = len(self.classes) if self.kind == "classes" else 0
        batch_seed = getattr(batch, "seed", None)
        step = DeviceStep(train, is_prepared, seed or (lambda: batch_seed), num_classes)
        for name, field in self.fields.items():
            batch = field.prepare(batch, name, step)
        return batch

    def show(self, batch: Any) -> list[np.ndarray | str] | None:
        """Return a picture or a text for each sample of a prepared batch, if a field has any."""
        shown = (field.show(batch, name) for name, field in self.fields.items())
        return next(([*each] for each in shown if each is not None), None)

    def lengths(self) -> np.ndarray | None:
        """Return each sample's length for batching by length, or None if no field has lengths."""
        found = (field.lengths() for field in self.fields.values())
        return next((lengths for lengths in found if lengths is not None), None)

    def workload(self, batch_size: int, host: Host) -> Workload:
        """Return the cost of a batch, which mostly follows the largest field."""
        costs = [field.workload(batch_size, host) for field in self.fields.values()]
        independent = (
            c for c, f in zip(costs, self.fields.values(), strict=True) if not f.follows_image
        )
        return replace(
            max(independent, key=lambda cost: cost.batch_bytes),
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
    """A lazy list of samples, which are loaded only when an item is accessed."""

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
    """Return a content hash of each sample's inputs.

    Class, tag and value fields are hashed only if there is no other input field. Two samples of the
    same image are therefore duplicates, whatever numbers accompany them. If there are no inputs at
    all, the sample's index is used as its hash.
    """
    rows = np.arange(len(next(iter(fields.values()))))
    each = [found for field in fields.values() if (found := field.digests()) is not None]
    if not each and len(rows):
        inputs = (f for name, f in fields.items() if name != "label" and isinstance(f, Labels))
        each = [row_digests(field.values_of(field.numbers)) for field in inputs]
    return reduce(lambda mixed, more: mixed * _MIXER + more, each or [rows.astype(np.uint64)])


def _check_fields(fields: Mapping[str, Field]) -> None:
    if not fields or "index" in fields:
        raise UserError(
            "Samples needs at least one field. No field may be named `index`, because batches "
            "use that key."
        )
    for name, field in fields.items():
        if not isinstance(field, Field):
            raise UserError(
                f"`{name}` is a {type(field).__name__}, not a field. Wrap it in one of "
                f"stoker.fields, as in {name}=fields.Classes(names)."
            )
        if field.follows_image and not any(
            isinstance(each, ImageField) for each in fields.values()
        ):
            raise UserError(
                f"`{name}` lies on an image, and there is none in these Samples. Add an Image "
                "field."
            )
        if field.stands_alone and len(fields) > 1:
            raise UserError(
                f"`{name}` joins or divides its texts, so its samples do not line up with those of "
                "the other fields. Remove the other fields, or do not pass `pack` or `divide`."
            )
    if len({len(field) for field in fields.values()}) > 1:
        counts = ", ".join(f"`{name}` has {len(field):,}" for name, field in fields.items())
        raise UserError(
            f"The fields differ in length: {counts}. Give every field one value per sample."
        )
