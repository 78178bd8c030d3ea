"""Each of the doctor's checks passes on a healthy setup, and fails on a planted fault."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from stoker.core.host import Host
from stoker.loading import LoaderRequest
from stoker.loading.settings import resolve
from stoker.runs.diagnosis import data_checks, host_checks
from stoker.samples.field import Workload

from fixtures import PLANTED, doctor, failed

HOST = Host("Linux", ("fork", "spawn"), 8, 16 * 10**9, 10**9, "cpu")
SETTINGS = resolve(LoaderRequest(engine="processes", num_workers=16), HOST, Workload(True, 10**7))
HEALTHY = (*PLANTED, "+data.val={_target_: own_data.Planted, start: 100}", "optim.lr=0.01")


@pytest.mark.parametrize(
    ("check", "overrides"),
    [
        ("readable", ["+data.train.fault=unreadable"]),
        ("classes", ["+data.train.fault=empty class"]),
        ("overlap", ["data.val.start=30"]),
        ("shuffling", ["sampler=sequential"]),
        ("validation", ["+data.val.fault=random"]),
        ("values", ["+data.train.fault=raw"]),
        ("pickling", ["+data.train.fault=lambda", "loader=auto"]),
        ("worker", ["+data.train.fault=state", "loader=auto"]),
        ("worker", ["+data.train.fault=dies in workers", "loader=windows_safe"]),
        ("learning", ["optim.lr=0"]),
        ("last batch", ["data.batch_sampler=[[0,1,2,3],[4,5,6,7],[8]]"]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_planted_fault_fails_its_check(check, overrides):
    result = doctor(*HEALTHY, "loader=notebook", "model.width=16", *overrides)
    assert result["status"] == "failed" and check in failed(result)
    if check != "last batch":  # That batch sampler does not shuffle either.
        assert list(failed(result)) == [check]


@pytest.mark.parametrize(
    ("check", "healthy", "faulty"),
    [
        (lambda n: host_checks.cores(replace(HOST, cores=n), SETTINGS), 8, 1),
        (
            lambda n: host_checks.memory(replace(HOST, available_ram=n), SETTINGS, 10**7),
            10**10,
            10**8,
        ),
        (
            lambda n: host_checks.shared_memory(replace(HOST, shared_memory=n), SETTINGS, 10**7),
            10**9,
            64 * 10**6,
        ),
        (lambda limit: host_checks.open_files(limit, SETTINGS), 1024, 256),
        (lambda free: host_checks.cache_disk(Path("cache"), free), 10**10, 10**6),
        (
            lambda path: host_checks.cache_disk(path, host_checks.free_space(path) and 10**10),
            Path("new/cache"),
            Path(__file__, "cache"),
        ),
        (lambda fault: host_checks.gpu(["RTX 4090"], fault), None, "it was built without CUDA"),
        (lambda device: data_checks.on_cpu([{"x": torch.ones(1, device=device)}]), "cpu", "meta"),
    ],
)
def test_a_planted_fact_fails_its_check(check, healthy, faulty):
    assert (check(healthy).status, check(faulty).status) == ("pass", "fail")
