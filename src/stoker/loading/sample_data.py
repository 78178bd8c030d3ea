"""Data whose samples are listed in a manifest: the keys and the steps that all of it shares."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Lt

from stoker.console import log
from stoker.errors import UserError
from stoker.loading import cache as caching
from stoker.loading.balance import Weighted
from stoker.loading.cache import CacheMode, cache_folder
from stoker.loading.data import Data, Trained
from stoker.loading.host import Host
from stoker.loading.plan import Sampler
from stoker.loading.settings import LoaderRequest
from stoker.loading.worker import Fetcher
from stoker.paths import data_path, is_url, pattern_path, refuse_inside_data
from stoker.samples import checks
from stoker.samples.columns import Choice
from stoker.samples.layout import Locations
from stoker.samples.left_out import LeftOut, Reason, report_faults
from stoker.samples.manifest import Manifest, Seen, Selection
from stoker.samples.sniff import Sniffer
from stoker.samples.splitter import Splitter
from stoker.samples.table import NO_LABEL_PROBLEM
from stoker.samples.targets import (
    Kind,
    Targets,
    kind_of,
    rarest_tags,
    read_targets,
    targets_of_model,
    value_scales,
)


class SampleData(Data):
    """A subclass lists its samples in a `Manifest`, and calls `read_labels` and then `split`."""

    manifest: Manifest
    targets: Targets
    trained: Trained | None = None  # Set where this is new input for a model.
    is_grouped = False
    tag_separator: str | None = None

    def __init__(
        self,
        *,
        sampler: Sampler,
        loader: LoaderRequest,
        root: str | None = None,
        train: str | None = None,
        val: str | None = None,
        test: str | None = None,
        val_share: Annotated[float, Ge(0), Lt(1)] = 0.1,
        folds: Annotated[int, Ge(2)] | None = None,
        fold: Annotated[int, Ge(0)] = 0,
        targets: Kind = "auto",
        cache: CacheMode = "auto",
        seed: int = 0,
        host: Host | None = None,
    ) -> None:
        super().__init__(loader, sampler, seed, host, cache)
        given = {"root": root, "train": train, "val": val, "test": test}
        self.urls = {key: str(text) for key, text in given.items() if is_url(text)}
        self._mirrors: list[Any] = []
        paths = {
            key: pattern_path(f"data.{key}", text)
            for key, text in given.items()
            if text is not None and key not in self.urls
        }
        self.locations = Locations(
            root=paths.pop("root", None),
            named=paths,
            cache_dir=cache_folder(None),
            may_write=cache != "none",
        )
        self.splitter, self.kind = Splitter(val_share, folds, fold, seed), targets
        self.selections: dict[str, Selection] = {}
        self._scales: dict[str, list[float]] = {}

    def fetch_urls(self) -> None:
        """Copy the data that was given by URL into the cache, where the readers then find it."""
        copies = {key: self.local_copy(f"data.{key}", url) for key, url in self.urls.items()}
        own = self.locations
        root, image_dir = copies.pop("root", own.root), copies.pop("image_dir", own.image_dir)
        self.locations = replace(own, root=root, image_dir=image_dir, named=own.named | copies)
        self.urls = {}

    def local_copy(self, key: str, url: str, **options: Any) -> Path:
        """The `options` are those of `Mirror.update`."""
        from stoker.loading.mirror import Mirror  # Local data is spared the import of fsspec.

        self._mirrors.append(mirror := Mirror(key, url, self.locations.cache_dir))
        return mirror.update(**options)

    def as_given(self, name: str) -> str:
        """A file's URL if it is the copy of one, and otherwise its name as it is."""
        return next(filter(None, (mirror.url_of(name) for mirror in self._mirrors)), name)

    def read_from(self, place: str, as_path: Callable[[str, str], Path] = data_path) -> None:
        """Make `input=` the root."""
        self.fetch_urls()
        root = self.local_copy("input", place) if is_url(place) else as_path("input", place)
        self.locations = replace(self.locations, root=root)

    def unused_files(self, is_sample: Callable[[str], bool]) -> LeftOut:
        """What lies under the given folders, and no reader has taken."""
        left_out = self.locations.tree.rest(self.locations.given(), is_sample)
        self.locations.tree.forget()  # Forked workers would copy its lists.
        return left_out

    def read_labels(self, class_names: Callable[[list[str]], dict[str, str]]) -> None:
        """Check that the labels are what they seem, and number them.

        `class_names` may give a name to each of training's labels, in the order of the classes.
        """
        parts, found = self.manifest.parts, list[str]()
        labels = {split: (list(part.counts()), part.where) for split, part in parts.items()}
        if self.trained:
            self.targets = self._targets_of_model(self.trained, *labels.get("test", ([], "")))
            return
        own, where = labels["train"]
        if not any(own):
            raise UserError(
                f"No training sample of {where} has a label. If its label column is empty, fill it "
                "or name another with data.label_column. If a column marks the splits, mark some "
                "rows train, or pass data.split_column=false."
            )
        kind = kind_of(own, self.kind, self.tag_separator, where)
        if kind == "classes":
            if self.kind == "auto":
                found += checks.of_labels(
                    self.manifest, self.locations.root, may_stop=not self.seen
                )
            found += checks.of_spelling(self.manifest)
        self._note("labels", found)
        self.targets = read_targets(kind, labels, self.tag_separator, class_names)

    def split(self) -> dict[str, Selection]:
        """Make the hold-out, check the outcome, and enter all that was found in the summary."""
        self.set_validation_aside()
        self.selections = self.manifest.split(
            self.targets, self.splitter, self.is_grouped, self.seen
        )
        self.account_for(self.selections)
        return self.selections

    def account_for(self, splits: dict[str, Selection]) -> None:
        """Check the splits, and enter what was found and what was left out in the summary."""
        manifest, summary = self.manifest, self.summary
        shared = checks.overlap(manifest, splits)
        found = list(checks.of_splits(manifest, splits, shared, self.is_grouped))
        if self.is_grouped and self.splitter.share() and "train" in splits and "val" not in splits:
            found.append("There are too few groups to hold one out, so nothing validates.")
        self._note("splits", found)
        manifest.left_out.say_ordinary()
        self._note("files", checks.of_files(manifest))
        self.left_out, summary.targets = manifest.left_out, self.targets.kind
        summary.left_out = dict(manifest.left_out.counts)
        summary.skipped = summary.left_out.get(Reason.UNREADABLE, 0)
        summary.skipped_samples = manifest.left_out.faults()[:3000]
        summary.overlap = {split: len(rows) for split, rows in shared.items()}
        summary.unlabelled = [s for s, part in manifest.parts.items() if not any(part.labels)]

    def plan(self, split: str, labels: np.ndarray, lengths: np.ndarray | None = None) -> Any:
        if split != "train" or (table := self.targets.table) is None:
            return super().plan(split, labels, lengths)
        # These labels are rows of the table. A sampler is shown each sample's rarest tag.
        self.count_targets(np.bincount(labels, minlength=len(table)))
        counts = self.summary.class_counts
        strata = rarest_tags(table, np.array(counts))[labels] if counts else np.zeros_like(labels)
        plan = super().plan(split, strata, lengths)
        self.summary.class_counts = counts
        return plan

    def count_targets(self, counts: np.ndarray) -> None:
        """Note the size of each class or tag, or the scale of the values.

        `counts` says how many training samples have each label number.
        """
        table, used = self.targets.table, np.flatnonzero(counts)
        if table is None:
            self.summary.class_counts = counts.tolist()
        elif self.targets.kind == "tags":
            self.summary.class_counts = np.einsum("r,rt->t", counts[used], table[used]).tolist()
            self._scales = {"tag_shares": (self.summary.class_counts / counts.sum()).tolist()}
        else:
            self.note_values(table[used], counts[used])

    def note_values(self, values: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Note the scale of training's values, by which a module standardises them."""
        if isinstance(self.sampler, Weighted):
            raise UserError(
                "A weighted sampler needs classes or tags, not values. Pass sampler=shuffle."
            )
        self._scales = value_scales(values, counts)

    def model_facts(self) -> dict[str, Any]:
        if self.targets.kind == "classes":
            return super().model_facts()
        # To a network, each tag and each value is one output, as a class is.
        outputs = len(self.classes or self._scales.get("value_mean", ()))
        facts = {"target_kind": self.targets.kind, "num_classes": outputs, "num_outputs": outputs}
        return super().model_facts() | facts | self._scales

    def labels_for_checkpoint(self) -> dict[str, Any]:
        """What new input's labels are read by, and what its predictions are called."""
        targets = self.targets
        numbers = targets.numbers if targets.kind == "classes" else targets.tag_numbers
        known: dict[str, Any] = {"targets": targets.kind, "label_numbers": numbers}
        if targets.kind == "tags":
            known["tag_separator"] = self.tag_separator
        if targets.kind != "classes" and "train" in self.manifest.parts:
            known["label_columns"] = list(self.manifest.parts["train"].label_columns)
        return known

    def source_row(self, split: str, row: int) -> int:
        return int(self.selections[split].rows[row])

    def keys_of(self, split: str) -> np.ndarray | None:
        return self.manifest.keys_of(self.selections[split]) if split in self.selections else None

    def seen_in_training(self) -> Seen:
        trained, is_held_out = self.keys_of("train"), "val" not in self.manifest.parts
        if trained is not None and self.seen and self.seen.trained is not None:
            trained = np.union1d(trained, self.seen.trained)  # Its files may have changed.
        held = self.keys_of("val") if is_held_out else None
        held_by = self.splitter.describe(self.is_grouped) if is_held_out else ""
        return Seen(trained, held, self.manifest.folder, held_by, self.is_first_release)

    def set_validation_aside(self) -> None:
        """Folds take the place of a validation split that the data has."""
        if not self.splitter.folds or "val" not in self.manifest.parts:
            return
        part = self.manifest.parts.pop("val")
        detail = "With data.folds, a fold of the training data validates."
        self.manifest.left_out.add(part.where, Reason.OTHER_SPLIT, detail)
        self.manifest.left_out.counts[Reason.OTHER_SPLIT.value] += sum(part.counts().values()) - 1

    def _targets_of_model(self, trained: Trained, labels: list[str], where: str) -> Targets:
        separator = self.tag_separator or trained.preprocessing.get("tag_separator")
        known = trained.kind, trained.classes, trained.label_numbers()
        targets = targets_of_model(*known, labels, where, separator)
        if targets.table is not None and targets.table[0].size != trained.facts["num_outputs"]:
            raise UserError(
                f"The model gives {trained.facts['num_outputs']} values, and {where} has "
                f"{targets.table[0].size} a sample. Name its columns with data.label_column."
            )
        return targets

    def _note(self, check: str, warnings: Iterable[str]) -> None:
        self.findings[check] = list(warnings)
        for text in self.findings[check]:
            log.warning(text)


class TableData(SampleData):
    """Adds the keys that describe a table, which mean the same for images and for texts."""

    def __init__(
        self,
        *,
        label_column: Choice | list[int | str] = None,
        id_column: Choice = None,
        split_column: Choice | Literal[False] = None,
        group_column: Choice = None,
        tag_separator: str | None = None,
        ignore_labels: list[str | int] | None = None,
        header: bool | None = None,
        delimiter: str | None = None,
        quote: str | None = None,
        sheet: int | str | None = None,
        encoding: str | None = None,
        cache_dir: str | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        sniffer = Sniffer(
            label_column=label_column,
            id_column=id_column,
            split_column=split_column,
            group_column=group_column,
            targets="tags" if tag_separator and self.kind == "auto" else self.kind,
            tag_separator=tag_separator,
            header=header,
            delimiter=delimiter,
            quote=quote,
            sheet=sheet,
            encoding=encoding,
        )
        self.locations = replace(self.locations, cache_dir=cache_folder(cache_dir), sniffer=sniffer)
        if self.locations.may_write:
            refuse_inside_data("data.cache_dir", self.cache_dir, self.locations.given())
        self.is_grouped, self.tag_separator = group_column is not None, tag_separator
        self.ignored, self.on_error = {*map(str, ignore_labels or ())}, on_error

    @property
    def cache_dir(self) -> Path:
        return self.locations.cache_dir

    def read_for(self, trained: Trained, labelled: bool) -> None:
        """Read tags and values as such, whatever the labels look like."""
        self.trained = trained
        if labelled and trained.kind != "classes":
            self.locations = self.with_keys(targets=trained.kind)

    def with_keys(self, **keys: Any) -> Locations:
        """The locations, with further keys of a table."""
        sniffer = replace(self.locations.sniffer, as_first_release=self.is_first_release, **keys)
        return replace(self.locations, sniffer=sniffer)

    def store(
        self,
        name: str,
        arrays: Callable[[], Iterator[np.ndarray]],
        size: int,
        notes: dict[str, Any],
        still_valid: Callable[[caching.Entry], bool] = lambda entry: True,
    ) -> caching.Entry:
        """A cache entry of about `size` bytes. With no cache, it is built in memory."""
        if self.cache != "none":
            empty, folder = copy.deepcopy(notes), self.cache_dir / name
            try:
                return caching.open_or_build(folder, arrays, lambda: size, still_valid, notes)
            except caching.CacheUnavailable as error:
                self.cache_failed(error, f"Holding the {name.partition('-')[0]} in memory")
                notes.update(empty)
        return caching.build_in_memory(arrays(), notes)

    def declared_split(self, source: str) -> tuple[str, np.ndarray, Fetcher]:
        """All the used samples of a split as it was declared, with no augmentation.

        It gives a fingerprint of them, their rows in the order that is quickest to compute on, and
        a fetcher of places in that order. None of these depends on the hold-out or on the labels.
        """
        raise NotImplementedError

    def report_faults(self, left_out: LeftOut) -> None:
        """Stop at the samples that cannot be read, or with `on_error=skip` warn of them."""
        count, faults = left_out.counts[Reason.UNREADABLE], left_out.faults()
        train = self.manifest.parts.get("train")
        if train and not len(train.codes) and all(f.endswith(NO_LABEL_PROBLEM) for f in faults):
            return  # Its label column is empty, which `read_labels` says more plainly.
        report_faults(faults, self.on_error == "skip", count)
