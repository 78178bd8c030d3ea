import multiprocessing
import os
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from stoker import DataLoader, UserError
from stoker.data import Context
from stoker.loading import LoaderRequest, Sequential
from stoker.loading.plan import Plan
from stoker.loading.pool import WorkerPool
from stoker.loading.samplers import PlanSampler
from stoker.loading.served import PassOptions, Served
from stoker.samples.field import Workload

from fixtures import PLANTED, python
from planted import Probe

ROWS = [[n, n + 1] for n in range(0, 20, 2)]
POOLS = ["threads", "processes"]
OF_EARLIER_TESTS = set()  # A loader that nobody closed keeps its workers until it is collected.


def all_workers():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("loader-")]
    return {*threads, *multiprocessing.active_children()}


def live_workers():
    return all_workers() - OF_EARLIER_TESTS


@pytest.fixture
def loaders():
    OF_EARLIER_TESTS.update(all_workers())
    engines = []

    def make(engine, fetcher=None, **request):
        fetcher = fetcher or Probe()
        request = (
            {"num_workers": 0} | request
            if engine == "inline"
            else {"engine": engine, "num_workers": 2} | request
        )
        fetchers = {"train": fetcher, "val": fetcher}
        engines.append(WorkerPool(fetchers, Context(LoaderRequest(**request)), Workload(True, 1)))
        plan = Plan(np.zeros(20), Sequential(), 2, seed=0, train=True)
        served = (Served(range(20), split, engines[-1], False, PassOptions) for split in fetchers)
        return [DataLoader(range(20), 2, sampler=PlanSampler(plan), collate_fn=s) for s in served]

    yield make
    for engine in engines:
        engine.close()
    assert not live_workers()


@pytest.mark.parametrize("engine", POOLS)
def test_workers_start_late_serve_every_split_and_use_one_thread_each(loaders, engine):
    own_threads = torch.get_num_threads()
    train, val = loaders(engine)
    iter(train)  # Lightning makes an iterator that it throws away.
    assert not live_workers()
    assert train.state_dict()["epoch"] == 0
    batches = [*train, *val, *train]
    assert [batch["rows"] for batch in batches] == ROWS * 3
    workers = {tuple(batch["worker"]) for batch in batches}
    assert len(workers) <= 2
    assert (os.getpid(), threading.get_ident()) not in workers
    assert {tuple(batch["threads"]) for batch in batches} == {(1, 1)}
    assert torch.get_num_threads() == own_threads
    assert (train.state_dict()["epoch"], train.last_count) == (2, len(ROWS[-1]))


@pytest.mark.parametrize("engine", ["inline", *POOLS])
def test_a_pass_survives_other_passes_in_its_middle(loaders, engine):
    train, val = loaders(engine)
    seen = []
    for step, batch in enumerate(train):
        seen.append(batch["rows"])
        if step in (2, 8):
            assert [batch["rows"] for batch in val] == ROWS
        if step == 5:
            assert next(iter(val))["rows"] == ROWS[0]
    assert seen == ROWS


def test_workers_that_are_not_persistent_end_with_their_pass(loaders):
    train, _ = loaders("processes", num_workers=1, persistent_workers=False)
    first = {batch["worker"][0] for batch in train}
    assert not live_workers()
    assert not first & {batch["worker"][0] for batch in train}


def test_threads_run_no_further_ahead_than_the_prefetch_factor(loaders):
    fetched = []

    def fetcher(rows, seed):
        fetched.append(rows[0])

    fetcher.suits_threads = True
    train, _ = loaders("threads", fetcher, prefetch_factor=2)
    for consumed, _ in enumerate(train, 1):
        assert len(fetched) <= consumed + 4
    assert len(fetched) == 10


def test_global_generators_are_seeded_for_each_batch_and_then_restored(loaders):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, draws = states(), {}
    for engine in ("inline", "processes"):
        train, _ = loaders(engine, Probe(suits_threads=False))
        draws[engine] = [tuple(batch["draws"]) for batch in [*train, *train]]
    assert draws["inline"] == draws["processes"]
    assert all(len(set(column)) == 20 for column in zip(*draws["inline"], strict=True))
    assert states() == before


@pytest.mark.parametrize("engine", POOLS)
def test_worker_init_fn_runs_in_each_worker(loaders, engine):
    list(loaders(engine, worker_init_fn="planted.note_worker")[0])
    assert sorted(path.name for path in Path().iterdir()) == ["worker-0", "worker-1"]
    with pytest.raises(ZeroDivisionError, match="planted in init"):
        list(loaders(engine, worker_init_fn="planted.broken_init")[0])
    with pytest.raises(UserError, match=r"worker_init_fn=planted\.nothing cannot be imported"):
        list(loaders(engine, worker_init_fn="planted.nothing")[0])


@pytest.mark.parametrize("engine", ["inline", *POOLS])
def test_an_error_arrives_as_itself_with_the_samples_path(loaders, engine):
    with pytest.raises(ZeroDivisionError, match=r"(?s)planted.*while loading sample-5\.jpg"):
        list(loaders(engine, Probe(fault="raise"))[0])


def test_a_killed_worker_is_reported_with_the_samples_path(loaders):
    train, _ = loaders("processes", Probe(fault="die"), num_workers=1)
    with pytest.raises(RuntimeError, match=r"(?s)exited unexpectedly.*loading sample-5\.jpg"):
        try:
            list(train)
        except RuntimeError as error:  # As the data module does, for a death between batches.
            train.pool.close(error)
            raise


@pytest.mark.slow
def test_timeout_names_the_sample_that_a_thread_hangs_on(loaders):
    release = threading.Event()
    with pytest.raises(TimeoutError, match=r"loader\.timeout=0\.5.*sample-5\.jpg"):
        list(loaders("threads", Probe(fault="hang", extra=release), timeout=0.5)[0])
    release.set()
    for thread in live_workers():
        thread.join()


@pytest.mark.skipif(sys.platform != "linux", reason="a spawned worker starts too slowly")
@pytest.mark.slow
def test_timeout_names_the_sample_that_a_process_hangs_on_and_ends_it(loaders):
    with pytest.raises(TimeoutError, match=r"loader\.timeout=2.*sample-5\.jpg"):
        list(loaders("processes", Probe(fault="hang"), timeout=2, start_method="fork")[0])


def local_instance():
    class Local:
        pass

    return Local()


@pytest.mark.parametrize(
    ("extra", "named"),
    [(lambda: 0, "<lambda>"), (local_instance(), "Local"), (threading.Lock(), "A lock")],
)
def test_what_cannot_be_pickled_is_named_before_any_worker_starts(loaders, extra, named):
    with pytest.raises(UserError, match=f"{named} cannot be sent.*loader=notebook"):
        list(loaders("processes", Probe(extra=extra), start_method="spawn")[0])


def test_a_class_from_a_notebook_cell_is_named_before_any_worker_starts(loaders, monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    defined_in_notebook = type("Mine", (), {"__module__": "__main__"})
    with pytest.raises(UserError, match=r"Mine cannot be sent.*defined in a notebook"):
        list(loaders("processes", Probe(extra=defined_in_notebook()), start_method="spawn")[0])


@pytest.mark.slow
@pytest.mark.new_interpreters
def test_a_script_with_no_main_guard_gets_one_message():
    Path("unguarded.py").write_text(
        "import sys, stoker\n"
        "try:\n"
        f"    dm = stoker.datamodule(*{PLANTED}, 'loader.start_method=spawn')\n"
        "    next(iter(dm.train_dataloader()))\n"
        "except stoker.UserError as error:\n"
        "    sys.exit(str(error))\n",
        encoding="utf-8",
    )
    ran = python("unguarded.py")
    assert ran.stderr.count("unguarded.py has no main guard") == 1
    assert "Traceback" not in ran.stderr
