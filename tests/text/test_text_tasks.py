"""What the tasks do with texts."""

import sys
from pathlib import Path

import pytest

from fixtures import (
    CPU,
    TRAIN_PY,
    doctor,
    failed,
    free_port,
    needs_gloo,
    only_run,
    table,
    together,
    write,
)
from text_fixtures import as_csv, reviews


@pytest.mark.parametrize("kind", ["text", "text_stream"])
@pytest.mark.slow
def test_texts_are_decoded_and_one_in_two_splits_is_named(tmp_path, kind):
    write(tmp_path / "d/train.csv", as_csv(reviews(60)))
    write(tmp_path / "d/val.csv", as_csv([*reviews(9, seed=1, longest=60), reviews(60)[7]]))
    result = doctor(
        f"data={kind}", f"data.root={tmp_path / 'd'}", "model=text_scratch", "loader=notebook"
    )
    assert list(failed(result)) == ["overlap"] and reviews(60)[7][0] in failed(result)["overlap"]
    assert " film" in result["checks"]["picture"]["text"]


@needs_gloo
@pytest.mark.slow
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
