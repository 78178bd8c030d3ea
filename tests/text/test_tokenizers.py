"""Tokens and padding equal the tokenizer's own, and any kind of classifier trains."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, CanineConfig, CanineModel, CanineTokenizer

import stoker
from stoker import UserError
from stoker.pretrained import transformer_inputs
from stoker.samples.info import Record
from stoker.text import PadCollate
from stoker.text import pretrained as transformer

from fixtures import write
from text_fixtures import as_csv, reviews, tiny_bert, tiny_gpt

CHINESE = [("很好看", "pos"), ("很难看", "neg")] * 10


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "a.csv", as_csv(reviews(40)))


def train(table, *overrides):
    return stoker.run("data=text", f"data.root={table}", "trainer.max_epochs=1", *overrides)


texts = (
    st.integers(1, 30)
    .map(lambda words: " ".join(["good", "film", "odd"] * 10).split()[:words])
    .map(" ".join)
)


@given(
    st.lists(st.tuples(texts, texts), min_size=1, max_size=5),
    st.sampled_from(["left", "right"]),
    st.sampled_from([1, 8]),
)
def test_the_collate_pads_as_the_tokenizer_does(bert, pairs, side, multiple):
    theirs = AutoTokenizer.from_pretrained(bert, padding_side=side)
    samples = [{**theirs(*pair), "label": at} for at, pair in enumerate(pairs)]
    collate = pickle.loads(pickle.dumps(PadCollate(theirs.pad_token_id, side, multiple)))
    [batch] = DataLoader(samples, 5, collate_fn=collate)
    expected = theirs.pad(samples, pad_to_multiple_of=multiple, return_tensors="pt")
    assert batch.keys() == expected.keys()
    for key, value in expected.items():
        torch.testing.assert_close(batch[key], value)


@given(texts, st.none() | texts, st.integers(8, 40))
def test_texts_are_cut_as_the_tokenizer_cuts_them(bert, text, pair, limit):
    records = [Record(1, text, pair, "")]
    ours = transformer_inputs(str(bert)).tokenizer(lambda count: records, limit)
    [tokens], [cut] = ours.encode(records)
    batch, theirs = PadCollate(0).stack([tokens], True), AutoTokenizer.from_pretrained(bert)
    expected = theirs(text, pair, truncation=True, max_length=limit)
    assert {key: value[0].tolist() for key, value in batch.items()} == dict(expected)
    assert cut == (len(theirs(text, pair)["input_ids"]) > limit)


def test_cached_batches_are_padded_on_the_tokenizers_side(load_text, tmp_path):
    folder = tiny_bert(tmp_path / "left", padding_side="left")
    rows = [(text, text[:9], label) for text, label in reviews(30)]
    path = write(tmp_path / "a.csv", as_csv(rows, ("text_a", "text_b", "label")))
    data = load_text(path, "model=transformer", f"model.name={folder}", "data.pad_multiple=8")
    options = {"padding": True, "truncation": True, "pad_to_multiple_of": 8, "return_tensors": "pt"}
    for batch in data.train_dataloader():
        pairs = [rows[index][:2] for index in batch["index"]]
        for key, value in AutoTokenizer.from_pretrained(folder)(pairs, **options).items():
            assert torch.equal(batch[key], value)


@pytest.mark.slow
def test_a_transformer_is_fine_tuned(bert, tmp_path):
    table = write(tmp_path / "a.csv", as_csv(reviews(300, longest=3)))
    settings = ["optim.lr=0.01", "trainer.max_epochs=8", "trainer.gradient_clip_val=1"]
    assert train(table, f"model.name={bert}", *settings)["metrics"]["val_accuracy"] == 1


def test_a_tokenizer_with_no_pad_token_or_length_trains(table, tmp_path, capsys):
    result = train(table, f"model.name={tiny_gpt(tmp_path / 'gpt')}")
    said = capsys.readouterr().out
    assert "<|endoftext|> pads" in said and "cut at 40 tokens" in said
    assert result["text"]["truncated_share"] > 0.5


@pytest.mark.slow
def test_a_tokenizer_written_in_python_trains(table, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    CanineModel(CanineConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path / "canine")
    CanineTokenizer().save_pretrained(tmp_path / "canine")
    result = train(table, f"model.name={tmp_path / 'canine'}", "data.max_length=16")
    assert result["text"]["truncated_share"] > 0.9


def test_the_default_follows_the_language_and_a_typed_name_is_obeyed(
    load_text, bert, table, tmp_path, monkeypatch, capsys
):
    wide = tiny_bert(tmp_path / "wide", extra="很好难看")
    monkeypatch.setattr(transformer, "ENGLISH", str(bert))
    monkeypatch.setattr(transformer, "MULTILINGUAL", str(wide))
    chinese = write(tmp_path / "zh.csv", as_csv(CHINESE))
    assert load_text(table, "model=transformer").tokenizer.name == str(bert)
    assert train(chinese)["text"]["model"] == str(wide)
    assert "a multilingual one is used" in capsys.readouterr().out
    assert load_text(chinese, "model=transformer", f"model.name={bert}").tokenizer.name == str(bert)
    assert "does not know 100% of the tokens" in capsys.readouterr().err


def test_mistakes_with_the_model_name_the_way_out(bert, table, tmp_path):
    with pytest.raises(UserError, match=r"(?s)cannot be loaded.*model=text_scratch"):
        train(table, "model.name=no/such/folder")
    with pytest.raises(UserError, match=r"data\.max_length=99 is more than the 64"):
        train(table, f"model.name={bert}", "data.max_length=99")


@pytest.mark.slow
def test_a_model_with_nested_settings_finds_the_end_of_a_padded_text(table):
    from transformers import Gemma3Config, Gemma3ForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1}
    text = sizes | {"vocab_size": 64, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": None}
    config = Gemma3Config(text_config=text, vision_config=sizes | {"image_size": 16})
    Gemma3ForSequenceClassification(config).save_pretrained(tiny_bert("nested"))
    train(table, "model.name=nested", "run_dir=r")
    predictor = stoker.load("r")
    padded = predictor.outputs(["good film", "a very dull plot it was"])[0]
    assert padded == pytest.approx(predictor.outputs(["good film"])[0], abs=1e-5)
