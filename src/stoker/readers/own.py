"""What a reader of your own needs: its files, their splits, and an account of those it leaves."""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.console import log, say
from stoker.data.cache import Cache
from stoker.data.context import Context
from stoker.data.splits import Splits
from stoker.errors import UserError, some_of
from stoker.fields.field import Field
from stoker.fields.samples import Samples
from stoker.loading.cache import Entry, cache_folder, fingerprint
from stoker.paths import data_path, refuse_inside_data
from stoker.readers.layout import split_in
from stoker.readers.locate import locate
from stoker.readers.options import TableOptions
from stoker.readers.tree import is_note
from stoker.samples.digests import digest_of
from stoker.samples.left_out import LeftOut, Reason
from stoker.samples.splitter import SPLITS

SAMPLE_NOTE = (
    "This run uses a small generated sample, NOT real data. For your own, pass data.root=PATH."
)


class DataFiles:
    """The files under `root`, or under the `input` that a trained model is given.

    With neither, `generate` writes a sample into an empty folder, once.
    """

    def __init__(
        self,
        root: str | None,
        context: Context,
        generate: Callable[[Path], None],
        cache_dir: str | None = None,
    ) -> None:
        self.context, new = context, context.new_input
        if new and new.place is None:
            raise UserError(
                "This model has a reader of its own, which takes only files, so it can be neither "
                "exported nor called on values. Pass task=predict input=PATH, or take the "
                "`network` of stoker.load(RUN)."
            )
        self.is_sample = root is None and not new
        if self.is_sample:
            log.warning(SAMPLE_NOTE)
            root = str(_generated(generate, cache_folder(cache_dir)))
        self._locations = locate(TableOptions(root=root, cache_dir=cache_dir), context)
        self.root = data_path("input" if new else "data.root", str(self._locations.root))
        self.model = new.model if new else None  # What its checkpoint has recorded.
        # What `splits` recorded in the run that is resumed or scored. It is empty for a new run.
        self.recorded: dict[str, Any] = context.stored_preprocessing or {}
        self.needs_labels = not new or new.needs_labels
        self._left_out, self._preprocessing = LeftOut(), dict[str, Any]()

    def place(self, typed: str | Path | None, key: str) -> Path:
        """The path that was `typed` for this key, which has to exist, or else `root`."""
        path = self.root if typed is None else data_path(key, str(typed))
        refuse_inside_data("data.cache_dir", self._locations.cache_dir, [path])
        return path

    def under(self, place: Path | None = None) -> list[Path]:
        """The files in `root` or in another place, in order, without hidden ones and READMEs."""
        if (path := place or self.root).is_file():
            return [path]
        found = map(Path, self._locations.tree.files_under(path))
        return [file for file in found if not is_note(file.name)]

    def split_of(self, path: Path, top: Path | None = None) -> str | None:
        """The split that a path names below `top` or `root`, as `val2017` and `wiki.valid` do."""
        top = top or self.root
        return split_in(top, path)[0] if top in path.parents else None

    def by_split(
        self, paths: Iterable[Path], split_of: Callable[[Path], str | None], what: str
    ) -> dict[str, list[Path]]:
        """Take these files. Those of no split train, unless others are named for training.

        New input is all one split, `test`. `what` they are is for an error.
        """
        found: dict[str | None, list[Path]] = {}
        for path in paths:
            found.setdefault(split_of(path) if self.needs_labels else "test", []).append(path)
        if self.model:
            splits = {"test": found.get("test") or [p for own in found.values() for p in own]}
        else:
            found.setdefault("train", found.get(None, []))
            splits = {split: found[split] for split in SPLITS if split in found}
        if not next(iter(splits.values())):
            use = "" if self.model else " to train on"
            raise UserError(f"{self.root} holds no {what}{use}. Check the path.")
        if max(map(len, splits.values())) <= 3:
            named = (f"{split}: {some_of(p.name for p in own)}" for split, own in splits.items())
            say("files", "; ".join(named))
        self.take(path for own in splits.values() for path in own)
        return splits

    def take(self, paths: Iterable[Path]) -> None:
        """Note that these files are used. The run lists all the others."""
        self._locations.tree.take(paths)

    def leave_out(self, name: object, why: str) -> None:
        """The run warns of it, and lists it in `left_out.csv`."""
        self._left_out.add(name, Reason.UNUSABLE, why)

    def samples(self, **fields: Field) -> Samples:
        """One split. It is read as the first one was, or as a checkpoint's data was."""
        known = self.recorded or self._preprocessing
        fields = {name: field.read_like(known) for name, field in fields.items()}
        samples = Samples(cache_dir=self._locations.cache_dir, **fields)
        for field in samples.fields.values():
            self._preprocessing = field.for_checkpoint() | self._preprocessing
        return samples

    def splits(
        self,
        samples: Mapping[str, Samples],
        is_sample: Callable[[str], object],
        classes: Sequence[str] = (),
        **recorded: Any,
    ) -> Splits:
        """`is_sample` knows the files that it is worth a warning to leave unused.

        The checkpoint keeps what is `recorded`, as a part of `model.preprocessing`.
        """
        locations, first = self._locations, next(iter(samples.values()))
        self._left_out.extend(locations.tree.rest([self.root], lambda path: bool(is_sample(path))))
        locations.tree.forget()
        facts: dict[str, Any] = {"classes": [*classes], "num_classes": len(classes)}
        facts = facts if classes else {}
        cache, entries = Cache("disk", locations.cache_dir, self.context), list[Entry]()
        for field in (field for each in samples.values() for field in each.fields.values()):
            entries += filter(None, [field.cached()])
            facts = field.model_facts() | facts
        cache.settle(entries)
        return Splits(
            dict(samples),
            "generated_sample" if self.is_sample else locations.dataset_name(),
            self.context,
            cache,
            fingerprint=None if self.model else first.digest(),
            version=digest_of([each.digest() for each in samples.values()], classes),
            sample_note=SAMPLE_NOTE if self.is_sample else None,
            class_names=[*classes],
            preprocessing=self._preprocessing | recorded,
            input_facts=facts,
            places=[self.root],
            left_out=self._left_out,
            kept_open=locations.mirrors,
        )


def _generated(generate: Callable[[Path], None], cache_dir: Path) -> Path:
    source = Path(inspect.getfile(generate)).read_bytes()
    folder = cache_dir / f"sample-{fingerprint(source, generate.__name__)}"
    if not folder.exists():
        cache_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_dir) as scratch:
            (draft := Path(scratch, "sample")).mkdir()
            generate(draft)
            with suppress(OSError):  # Another rank was quicker.
                os.rename(draft, folder)
    return folder
