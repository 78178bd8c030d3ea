"""`task=bench`, `task=tune`, and what every run says of its own speed."""

import math
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import UserError
from stoker.diagnosis.search import PREFETCH, WORKERS, Choice, Search
from stoker.reports.advice import verdict
from stoker.training.resources import steady_growth, tree_memory

from fixtures import PLANTED

SLOW_DATA = (*PLANTED, "+data.train.delay=0.005", "+data.train.suits_threads=true")
SLOW_MODEL = (*PLANTED, "~model", "+model={_target_: own_data.SlowNet, delay: 0.05}")


def test_bench_names_a_delay_in_the_dataset():
    result = stoker.run(
        "task=bench", "task.seconds=1", "loader=single", *SLOW_DATA, "++data.train.delay=0.02"
    )
    stages = result["bench"]["stage_s"]
    assert (result["bench"]["bottleneck"], max(stages, key=stages.get)) == ("loader", "read")
    assert result["bench"]["perfect_loader_gain"] > 1 and result["speed"]["wait_share"] > 0.5


def test_bench_names_a_delay_in_the_model():
    result = stoker.run("task=bench", "task.seconds=1", "loader=single", *SLOW_MODEL)
    assert result["bench"]["bottleneck"] == "model"


@given(st.integers(1, 32), st.floats(0.3, 2), st.floats(1, 40), st.booleans())
def test_the_search_finds_the_cheapest_of_the_best(useful, processes_speed, ceiling, can_pin):
    def rate(choice):
        workers = min(choice.num_workers, useful) or 0.9
        speed = processes_speed if choice.engine == "processes" and choice.num_workers else 1
        return min(ceiling, workers * speed * (0.8 if choice.prefetch_factor == 1 else 1))

    search = Search(rate, lambda choice: choice.num_workers <= 16, ceiling, math.inf)
    chosen = search.run(["threads", "processes"], can_pin)
    grid = [
        Choice(e, w, p, False)
        for e in ("threads", "processes")
        for w in WORKERS[:5]
        for p in PREFETCH
    ]
    assert rate(chosen) >= 0.94 * max(map(rate, grid)) and chosen.num_workers <= 16
    assert not [c for c in search.rates if rate(c) >= rate(chosen) and c.cost() < chosen.cost()]
    assert len(search.rates) < len(grid) / 2


def test_a_lucky_trial_is_repeated_and_the_budget_is_kept():
    lucky = {Choice("threads", 4, 2, False): [1.1]}

    def rate(choice):
        return (lucky.get(choice) or [0.97 if choice.num_workers > 1 else 1.0]).pop()

    assert Search(rate, lambda choice: True, 9, math.inf).run(["threads"], False).num_workers == 0
    late = Search(rate, lambda choice: True, 9, deadline=0)
    assert late.run(["threads"], False).num_workers == 0 and len(late.rates) == 1


def test_tune_writes_a_preset_that_knows_its_host(capsys):
    with pytest.raises(UserError, match="task=tune writes it"):
        stoker.datamodule(*SLOW_DATA, "loader=tuned")
    result = stoker.run("task=tune", "task.seconds=8", "loader=notebook", *SLOW_DATA)
    preset = Path("conf/loader/tuned.yaml")
    assert "samples/s" in preset.read_text(encoding="utf-8").splitlines()[1]
    settings = stoker.datamodule(*SLOW_DATA, "loader=tuned").settings
    assert settings.num_workers == result["loader"]["num_workers"] > 1 and not settings.warnings

    preset.write_bytes(preset.read_bytes().replace(b" cores", b"0 cores"))
    assert (
        "Run task=tune here" in stoker.datamodule(*SLOW_DATA, "loader=tuned").settings.warnings[0]
    )
    with pytest.raises(UserError, match="already is loader=auto"):
        stoker.run("task=tune", "task.name=auto", *SLOW_DATA)


def test_tune_says_when_the_model_is_the_bottleneck(capsys):
    result = stoker.run("task=tune", "task.seconds=12", *SLOW_MODEL, "model.delay=0.2")
    assert result["tune"]["bottleneck"] == "model"
    assert "the model is the bottleneck" in capsys.readouterr().out


def test_a_run_that_waits_says_what_to_try():
    result = stoker.run(*SLOW_DATA, "loader=single", "trainer.max_epochs=3")
    assert "held training back. Try loader.num_workers=2" in result["verdict"]
    result["speed"] |= {"wait_share": 0.01, "gpu_utilization": 0.4}
    assert "only 40% busy" in verdict(result, False)
    result["speed"]["gpu_utilization"] = 0.9
    assert "did not hold" in verdict(result, False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and Linux's shares of pages")
def test_pages_that_workers_share_are_counted_once():
    shared, context = np.ones(300_000_000, np.uint8), multiprocessing.get_context("fork")
    alone, done = tree_memory(psutil.Process())[0], context.Event()
    workers = [context.Process(target=done.wait) for _ in range(3)]
    for worker in workers:
        worker.start()
    together = tree_memory(psutil.Process())[0]
    done.set()
    for worker in workers:
        worker.join()
    assert shared.nbytes < together < alone + shared.nbytes


def test_only_growth_that_goes_on_is_reported():
    gigabyte = 10**9
    assert steady_growth([gigabyte + n * 10**7 for n in range(100)]) == 6 * 10**8
    assert not steady_growth([gigabyte + min(n, 40) * 10**8 for n in range(100)])  # A cache fills.
    assert not steady_growth([gigabyte + n % 10 * 10**8 for n in range(100)])
