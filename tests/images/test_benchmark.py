import json
import os
from pathlib import Path

import pytest

from fixtures import PROJECT, python
from image_fixtures import write_dataset


@pytest.mark.skipif(os.name == "nt", reason="psutil cannot read a process's own memory under Wine")
@pytest.mark.slow
@pytest.mark.plots
def test_the_comparison_writes_its_table_and_chart():
    folder = write_dataset(Path("pets"), [("train", 16)]) / "train"
    only = "--only=^Stoker$|torchvision, inline"
    ran = python(PROJECT / "benchmarks/loaders.py", "photos", folder, only, "--rounds=1")
    assert ran.returncode == 0, ran.stderr
    rows = json.loads(Path("runs/loaders/loaders.json").read_bytes())["photos"]
    assert [row["group"] for row in rows.values()] == ["Cached", "Uncached"]
    assert "| torchvision, inline |" in ran.stdout and Path("runs/loaders/loaders.png").exists()


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_a_cpu():
    ran = python(PROJECT / "benchmarks/gpu.py", "--device=cpu", "--seconds=850")
    rows = Path("runs/gpu/gpu.md").read_text("utf-8")
    logs = "".join(path.read_text("utf-8", "replace") for path in Path("runs/gpu").glob("*.log"))
    assert ran.returncode == 0 and rows in ran.stdout, rows + logs
    counts = {"CUDA tests": 1, "cifar94": 1, "ResNet-50": 3, "threads:": 5, "by up to 0;": 2}
    counts |= {"data.cache=device": 1, "A text classifier": 1, " recipe |": 5}
    assert {words: rows.count(words) for words in counts} == counts


@pytest.mark.slow
def test_a_part_of_the_gpu_benchmark_that_fails_or_hangs_stops_no_other():
    command = (PROJECT / "benchmarks/gpu.py", "--device=cpu", "--only", "default", "threads")
    ran = python(*command, "--cifar=nowhere")
    assert ran.returncode == 1 and "| default | FAILED: exit status 1" in ran.stdout
    assert "threads: 16" in ran.stdout
    assert python(*command, "--seconds=0.2").stdout.count("FAILED: no result within") == 2
