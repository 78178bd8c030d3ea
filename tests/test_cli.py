"""`train.py` as users run it, in interpreters of its own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures import TINY_RUN, TRAIN_PY, python, write_dataset
from stoker.config.compose import CONF, options


def test_help_lists_every_option_without_importing_torch():
    ran = python("-X", "importtime", TRAIN_PY, "--help")
    assert ran.returncode == 0
    assert "data=cifar loader=windows_safe" in ran.stdout
    assert all(
        f"  {path.stem} " in ran.stdout for files in options(CONF).values() for path in files
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "hydra" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["loader=windows_save"], "Did you mean loader=windows_safe?"),
        (["-m", "sed=1,2"], "Did you mean seed?"),
        (["data.root=nowhere"], "data.root=nowhere does not exist"),
    ],
)
def test_a_mistake_exits_2_with_no_traceback(arguments, message):
    ran = python(TRAIN_PY, *arguments)
    assert ran.returncode == 2
    assert message in ran.stderr
    assert "Traceback" not in ran.stdout + ran.stderr


def test_spawned_workers_stay_light_in_a_chinese_folder_on_a_cp1252_console(tmp_path):
    root = write_dataset(tmp_path / "数据 [1] (a=b)")
    listing = "+augment.train={_target_: planted.ListModules, inner: ${augment.val}}"
    ran = python(
        *(TRAIN_PY, "data=cifar", "loader=windows_safe", f"data.root={root}", "run_dir=运行 [1]"),
        *("loader.engine=processes", "~augment.train", listing, "trainer.max_epochs=1", *TINY_RUN),
        PYTHONIOENCODING="cp1252",
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    assert "by spawn, persistent" in ran.stdout
    assert root.name in Path("运行 [1]/run.log").read_text(encoding="utf-8")
    assert Path("运行 [1]/checkpoints/best.ckpt").exists()
    workers = [set(path.read_text("utf-8").split()) for path in Path().glob("modules-*")]
    assert 1 <= len(workers) <= 3
    heavy = {"lightning", "hydra", "omegaconf", "transformers", "torchvision", "albumentations"}
    assert all("torch" in modules and not modules & heavy for modules in workers)


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these signals to one process")
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_stops_the_run_with_its_status(pets, sent, status):
    command = [
        sys.executable,
        TRAIN_PY,
        f"data.root={pets}",
        "trainer.max_epochs=9999",
        "run_dir=r",
        "loader.engine=processes",
    ]
    with subprocess.Popen(
        [*command, *TINY_RUN],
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
