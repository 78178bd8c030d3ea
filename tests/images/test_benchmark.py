import json
import os
from pathlib import Path

import pytest

from fixtures import PROJECT, python
from image_fixtures import write_dataset


@pytest.mark.skipif(os.name == "nt", reason="psutil cannot read a process's own memory under Wine")
@pytest.mark.slow
def test_the_comparison_writes_its_table_and_chart():
    folder = write_dataset(Path("pets"), [("train", 16)]) / "train"
    only = "--only=^Stoker$|torchvision, inline"
    ran = python(PROJECT / "benchmarks/loaders.py", "photos", folder, only, "--rounds=1")
    assert ran.returncode == 0, ran.stderr
    rows = json.loads(Path("runs/loaders/loaders.json").read_bytes())["photos"]
    assert [row["cached"] for row in rows.values()] == [True, False]
    assert "| torchvision, inline |" in ran.stdout and Path("runs/loaders/loaders.png").exists()
