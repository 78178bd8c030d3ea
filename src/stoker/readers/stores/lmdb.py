"""Encoded images and their labels in an LMDB database. The manual gives the key layout."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stoker.core.errors import UserError, library, some_of
from stoker.core.hashing import hash_of
from stoker.core.parallel import stage
from stoker.images.decode import Unreadable
from stoker.images.sources import Source
from stoker.readers.images.listing import Found, Listing
from stoker.readers.layout import Form, Locations, files_by_split
from stoker.readers.stores.shared import Handle, found_in, only_store, with_columns


@dataclass(frozen=True)
class LmdbReader:
    """The reader of `data=lmdb`, which finds each split's database and reads its labels.

    Args:
        count_key: The key that stores the number of samples.
        image_key: The key of an encoded image, with a `%d` format for the sample's number. Samples
            may be numbered from 0 or from 1.
        label_key: The key of a label, in the same format.

    Example:
        >>> reader = LmdbReader(image_key="img-%d", label_key="cls-%d")
        >>> splits = read_images(reader, ImageOptions(root="pets"), ModelInputs(), Context())
    """

    count_key: str = "num-samples"
    image_key: str = "image-%09d"
    label_key: str = "label-%09d"

    def __post_init__(self) -> None:
        try:
            self.image_key % 0, self.label_key % 0
        except (TypeError, ValueError) as error:
            raise UserError(
                "Each key of an LMDB database needs one %d, as in label-%09d."
            ) from error

    def __call__(self, locations: Locations) -> Found:
        stores, splits = files_by_split(locations, _DATABASES), dict[str, Listing]()
        labelled = replace(self, label_key=str(locations.sniffer.label_column or self.label_key))
        for split, paths in stores.items():
            path = only_store(paths, split)

            def column(key: str, path: Path = path) -> list[str]:
                return list(replace(self, label_key=key).listing(path).labels or ())

            splits |= with_columns(labelled.listing(path), split, column, locations, list(stores))
        first = stores["train"][0]
        return found_in(locations, splits, first.parents[first.name == "data.mdb"])

    def listing(self, path: Path) -> Listing:
        """List a database's images, with the labels that are stored under `label_key`."""
        handle = Handle(path, _open)
        with handle.get().begin() as reading:
            count = reading.get(self.count_key.encode(), b"")
            if not count.strip().isdigit():
                keys = [
                    key
                    for key, _ in zip(
                        reading.cursor().iternext(values=False), range(6), strict=False
                    )
                ]
                raise UserError(
                    f"{path} has no number under the key {self.count_key}. Its first keys are "
                    f"{some_of(keys, 5)}. Set data.reader.count_key, image_key and label_key."
                )
            if int(count) > handle.get().stat()["entries"]:
                raise UserError(
                    f"{path} has too few keys for the {int(count):,} samples that its "
                    f"{self.count_key} declares. Write the database again."
                )
            first = int(reading.get((self.image_key % 0).encode()) is None)
            keys = [(self.label_key % n).encode() for n in range(first, first + int(count))]
            labels = [reading.get(key, b"").decode(errors="replace").strip() for key in keys]
        for key, label in zip(keys, labels, strict=True) if any(labels) else ():
            if not label or not label.isprintable() or "\ufffd" in label:
                raise UserError(
                    f"{path} has no text under the key {key.decode()}. Write it as UTF-8."
                )
        return Listing(str(path), Database(handle, self.image_key, first, int(count)), labels)


@dataclass(frozen=True)
class Database(Source):
    """The encoded images of one LMDB database, by row."""

    handle: Handle
    image_key: str
    # The number of the first sample, which is 0 or 1.
    first: int
    count: int

    def __len__(self) -> int:
        return self.count

    def name(self, row: int) -> str:
        return f"{self.handle.path}, key {self.image_key % (self.first + row)}"

    def encoded(self, row: int) -> bytes:
        with stage("read"), self.handle.get().begin() as reading:
            data = reading.get((self.image_key % (self.first + row)).encode())
        if data is None:
            raise Unreadable("there is no such key")
        return data

    def fingerprint(self) -> str:
        return hash_of(self.handle.version, self.image_key, self.count)


def _is_database(path: str) -> bool:
    return path.endswith((".lmdb", ".mdb")) and not path.endswith("lock.mdb")


_DATABASES = Form("LMDB database", _is_database, joins_all=True)


def _open(path: Path) -> Any:
    lmdb = library("lmdb", "lmdb")
    try:
        # With a lock, LMDB would write a file into the user's folder.
        database = lmdb.open(str(path), subdir=False, readonly=True, lock=False, readahead=False)
    except lmdb.Error as error:
        raise UserError(f"{path} cannot be opened as LMDB: {error}. Copy it again.") from error
    if path.stat().st_size < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
        # Reading past the end of a truncated file would cause a bus error.
        database.close()
        raise UserError(f"{path} is cut off. Copy it again.")
    return database
