"""A text checkpoint stands alone."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker import UserError

from fixtures import keep_only_checkpoint, predict, table, write
from text_fixtures import as_csv, reviews, tiny_bert

pytestmark = pytest.mark.slow  # Two models are trained for them.

ROWS = reviews(41, seed=3, longest=6)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Checkpoints whose data, cache, pretrained model and run folder are all gone."""
    kept, gone = tmp_path_factory.mktemp("kept"), tmp_path_factory.mktemp("gone")
    rows = [(text, "x", int(label == "pos")) for text, label in reviews(400, longest=6)]
    write(gone / "d/train.csv", as_csv(rows, ("body", "title", "stars")))
    write(gone / "d/class.txt", "neg\npos")
    data = ["data=text", f"data.root={gone / 'd'}", "optim.lr=0.01"]
    data += ["data.text_column=body", "data.label_column=stars"]
    models = {"bert": f"model.name={tiny_bert(gone / 'bert')}", "scratch": "model=text_scratch"}
    for name, model in models.items():
        keep_only_checkpoint([*data, model], gone, kept / f"{name}.ckpt")
    shutil.rmtree(gone, ignore_errors=True)  # Windows keeps the files that are still mapped.
    return kept


@pytest.mark.parametrize("model", ["bert", "scratch"])
def test_texts_come_back_in_order_and_predict_agrees_with_eval(trained, model):
    checkpoint = trained / f"{model}.ckpt"
    flipped = [("x", t, int((y == "pos") != (at % 5 == 0))) for at, (t, y) in enumerate(ROWS)]
    source = write(Path("new.csv"), as_csv(flipped, ("title", "body", "stars")))
    rows = predict(checkpoint, source, "loader.batch_size=4")
    assert [row["input"] for row in rows] == [text for text, _ in ROWS]
    labels = [row["label"] for row in rows]
    assert labels == stoker.load(checkpoint)([text for text, _ in ROWS]).labels
    hits = [label == ("neg", "pos")[row[2]] for label, row in zip(labels, flipped, strict=True)]
    scored = stoker.run("task=eval", f"checkpoint={checkpoint}", f"input={source}", "run_dir=e")
    assert 0.6 < scored["metrics"]["test_accuracy"] == pytest.approx(np.mean(hits))
    wrong = {text for (text, _), hit in zip(ROWS, hits, strict=True) if not hit}
    assert {row["input"] for row in table("e/mistakes.csv")} == wrong


def test_plain_lines_stay_whole_and_no_cell_becomes_a_formula(trained):
    texts = ["=1+1, good", "@cmd, bad", "-2+3, 好", "good, fine"]
    rows = predict(
        trained / "scratch.ckpt", write(Path("lines.txt"), "\n".join(texts)), "run_dir=p"
    )
    assert [row["input"] for row in rows] == [
        "'=1+1, good",
        "'@cmd, bad",
        "'-2+3, 好",
        "good, fine",
    ]
    assert Path("p/predictions.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with pytest.raises(UserError, match="trained on single texts"):
        stoker.load(trained / "scratch.ckpt")([("a", "b")])


def test_a_new_text_run_keeps_the_checkpoints_tokenizer(trained):
    rows = [(text, "abc"[at % 3]) for at, (text, _) in enumerate(ROWS)]
    source = write(Path("new.csv"), as_csv(rows))
    for model in ("bert", "scratch"):
        stoker.run(
            "data=text",
            f"data.root={source}",
            f"checkpoint={trained / model}.ckpt",
            "trainer.max_epochs=1",
            f"run_dir={model}",
        )
        old, new = stoker.load(trained / f"{model}.ckpt"), stoker.load(model)
        assert new.classes == ["a", "b", "c"] and new.stored.tokenizer() == old.stored.tokenizer()
