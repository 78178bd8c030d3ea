"""The steps that every reader of files shares, from a list of samples to `Splits`.

A reader makes a `Manifest`, enters a `Part` for each split, and calls `read_labels`. It then hands
a field for each part to `splits`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from stoker.console import say
from stoker.data.cache import Cache
from stoker.data.context import Context
from stoker.data.splits import Findings, Splits
from stoker.errors import UserError, some_of
from stoker.fields.features import Features
from stoker.fields.field import Field
from stoker.fields.labels import Labels
from stoker.fields.samples import Samples
from stoker.readers import label_checks
from stoker.readers.layout import Locations
from stoker.readers.options import DataOptions
from stoker.readers.part import Part
from stoker.samples.digests import digest_of
from stoker.samples.features import Encoding, learnt_encoding, width_of
from stoker.samples.labels import NO_LABEL
from stoker.samples.left_out import LeftOut, Reason, report_faults
from stoker.samples.splitter import is_among, is_held_out_name
from stoker.samples.tags import TagFormat, are_rows_of_marks, separator_of_tags
from stoker.samples.targets import (
    Targets,
    kind_of,
    read_targets,
    tags_or_classes_of_model,
    values_of_model,
)
from stoker.samples.trained import Trained
from stoker.tables.table import NO_LABEL_PROBLEM

_CHUNK = 1 << 18  # Rows that are compared at a time, to keep memory low.


class Manifest:
    """A dataset's samples, and everything under its root that is not one."""

    targets: Targets

    def __init__(self, options: DataOptions, locations: Locations, context: Context) -> None:
        self.options, self.locations, self.context = options, locations, context
        self.model = context.new_input.model if context.new_input else None
        self.cache = Cache(options.cache, locations.cache_dir, context)
        self.parts: dict[str, Part] = {}
        self.left_out, self.findings = LeftOut(), Findings()
        self.tag_format = TagFormat(locations.sniffer.tag_separator)

    def count_unused_files(self, is_sample: Callable[[str], bool]) -> None:
        """Enter what lies under the given folders, and has not been taken from their tree."""
        self.left_out.extend(self.locations.tree.rest(self.locations.given(), is_sample))
        self.locations.tree.forget()  # Forked workers would copy its lists.

    def report_faults(self, skip: bool) -> None:
        """Stop at the samples that cannot be read, or with `skip` warn of them."""
        count, faults = self.left_out.counts[Reason.UNREADABLE], self.left_out.faults()
        train = self.parts.get("train")
        if train and not len(train.codes) and all(f.endswith(NO_LABEL_PROBLEM) for f in faults):
            return  # Its label column is empty, which `read_labels` says more plainly.
        report_faults(faults, skip, count)

    def ignore(self, others: Collection[str] = ()) -> None:
        """Leave out the samples that have one of `data.ignore_labels`, or one of these."""
        labels = {*map(str, self.options.ignore_labels or ()), *others}
        for part in self.parts.values():
            codes = [code for code, label in enumerate(part.labels) if label in labels]
            rows = np.flatnonzero(np.isin(part.codes, codes)).tolist() if codes else []
            for row in rows:
                self.left_out.add(part.name(row)[-200:], Reason.IGNORED_LABEL)
            part.leave_out(rows)
            if part.whole_counts is not None:
                ignored = sum(part.whole_counts.pop(label, 0) for label in labels)
                self.left_out.counts += {Reason.IGNORED_LABEL.value: ignored - len(rows)}

    def read_labels(self, class_names: Callable[[list[str]], dict[str, str]] | None = None) -> None:
        """Check that the labels are what they seem, and number them.

        `class_names` is given if the data names its classes. It gets training's labels, and
        returns a name for each, in the order of the classes.
        """
        if self.model:
            self.targets = self._targets_of(self.model)
            return
        options, seen, train = self.options, self.context.seen, self.parts["train"]
        labels = {split: (list(part.counts()), part.where) for split, part in self.parts.items()}
        if not any(written := labels["train"][0]):
            raise UserError(
                f"No training sample of {train.where} has a label. If its label column is empty, "
                "fill it or name another with data.label_column. If a column marks the splits, "
                "mark some rows train, or pass data.split_column=false."
            )
        if options.targets in ("auto", "tags") and seen.has_todays_rules:
            self.tag_format = self._tag_format_of(written)
        kind = kind_of(written, options.targets, self.tag_format, train.where)
        warnings = list[str]()
        if kind == "classes":
            if options.targets == "auto" and not options.classes:
                known = train, self.left_out, self.locations.root
                warnings += label_checks.of_labels(*known, bool(class_names), seen.is_new_run)
            warnings += label_checks.of_spelling(train.counts())
        self.findings.note("labels", warnings)
        order = None if options.classes is None else [*map(str, options.classes)]
        self.targets = read_targets(kind, labels, self.tag_format, class_names, order)

    def label_field(self, split: str) -> Labels:
        """The labels of all of a part's samples."""
        part, known = self.parts[split], self.targets.numbers
        numbers = np.array([known.get(label, 0) for label in part.labels], np.int64)
        return Labels(numbers[part.codes], self.targets)

    def splits(
        self, name: str, fields: Mapping[str, dict[str, Field]], preprocessing: dict[str, Any]
    ) -> Splits:
        """`fields` has those of each part, for all its samples. A `label` is added to them."""
        self._know_inherited_by_content()
        urls = {k: v for mirror in self.locations.mirrors for k, v in mirror.urls().items()}
        samples, encodings = {}, self._feature_encodings()
        preprocessing |= {"features": encodings} if encodings else {}
        for split, part in self.parts.items():
            if encodings and len(part.codes):
                fields[split]["features"] = Features(
                    [*part.features.values()], encodings, part.where
                )
            origin = replace(part.origin(), urls=urls)
            labels = (
                fields[split].pop("label") if "label" in fields[split] else self.label_field(split)
            )
            whole = Samples(origin, **fields[split], label=labels)  # type: ignore[arg-type]
            samples[split] = whole if part.used is None else whole.only(part.used)
        if "train" in self.parts:
            self.findings.note("splits", _training_warnings(self.parts["train"]))
        digests = {split: part.digest() for split, part in self.parts.items()}
        group_column = self.locations.sniffer.group_column
        return Splits(
            {split: each for split, each in samples.items() if len(each)},
            name,
            self.context,
            self.cache,
            fingerprint=digests.get("train"),
            version=digest_of(sorted(digests.items()), self.targets.classes),
            unlabelled=[split for split, part in self.parts.items() if not any(part.labels)],
            preprocessing=preprocessing,
            input_facts={"num_features": sum(map(width_of, encodings))} if encodings else {},
            has_typed_groups=group_column is not None and group_column is not False,
            places=self.locations.given(),
            left_out=self.left_out,
            findings=self.findings,
            kept_open=self.locations.mirrors,
        )

    def labels_for_checkpoint(self) -> dict[str, Any]:
        """What new input's labels are read by, and what its predictions are called."""
        targets = self.targets
        numbers = targets.numbers if targets.kind == "classes" else targets.tag_numbers
        known: dict[str, Any] = {"targets": targets.kind, "label_numbers": numbers}
        if targets.kind == "tags":
            known["tag_separator"] = self.tag_format.separator
            known["tags_are_marks"] = self.tag_format.has_marks
        if targets.kind != "classes" and "train" in self.parts:
            known["label_columns"] = list(self.parts["train"].label_columns)
        return known

    def _feature_encodings(self) -> list[Encoding]:
        """Those of `data.feature_columns`: a checkpoint's, or else learnt from training's rows."""
        if not (names := self.locations.sniffer.feature_columns):
            return []
        for part in self.parts.values():
            if len(part.codes) and not part.features:
                raise UserError(
                    f"{part.where} does not give the columns {some_of(names)}, which are "
                    "data.feature_columns. Name a table that has them beside each sample."
                )
        stored = cast(list[Encoding], (self.context.stored_preprocessing or {}).get("features", []))
        if (train := self.parts.get("train")) is None:
            return stored
        if self.context.stored_preprocessing:
            if (had := [encoding["name"] for encoding in stored]) != [*train.features]:
                raise UserError(
                    f"The run has data.feature_columns={had}. Leave those as they were."
                )
            return stored
        return [
            learnt_encoding(name, cells._replace(places=train.of_used(cells.places)), train.where)
            for name, cells in train.features.items()
        ]

    def _know_inherited_by_content(self) -> None:
        """A new run that starts from a checkpoint of format 2 has today's ids from the start."""
        seen = self.context.seen
        if not (seen.is_new_run and seen.keys_are_places):
            return
        inherited = seen.inherited
        for part in self.parts.values():
            if inherited is not None and part.places is not None:
                inherited = np.append(inherited, part.digests[is_among(part.places, inherited)])
            part.places = None
        self.context.seen = replace(seen, inherited=inherited, keys_are_places=False)

    def _tag_format_of(self, labels: list[str]) -> TagFormat:
        if are_rows_of_marks(labels):
            say("tags", "each label is a row of marks, so a tag is named by its place, from 0")
            return TagFormat(has_marks=True)
        if self.options.targets == "tags" and not self.tag_format.separator:
            separator = separator_of_tags(labels)
            if separator:
                say("tags", f"{separator!r} divides them; data.tag_separator names another mark")
            return TagFormat(separator)
        return self.tag_format

    def _targets_of(self, model: Trained) -> Targets:
        part = self.parts.get("test")
        if part is None or not any(labels := list(part.counts())):
            return Targets(model.kind, model.classes, {"": NO_LABEL})
        if model.kind == "values":
            columns = list(part.label_columns)
            return values_of_model(model.names, model.facts, labels, columns, part.where)
        known = model.preprocessing
        tags = TagFormat(
            self.tag_format.separator or known.get("tag_separator"),
            known.get("tags_are_marks", False) and are_rows_of_marks(labels),
        )
        numbers = model.label_numbers()
        return tags_or_classes_of_model(
            model.kind, model.classes, numbers, labels, part.where, tags
        )


def no_labels(place: str | None) -> UserError:
    """The error for an input that is to be scored, and has no labels."""
    return UserError(f"{place} does not give each sample a label to score. Try task=predict.")


def _training_warnings(train: Part) -> Iterator[str]:
    """Many repeats, one sample under two labels, and a split's folder inside a class's."""
    ids, codes = train.of_used(train.ids), train.of_used(train.codes)

    def example(repeated_id: int) -> str:
        return repr(train.name(train.rows()[np.argmax(ids == repeated_id)])[-100:])

    ordered = np.sort(ids)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    del ordered
    if len(repeated) > 0.05 * len(ids):
        yield (
            f"{len(repeated):,} of the {len(ids):,} samples of {train.where} repeat another, such "
            f"as {example(repeated[0])}. If one file is a part of another, name just one with "
            "data.train=FILE."
        )
    # The lowest and the highest label of each sample that is repeated.
    repeated = np.unique(repeated)
    lowest, highest = np.full(len(repeated), len(train.labels)), np.full(len(repeated), -1)
    for start in range(0, len(ids) if len(repeated) else 0, _CHUNK):
        some_ids, labels = ids[start : start + _CHUNK], codes[start : start + _CHUNK]
        places = repeated.searchsorted(some_ids).clip(max=len(repeated) - 1)
        is_repeated = repeated[places] == some_ids
        np.minimum.at(lowest, places[is_repeated], labels[is_repeated])
        np.maximum.at(highest, places[is_repeated], labels[is_repeated])
    if len(torn := repeated[lowest != highest]):
        yield (
            f"{len(torn):,} of the training samples come with two labels, such as "
            f"{example(torn[0])}."
        )
    if inner := [path for path in train.inner_folders if is_held_out_name(Path(path).name)]:
        yield (
            f"{some_of(inner, 3)} is named as a split, but lies in a class, and so is trained on. "
            "Give every class a folder for each split, or move it out."
        )
