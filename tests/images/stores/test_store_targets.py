"""Tags and values in each store."""

import io
import json
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

import stoker

from fixtures import noise
from image_fixtures import TINY_RUN

MARKS = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 0]] * 3)
PIXELS = np.stack([noise(16, 16, seed) for seed in range(12)])


def encoded(row):
    Image.fromarray(PIXELS[row]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def hdf5(folder, kind):
    with pytest.importorskip("h5py").File(folder / "train.h5", "w") as file:
        file["images"], file["labels"] = PIXELS, MARKS
    return ["data=hdf5"]


def webdataset(folder, kind):
    with tarfile.open(folder / "train.tar", "w") as tar:
        for row, marks in enumerate(MARKS):
            own = json.dumps({"y": (marks.nonzero()[0] if kind == "tags" else marks).tolist()})
            for suffix, contents in (("png", encoded(row)), ("json", own.encode())):
                member = tarfile.TarInfo(f"{row}.{suffix}")
                member.size = len(contents)
                tar.addfile(member, io.BytesIO(contents))
    return ["data=webdataset", "data.reader.label=json:y"]


def lmdb(folder, kind):
    with (
        pytest.importorskip("lmdb").open(str(folder / "train")) as own,
        own.begin(write=True) as to,
    ):
        to.put(b"num-samples", b"12")
        for row, marks in enumerate(MARKS):
            to.put(b"image-%09d" % (row + 1), encoded(row))
            to.put(
                b"label-%09d" % (row + 1), (";".join(map(str, marks.nonzero()[0])) or ";").encode()
            )
    return ["data=lmdb", "data.tag_separator=;"]


@pytest.mark.parametrize(
    ("store", "kind"),
    [
        (hdf5, "tags"),
        (hdf5, "values"),
        (webdataset, "tags"),
        (webdataset, "values"),
        (lmdb, "tags"),
    ],
)
@pytest.mark.slow
def test_each_sample_gets_its_own_row(load, tmp_path, store, kind):
    (root := tmp_path / "store").mkdir()
    if kind == "tags":
        (root / "classes.txt").write_text("x\ny\nz\n", encoding="utf-8")
    command = (*store(root, kind), f"data.targets={kind}", "sampler=sequential")
    data = load(root, *command, "data.val_share=0")
    labels = torch.cat([batch["label"] for batch in data.train_dataloader()])
    assert labels.tolist() == MARKS.tolist() and data.classes == list("xyz") * (kind == "tags")
    if store is hdf5:
        own = (f"data.root={root}", "trainer.max_epochs=1", "data.val_share=0.3")
        assert stoker.run(*command, *TINY_RUN, *own)["metrics"]["val_loss"] > 0
