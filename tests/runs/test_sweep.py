import json
import os
import sys
from pathlib import Path

import pytest
from PIL import Image

from stoker.core.console import log_to_console
from stoker.reports.ranking import Job, Ranking
from stoker.reports.sweep import report_sweep

from fixtures import PLANTED, TRAIN_PY, python, result_of, table, write

SHORT = (*PLANTED, "trainer.max_epochs=1", "run_dir=扫 1")


def job(name, *overrides, rate=100.0, score=0.5, workers=0, mode="max", metric="val_accuracy"):
    loader = {"engine": "threads", "num_workers": workers, "pin_memory": False}
    result = {"status": "finished", "loader": loader, "speed": {"samples_per_s": rate}}
    result["monitor"] = {"metric": metric, "mode": mode, "value": score}
    return Job(str(name), list(overrides), result | {"data": {"counts": {"val": 2500}}})


def ranks(*jobs):
    return [(entry.jobs[0].name, entry.rank) for entry in Ranking(list(jobs)).entries]


def test_loader_sweeps_rank_by_speed_and_a_difference_within_noise_is_a_tie():
    jobs = [
        job(n, f"loader.num_workers={n}", workers=n, rate=rate, score=1 / rate)
        for n, rate in enumerate([100, 200, 202, 150])
    ]
    assert ranks(*jobs) == [("2", 1), ("1", 1), ("3", 3), ("0", 4)]


def test_jobs_with_the_same_settings_are_marked_and_show_how_large_the_noise_is():
    grid = [(0, 2, 100), (0, 4, 130), (2, 2, 125)]
    jobs = [
        job(n, f"loader.num_workers={w}", f"loader.prefetch_factor={p}", workers=w, rate=rate)
        for n, (w, p, rate) in enumerate(grid)
    ]
    assert ranks(*jobs) == [("2", 1), ("1", 1), ("0", 1)]
    report_sweep(jobs, Path())
    assert [row["same_as"] for row in table("sweep.csv")] == ["", "0", ""]


def test_other_sweeps_rank_by_the_metric_averaged_over_seeds():
    losses = {"0.1": (0.30, 0.32), "0.2": (0.29, 0.35), "0.4": (0.5, 0.52)}
    jobs = [
        job(lr, f"optim.lr={lr}", f"seed={seed}", score=loss, mode="min", metric="val_loss")
        for lr, pair in losses.items()
        for seed, loss in enumerate(pair)
    ]
    assert ranks(*jobs) == [("0.1", 1), ("0.2", 1), ("0.4", 3)]
    single = [job(n, f"optim.lr={n}", score=score) for n, score in enumerate([0.5, 0.51, 0.6])]
    assert ranks(*single) == [("2", 1), ("1", 2), ("0", 2)]


@pytest.mark.parametrize(
    ("jobs", "answer"),
    [
        (
            [job(n, f"loader.num_workers={n}", workers=n, rate=100 + n) for n in (4, 2, 1)],
            "all 3 are within noise of each other\nkeep    loader.num_workers=1 (the simplest",
        ),
        (
            [job(n, f"optim.lr={n}", score=s) for n, s in enumerate([0.1, 0.9, 0.901])],
            "the best 2 are within noise of each other\nkeep    optim.lr=2 (the best mean",
        ),
        (
            [job(n, f"optim.lr={n}", score=1 + n, metric="val_loss", mode="min") for n in (0, 1)],
            "leader  optim.lr=0 (its lead may be noise",
        ),
    ],
    ids=["speeds", "accuracies", "losses of one seed"],
)
def test_no_winner_is_named_on_a_tie_or_with_unknown_noise(jobs, answer, capsys):
    log_to_console()
    report_sweep(jobs, Path())
    said = capsys.readouterr().out
    assert answer in said and "winner" not in said


@pytest.mark.parametrize(
    ("gains", "answer"),
    [
        ((0.05, 0.052, 0.048), "winner  trick=1\nversus  trick=0: the mean difference is 0.0500, "),
        ((0.05, 0.052, 0.048), "a 95% interval of 0.0450 to 0.0550, over 3 pairs by seed"),
        ((0.09, 0.001, 0.002), "keep    trick=1 (the best mean of them)"),
        # The job of the hardest seed failed, which must not flatter the other setting.
        ((None, -0.05, -0.049), "winner  trick=0"),
    ],
)
def test_settings_are_compared_in_pairs_by_seed(gains, answer, capsys):
    log_to_console()
    jobs = [job(seed, "trick=0", f"seed={seed}", score=0.6 + seed / 10) for seed in range(3)]
    jobs += [
        job(3 + seed, "trick=1", f"seed={seed}", score=0.6 + seed / 10 + gain)
        for seed, gain in enumerate(gains)
        if gain is not None
    ]
    report_sweep(jobs, Path())
    assert answer in capsys.readouterr().out


def test_swept_text_stays_text(capsys):
    log_to_console()
    report_sweep([job(0, "data.root='=[red] $a$ b'", score=0.9), job(1, "data.root=猫")], Path())
    assert "=[red] $a$ b" in capsys.readouterr().out
    assert [row["data.root"] for row in table("sweep.csv")] == ["'=[red] $a$ b", "猫"]


@pytest.mark.slow
@pytest.mark.new_interpreters
def test_a_killed_or_failed_job_is_shown_and_a_rerun_skips_what_finished():
    inline = "loader.num_workers=0"
    ran = python(TRAIN_PY, *SHORT, "-m", inline, "+data.train.fault=killed,null,unreadable")
    assert ran.returncode == 1
    rows = table("扫 1/sweep.csv")
    assert [(r["job"], r["status"]) for r in rows] == [
        ("1", "finished"),
        ("0", "killed"),
        ("2", "failed"),
    ]
    assert float(rows[0]["peak_memory_bytes"]) > 1e8 and Image.open("扫 1/sweep.png").width > 500
    assert "winner  +data.train.fault=null" in ran.stdout
    assert "Memory may have run out" in Path("扫 1/0/run.log").read_text(encoding="utf-8")
    assert "OSError: planted" in Path("扫 1/2/run.log").read_text(encoding="utf-8")

    before = Path("扫 1/1/result.json").read_bytes()
    ran = python(TRAIN_PY, "-m", *SHORT, inline, "+data.train.fault=null,raw")
    assert ran.returncode == 0 and "finished earlier" in ran.stdout
    assert Path("扫 1/1/result.json").read_bytes() == before
    assert {row["job"] for row in table("扫 1/sweep.csv")} == {"1", "3"}


@pytest.mark.new_interpreters
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
@pytest.mark.slow
def test_the_table_works_with_other_launchers(launcher):
    if launcher != "joblib" and os.name == "nt":
        pytest.skip("submitit needs POSIX signals")
    Path("conf/sweep").mkdir(parents=True)
    Path("conf/sweep/mine.yaml").write_text(
        "# @package _global_\nhydra: {sweeper: {params: {loader.num_workers: '0,1'}}}",
        encoding="utf-8",
    )
    ran = python(TRAIN_PY, "sweep=mine", *SHORT, f"hydra/launcher={launcher}")
    assert ran.returncode == 0, ran.stderr
    rows = {row["loader.num_workers"]: row for row in table("扫 1/sweep.csv")}
    assert (
        rows["0"]["resolved_to"] == "no workers" and "x 1, 2 prefetched" in rows["1"]["resolved_to"]
    )
    assert json.loads(Path("扫 1/1/result.json").read_bytes())["status"] == "finished"


def test_a_perfect_score_on_a_few_samples_is_not_taken_for_certain():
    jobs = [job(n, f"optim.lr={n}", score=score) for n, score in enumerate([6 / 9, 1.0])]
    for own in jobs:
        own.result["data"]["counts"]["val"] = 9
    assert [rank for _, rank in ranks(*jobs)] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["", "import torch; "], ids=["may fork", "may not"])
@pytest.mark.new_interpreters
def test_each_job_has_a_fresh_process_that_ends_as_usual_and_a_crash_takes_no_other(start):
    write(
        Path("my_data.py"),
        """
import atexit, os, own_data, psutil
made = []

def planted(kind):
    made.append(kind)
    if kind == "crash":
        os.abort()
    atexit.register(lambda: print("ended", made, flush=True))
    print("forked", psutil.Process().cmdline() == psutil.Process().parent().cmdline())
    return own_data.Planted()
""",
    )
    script = f"{start}import sys; from stoker.cli import main; sys.exit(main())"
    given = ["data=custom", "data.train._target_=my_data.planted", "+data.train.kind=a,crash,b"]
    ran = python("-c", script, "-m", *given, "trainer.max_epochs=1", "run_dir=sweep")
    statuses = [result_of(f"sweep/{number}")["status"] for number in range(3)]
    assert ran.returncode == 1 and statuses == ["finished", "killed", "finished"]
    ended = sorted(line for line in ran.stdout.splitlines() if line.startswith("ended"))
    assert ended == [f"ended ['{kind}']" for kind in ("a", "b")]
    assert ran.stdout.count(f"forked {sys.platform == 'linux' and not start}") == 2
