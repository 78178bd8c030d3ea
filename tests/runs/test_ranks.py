"""Many devices, as real CPU processes over gloo."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from fixtures import (
    CPU,
    PLANTED,
    PROJECT,
    TRAIN_PY,
    free_port,
    needs_gloo,
    only_run,
    python,
    stopping_at,
    table,
    together,
    write,
)

pytestmark = [needs_gloo, pytest.mark.slow]


def test_the_sbatch_example_requeues_and_its_job_then_resumes(tmp_path):
    """`srun` and `scontrol` are stand-ins, which start real ranks with SLURM's variables."""
    srun = """echo $SRUN_CPUS_PER_TASK > cpus
        shift 3; for n in 0 1; do SLURM_PROCID=$n SLURM_LOCALID=$n "$PYTHON" "$TRAIN" "$@" &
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
        "SLURM_CPUS_PER_TASK": "8",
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
    assert Path("cpus").read_bytes() == b"8\n"
    assert only_run()["devices"] == 2 and only_run()["metrics"]["test_mae"] > 0


@pytest.mark.new_interpreters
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


def by_srun(*overrides, cpus=None, script=TRAIN_PY):
    """Two ranks with SLURM's variables, each bound to one of `cpus` if those are given."""
    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0", "MASTER_PORT": str(free_port())}
    command = [sys.executable, script, *PLANTED, CPU, "trainer.max_epochs=1", *overrides]
    return together(
        (
            ["taskset", "-c", str(cpus[n]), *command] if cpus else command,
            env | {"SLURM_PROCID": str(n), "SLURM_LOCALID": str(n)},
        )
        for n in (0, 1)
    )


def test_a_failed_rank_leaves_without_waiting_for_the_process_group():
    failing = "{_target_: planted.fail_on_rank, rank: 1}"
    statuses, output = by_srun(
        f"+trainer.callbacks=[{failing}, {{_target_: planted.hang_at_exit}}]"
    )
    assert statuses == [1, 1] and "ZeroDivisionError" in output


LISTS_THREADS_AT_EXIT = """
import atexit, pathlib, sys
import stoker

threads = pathlib.Path("/proc/self/task")
atexit.register(lambda: print("left:", *(path.read_bytes() for path in threads.glob("*/comm"))))
stoker.run(*sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the names of threads from /proc")
@pytest.mark.new_interpreters
def test_a_finished_rank_leaves_no_thread_of_gloo_to_abort_it():
    Path("own.py").write_text(LISTS_THREADS_AT_EXIT, "ascii")
    statuses, output = by_srun(script="own.py")
    left = [line for line in output.splitlines() if line.startswith("left:")]
    assert statuses == [0, 0] and len(left) == 2, output
    assert "gloo" not in "".join(left)


def test_a_rank_that_fails_to_set_up_its_data_ends_the_one_that_waits_for_it():
    statuses, output = by_srun("+data.train.fault=absent on rank 1")
    assert statuses == [2, 2] and "Rank 1 failed to set up" in output, output


@pytest.mark.skipif(
    not shutil.which("taskset") or len(os.sched_getaffinity(0)) < 2, reason="needs two cores"
)
def test_a_bound_rank_builds_a_cache_on_the_cores_of_all_its_nodes_ranks():
    cpus = sorted(os.sched_getaffinity(0))[:2]
    statuses, output = by_srun("+callbacks.cores._target_=planted.note_cores", cpus=cpus)
    assert statuses == [0, 0], output
    assert Path("cores-1").read_text("ascii") == f"{cpus[1:]} {cpus} 2"


def test_a_batch_script_with_no_srun_starts_its_own_ranks():
    batch = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    ran = python(TRAIN_PY, *PLANTED, CPU, "trainer.max_epochs=1", "trainer.devices=2", **batch)
    assert ran.returncode == 0 and only_run()["devices"] == 2, ran.stderr
