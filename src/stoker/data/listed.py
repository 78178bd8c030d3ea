"""Data whose samples are listed in a manifest: the keys and the steps that all of it shares."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Lt

from stoker.console import log, say
from stoker.data.base import Trained
from stoker.data.sample_data import SampleData
from stoker.errors import Ambiguous, UserError
from stoker.fields.field import Field
from stoker.fields.labels import Labels
from stoker.fields.samples import Samples
from stoker.loading import cache as caching
from stoker.loading.cache import CacheMode, cache_folder
from stoker.loading.host import Host
from stoker.loading.plan import Sampler
from stoker.loading.settings import LoaderRequest
from stoker.paths import data_path, is_url, pattern_path, refuse_inside_data
from stoker.samples import checks, label_checks
from stoker.samples.columns import Choice
from stoker.samples.digests import digest_of
from stoker.samples.hold_out import HoldOut, Seen
from stoker.samples.labels import NO_LABEL
from stoker.samples.layout import Locations
from stoker.samples.left_out import LeftOut, Reason, report_faults
from stoker.samples.manifest import Manifest, Part, Selection
from stoker.samples.sniff import Sniffer
from stoker.samples.splitter import Splitter, is_among
from stoker.samples.table import NO_LABEL_PROBLEM
from stoker.samples.tags import TagFormat, are_rows_of_marks, separator_of_tags
from stoker.samples.targets import (
    Kind,
    Targets,
    kind_of,
    read_targets,
    tags_or_classes_of_model,
    values_of_model,
)


class ListedData(SampleData):
    """A subclass lists its samples in a `Manifest`, and calls `read_labels` and then `split`."""

    manifest: Manifest
    trained: Trained | None = None  # Set where this is new input for a model.
    hold_out: HoldOut
    has_typed_groups = False
    tag_format = TagFormat()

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
        classes: list[str | int | float] | None = None,
        ignore_labels: list[str | int] | None = None,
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
        self.class_order = None if classes is None else [*map(str, classes)]
        self.ignored = {*map(str, ignore_labels or ())}
        self.selections: dict[str, Selection] = {}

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

    def read_labels(
        self, class_names: Callable[[list[str]], dict[str, str]], are_named: bool = False
    ) -> None:
        """Check that the labels are what they seem, and number them.

        `class_names` may give a name to each of training's labels, in the order of the classes.
        `are_named` says that it will.
        """
        parts, found = self.manifest.parts, list[str]()
        labels = {split: (list(part.counts()), part.where) for split, part in parts.items()}
        if self.trained:
            self.targets = self._targets_of_model(self.trained, parts.get("test"))
            return
        own, where = labels["train"]
        if not any(own):
            raise UserError(
                f"No training sample of {where} has a label. If its label column is empty, fill it "
                "or name another with data.label_column. If a column marks the splits, mark some "
                "rows train, or pass data.split_column=false."
            )
        if self.kind in ("auto", "tags") and self.seen.began_with > 2:
            self.tag_format = self._tag_format_of(own)
        kind = kind_of(own, self.kind, self.tag_format, where)
        if kind == "classes":
            if self.kind == "auto" and not self.class_order:
                root, may_stop = self.locations.root, self.seen.is_new_run
                found += label_checks.of_labels(self.manifest, root, are_named, may_stop)
            found += label_checks.of_spelling(self.manifest)
        self.note("labels", found)
        self.targets = read_targets(kind, labels, self.tag_format, class_names, self.class_order)

    def split(self) -> dict[str, Selection]:
        """Make the hold-out, check the outcome, and enter all that was found in the summary."""
        self.choose_hold_out()
        if self.seen.inherited is not None and "train" in self.manifest.parts:
            self.manifest.leave_out_of_validation(self.seen.inherited)
        self.selections = self.manifest.split(self.targets, self.hold_out)
        self.account_for(self.selections)
        return self.selections

    def choose_hold_out(self) -> None:
        """Settle how training is divided, if nothing else validates."""
        # The data as it was read, whatever this run goes on to leave out of it.
        self._digests = {split: part.digest() for split, part in self.manifest.parts.items()}
        self._set_validation_aside()
        if self.seen.is_new_run and self.seen.keys_are_places:
            self._know_inherited_by_content()
        splitter, train = self.splitter_for_run(self.splitter), self.manifest.parts.get("train")
        self.hold_out = HoldOut(splitter, self.seen)
        if not train or "val" in self.manifest.parts or not splitter.share():
            return
        if self.has_typed_groups and train.groups is None:
            raise UserError(f"{train.where} has no columns, so data.group_column cannot apply.")
        is_current = self.seen.began_with > 2
        if is_current and len(folds := self.own_folds(train)) > 1:
            chosen = splitter.among_own_folds(folds, train.fold_column)
            self.hold_out = replace(self.hold_out, own_folds=chosen)
            say(
                "split",
                f"fold {', '.join(map(str, chosen))} of the column {train.fold_column} validates; "
                "data.fold_column=false draws a split instead",
            )
        elif self.has_typed_groups or (is_current and _has_groups(train)):
            self.hold_out = replace(self.hold_out, is_grouped=True)
            if not self.has_typed_groups:
                self._refuse_too_few_groups(train)
                say(
                    "split",
                    f"samples that share their {train.group_column} stay on one side; "
                    "data.group_column=false draws them one by one",
                )

    def own_folds(self, train: Part) -> list[int]:
        """The numbers in the training table's column of folds, if it has one."""
        return [] if train.folds is None else np.unique(train.folds[train.folds >= 0]).tolist()

    def account_for(self, splits: dict[str, Selection]) -> None:
        """Check the splits, and enter what was found and what was left out in the summary."""
        manifest, summary = self.manifest, self.summary
        shared = checks.overlap(manifest, splits)
        found = list(checks.of_splits(manifest, splits, shared, self.has_typed_groups))
        if "train" in splits and "val" not in manifest.parts and self.splitter.share():
            found += self._check_hold_out(splits)
        self.note("splits", found)
        manifest.left_out.say_ordinary()
        self.note("files", checks.of_files(manifest))
        self.left_out, summary.targets = manifest.left_out, self.targets.kind
        summary.left_out = dict(manifest.left_out.counts)
        summary.skipped = summary.left_out.get(Reason.UNREADABLE, 0)
        summary.skipped_samples = manifest.left_out.faults()[:3000]
        summary.overlap = {split: len(rows) for split, rows in shared.items()}
        summary.unlabelled = [s for s, part in manifest.parts.items() if not any(part.labels)]

    def labelled(self, selection: Selection, **fields: Field) -> Samples:
        """A split's samples: these fields, and the labels that were read for them."""
        return Samples(**fields, label=Labels(selection.labels, self.targets))  # type: ignore[arg-type]

    def labels_for_checkpoint(self) -> dict[str, Any]:
        """What new input's labels are read by, and what its predictions are called."""
        targets = self.targets
        numbers = targets.numbers if targets.kind == "classes" else targets.tag_numbers
        known: dict[str, Any] = {"targets": targets.kind, "label_numbers": numbers}
        if targets.kind == "tags":
            known["tag_separator"] = self.tag_format.separator
            known["tags_are_marks"] = self.tag_format.has_marks
        if targets.kind != "classes" and "train" in self.manifest.parts:
            known["label_columns"] = list(self.manifest.parts["train"].label_columns)
        return known

    def source_row(self, split: str, row: int) -> int:
        return int(self.selections[split].rows[row])

    def keys_of(self, split: str) -> np.ndarray | None:
        return self.manifest.keys_of(self.selections[split]) if split in self.selections else None

    def fingerprint(self) -> str | None:
        return self._digests.get("train")

    def version(self) -> str:
        return digest_of(sorted(self._digests.items()), self.targets.classes)

    def seen_in_training(self) -> Seen:
        parts, is_held_out = self.manifest.parts, "val" not in self.manifest.parts
        reserved = [
            self.keys_of(split) for split in parts.keys() & self.selections.keys() - {"train"}
        ]
        now = Seen(
            trained=self.keys_of("train"),
            held=self.keys_of("val") if is_held_out else None,
            reserved=np.sort(np.concatenate(reserved)) if reserved else None,  # type: ignore[arg-type]
            held_by=self.held_by() if is_held_out else "",
            keys_are_places=self.seen.keys_are_places,
            folder=self.manifest.folder,
        )
        return self._with_earlier_samples(now)

    def held_by(self) -> str:
        """The settings that chose the hold-out."""
        if self.splitter.share():
            return self.hold_out.describe()
        return self.splitter.describe(self.has_typed_groups)

    def _check_hold_out(self, splits: dict[str, Selection]) -> Iterator[str]:
        hold_out, train = self.hold_out, self.manifest.parts["train"]
        if "val" not in splits or not len(splits["val"].rows):
            if hold_out.is_grouped and not self.has_typed_groups and self.seen.is_new_run:
                raise _too_few_groups(train)
            if hold_out.is_grouped:
                yield "There are too few groups to hold one out, so nothing validates."
            elif len(train.codes) > 2 * len(train.labels):
                yield "The samples of each class are identical, so nothing validates."
            return
        if self.seen.inherited is not None and is_among(train.keys, self.seen.inherited).any():
            say("split", "no sample that the starting checkpoint was trained on validates")
        if self.targets.kind == "classes" and self.selections:
            yield from checks.of_classes(splits, self.targets.classes)

    def _refuse_too_few_groups(self, train: Part) -> None:
        assert train.groups is not None
        if len(np.unique(train.groups)) < (self.splitter.folds or 2):
            raise _too_few_groups(train)

    def _know_inherited_by_content(self) -> None:
        """A run that starts from a checkpoint of format 2 has today's keys from the start."""
        inherited = self.seen.inherited
        for part in self.manifest.parts.values():
            if inherited is not None and part.places is not None:
                inherited = np.append(inherited, part.digests[is_among(part.places, inherited)])
            part.places = None
        self.seen = replace(self.seen, inherited=inherited, keys_are_places=False)

    def _tag_format_of(self, labels: list[str]) -> TagFormat:
        if are_rows_of_marks(labels):
            say("tags", "each label is a row of marks, so a tag is named by its place, from 0")
            return TagFormat(has_marks=True)
        if self.kind == "tags" and not self.tag_format.separator:
            separator = separator_of_tags(labels)
            if separator:
                say("tags", f"{separator!r} divides them; data.tag_separator names another mark")
            return TagFormat(separator)
        return self.tag_format

    def _set_validation_aside(self) -> None:
        """Folds take the place of a validation split that the data has."""
        if not self.splitter.folds or "val" not in self.manifest.parts:
            return
        part = self.manifest.parts.pop("val")
        detail = "With data.folds, a fold of the training data validates."
        self.manifest.left_out.add(part.where, Reason.OTHER_SPLIT, detail)
        self.manifest.left_out.counts[Reason.OTHER_SPLIT.value] += sum(part.counts().values()) - 1

    def _targets_of_model(self, trained: Trained, part: Part | None) -> Targets:
        if part is None or not any(labels := list(part.counts())):
            return Targets(trained.kind, trained.classes, {"": NO_LABEL})
        if trained.kind == "values":
            columns = list(part.label_columns)
            return values_of_model(trained.names, trained.facts, labels, columns, part.where)
        known = trained.preprocessing
        tags = TagFormat(
            self.tag_format.separator or known.get("tag_separator"),
            known.get("tags_are_marks", False) and are_rows_of_marks(labels),
        )
        numbers = trained.label_numbers()
        return tags_or_classes_of_model(
            trained.kind, trained.classes, numbers, labels, part.where, tags
        )

    def note(self, check: str, warnings: Iterable[str]) -> None:
        """Give the warnings of one check, and keep them for `task=doctor`."""
        self.findings[check] = list(warnings)
        for text in self.findings[check]:
            log.warning(text)


class TableData(ListedData):
    """Adds the keys that describe a table, which mean the same for images and for texts."""

    def __init__(
        self,
        *,
        label_column: Choice | list[int | str] = None,
        id_column: Choice = None,
        split_column: Choice | Literal[False] = None,
        group_column: Choice | Literal[False] = None,
        fold_column: Choice | Literal[False] = None,
        tag_separator: str | None = None,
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
            fold_column=fold_column,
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
        self.has_typed_groups = group_column is not None and group_column is not False
        self.tag_format = TagFormat(tag_separator)
        self.on_error = on_error

    @property
    def cache_dir(self) -> Path:
        return self.locations.cache_dir

    def read_for(self, trained: Trained, labelled: bool) -> None:
        """Read tags and values as such, whatever the labels look like."""
        self.trained = trained
        self.locations = self.with_keys(class_labels=trained.class_labels())
        if labelled and trained.kind != "classes":
            self.locations = self.with_keys(targets=trained.kind)

    def with_keys(self, **keys: Any) -> Locations:
        """The locations, with further keys of a table."""
        sniffer = replace(self.locations.sniffer, began_with=self.seen.began_with, **keys)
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

    def declared_split(self, source: str) -> tuple[str, np.ndarray, Samples]:
        """All the used samples of a split as it was declared, with no augmentation.

        It gives a fingerprint of them, their rows in the order that is quickest to compute on, and
        the samples in that order. None of these depends on the hold-out or on the labels.
        """
        raise NotImplementedError

    def report_faults(self, left_out: LeftOut) -> None:
        """Stop at the samples that cannot be read, or with `on_error=skip` warn of them."""
        count, faults = left_out.counts[Reason.UNREADABLE], left_out.faults()
        train = self.manifest.parts.get("train")
        if train and not len(train.codes) and all(f.endswith(NO_LABEL_PROBLEM) for f in faults):
            return  # Its label column is empty, which `read_labels` says more plainly.
        report_faults(faults, self.on_error == "skip", count)


def _has_groups(train: Part) -> bool:
    """Whether a column that looks like one of groups gives two samples the same value."""
    return train.groups is not None and len(np.unique(train.groups)) < len(np.unique(train.digests))


def _too_few_groups(train: Part) -> Ambiguous:
    return Ambiguous(
        f"The column {train.group_column} looks like groups that must not cross a split, and it "
        "has too few of them to validate on some and to train on every class.",
        {
            "If its groups may cross": ["data.group_column=false"],
            "To validate on nothing": ["data.val_share=0", "data.folds=null", "data.fold=0"],
        },
    )
