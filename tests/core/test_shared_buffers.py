"""Batches on their way out of a worker process."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import fields
from stoker.core import buffers
from stoker.core.host import detect_host

from fixtures import noise, same_batches, slow

LARGE = 1 << 16
FORMS = [
    lambda tensor: tensor,
    lambda tensor: tensor.permute(2, 0, 1),
    lambda tensor: tensor[1:],
    lambda tensor: tensor[:1].clone().expand(5, -1, -1),
    lambda tensor: tensor[:0].clone(),
    lambda tensor: tensor[0, 0, 0].clone(),
    lambda tensor: tensor.to(torch.complex64).conj(),
]


def sent(ring, make):
    return pickle.loads(pickle.dumps(ring.parcel(make, serves_fields=False)))


@given(
    st.sampled_from(FORMS),
    st.sampled_from([torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.float64]),
    st.sampled_from([3, LARGE // 4]),
)
def test_any_tensor_arrives_as_it_left(form, dtype, side):
    tensor = form(torch.arange(4 * side).reshape(2, side, 2).to(dtype))
    got = sent(buffers.Ring(2), lambda: {"one": tensor, "again": [tensor, "text"]})
    assert got["one"] is got["again"][0] and got["again"][1] == "text"
    assert (got["one"].dtype, got["one"].stride()) == (tensor.dtype, tensor.stride())
    assert torch.equal(got["one"], tensor)


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 2)), max_size=12))
def test_a_buffer_that_the_user_holds_any_view_of_is_never_written_again(steps):
    ring, kept = buffers.Ring(3), []
    for number, (size, dropped) in enumerate(steps):
        batch = sent(ring, lambda: ring.collate([torch.full((LARGE,), number)] * size))  # noqa: B023
        kept.append((number, batch[-1, 5:].numpy()))
        del batch, kept[:dropped]
        assert all((view == own).all() for own, view in kept)


def photos():
    images = fields.Image([noise(70, 80, number) for number in range(40)], size=64)
    return stoker.Samples(image=images, label=fields.Classes([0, 1] * 20))


def loader_of(samples, **options):
    return stoker.DataLoader(samples, 2, True, augment="imagenet", seed=0, **options)


@pytest.mark.parametrize("start", [None, slow("spawn")])
def test_workers_finish_batches_in_a_few_buffers(start):
    samples, start = photos(), start or detect_host().start_methods[0]
    expected = [*loader_of(samples, num_workers=0)]
    with loader_of(samples, num_workers=2, multiprocessing_context=start) as loader:
        assert same_batches([*loader], expected)  # More are kept than there are buffers.
        gc.collect()
        addresses = {batch["image"].data_ptr() for _ in range(2) for batch in loader}
        mapped = [one for own in buffers._mapped.values() for one in own.values()]
        assert len(addresses) <= 8 and addresses <= {one.data_ptr() + 64 for one in mapped}


def test_workers_send_bytes_where_floats_would_not_fit(monkeypatch):
    small = replace(detect_host(), shared_memory=8 * 2 * 3 * 64 * 64)
    monkeypatch.setattr("stoker.loading.loader.detect_host", lambda kind: small)
    samples, start = photos(), small.start_methods[0]
    with loader_of(samples, num_workers=2, multiprocessing_context=start) as loader:
        batches = [*loader]
    assert same_batches(batches, [*loader_of(samples, num_workers=0)])
    assert {type(batch).__name__ for batch in batches} == {"Batch"}


SCRIPT = """
import time, torch, stoker
data = [(torch.zeros(100_000), torch.zeros(4000))] * 64
for number, batch in enumerate(stoker.DataLoader(data, 4, num_workers=2)):
    if number == 8:
        time.sleep(1)  # The workers fill the pipe.
        print("ready", flush=True)
        time.sleep(60)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="looks into /dev/shm")
def test_a_kill_leaves_no_shared_memory_and_no_worker():
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"ready\n"
        workers = psutil.Process(run.pid).children()
        maps = [
            line
            for p in (run, *workers)
            for line in Path(f"/proc/{p.pid}/maps").read_text("utf-8").splitlines()
        ]
        shared = [line for line in maps if "/dev/shm/torch" in line]
        os.kill(run.pid, signal.SIGKILL)
    assert len(workers) == 2 and shared and all(line.endswith("(deleted)") for line in shared)
    deadline = time.monotonic() + 30
    while any(worker.is_running() and worker.status() != "zombie" for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.2)
