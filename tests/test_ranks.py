"""Many devices, as real CPU processes over gloo."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import stoker
from fixtures import PLANTED, PROJECT, TINY_RUN, TRAIN_PY, python, same_weights, stopping_at, table
from stoker import UserError
from text_fixtures import as_csv, reviews, write

pytestmark = pytest.mark.skipif(os.name == "nt", reason="gloo finds no network device under Wine")
CPU = "trainer.accelerator=cpu"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def together(commands):
    """Run (arguments, environment) side by side, and return the statuses and all the output."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    started = [subprocess.Popen(words, env=os.environ | env, **options) for words, env in commands]
    output = "".join(process.communicate(timeout=600)[0] for process in started)
    return [process.returncode for process in started], output


def only_run():
    [folder] = Path("runs").iterdir()
    return json.loads((folder / "result.json").read_bytes())


def test_two_ranks_resume_exactly_and_any_number_scores_alike(pets):
    # Validation is three images: one batch of two ranks. The second has the smaller share.
    command = (f"data.root={pets}", *TINY_RUN, "model.dropout=0.3", "sampler=weighted", CPU)
    command += ("loader.batch_size=4", "trainer.max_epochs=2", "trainer.devices=2")
    whole = stoker.run(*command, "run_dir=whole")
    assert (whole["devices"], sum(whole["per_class"]["drawn"].values())) == (2, 2 * 33)
    with pytest.raises(SystemExit, match="143"):
        stoker.run(*command, "run_dir=cut", stopping_at(7, number=15, rank=1))
    with pytest.raises(UserError, match="number of devices changed from 2 to 1"):
        stoker.run("resume=cut", "trainer.devices=1")
    assert stoker.run("resume=cut")["per_class"] == whole["per_class"]
    assert same_weights("whole", "cut")

    for devices in (1, 3):
        scored = stoker.run(
            "task=eval",
            "checkpoint=whole",
            CPU,
            f"trainer.devices={devices}",
            f"run_dir=e{devices}",
        )
        assert scored["metrics"] == pytest.approx(
            {k: v for k, v in whole["metrics"].items() if k.startswith("test")}
        )
        assert [row["test_count"] for row in table(f"e{devices}/classes.csv")] == ["3"] * 3


def test_two_torchrun_nodes_share_a_stream_a_folder_and_a_cache(tmp_path):
    write(tmp_path / "d/train.csv", as_csv(reviews(101)))
    write(tmp_path / "d/val.csv", as_csv(reviews(1, seed=1)))  # Fewer batches than ranks.
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [
        TRAIN_PY,
        "data=text_stream",
        "model=text_scratch",
        f"data.root={tmp_path / 'd'}",
        CPU,
        "loader.batch_size=8",
    ]
    statuses, output = together([([*launch, f"--node-rank={n}", *command], {}) for n in (0, 1)])
    assert statuses == [0, 0], output
    result = only_run()
    assert (result["devices"], sum(result["per_class"]["drawn"].values())) == (2, 101)
    assert sum(int(row["val_count"]) for row in table(Path(result["run_dir"], "classes.csv"))) == 1
    assert output.count("result  ") == 1


def test_the_sbatch_example_requeues_and_its_job_then_resumes(tmp_path):
    """`srun` and `scontrol` are stand-ins, which start real ranks with SLURM's variables."""
    srun = """shift 3; for n in 0 1; do SLURM_PROCID=$n SLURM_LOCALID=$n "$PYTHON" "$TRAIN" "$@" &
        pids="$pids $!"; done; for pid in $pids; do wait $pid; status=$?; done; exit $status"""
    for name, script in {"srun": srun, "scontrol": 'echo "$@" >> requeued'}.items():
        write(tmp_path / "bin" / name, f"#!/bin/bash\n{script}\n").chmod(0o755)
    env = {
        "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "TRAIN": str(TRAIN_PY),
    }
    env |= {
        "SLURM_JOB_ID": "77",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_NNODES": "1",
    }
    env |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = [
        "bash",
        PROJECT / "scripts/train.sbatch",
        "experiment=regression",
        "data.train.count=999",
        "data.test.count=1",
        CPU,
        "trainer.max_epochs=2",
        stopping_at(2, number=15),
    ]
    statuses, output = together([(job, env)])
    assert statuses == [143] and Path("requeued").read_bytes() == b"requeue 77\n", output
    statuses, output = together([(job, env)])
    assert statuses == [0] and "from step 2 " in output, output
    assert only_run()["devices"] == 2 and only_run()["metrics"]["test_mae"] > 0


def test_in_a_sweep_a_failed_rank_ends_its_job_and_leaves_no_process():
    fault = "+trainer.callbacks=[{_target_: planted.fail_on_rank, rank: 1}]"
    ran = python(
        TRAIN_PY,
        "-m",
        *PLANTED,
        CPU,
        "trainer.max_epochs=1",
        fault,
        "trainer.devices=1,2",
        "run_dir=s",
    )
    rows = [(row["trainer.devices"], row["status"], row["error"]) for row in table("s/sweep.csv")]
    assert (ran.returncode, rows) == (
        1,
        [("1", "finished", ""), ("2", "failed", "division by zero")],
    )
    assert not [
        p
        for p in psutil.process_iter(["cmdline"])
        if str(Path.cwd()) in " ".join(p.info["cmdline"] or ())
    ]
