"""`data.feature_columns` of a table of texts."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch

import stoker

from fixtures import datamodule, exported, predict, script_answers, write
from text_fixtures import as_csv, reviews, tiny_bert

COMMAND = ("data=text", "data.feature_columns=[stars]")
HEADER = ("stars", "text", "label")
ROWS = [
    (n % 5 or None, text, "high" if n % 5 > 2 else "low")
    for n, (text, _) in enumerate(reviews(120))
]


def test_every_format_gives_the_same_features():
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    write(Path("a.csv"), as_csv(ROWS, HEADER))
    write(Path("a.jsonl"), "\n".join(map(json.dumps, records)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    made = (
        datamodule(f"a.{s}", *COMMAND, "model=text_scratch") for s in ("csv", "jsonl", "parquet")
    )
    first, *others = (next(iter(data.dataloader("val"))) for data in made)
    assert all(torch.equal(first["features"], other["features"]) for other in others)
    assert torch.equal(first["features"][:, 0] > 0, first["label"] == 0)


@pytest.mark.slow
def test_a_transformer_learns_from_features_and_its_checkpoint_suffices():
    root, model = write(Path("a.csv"), as_csv(ROWS, HEADER)), f"model.name={tiny_bert('bert')}"
    quick = ("finetune=head", "optim.lr=0.01", "loader.batch_size=8", "run_dir=run")
    assert stoker.run(*COMMAND, f"data.root={root}", model, *quick)["metrics"]["val_accuracy"] == 1
    rows = [(ROWS[0][1], 1), (ROWS[0][1], 4)]
    found = predict("run", write(Path("new.csv"), as_csv(rows, ("text", "stars"))))
    assert [row["label"] for row in found] == ["low", "high"]
    exported("run")
    answers = script_answers(write(Path("given.csv"), as_csv(rows, ("input", "stars"))))
    assert [a["score"] for a in answers] == pytest.approx(
        [float(r["score"]) for r in found], abs=1e-3
    )
