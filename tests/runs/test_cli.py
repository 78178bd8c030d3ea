"""`train.py` as users run it, in interpreters of its own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures import OPTION_FILES, PLANTED, TRAIN_PY, python, write


def test_help_lists_every_option_without_importing_torch():
    ran = python("-X", "importtime", TRAIN_PY, "--help")
    assert ran.returncode == 0
    assert "loader.num_workers=0,2,4" in ran.stdout
    assert all(f"  {path.stem} " in ran.stdout for path in OPTION_FILES)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "hydra" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["loader=windows_save"], "Did you mean loader=windows_safe?"),
        (["-m", "sed=1,2"], "Did you mean seed?"),
        (["data=arrays", "data.root=nowhere"], "data.root=nowhere does not exist"),
    ],
)
@pytest.mark.slow
def test_a_mistake_exits_2_with_no_traceback(arguments, message):
    ran = python(TRAIN_PY, *arguments)
    assert ran.returncode == 2
    assert message in ran.stderr
    assert "Traceback" not in ran.stdout + ran.stderr


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these signals to one process")
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.slow
@pytest.mark.new_interpreters
def test_a_signal_stops_the_run_with_its_status(sent, status):
    command = [
        sys.executable,
        TRAIN_PY,
        *PLANTED,
        "trainer.max_epochs=9999",
        "run_dir=r",
        "loader.engine=processes",
    ]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        next(line for line in run.stdout if line.startswith(b"epoch 2"))
        os.killpg(run.pid, sent)  # A terminal, or SLURM, tells the workers too.
        output = run.stdout.read()
    assert b"Traceback" not in output and f"train.py resume={Path.cwd() / 'r'}".encode() in output
    assert run.returncode == status
    assert json.loads(Path("r/result.json").read_bytes())["status"] == "stopped"


def test_before_installation_it_says_how_to_install():
    ran = python("-I", "-S", TRAIN_PY)
    assert ran.returncode == 2 and "pip install -c constraints.txt -e ." in ran.stderr


@pytest.mark.slow
def test_own_options_are_listed_and_win_over_built_in_ones():
    write(Path("conf/loader/mine.yaml"), "# All my own.\ndefaults: [auto]")
    write(Path("conf/loader/single.yaml"), "defaults: [auto]\ntimeout: 77")
    assert "All my own." in python(TRAIN_PY, "--help").stdout
    assert "timeout: 77" in python(TRAIN_PY, "loader=single", "--cfg", "job").stdout
