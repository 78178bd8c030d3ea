"""Callbacks, trainer presets, compiling, and what a run records of its origin."""

import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch

import stoker
from stoker import UserError

from fixtures import PLANTED, TRAIN_PY, checkpoint, logged, python, write

RUN = (*PLANTED, "loader=single", "model.width=8", "run_dir=run")


@pytest.mark.slow
def test_early_stopping_holds_after_a_resume_until_it_is_given_more_patience(capsys):
    command = (*RUN, "optim.lr=0", "callbacks=early_stopping", "resume=auto")
    for _ in range(2):
        assert stoker.run(*command)["best_epoch"] == 4  # They all tie.
        assert len(logged("val_loss")) == 4
        assert "did not improve in 3 validations" in capsys.readouterr().out
    stoker.run("resume=run", "callbacks.early_stopping.patience=5")
    assert len(logged("val_loss")) == 6


def test_early_stopping_with_no_validation_is_refused():
    with pytest.raises(UserError, match="needs validation"):
        stoker.run(*RUN, "callbacks=early_stopping", "data.val_share=0")


def test_a_users_callback_takes_one_yaml_file_and_joins_the_others(capsys):
    write(Path("conf/callbacks/mine.yaml"), "mine: {_target_: planted.stop_at, batches: 3}")
    with pytest.raises(KeyboardInterrupt):
        stoker.run(*RUN, "callbacks=[mine,summary,early_stopping]")
    assert checkpoint("last")["global_step"] == 3 and "Linear" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"callbacks\.odd.*Callback"):
        stoker.run(*PLANTED, "+callbacks.odd._target_=builtins.list")


def test_debug_takes_a_few_steps_with_no_workers():
    result = stoker.run(*PLANTED, "trainer=debug", "run_dir=run")
    assert (result["loader"]["num_workers"], checkpoint("last")["global_step"]) == (0, 4)


@pytest.mark.parametrize("preset", ["cpu", "ddp", "gpu", "mps"])
@pytest.mark.slow
def test_a_trainer_preset_trains_or_names_the_missing_device(preset):
    present = {"gpu": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    command = (*RUN, f"trainer={preset}", "trainer.max_epochs=1")
    if present.get(preset, True):
        assert stoker.run(*command)["status"] == "finished"
    else:
        with pytest.raises(UserError, match="finds no such device"):
            stoker.run(*command)


@pytest.mark.skipif(os.name == "nt" or not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_a_compiled_network_learns_alike_and_its_checkpoint_needs_no_compiler():
    command = (*PLANTED, "loader=single", "trainer=cpu", "trainer.precision=32-true")
    command += ("model.depth=1", "trainer.max_epochs=1", "loader.batch_size=36")
    graphs = torch._dynamo.utils.counters["stats"]
    plain, before = stoker.run(*command), graphs["unique_graphs"]
    compiled = stoker.run(*command, "compile=true")
    assert graphs["unique_graphs"] > before
    inputs = np.ones((1, 1, 2, 2), np.float32)
    outputs = [stoker.load(run["run_dir"]).outputs(inputs) for run in (plain, compiled)]
    assert outputs[0] == pytest.approx(outputs[1], abs=1e-3)


@pytest.mark.slow
@pytest.mark.new_interpreters
def test_compiling_with_no_compiler_is_explained(tmp_path):
    nothing = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty")}
    ran = python(TRAIN_PY, *RUN, "trainer=cpu", "compile=true", **nothing)
    assert ran.returncode == 2 and "compile=false" in ran.stderr, ran.stderr


@pytest.mark.slow
def test_each_start_of_a_run_is_recorded():
    stoker.run(*RUN, "trainer.max_epochs=1", "data.root=my data")
    stoker.run("resume=run", "trainer.max_epochs=2")
    first, second = json.loads(Path("run/provenance.json").read_bytes())["starts"]
    assert "trainer.max_epochs=1" in first["command"] and "data.root=my data" in first["command"]
    assert "trainer.max_epochs=2" in second["command"] and "resume=" in second["command"]
    assert first["packages"]["lightning"] == version("lightning") and first["host"]["cores"] >= 1
