"""Tags and values of texts, fine-tuning a text network, and exporting one."""

from pathlib import Path

import numpy as np
import pytest
import torch

import stoker

from fixtures import config_of, exported, predict, script_answers, slow, weights, write
from text_fixtures import as_csv, reviews, tiny_bert

ROWS = reviews(200, longest=60)
SCRATCH = ("model=text_scratch", "model.width=16", "optim.lr=0.03", "trainer.max_epochs=8")


def tagged():
    rows = [(text, label + ";good" * ("good" in text)) for text, label in ROWS]
    return f"data.root={write(Path('../a.csv'), as_csv(rows))}", "data.tag_separator=;"


def rated():
    rows = [(text, "the film", 100 + 50.5 * (label == "pos")) for text, label in ROWS]
    path = write(Path("../a.csv"), as_csv(rows, ("sentence1", "sentence2", "stars")))
    return f"data.root={path}", "data.targets=values"


@pytest.mark.parametrize("data", ["data=text", slow("data=text_stream")])
def test_tags_are_learnt_and_written_as_they_were_read(data):
    assert stoker.run(data, *tagged(), *SCRATCH, "run_dir=r")["metrics"]["val_map"] > 0.9
    assert "good;pos" in {row["label"] for row in predict("r", "../a.csv")}
    assert stoker.run("task=eval", "checkpoint=r", "input=../a.csv")["metrics"]["test_map"] > 0.9


@pytest.mark.parametrize("data", ["data=text", slow("data=text_stream")])
def test_a_value_is_learnt_and_written_under_its_name(data):
    assert stoker.run(data, *rated(), *SCRATCH, "run_dir=r")["metrics"]["val_mae"] < 15
    assert 110 < np.mean([float(row["stars"]) for row in predict("r", "../a.csv")]) < 140
    assert stoker.run("task=eval", "checkpoint=r", "input=../a.csv")["metrics"]["test_mae"] < 15


@pytest.mark.slow
def test_a_probe_keeps_the_encoder_and_gives_each_text_its_own_features(capsys):
    command = ("data=text", *tagged(), f"model.name={tiny_bert('bert')}", "trainer.max_epochs=1")
    result = stoker.run(*command, "finetune=probe", "run_dir=probe")
    again = stoker.run("task=eval", "checkpoint=probe")["metrics"]
    assert again["val_loss"] == pytest.approx(result["metrics"]["val_loss"], abs=1e-3)
    capsys.readouterr()
    stoker.run(*command, "finetune=probe", "seed=1")
    assert "computing" not in capsys.readouterr().out
    stoker.run(*command, "finetune=head", "run_dir=head")
    probe, head = weights("probe"), weights("head")
    differing = {name for name in probe if not torch.equal(probe[name], head[name])}
    assert {name.split(".")[2] for name in differing if "network" in name} == {"classifier"}


@pytest.mark.parametrize(
    ("name", "rate"), [("auto", 3e-4), ("google-bert/bert-base-cased", 3e-5), ("a/b-large", 1e-5)]
)
def test_the_default_rate_suits_the_encoder(name, rate):
    assert config_of("data=text", f"model.name={name}").optim.lr == rate


@pytest.mark.slow
def test_the_small_network_is_exported_with_its_tokenizer():
    stoker.run("data=text", *tagged(), *SCRATCH, "run_dir=r")
    assert exported("r")["largest_difference"] < 1e-4
    texts = ["good", "bad " * 700, "très 好"]
    answers = script_answers(write(Path("new.txt"), "\n".join(texts)))
    assert [[*answer["tags"]] for answer in answers] == stoker.load("r")(texts).labels


@pytest.mark.slow
def test_a_transformer_is_exported_for_any_length_and_for_from_pretrained():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    own = (f"model.name={tiny_bert('bert')}", "optim.lr=0.01", "trainer.max_epochs=2")
    stoker.run("data=text", *rated(), *own, "run_dir=r")
    assert exported("r")["largest_difference"] < 1e-2
    pairs = [("good", "a"), ("bad " * 99, "the film"), ("great fine " * 5, "it was")]
    expected = stoker.load("r").outputs(pairs)[:, 0]
    answers = script_answers(write(Path("new.txt"), "\n".join(map("\t".join, pairs))))
    assert [answer["values"]["stars"] for answer in answers] == pytest.approx(expected, abs=1e-2)

    tokenizer = AutoTokenizer.from_pretrained("out/huggingface")
    model = AutoModelForSequenceClassification.from_pretrained("out/huggingface")
    inputs = tokenizer(pairs, padding=True, truncation=True, return_tensors="pt")
    assert model(**inputs).logits[:, 0].tolist() == pytest.approx(expected, abs=1e-2)
    assert model.config.id2label == {0: "stars"}
