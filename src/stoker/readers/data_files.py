"""`DataFiles`, which helps a custom reader to find files, split them and report unused files."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.core.console import log, say
from stoker.core.errors import Ambiguous, UserError, did_you_mean, some_of
from stoker.core.hashing import digest_of
from stoker.core.paths import absolute, data_path, is_url, refuse_inside_data
from stoker.loading.context import Context
from stoker.readers.layout import split_in
from stoker.readers.manifest import Manifest
from stoker.readers.options import TableOptions, mirrored
from stoker.readers.splits import Splits
from stoker.readers.tree import is_note
from stoker.samples.field import Field
from stoker.samples.hold_out import SPLITS
from stoker.samples.info import Reason
from stoker.samples.samples import Samples

SAMPLE_NOTE = (
    "This run uses a small generated sample, NOT real data. For your own, pass data.root=PATH."
)


class DataFiles(Manifest):
    """The files under `data.root`, or under the `input` that a trained model is given.

    Args:
        root: A folder, a file or a URL.
        context: The run's context.
        generate: A function that writes sample data into an empty folder. Used if `root` is None.
        cache_dir: The cache folder.
        **options: The values of `data.cache` and `data.on_error`.

    Example:
        >>> files = DataFiles("photos", context, generate)
        >>> found = files.by_split(files.under(), files.split_of, "images")
        >>> samples = {s: files.samples(image=fields.Image(p)) for s, p in found.items()}
        >>> splits = files.splits(samples, is_image)
    """

    def __init__(
        self,
        root: str | None,
        context: Context,
        generate: Callable[[Path], None],
        cache_dir: str | None = None,
        **options: Any,
    ) -> None:
        new = context.new_input
        if new and new.place is None:
            raise UserError(
                "This model can be neither exported nor called on values, because its data module "
                "uses a custom reader, which takes only files. Pass task=predict input=PATH, or "
                "use the `network` of stoker.load(RUN)."
            )
        super().__init__(TableOptions(root=root, cache_dir=cache_dir, **options), context)
        self.is_sample = root is None and not new
        if self.is_sample:
            log.warning(SAMPLE_NOTE)
            self.locations = replace(self.locations, root=self.cache.generated(generate))
        self.root = data_path("input" if new else "data.root", str(self.locations.root))
        self.needs_labels = not new or new.needs_labels

    def place(self, typed: str | Path | None, key: str) -> Path:
        """Return the folder or file given for the config key `key`, or `root` if none was given.

        A relative path is looked for in the working directory, and then under `root`.
        """
        if isinstance(typed, str) and is_url(typed):
            return mirrored(key, typed, self.cache, self.locations.mirrors)
        if typed and not absolute(str(typed)).exists() and not Path(typed).is_absolute():
            typed = self._under_root(Path(typed), key)
        path = self.root if typed is None else data_path(key, str(typed))
        if self.cache.is_on:
            refuse_inside_data("data.cache_dir", self.cache.folder, [path])
        return path

    def _under_root(self, relative: Path, key: str) -> Path:
        top = self.root.parent if self.root.is_file() else self.root
        if (top / relative).exists():
            return top / relative
        inside = (folder.name for folder in self.locations.tree.subfolders(top))
        raise UserError(
            f"{key}={relative} does not exist (looked for {absolute(str(relative))} and "
            f"{top / relative}).{did_you_mean(str(relative), inside) or ' Check the path.'}"
        )

    def contents(self) -> str:
        """Describe the files under `root` for an error, as in `12 .jpg in images, 3 .csv`."""
        top = self.root.parent if self.root.is_file() else self.root
        kinds = Counter((path.parent, path.suffix.lower()) for path in self.under())
        parts = (
            f"{count:,} {suffix or 'without a suffix'}"
            + ("" if folder == top else f" in {folder.relative_to(top)}")
            for (folder, suffix), count in kinds.most_common()
        )
        return some_of(parts, 6) or "no files"

    def under(self, place: Path | None = None) -> list[Path]:
        """List the files under `place` or `root` in order, without hidden files and READMEs."""
        if (path := place or self.root).is_file():
            return [path]
        found = map(Path, self.locations.tree.files_under(path))
        return [file for file in found if not is_note(file.name)]

    def split_of(self, path: Path, top: Path | None = None) -> str | None:
        """Return the split that a path names, as `val2017` and `wiki.valid` do, or None.

        Only the part of the path below `top` is considered. By default, `top` is `root`.
        """
        top = top or self.root
        return split_in(top, path)[0] if top in path.parents else None

    def by_split(
        self, paths: Iterable[Path], split_of: Callable[[Path], str | None], what: str
    ) -> dict[str, list[Path]]:
        """Group files by split, and mark them as used.

        Files that belong to no split become the training split, unless other files are named as the
        training split. New input for a trained model forms a single split, `test`.

        Args:
            paths: The files.
            split_of: A function that returns a file's split, or None.
            what: What to call the files in an error message, such as "images".
        """
        found: dict[str | None, list[Path]] = {}
        for path in paths:
            found.setdefault(split_of(path) if self.needs_labels else "test", []).append(path)
        if self.model:
            splits = {"test": found.get("test") or [p for files in found.values() for p in files]}
        else:
            found.setdefault("train", found.get(None, []))
            splits = {split: found[split] for split in SPLITS if split in found}
        if not next(iter(splits.values())):
            use = "" if self.model else " to train on"
            raise UserError(f"{self.root} contains no {what}{use}. Check the path.")
        if max(map(len, splits.values())) <= 3:
            named = (
                f"{split}: {some_of(p.name for p in files)}" for split, files in splits.items()
            )
            say("files", "; ".join(named))
        self.take(path for files in splits.values() for path in files)
        return splits

    def take(self, paths: Iterable[Path]) -> None:
        """Mark these files as used. The run reports all other files as unused."""
        self.locations.tree.take(paths)

    def leave_out(self, name: object, why: str) -> None:
        """Record that a file or record is unusable, for a warning and for `left_out.csv`."""
        self.left_out.add(name, Reason.UNUSABLE, why)

    @contextmanager
    def reading(self, name: object) -> Iterator[None]:
        """Wrap the reading of a file or record, so that `data.on_error=skip` applies to it.

        With that setting, a `UserError` in the block is suppressed and `name` is listed as skipped.
        An error about ambiguous data is always raised.
        """
        try:
            yield
        except UserError as error:
            if not self.skips or isinstance(error, Ambiguous):
                raise
            self.left_out.add(name, Reason.UNREADABLE, str(error))

    def samples(self, **fields: Field) -> Samples:
        """Store the fields of one split, and return its usable samples."""
        samples = self.split_samples(None, fields)
        if not self.skips:
            self.report_faults()
        return samples

    def splits(  # type: ignore[override]
        self,
        samples: Mapping[str, Samples],
        is_sample: Callable[[str], object],
        classes: Sequence[str] = (),
        **recorded: Any,
    ) -> Splits:
        """Combine the samples of each split into `Splits`, and report the unused files.

        Args:
            samples: The result of `samples` for each split.
            is_sample: A function that returns True if an unused path deserves a warning.
            classes: The names of the classes, if the task has any.
            **recorded: Plain values to save in the checkpoint. They are restored as `recorded`.
        """
        self.count_unused_files(lambda path: bool(is_sample(path)))
        self.report_faults()
        return super().splits(
            "generated_sample" if self.is_sample else self.locations.dataset_name(),
            samples,
            fingerprint=None if self.model else next(iter(samples.values())).digest(),
            version=digest_of([each.digest() for each in samples.values()], classes),
            sample_note=SAMPLE_NOTE if self.is_sample else None,
            class_names=[*classes],
            preprocessing=recorded,
            input_facts={"classes": [*classes], "num_classes": len(classes)} if classes else {},
        )
