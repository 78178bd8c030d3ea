"""`task=bench`, `task=tune`, and what every run says of its own speed."""

import math
import multiprocessing
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import UserError
from stoker.core import parallel
from stoker.reports.summary import LoaderFacts, verdict
from stoker.runs.diagnosis.trials import ROUNDS, TrialRunner, clearly_faster
from stoker.runs.tasks.tune import PREFETCH, WORKERS, Choice, Search, confirm
from stoker.training.speed import steady_growth, tree_memory

from fixtures import PLANTED, slow

QUICK = (*PLANTED, "+data.train.suits_threads=true", "model.width=4")


def with_rates(monkeypatch, **rates):
    """The trials really run, and are then given these rates, so that no test depends on a clock.

    Each is a list of rates to go through again and again, or a function of the loader's settings.
    """
    for name, planted in rates.items():

        def trial(runner, *arguments, run=getattr(TrialRunner, name), planted=planted):  # noqa: B008
            done = run(runner, *arguments)
            if not callable(planted):
                planted.append(planted.pop(0))
            rate = planted(runner.data.loaders.settings) if callable(planted) else planted[-1]
            return replace(done, seconds=done.samples / rate)

        monkeypatch.setattr(TrialRunner, name, trial)


def bench():
    return stoker.run("task=bench", "task.seconds=0.05", "loader=single", *QUICK)


@pytest.mark.parametrize(
    ("loader", "model", "gain"), [(100, 400, "gain 300%"), slow(400, 100, "told from noise")]
)
def test_bench_names_the_slower_part(monkeypatch, capsys, loader, model, gain):
    with_rates(monkeypatch, loader_alone=[loader], model_alone=[model], together=[100])
    found, said = bench()["bench"], capsys.readouterr().out
    slower = "loader" if loader < model else "model"
    assert found["bottleneck"] == slower and f"the {slower} is the bottleneck" in said
    assert found["perfect_loader_gain"] == pytest.approx(model / 100 - 1) and gain in said
    assert {"read", "collate", "transfer"} <= found["stage_s"].keys()


def test_bench_never_shows_both_as_faster_than_a_part(monkeypatch, capsys):
    with_rates(monkeypatch, loader_alone=[130, 80, 99], model_alone=[90], together=[80, 120, 100])
    found, said = bench()["bench"], capsys.readouterr().out
    assert found["model_samples_per_s"] == found["together_samples_per_s"] == pytest.approx(100)
    assert found["trials"]["model"] == pytest.approx([90] * 3)
    assert "no faster than both, within noise" in said and "tie, within noise" in said


def test_a_stage_is_timed_without_those_inside_it(monkeypatch):
    monkeypatch.setattr(parallel, "time", SimpleNamespace(perf_counter=iter([0, 1, 5, 7]).__next__))
    with parallel.timed() as totals, parallel.stage("read"), parallel.stage("decode"):
        pass
    assert totals == {"read": 3, "decode": 4}


def test_noise_alone_is_rarely_taken_for_a_lead_and_a_real_lead_is_seen():
    pairs = np.random.default_rng(0).lognormal(0, 0.15, (1000, 2, ROUNDS))
    assert np.mean([clearly_faster(*pair) for pair in pairs]) < 0.035
    assert np.mean([clearly_faster(2 * one, other) for one, other in pairs]) > 0.98


@pytest.mark.parametrize(
    ("rates", "kept", "words"),
    [
        ([150, 160, 140, 155, 150], "found", "51% faster than the default"),
        ([92, 130, 95, 101, 120], "default", "tie in turns"),
        ([102] * 5, "default", "tie in turns"),
        ([70, 72, 71, 69, 70], "default", "beat the search's best"),
    ],
)
def test_a_winner_has_to_beat_the_default_in_turns(rates, kept, words):
    both = {"found": Choice("processes", 4, 2, False), "default": Choice("threads", 2, 2, False)}
    chosen, outcome = confirm(*both.values(), {both["found"]: rates, both["default"]: [100] * 5})
    assert chosen == both[kept] and words in outcome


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


def tune(monkeypatch, **rates):
    with_rates(monkeypatch, **rates)
    monkeypatch.setattr("stoker.runs.tasks.tune.TRIALS_IN_BUDGET", 10**6)  # Time never runs out.
    return stoker.run("task=tune", "task.seconds=1000", "loader=notebook", *QUICK)


@pytest.mark.slow
def test_tune_writes_a_preset_that_knows_its_host(monkeypatch):
    with pytest.raises(UserError, match="task=tune writes it"):
        stoker.datamodule(*QUICK, "loader=tuned")
    result = tune(monkeypatch, model_alone=[900], together=lambda s: 100 + 100 * s.num_workers)
    preset = Path("conf/loader/tuned.yaml")
    assert "900 samples/s" in preset.read_text(encoding="utf-8").splitlines()[1]
    settings = stoker.datamodule(*QUICK, "loader=tuned").loaders.settings
    assert settings.num_workers == result["loader"]["num_workers"] == 8 and not settings.warnings

    preset.write_bytes(preset.read_bytes().replace(b" cores", b"0 cores"))
    assert (
        "Run task=tune here"
        in stoker.datamodule(*QUICK, "loader=tuned").loaders.settings.warnings[0]
    )
    with pytest.raises(UserError, match="already is loader=auto"):
        stoker.run("task=tune", "task.name=auto", *QUICK)


def test_tune_says_when_the_model_is_the_bottleneck_and_keeps_the_simplest(monkeypatch, capsys):
    result = tune(monkeypatch, model_alone=[70], together=[92, 70, 88, 75, 66, 95, 80])
    found, said = result["tune"], capsys.readouterr().out
    assert found["bottleneck"] == "model" and "the model is the bottleneck" in said
    assert found["samples_per_s"] <= found["model_samples_per_s"]
    assert result["loader"]["num_workers"] == 0 and "tie in turns" in said


def test_a_run_that_waits_says_what_to_try():
    result = stoker.run(*QUICK, "loader=single", "trainer.max_epochs=1")
    speed, loader = result["speed"], LoaderFacts(workers=0, prefix="loader.")
    assert result["verdict"] == verdict(speed, loader)
    speed |= {"wait_share": 0.5, "training_s": 100, "first_batch_s": 1}
    assert "held training back. Pass loader.num_workers=" in verdict(speed, loader)
    speed |= {"training_s": 0.5, "first_batch_s": 0.01}
    assert "too short to matter" in verdict(speed, loader)
    speed |= {"wait_share": 0.01, "gpu_utilization": 0.4}
    assert "only 40% busy" in verdict(speed, loader)
    speed["gpu_utilization"] = 0.9
    assert "did not hold" in verdict(speed, loader)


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
