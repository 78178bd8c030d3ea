"""`Manifest`, which turns what a reader has found into the `Samples` of each split.

A reader creates a `Manifest` and enters the columns of each split, such as its labels and groups.
The reader then passes each split's fields to `split_samples`, and the results to `splits`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker.core.console import log, say
from stoker.core.errors import SampleError, UserError, some_of
from stoker.core.hashing import digest_of
from stoker.loading.context import Context
from stoker.readers import labelling
from stoker.readers.labelling import (
    ClassNames,
    Labelling,
    Part,
    Written,
    kind_of,
    labelling_for_model,
    labelling_for_training,
)
from stoker.readers.options import DataOptions, MirrorOptions, locate
from stoker.readers.splits import Findings, Splits
from stoker.readers.tables.table import NO_LABEL_PROBLEM
from stoker.samples.features import Encoding, Features, learnt_encoding, width_of
from stoker.samples.field import Field
from stoker.samples.hold_out import is_held_out_name
from stoker.samples.info import LeftOut, Reason, report_faults
from stoker.samples.label_fields import Labels
from stoker.samples.labels import TagFormat, are_rows_of_marks, separator_of_tags
from stoker.samples.samples import Samples, digests_of, stored_fields

# Rows are compared in chunks of this size, to keep memory use low.
_CHUNK = 1 << 18


class Manifest:
    """A record of a dataset's samples, and of everything under its root that is not a sample."""

    labelling: Labelling

    def __init__(
        self, options: DataOptions, context: Context, mirror_options: MirrorOptions | None = None
    ) -> None:
        self.options, self.context = options, context
        self.locations = locate(options, context, mirror_options)
        self.cache = self.locations.cache
        self.skips = getattr(options, "on_error", "raise") == "skip"
        # For new input: what the checkpoint has recorded about its model.
        self.model = context.new_input.model if context.new_input else None
        # The preprocessing of the run that is resumed or scored. It is empty for a new run.
        self.recorded = context.stored_preprocessing or {}
        self.parts: dict[str, Part] = {}
        self.left_out, self.findings = LeftOut(), Findings()
        self.tag_format = TagFormat(self.locations.sniffer.tag_separator)
        self._preprocessing: dict[str, Any] = {}
        # Each split with all its samples, including those that are left out.
        self._listed: dict[str, Samples] = {}

    def count_unused_files(self, is_sample: Callable[[str], bool]) -> None:
        """List the files under the given folders that no reader has taken."""
        self.left_out.extend(self.locations.tree.rest(self.locations.given(), is_sample))
        # Free the tree's lists, because forked workers would copy them.
        self.locations.tree.forget()

    def report_faults(self) -> None:
        """Stop if any sample cannot be read. With `data.on_error=skip`, only warn."""
        count, faults = self.left_out.counts[Reason.UNREADABLE], self.left_out.faults()
        train = self.parts.get("train")
        # If the whole label column is empty, `read_labels` raises a clearer error.
        if not (
            train and not len(train.codes) and all(f.endswith(NO_LABEL_PROBLEM) for f in faults)
        ):
            report_faults(faults, self.skips, count)

    def ignore(self, others: Collection[str] = ()) -> None:
        """Leave out the samples that have one of `data.ignore_labels`, or one of `others`."""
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

    def read_labels(self, class_names: ClassNames | None = None) -> None:
        """Check the labels for likely mistakes, and number them."""
        written = {s: Written(list(part.counts()), part.where) for s, part in self.parts.items()}
        if self.model:
            test, known = written.get("test", Written([], "")), self.model.preprocessing
            tags = TagFormat(
                self.tag_format.separator or known.get("tag_separator"),
                known.get("tags_are_marks", False) and are_rows_of_marks(test.labels),
            )
            columns = list(self.parts["test"].label_columns) if written else []
            self.labelling = labelling_for_model(self.model, test, tags, columns)
            return
        options, seen, train = self.options, self.context.history, self.parts["train"]
        if not any(labels := written["train"].labels):
            raise UserError(
                f"No training sample of {train.where} has a label. If its label column is empty, "
                "fill it or name another with data.label_column. If a column marks the splits, "
                "mark some rows train, or pass data.split_column=false."
            )
        if options.targets in ("auto", "tags") and seen.guesses.tags:
            self.tag_format = self._tag_format_of(labels)
        kind, warnings = kind_of(labels, options.targets, self.tag_format, train.where), list[str]()
        if kind == "classes":
            if options.targets == "auto" and not options.classes:
                found = train, self.left_out, self.locations.root
                warnings += labelling.of_labels(*found, bool(class_names), seen.is_new_run)
            warnings += labelling.of_spelling(train.counts())
        self.findings.note("labels", warnings)
        order = None if options.classes is None else [*map(str, options.classes)]
        self.labelling = labelling_for_training(kind, written, self.tag_format, class_names, order)

    def labels_for_checkpoint(self) -> dict[str, Any]:
        """Return what is needed to read the labels of new input, and to name its predictions."""
        kind = self.labelling.field.kind
        known: dict[str, Any] = {"targets": kind, "label_numbers": self.labelling.numbers}
        if kind == "tags":
            known["tag_separator"] = self.tag_format.separator
            known["tags_are_marks"] = self.tag_format.has_marks
        if kind != "classes" and "train" in self.parts:
            known["label_columns"] = list(self.parts["train"].label_columns)
        return known

    def label_field(self, split: str) -> Labels:
        """Return the labels of all the samples that a split lists."""
        return self.labelling.field_for(self.parts[split].labels, self.parts[split].codes)

    def split_samples(self, split: str | None, fields: Mapping[str, Field]) -> Samples:
        """Store a split's fields, and return its usable samples.

        Every split is read with the settings that the first split found, or that a checkpoint
        recorded. If the split has an entry in `parts`, its labels and other columns are added.
        """
        known = self.recorded or self._preprocessing
        fields = {name: field.read_like(known) for name, field in fields.items()}
        fields = stored_fields(fields, self.cache)
        for field in fields.values():
            self._preprocessing = field.for_checkpoint() | self._preprocessing
        if part := self.parts.get(split or ""):
            if len(part.codes) and (encodings := self._feature_encodings()):
                fields["features"] = Features([*part.features.values()], encodings, part.where)
            fields["label"] = (
                fields.pop("label") if "label" in fields else self.label_field(split or "")
            )
            part.identify(digests_of(fields) if part.digests is None else part.digests)
        listed = Samples(part.origin() if part else None, cache_dir=self.cache, **fields)
        listed.origin.urls = {k: v for m in self.locations.mirrors for k, v in m.urls().items()}
        self._listed[split or str(len(self._listed))] = listed
        used = listed if part is None or part.used is None else listed.only(part.used)
        # Checking uncached images would cost an extra epoch of decoding in every run.
        is_thorough = self.skips or any(field.follows_image for field in fields.values())
        if not (faults := used.faults(is_thorough)):
            return used
        for name, cause in faults.values():
            self.left_out.add(name, Reason.UNREADABLE, cause)
        if part:
            part.leave_out(used.index_of(np.array([*faults])))
        return used.only(np.delete(np.arange(len(used)), [*faults]))

    def splits(self, name: str, samples: Mapping[str, Samples], **details: Any) -> Splits:
        """Return the dataset as `Splits`. The `details` are further attributes of `Splits`."""
        self.context.history = self.context.history.matched_to(self._listed)
        for field_name, field in next((each.fields for each in samples.values()), {}).items():
            alike = [
                each.fields[field_name] for each in samples.values() if field_name in each.fields
            ]
            if (warnings := field.account(alike)) is not None:
                self.findings.note("pixels", warnings)
        known, facts = dict(self._preprocessing), dict[str, Any]()
        for field in (field for each in samples.values() for field in each.fields.values()):
            facts = field.model_facts() | facts
        if encodings := self._feature_encodings():
            known["features"], facts["num_features"] = encodings, sum(map(width_of, encodings))
        if "train" in self.parts:
            self.findings.note(
                "splits", _training_warnings(self.parts["train"], self._listed["train"].origin.ids)
            )
        if self.parts:
            digests = {split: part.digest() for split, part in self.parts.items()}
            details["fingerprint"] = digests.get("train")
            details["version"] = digest_of(sorted(digests.items()), self.labelling.field.classes)
            details["unlabelled"] = [s for s, part in self.parts.items() if not any(part.labels)]
        group_column = self.locations.sniffer.group_column
        splits = Splits(
            {split: each for split, each in samples.items() if len(each) or self._takes_values},
            name,
            self.context,
            self.cache,
            preprocessing=known | details.pop("preprocessing", {}),
            input_facts=facts | details.pop("input_facts", {}),
            has_typed_groups=group_column is not None and group_column is not False,
            places=self.locations.given(),
            left_out=self.left_out,
            findings=self.findings,
            kept_open=self.locations.mirrors,
            on_sample_error=partial(_report_every_fault, [*samples.values()]),
            **details,
        )
        splits.settle_cache()
        return splits

    @property
    def _takes_values(self) -> bool:
        """True if the `test` split is an empty placeholder for samples passed in from Python."""
        return bool(self.context.new_input and self.context.new_input.place is None)

    def _feature_encodings(self) -> list[Encoding]:
        """Return the encoding of each of `data.feature_columns`.

        The encodings come from the checkpoint, or are fitted to the training split in a new run.
        """
        if not (names := self.locations.sniffer.feature_columns):
            return []
        for part in self.parts.values():
            if len(part.codes) and not part.features:
                raise UserError(
                    f"{part.where} does not give the columns {some_of(names)}, which "
                    "data.feature_columns asks for. Use a table that has these columns for each "
                    "sample."
                )
        stored, train = self.recorded.get("features", []), self.parts.get("train")
        if train and self.recorded:
            if (had := [encoding["name"] for encoding in stored]) != [*train.features]:
                raise UserError(f"The run has data.feature_columns={had}. Use the same columns.")
        elif train:
            if "features" not in self._preprocessing:
                used = {
                    n: c._replace(places=train.of_used(c.places)) for n, c in train.features.items()
                }
                self._preprocessing["features"] = [
                    learnt_encoding(name, cells, train.where) for name, cells in used.items()
                ]
            return self._preprocessing["features"]
        return stored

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


def _report_every_fault(splits: list[Samples], error: SampleError) -> None:
    """Report all unreadable samples. Without a cache, the first is only found during the run."""
    log.warning(f"{error} Checking every image now.")
    faults = (fault for samples in splits for fault in samples.faults(is_thorough=True).values())
    report_faults([f"{name}: {cause}" for name, cause in faults])


def no_labels(place: str | None) -> UserError:
    """Return the error for an input that is to be scored but has no labels."""
    return UserError(
        f"{place} does not give each sample a label, so it cannot be scored. For unlabelled data, "
        "use task=predict."
    )


def _training_warnings(train: Part, ids: np.ndarray) -> Iterator[str]:
    """Yield warnings about the training split.

    The warnings cover many duplicates, samples with two labels, and split folders inside a class
    folder.
    """
    ids, codes = train.of_used(ids), train.of_used(train.codes)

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
    # Find the lowest and the highest label of each duplicated sample.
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
