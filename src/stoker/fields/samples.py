"""Samples: named fields of one length, and how they are split."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from stoker.console import log
from stoker.errors import UserError
from stoker.fields.fetcher import SampleFetcher
from stoker.fields.field import Arrival, DeviceField, Field
from stoker.fields.labels import Labels
from stoker.loading.cache import cache_folder
from stoker.samples.digests import digest_of
from stoker.samples.labels import NO_LABEL, label_of_value
from stoker.samples.manifest import group_hashes
from stoker.samples.splitter import Splitter, is_among

_MIXER = np.uint64(0x9E3779B97F4A7C15)  # Odd, so that multiplying by it loses nothing.


class Samples(Dataset):
    """A map-style Dataset of named fields. The one that is named `label` is what a model learns.

    Each field's values are read into the cache now, unless they are there already.
    """

    def __init__(self, *, cache_dir: str | os.PathLike[str] | None = None, **fields: Field) -> None:
        _check_fields(fields)
        for field in fields.values():
            if not field.is_stored and len(field):
                field.store(cache_folder(os.fspath(cache_dir) if cache_dir else None))
                field.is_stored = True
        self.fields = fields
        self.rows: np.ndarray | None = None  # In the samples that these were taken from.

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        """One sample, with no augmentation."""
        rows = np.array([range(len(self))[row]])
        batch = SampleFetcher(self.for_training(False).fields)(rows, 0)
        for name, field in self.device_fields().items():
            batch = field.prepare(batch, name, Arrival(False, False, lambda: None, 0))
        batch["index"] = torch.from_numpy(self.index_of(rows))
        return {name: tensor[0] for name, tensor in batch.items()}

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
        units = digests = self.digests()
        if groups is not None:
            names = [label_of_value(group) for group in np.asarray(list(groups)).tolist()]
            if len(names) != len(self):
                raise UserError(
                    f"There are {len(self):,} samples, and `groups` has {len(names):,}."
                )
            units = group_hashes(names, digests)
        is_held = Splitter(val_share, folds, fold, seed).held(self.strata(), units)
        is_repeat = is_held & is_among(digests, digests[~is_held])
        if is_repeat.any():
            log.warning(
                f"{is_repeat.sum():,} samples are left out of validation, as another group has the "
                f"same in training, such as {self.name(int(is_repeat.argmax()))[-100:]!r}."
            )
        return self.only(np.flatnonzero(~is_held)), self.only(np.flatnonzero(is_held & ~is_repeat))

    def only(self, rows: Any) -> Self:
        """These samples. Their `index` stays what it is here."""
        rows = np.arange(len(self))[rows]
        part = self.with_fields(lambda field: field.only(rows))
        part.rows = self.index_of(rows)
        return part

    def for_training(self, training: bool) -> Self:
        """The same samples, with `training` set in every field."""
        return self.with_fields(lambda field: field.for_training(training))

    def with_fields(self, change: Callable[[Field], Field]) -> Self:
        changed = copy.copy(self)
        changed.fields = {name: change(field) for name, field in self.fields.items()}
        return changed

    def index_of(self, rows: np.ndarray) -> np.ndarray:
        """The rows that these samples have in the `Samples` that was split."""
        return rows if self.rows is None else self.rows[rows]

    def name(self, row: int) -> str:
        """A sample's path or its text, if it has one."""
        names = (field.name(field.source_rows(int(row))) for field in self.fields.values())
        return next(filter(None, names), None) or f"sample {self.index_of(np.array(row))}"

    def original(self, row: int) -> Any:
        """The first field of a sample, as a user would give it to a trained model."""
        first = next(iter(self.fields.values()))
        return first.original(first.source_rows(row))

    @property
    def labels(self) -> Labels | None:
        """The field that a model learns."""
        field = self.fields.get("label")
        return field if isinstance(field, Labels) else None

    @property
    def classes(self) -> list[str]:
        """The names of the classes, or of the tags."""
        return [] if self.labels is None else self.labels.targets.classes

    @property
    def targets(self) -> np.ndarray:
        """Each sample's class. For tags and values, it is a row of the labels' table."""
        return np.full(len(self), NO_LABEL) if self.labels is None else self.labels.numbers

    def strata(self) -> np.ndarray:
        """A hold-out takes its share of the samples that have each of these numbers."""
        table = None if self.labels is None else self.labels.targets.table
        return self.targets.clip(0) if table is None else table.strata()[self.targets]

    def lengths(self) -> np.ndarray | None:
        """Those by which the samples are best batched, if a field has any."""
        lengths = (field.lengths() for field in self.fields.values())
        return next((found for found in lengths if found is not None), None)

    def digests(self) -> np.ndarray:
        """One for each sample's inputs. If no field tells samples apart, their index does."""
        mixed = None
        for field in self.fields.values():
            if (digests := field.digests()) is not None:
                mixed = digests if mixed is None else mixed * _MIXER + digests
        return self.index_of(np.arange(len(self))).astype(np.uint64) if mixed is None else mixed

    def digest(self) -> str:
        """That of all the samples in their order, with their labels."""
        labels = (field for field in self.fields.values() if isinstance(field, Labels))
        contents = (part for field in labels for part in field.targets.contents(field.numbers))
        return digest_of(self.digests(), *contents)

    def device_fields(self) -> dict[str, DeviceField]:
        """Those that leave work to the model's device."""
        return {name: f for name, f in self.fields.items() if isinstance(f, DeviceField)}


def _check_fields(fields: Mapping[str, Field]) -> None:
    if not fields or "index" in fields:
        raise UserError("Samples needs a field, under any name but `index`, which a batch has.")
    for name, field in fields.items():
        if not isinstance(field, Field):
            raise UserError(
                f"`{name}` is a {type(field).__name__}, and no field. Wrap it in one of "
                f"stoker.fields, as in {name}=fields.Classes(names)."
            )
    if len({len(field) for field in fields.values()}) > 1:
        counts = ", ".join(f"`{name}` has {len(field):,}" for name, field in fields.items())
        raise UserError(
            f"The fields differ in length: {counts}. Give each a value for each sample."
        )
