"""Kills at random moments. STOKER_KILLS=20 makes this the long form."""

import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import stoker

from fixtures import TRAIN_PY, same_weights, table
from image_fixtures import TINY_RUN, write_dataset

KILLS = int(os.environ.get("STOKER_KILLS", 3))


def start(*overrides):
    command = [sys.executable, TRAIN_PY, *overrides]
    return psutil.Popen(command, stdout=subprocess.DEVNULL)


def wait_for(run, happened):
    while not happened():
        assert run.poll() is None, "the run ended before it could be killed"
        time.sleep(0.0005)


def building_since(cache, moment):
    with suppress(FileNotFoundError):
        return any(path.stat().st_mtime > moment for path in cache.glob("*.draft/values.bin"))


@pytest.mark.slow
@pytest.mark.new_interpreters
def test_kills_leave_nothing_corrupt_and_the_run_ends_with_the_same_weights(tmp_path):
    root = write_dataset(tmp_path / "pets", [("train", 150)])
    command = ["data=image_folder", f"data.root={root}", *TINY_RUN, "model.dropout=0.3"]
    command += ["trainer.limit_train_batches=10", f"trainer.max_epochs={KILLS + 1}"]
    command += ["loader.engine=processes", "save_minutes=0", "resume=auto", "run_dir=cut"]
    rng, last = random.Random(0), Path("cut/checkpoints/last.ckpt")
    for kill in range(KILLS):
        run = start(*command)
        if kill < KILLS / 5:  # While the cache is being built.
            now = time.time()
            wait_for(run, lambda now=now: building_since(tmp_path / "cache", now))
        else:
            for _ in range(rng.randint(2, 5)):  # While a checkpoint is being written.
                draft = last.with_name(f".last.ckpt.{run.pid}.draft")
                wait_for(run, lambda draft=draft: not draft.exists())
                wait_for(run, draft.exists)
            time.sleep(rng.uniform(0, 0.15) * (kill % 2))  # Or at any moment soon after.
        workers = run.children(recursive=True)
        run.kill()
        run.wait()
        for worker in psutil.wait_procs(workers, timeout=0)[1]:
            with suppress(psutil.NoSuchProcess):
                deadline = time.monotonic() + 30
                while worker.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline, "a worker outlived its run"
                    time.sleep(0.1)
        for checkpoint in last.parent.glob("*.ckpt"):
            assert torch.load(checkpoint, weights_only=True)["run"]["classes"]
    assert last.exists()
    stoker.run(*command)
    stoker.run(*command[:-1], "run_dir=whole", "save_minutes=10")
    assert same_weights("whole", "cut") and same_weights("whole", "cut", "best")
    assert sorted(os.listdir(last.parent)) == ["best.ckpt", "last.ckpt"]
    scores = [
        [row["val_loss"] for row in table(f"{run}/metrics.csv") if row["val_loss"]]
        for run in ("whole", "cut")
    ]
    assert scores[0] == scores[1]


@pytest.mark.slow
def test_two_runs_that_start_on_one_cold_cache_both_succeed(pets):
    runs = [start(f"data.root={pets}", *TINY_RUN, "trainer.max_epochs=1") for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert same_weights(*Path("runs").iterdir())
