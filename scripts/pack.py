"""Pack an image folder into WebDataset shards, LMDB, HDF5 or .npy arrays.

    python scripts/pack.py photos packed --format webdataset

The splits, the classes and the order of the images stay as they are. Only .npy decodes the images,
and takes the central square of each.
"""

import argparse
import io
import shutil
import sys
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

from stoker.cache.cache import Cache
from stoker.core.console import log, log_to_console, progress_bar
from stoker.core.errors import UserError, library
from stoker.core.paths import absolute, data_path, refuse_inside_data, rename, write_text
from stoker.images.crops import CenterCrop
from stoker.images.decode import SUFFIXES, is_image, suffix_of
from stoker.images.pixels import Pixels
from stoker.images.rules import program_of
from stoker.readers.folders import class_file_text
from stoker.readers.images.find import read_folders
from stoker.readers.images.listing import Listing
from stoker.readers.layout import Locations
from stoker.samples.labels import NO_LABEL, Vocabulary, order_classes

SHARD_IMAGES, COMMIT_IMAGES = 5000, 1000


def rows(listing: Listing) -> Iterator[int]:
    with progress_bar("packing", len(listing.source)) as bar:
        for row in range(len(listing.source)):
            yield row
            bar.update()


def webdataset(listing: Listing, labels: np.ndarray, stem: Path) -> None:
    for number, own in groupby(rows(listing), lambda row: row // SHARD_IMAGES):
        with tarfile.open(f"{stem}-{number:06d}.tar", "w") as tar:
            for row in own:
                suffix = suffix_of(listing.source.name(row))
                parts = {suffix if suffix in SUFFIXES else ".jpg": listing.source.encoded(row)}
                for suffix, data in (parts | {".cls": b"%d" % labels[row]}).items():
                    member = tarfile.TarInfo(f"{row:09d}{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def lmdb(listing: Listing, labels: np.ndarray, stem: Path) -> None:
    sizes = [Path(listing.source.name(row)).stat().st_size for row in range(len(labels))]
    room = int(1.1 * sum(sizes)) + 8192 * len(sizes) + (1 << 24)
    with library("lmdb", "lmdb").open(f"{stem}.lmdb", map_size=room) as database:
        for _, own in groupby(rows(listing), lambda row: row // COMMIT_IMAGES):
            with database.begin(write=True) as writing:
                for row in own:
                    writing.put(b"image-%09d" % (row + 1), listing.source.encoded(row))
                    writing.put(b"label-%09d" % (row + 1), b"%d" % labels[row])
                writing.put(b"num-samples", b"%d" % (row + 1))


def hdf5(listing: Listing, labels: np.ndarray, stem: Path) -> None:
    h5py = library("h5py", "hdf5")
    with h5py.File(f"{stem}.h5", "w") as file:
        file["labels"] = labels
        images = file.create_dataset("images", len(labels), h5py.vlen_dtype(np.uint8))
        for row in rows(listing):
            images[row] = np.frombuffer(listing.source.encoded(row), np.uint8)


def npy(listing: Listing, stem: Path, size: int) -> None:
    pixels, shape = Pixels(listing.source, size, 120), (len(listing.source), size, size, 3)
    crop = program_of(CenterCrop(size).rule())
    with open(f"{stem}_images.npy", "wb") as file:  # A mapped file would crash on a full disk.
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for row in rows(listing):
            file.write(crop.apply(pixels[row]).tobytes())
    if listing.labels is not None:
        np.save(f"{stem}_labels.npy", np.array(listing.labels))


def pack(source: str, target: str, form: str, size: int) -> None:
    folder = absolute(target)
    refuse_inside_data("the target", folder, [source])
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Name a new folder.")
    locations = Locations(data_path("the source", source), {}, Cache("none"))
    found = read_folders(locations)
    left_out = locations.tree.rest(locations.given(), is_image)
    left_out.say_ordinary()
    for text in left_out.warnings():
        log.warning(text)
    if any(listing.is_list for listing in found.splits.values()):
        raise UserError(f"A split of {source} is a list. Only class folders can be packed.")
    train = found.splits["train"]
    classes = order_classes(train.label_names(), train.where, "Give the folder above it.")
    names = "" if form == "npy" else class_file_text(classes)  # Arrays hold the names themselves.
    # A pack that was interrupted must not pass for a whole one.
    draft = folder.with_name(f"{folder.name}.unfinished")
    try:
        draft.mkdir(parents=True)
    except FileExistsError as error:
        raise UserError(f"{draft} is left from an earlier try. Delete it.") from error
    try:
        for split, listing in found.splits.items():
            numbers = Vocabulary.of_names(classes).numbers_in(
                listing.label_names(), split, listing.where
            )
            labels = np.array(
                [numbers[name] for name in listing.labels or ()] or [NO_LABEL] * len(listing)
            )
            if form == "npy":
                npy(listing, draft / split, size)
            else:
                WRITERS[form](listing, labels, draft / split)
        if names:
            write_text(draft / "classes.txt", names)
        if folder.exists():
            folder.rmdir()
        rename(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    log.info(f"Train on it with data={'arrays' if form == 'npy' else form} data.root={folder}")


WRITERS = {"webdataset": webdataset, "lmdb": lmdb, "hdf5": hdf5}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="class folders, or splits of them")
    parser.add_argument("target", help="a new folder")
    parser.add_argument("--format", choices=[*WRITERS, "npy"], required=True)
    parser.add_argument("--size", type=int, default=224, help="of the images in .npy")
    arguments = parser.parse_args()
    log_to_console()
    try:
        pack(arguments.source, arguments.target, arguments.format, arguments.size)
    except (UserError, OSError) as error:
        log.error(error)
        sys.exit(2)
