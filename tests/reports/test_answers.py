"""Folds, searches and averaged predictions."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import stoker
from stoker import UserError
from stoker.core.console import log_to_console
from stoker.reports.ranking import Job, Ranking
from stoker.reports.sweep import report_sweep
from stoker.runs.search import Search

from fixtures import TRAIN_PY, points, predict, python, result_of, table, write


def fold_job(name, fold, score, *overrides):
    result = {"status": "failed"}
    if score:
        monitor = {"metric": "val_accuracy", "mode": "max", "value": score}
        result = {"status": "finished", "monitor": monitor, "data": {"counts": {"val": 99}}}
    return Job(str(name), [f"data.fold={fold}", *overrides], result)


def test_folds_give_a_mean_and_a_spread_and_no_winner(capsys):
    log_to_console()
    report_sweep([fold_job(n, n, score) for n, score in enumerate([0.7, 0.8, 0.9])], Path())
    said = capsys.readouterr().out
    assert "val_accuracy 0.8000, with a standard deviation of 0.1000" in said
    assert "winner" not in said


def test_rates_are_ranked_fold_by_fold_and_one_that_lacks_a_fold_is_not():
    scores = {"a": [0.6, 0.7, 0.9], "b": [0.62, 0.721, 0.919], "c": [None, 0.7, 0.9]}
    jobs = [
        fold_job(rate, fold, score, f"optim.lr={rate}")
        for rate, own in scores.items()
        for fold, score in enumerate(own)
    ]
    ranked = [(entry.settings["optim.lr"], entry.rank) for entry in Ranking(jobs).entries]
    assert ranked == [("b", 1), ("a", 2), ("c", None)]


@pytest.mark.slow
def test_folds_list_every_sample_once_find_wrong_labels_and_predict_together():
    command, _ = points(count=400, noisy=15)
    swept = ("data.folds=3", "data.fold=0,1,2", "optim.lr=0.00001,0.03", "trainer.max_epochs=4")
    ran = python(TRAIN_PY, "-m", *[w for w in command if "lr=" not in w], *swept, "run_dir=s")
    assert ran.returncode == 0 and "winner  optim.lr=0.03" in ran.stdout, ran.stdout + ran.stderr
    rows = table("s/out_of_fold.csv")
    assert [row["input"] for row in rows] == [f"train sample {n}" for n in range(300)]
    assert [row["label"] for row in rows] == [*map(str, np.load("points.npz")["y_train"])]
    means = [float(r["val_accuracy"]) for r in table("s/sweep.csv") if r["rank"] == "1"]
    right = np.mean([row["label"] == row["predicted"] for row in rows])
    assert right == pytest.approx(np.mean(means), abs=1e-3)
    assert sum(int(row["row"]) < 15 for row in table("s/suspects.csv")[:15]) >= 12
    assert "optim.lr=0.03" in Path("s/report.html").read_text("utf-8")

    each = [stoker.load(f"s/{job}").outputs(np.load("new.npy")) for job in range(6)]
    together = predict("s", "new.npy", "task.scores=all")
    found = [[float(row[f"score_{name}"]) for name in "012"] for row in together]
    np.testing.assert_allclose(found, np.mean(each, axis=0), atol=1e-5)
    with pytest.raises(UserError, match="is a sweep"):
        stoker.load("s")


def searched(folder, *ranges, count=12):
    """A search whose score is best at x=0.3, with no training."""

    class Record:
        def jobs(self):
            return jobs

    def run_trial(overrides):
        job = fold_job(len(jobs), 0, 1, *overrides)
        job.result["monitor"]["value"] = -abs(float(job.settings.get("x", 0)) - 0.3)
        jobs.append(job)

    jobs, Record.folder = [], Path(folder)
    Record.folder.mkdir(exist_ok=True)
    Search(Record(), list(ranges), {}, 0).run(count, run_trial)
    return [job.settings for job in jobs]


def test_a_search_closes_in_and_goes_on_as_if_it_had_never_stopped():
    ranges = ("x=interval(0,1)", "n=int(interval(1,9))", "r=tag(log,interval(1e-5,1))", "k=a,b")
    whole = searched("whole", *ranges, count=20)
    searched("cut", *ranges, count=7)
    assert searched("cut", *ranges, count=20) == whole
    gaps = [abs(float(trial["x"]) - 0.3) for trial in whole]
    assert np.median(gaps[10:]) < np.median(gaps[:5])
    assert all(trial["n"].isdecimal() and trial["k"] in "ab" for trial in whole)
    with pytest.raises(UserError, match="holds a search over"):
        searched("cut", "x=interval(0,2)")


def test_a_search_tries_nothing_twice_and_does_not_search_seeds():
    trials = searched("s", "x=range(0,3)", "k=a,b", "seed=0,1")
    assert len({(trial["x"], trial["k"]) for trial in trials}) == 6
    assert [trial["seed"] for trial in trials] == ["0", "1"] * 6
    assert {trial["x"] for trial in searched("f", "x=range(0.5,3.5)")} == {"0.5", "1.5", "2.5"}
    with pytest.raises(UserError, match="needs a range"):
        searched("t", "seed=0,1")


@pytest.mark.slow
@pytest.mark.new_interpreters
def test_a_killed_search_repeats_no_trial_survives_failures_and_tests_only_the_winner():
    fixed = [word for word in points()[0] if not word.startswith(("optim.lr", "model.depth"))]
    command = ["-m", "sweep=search", *fixed, "trainer.max_epochs=2", "run_dir=s"]
    command += ["optim.lr=interval(0.001,0.1)", "model.depth=-1,1,2", "hydra.sweeper.n_trials=6"]
    search = psutil.Popen([sys.executable, TRAIN_PY, *command], stdout=subprocess.DEVNULL)
    while search.poll() is None and not Path("s/3/job.json").exists():
        time.sleep(0.05)
    for process in (search, *search.children(recursive=True)):
        process.kill()
    search.wait()
    done = [path for path in Path("s").glob("[012]") if result_of(path)["status"] == "finished"]

    ran = python(TRAIN_PY, *command)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("(finished earlier)") == len(done) > 0
    rows = table("s/sweep.csv")
    assert len(rows) == len(list(Path("s").glob("*/job.json"))) == 6
    assert {row["status"] for row in rows} == {"finished", "failed"}
    assert [bool(row["test_accuracy"]) for row in rows] == [True] + [False] * 5
    assert float(rows[0]["val_accuracy"]) == max(float(r["val_accuracy"] or 0) for r in rows)
    topic, _, _, *words = shlex.split(ran.stdout.splitlines()[-1], posix=os.name != "nt")
    assert topic == "command"
    again = stoker.run(*words)["metrics"]
    assert again == pytest.approx(result_of(f"s/{rows[0]['job']}")["metrics"])


SWEEPER = """
import json
from pathlib import Path
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

class Twice(Sweeper):
    def setup(self, **given):
        self.launcher = Plugins.instance().instantiate_launcher(**given)

    def sweep(self, arguments):
        runs = [self.launcher.launch([[*arguments, f"seed={n}"]], n)[0] for n in (0, 1)]
        Path("returned.json").write_text(json.dumps([run.return_value for run in runs]))
"""


@pytest.mark.slow
def test_another_sweeper_is_given_each_jobs_monitored_metric():
    write(Path("plugins/hydra_plugins/twice.py"), SWEEPER)
    write(Path("conf/hydra/sweeper/twice.yaml"), "_target_: hydra_plugins.twice.Twice")
    command = ("-m", "hydra/sweeper=twice", *points()[0], "trainer.max_epochs=1", "run_dir=s")
    ran = python(TRAIN_PY, *command, "monitor.metric=val_loss", PYTHONPATH="plugins")
    assert ran.returncode == 0, ran.stderr
    losses = [result_of(f"s/{job}")["metrics"]["val_loss"] for job in "01"]
    assert json.loads(Path("returned.json").read_bytes()) == losses
