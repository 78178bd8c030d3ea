"""Tar shards in the WebDataset convention, indexed once so that any sample can be read."""

import glob
import io
import json
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from stoker.cache import entries
from stoker.cache.cache import Key
from stoker.cache.stamps import stamp
from stoker.core.console import progress_bar
from stoker.core.errors import UserError, library
from stoker.core.hashing import hash_of
from stoker.core.parallel import stage
from stoker.images.decode import SUFFIXES, Unreadable
from stoker.images.sources import Source
from stoker.readers.images.listing import Found, Listing
from stoker.readers.layout import Form, Locations, files_by_split
from stoker.readers.stores.shared import found_in, with_columns
from stoker.samples.labels import tag_set

_SHARD = re.compile(r".*\.(tar(\.(gz|bz2|xz|zst))?|tgz)", re.IGNORECASE)
_MAX_LABEL_BYTES = 1_000_000
INDEX_VERSION = 3


@dataclass(frozen=True)
class WebDatasetReader:
    """The reader of `data=webdataset`, which finds each split's shards and indexes them.

    The shards must be uncompressed tar files.

    Args:
        image: The suffix of a sample's image. It is needed only if a sample has several images.
        label: The suffix of a sample's label. `json:name` reads the field `name` of the sample's
            JSON file.

    Example:
        >>> reader = WebDatasetReader(label="json:species")
        >>> splits = read_images(reader, ImageOptions(root="shards"), ModelInputs(), Context())
    """

    image: str | None = None
    label: str = "cls"

    def __call__(self, locations: Locations) -> Found:
        shards, splits = files_by_split(locations, _SHARDS), dict[str, Listing]()
        for split, paths in shards.items():
            source = self._source(
                paths, locations, str(locations.sniffer.label_column or self.label)
            )
            where = f"{paths[0]} and the shards after it" if paths[1:] else str(paths[0])

            def column(name: str, paths: list[Path] = paths) -> list[str]:
                return self._source(paths, locations, name).labels()

            listing = Listing(where, source, source.labels())
            splits |= with_columns(listing, split, column, locations, list(shards))
        return found_in(locations, splits, shards["train"][0].parent)

    def _source(self, shards: list[Path], locations: Locations, label: str) -> "Shards":
        """Index the shards' images, together with the part or JSON field that `label` names."""
        reader, version = replace(self, label=label), stamp(shards)
        key = Key("shards", shards[0], (version, reader, INDEX_VERSION))
        index = locations.cache.open_small(key, lambda: reader.index(shards))
        return Shards(shards, index, version)

    def index(self, shards: list[Path]) -> Iterator[np.ndarray]:
        """Yield each sample's shard number, image offset, size and name, and label, as bytes."""
        with progress_bar("indexing", len(shards), unit="shard") as bar:
            for number, shard in enumerate(shards):
                for record in self._samples(shard):
                    text = "\0".join(map(str, (number, *record)))
                    yield np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
                bar.update()

    def _samples(self, shard: Path) -> Iterator[tuple[int, int, str, str]]:
        """Yield (image offset, image size, image name, label) for each sample in a shard."""
        with open(shard, "rb") as file:
            if file.read(6).startswith((b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
                raise UserError(
                    f"{shard} is compressed, so its samples cannot be read in random order. Unpack "
                    "each shard to a .tar, for example with gunzip. Images hardly compress, so "
                    "that takes little extra space."
                )
            file.seek(0)
            try:
                tar = tarfile.open(fileobj=file, mode="r:", encoding="utf-8")  # noqa: SIM115
                members = [
                    m
                    for m in tar
                    if m.isfile() and not re.search(r"(^|/)(\.[^/]|__\w+__$)", m.name)
                ]
                file.seek(tar.offset)
                # tarfile treats any bad header as the end of the archive.
                if file.read(512) != bytes(512):
                    raise tarfile.ReadError("it has no end marker")
            except tarfile.TarError as error:
                raise UserError(
                    f"{shard} is cut off or damaged: {error}. Copy it again."
                ) from error
            for key, parts in _by_sample(members):
                image = self._image(parts, f"{shard}, {key}")
                yield (
                    image.offset_data,
                    image.size,
                    image.name,
                    self._label(parts, file, f"{shard}, {key}"),
                )

    def _image(self, parts: dict[str, tarfile.TarInfo], where: str) -> tarfile.TarInfo:
        found = [
            s
            for s in parts
            if (s == self.image if self.image else f".{s.rpartition('.')[2]}" in SUFFIXES)
        ]
        if len(found) != 1:
            raise UserError(
                f"{where} has the parts {', '.join(parts)}, of which one must be its image. Keep a "
                "sample's files together, and name the image's suffix with data.reader.image."
            )
        return parts[found[0]]

    def _label(self, parts: dict[str, tarfile.TarInfo], file: io.BufferedReader, where: str) -> str:
        suffix, _, field = self.label.partition(":")
        # The prefix `json:` may be left out.
        if not field and suffix not in parts and "json" in parts:
            suffix, field = "json", suffix
        if suffix not in parts:
            return ""
        file.seek(parts[suffix].offset_data)
        try:
            text = file.read(min(parts[suffix].size, _MAX_LABEL_BYTES)).decode("utf-8-sig")
            label = json.loads(text).get(field) if field else text
        except (ValueError, AttributeError) as error:
            raise UserError(
                f"{where}.{suffix} holds no label: {error}. See data.reader.label."
            ) from error
        # A list contains multi-label tags or regression targets.
        if isinstance(label, list):
            return tag_set(str(item).strip() for item in label)
        return "" if label is None else str(label).strip()


@dataclass(frozen=True)
class Shards(Source):
    """The encoded images inside tar shards, by row."""

    paths: list[Path]
    index: entries.Entry
    version: str

    def __len__(self) -> int:
        return self.index.rows

    def record(self, row: int) -> list[str]:
        """Return a sample's shard number, image offset, size and name, and label."""
        return self.index[row].tobytes().decode(errors="surrogateescape").split("\0", 4)

    def labels(self) -> list[str]:
        return [self.record(row)[4] for row in range(len(self))]

    def name(self, row: int) -> str:
        shard, _, _, name, _ = self.record(row)
        return f"{self.paths[int(shard)]}/{name}"

    def encoded(self, row: int) -> bytes:
        shard, offset, size = map(int, self.record(row)[:3])
        try:
            with stage("read"), open(self.paths[shard], "rb", buffering=0) as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise Unreadable(error.strerror) from error

    def fingerprint(self) -> str:
        return hash_of(self.version, self.index.values.tobytes())


def _by_sample(members: list[tarfile.TarInfo]) -> Iterator[tuple[str, dict[str, tarfile.TarInfo]]]:
    """Group a shard's files into samples, and yield each sample's key and its files by suffix.

    A sample's files share their path up to the first dot of the file name. For names that contain
    more dots, such as Roboflow's `1_jpg.rf.ab0.jpg`, the last dot is used.
    """

    def key(member: tarfile.TarInfo) -> str:
        folder, slash, name = member.name.rpartition("/")
        return folder + slash + name.partition(".")[0]

    for start, group in groupby(members, key):
        files_of_sample = list(group)
        stems = Counter(member.name.rpartition(".")[0] for member in files_of_sample)
        has_dots = start not in stems and min(stems.values()) > 1
        samples: dict[str, dict[str, tarfile.TarInfo]] = {}
        for member in files_of_sample:
            stem = member.name.rpartition(".")[0] if has_dots else start
            samples.setdefault(stem, {})[member.name[len(stem) + 1 :].lower()] = member
        yield from samples.items()


def _matches(pattern: Path) -> list[Path]:
    found: list[Path] = []
    for name in library("braceexpand", "webdataset").braceexpand(str(pattern), escape=False):
        paths = sorted(glob.glob(name)) if re.search(r"[*?]", name) else [name]
        if not paths or not Path(paths[0]).is_file():
            raise UserError(f"There is no shard {name}. Check the pattern {pattern}.")
        found += map(Path, paths)
    return found


_SHARDS = Form(
    "tar shards", lambda path: bool(_SHARD.fullmatch(path)), joins_all=True, expand=_matches
)
