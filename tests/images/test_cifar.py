import hashlib
import io
import os
import pickle
import socket
import struct
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

import stoker
from stoker import UserError
from stoker.readers import bucket
from stoker.readers.images.cifar import generate_sample

from fixtures import datamodule
from image_fixtures import write_tree

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 3072), np.uint8)
LABELS = [n % 10 for n in range(20)]
NAMES = [f"class {letter}" for letter in "zyxwvutsrq"]  # The archive's order is not the alphabet's.


def python2_batch(pixels, labels):
    """The opcodes that Python 2 wrote for a dict with an array, as in the official files."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\0K\1\x87R(K\3" + text(b"|") + b"NNNK\0tb"
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    )
    array += b"(K\1K" + bytes([len(pixels)]) + b"M\0\x0c\x86" + dtype + b"\x89"
    array += text(pixels.tobytes()) + b"tb"
    numbers = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\2}(" + text(b"data") + array + text(b"labels") + numbers + b"u."


def edition(name):
    ten = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    if name == "10-binary":
        records = np.hstack([np.uint8(LABELS)[:, None], PIXELS]).tobytes()
        names = "\n".join(NAMES).encode() + b"\n\n"
        return {f"{stem}.bin": records for stem in ten} | {"batches.meta.txt": names}
    if name == "100-binary":
        records = np.hstack([np.uint8([[0, label] for label in LABELS]), PIXELS]).tobytes()
        names = "\n".join(NAMES).encode()
        return {"train.bin": records, "test.bin": records, "fine_label_names.txt": names}
    if name == "100-python":
        pixels = np.asfortranarray(PIXELS)
        batch = pickle.dumps({"data": pixels, "fine_labels": LABELS, "coarse_labels": [0] * 20}, 2)
        return {"train": batch, "test": batch, "meta": pickle.dumps({"fine_label_names": NAMES})}
    batch = python2_batch(PIXELS, LABELS)
    if name == "10-resaved":
        batch = pickle.dumps({b"data": np.asfortranarray(PIXELS), b"labels": LABELS}, 5)
    return dict.fromkeys(ten, batch) | {"batches.meta": pickle.dumps({"label_names": NAMES})}


def archive(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(f"cifar-batches/{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def cifar(*overrides):
    return stoker.datamodule("data=cifar", "loader=single", *overrides)


@pytest.mark.parametrize(
    "name", ["10-python", "10-resaved", "10-binary", "100-python", "100-binary"]
)
@pytest.mark.parametrize("form", ["cifar.tar.gz", "unpacked/cifar-batches", "unpacked"])
def test_official_files_give_their_pixels_and_labels(tmp_path, name, form):
    (tmp_path / "cifar.tar.gz").write_bytes(archive(edition(name)))
    (tmp_path / "unpacked/cifar-batches").mkdir(parents=True)
    for file, data in edition(name).items():
        (tmp_path / "unpacked/cifar-batches" / file).write_bytes(data)
    data = datamodule(tmp_path / form, "data=cifar", "loader=single")
    assert (data.summary.name, data.classes) == (f"cifar{name.split('-')[0]}", NAMES)
    batch = next(iter(data.test_dataloader()))
    assert torch.equal(batch["image"], torch.from_numpy(PIXELS).view(20, 3, 32, 32))
    assert batch["label"].tolist() == LABELS


def test_class_folders(tmp_path):
    root = write_tree(tmp_path / "mine", *(f"train/{name}/1.png" for name in NAMES))
    summary = cifar(f"data.root={root}").summary
    assert (summary.name, summary.is_sample, summary.counts["train"]) == ("cifar10", False, 10)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (archive(edition("10-python") | {"test_batch": pickle.dumps(MakesAFolder())}), "mkdir"),
        (archive(edition("10-python"))[:9000], ""),
        (archive({"batches.meta": edition("10-python")["batches.meta"]}), "data_batch_1"),
        (archive({"cat.jpg": b""}), "none of CIFAR's files"),
        (b"not an archive", ""),
    ],
    ids=["code", "cut", "incomplete", "other", "junk"],
)
def test_a_bad_archive_is_refused_and_its_code_never_runs(tmp_path, data, cause):
    (tmp_path / "cifar.tar.gz").write_bytes(data)
    with pytest.raises(UserError, match=f"cifar.tar.gz is not a whole copy.*{cause}"):
        cifar(f"data.root={tmp_path / 'cifar.tar.gz'}")
    assert not Path("ran").exists()


@pytest.fixture
def server():
    body = archive(edition("10-python"))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            httpd.requests += 1
            self.send_response(httpd.status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: httpd.length])

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.requests, httpd.status, httpd.length = 0, 200, None
        httpd.url = f"data.url=http://127.0.0.1:{httpd.server_port}/cifar.tar.gz"
        httpd.md5 = f"data.md5={hashlib.md5(body).hexdigest()}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.shutdown()


def test_the_download_happens_once(server):
    for _ in range(2):
        summary = cifar(server.url, server.md5).summary
        assert (summary.name, summary.is_sample, summary.counts["test"]) == ("cifar10", False, 20)
    assert server.requests == 1


def test_a_wrong_or_cut_off_download_is_an_error_and_is_not_kept(server, tmp_path):
    with pytest.raises(UserError, match="checksum"):
        cifar(server.url)
    server.length = 5000
    with pytest.raises(UserError, match="ended after 5,000"):
        cifar(server.url, server.md5)
    assert not [path for path in (tmp_path / "cache/downloads").iterdir() if path.suffix != ".lock"]


def test_a_server_that_never_answers_times_out(monkeypatch):
    monkeypatch.setattr(bucket, "TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"data.url=http://127.0.0.1:{silent.getsockname()[1]}/cifar.tar.gz"
        with pytest.raises(UserError, match=r"cannot be reached \(timed out\).*data\.root"):
            cifar(url, "data.allow_sample=false")


@pytest.mark.slow
def test_the_sample_is_announced_at_the_start_at_the_end_and_in_the_result(server, capsys):
    server.status = 503
    result = stoker.run("data=cifar", server.url, "experiment=smoke", "model.width=4")
    assert (result["data"]["is_sample"], result["data"]["name"]) == (True, "generated_shapes")
    said = capsys.readouterr()
    for text in (said.err, said.out.splitlines()[-1], result["data"]["sample_note"]):
        assert "NOT cifar10" in text
        assert "data.root=PATH" in text


def test_a_missing_root_never_falls_back(server):
    with pytest.raises(UserError, match="does not exist"):
        cifar("data.root=nowhere", server.url, server.md5)
    assert server.requests == 0


@pytest.mark.slow
def test_the_sample_cannot_be_solved_by_a_linear_model():
    splits = generate_sample("").splits
    train, test = (
        splits[name].source.pixels[:, ::2, ::2].reshape(-1, 768) / 255 for name in splits
    )
    names, labels = np.unique(splits["train"].labels, return_inverse=True)
    weights = np.linalg.solve(train.T @ train + np.eye(768), train.T @ np.eye(10)[labels])
    assert np.mean(names[(test @ weights).argmax(axis=1)] == splits["test"].labels) < 0.25
