"""Tagging and language modelling, on data in the forms that it is published in."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import UserError
from stoker_project.recipes import generated
from stoker_project.recipes.forms.entities import entities, mark_entities, marked
from stoker_project.recipes.forms.words import read_sentences

from fixtures import datamodule, needs_gloo, table, write
from recipe_fixtures import (
    assert_can_be_checked_and_timed,
    assert_trains_and_resumes_exactly,
    assert_two_devices_score_as_one,
    predicted,
)
from text_fixtures import tiny_bert, tiny_gpt

WORDS, TAGS = [["Ada", "#", "King"], ["Hi"]], [["B-PER", "O", "B-PER"], ["O"]]
CONLLU = "{}\t{}\t_\t{}\t_\t_\t0\troot\t_\t_\n"
FORMS = {
    "tabs": "Ada\tB-PER\n#\tO\nKing\tB-PER\n\t\nHi\tO",
    "2003": "-DOCSTART- -X- -X- O\r\n\r\n"
    "Ada NNP B-PER\r\n# SYM O\r\nKing NNP B-PER \r\n\r\nHi UH O\r\n",
    "comments": "\ufeff# id 1\tdomain=en\nAda B-PER\n# O\nKing B-PER\n\n\n# id 2\nHi O\n\n",
    "conllu": "# sent_id = 1\n"
    + "".join(
        CONLLU.format(*cells)
        for cells in [("1-2", "Ada#", "_"), (1, "Ada", "B-PER"), (2, "#", "O"), (2.1, "is", "X")]
    )
    + CONLLU.format(3, "King", "B-PER")
    + "\n# text = Hi\n"
    + CONLLU.format(1, "Hi", "O"),
    "json": "\n".join(
        json.dumps({"tokens": w, "ner_tags": t}) for w, t in zip(WORDS, TAGS, strict=True)
    ),
}


@pytest.fixture
def tagging():
    slots = " ".join(word for words in generated.WORDS.values() for word in words)
    tiny_bert(
        "bert",
        sorted(
            {*f"{slots} {' '.join(generated.SENTENCES)} ada king hi #".lower().split()}
            - {"the", "a", "was"}
        ),
    )
    return "experiment=tagging", "model.name=bert", "optim.lr=0.02", "trainer.precision=32"


@pytest.fixture
def language():
    tiny_gpt("gpt")
    small = ("data.max_length=30", "loader.batch_size=32", "trainer.precision=32")
    return "experiment=language", "model.name=gpt", "optim.lr=0.02", *small


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_sentences(form):
    found = read_sentences(write(Path("a.txt"), FORMS[form]), None, None)
    assert found == [*zip(WORDS, TAGS, strict=True)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ada B-PER\nKing\n", "line 2, has 1 columns"),
        ('[{"tokens": ["a"], "ner_tags": ["O"]}]', "Each line needs a list of `tokens`"),
        ('{"tokens": ["a", "b"], "ner_tags": [0]}', "2 tokens and 1 tags"),
    ],
)
def test_a_word_with_no_tag_is_named(text, message):
    with pytest.raises(UserError, match=rf"a\.txt.*{message}"):
        read_sentences(write(Path("a.txt"), text), None, None)


def test_new_input_may_have_a_word_or_a_sentence_a_line():
    for text in ("Ada\n#\nKing\n\nHi", "Ada # King\nHi", FORMS["tabs"]):
        found = read_sentences(write(Path("a.txt"), text), None, None, ["O", "B-PER"])
        assert [sentence.words for sentence in found] == WORDS


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3), st.sampled_from(["A", "B-C"]))))
def test_entities_are_found_in_any_scheme(spans):
    bio, bioes, expected = [], [], set()
    for gap, length, kind in spans:
        expected.add((len(bio) + gap, len(bio) + gap + length, kind))
        marks = "S" if length == 1 else f"B{'I' * (length - 2)}E"
        bio += ["O"] * gap + [f"{mark}-{kind}" for mark in "B" + "I" * (length - 1)]
        bioes += ["O"] * gap + [f"{mark}-{kind}" for mark in marks]
    assert entities(bio) == entities(bioes) == expected and mark_entities(bio + bioes)


def test_a_stray_inside_tag_begins_an_entity():
    assert marked("abcd", ["I-X", "I-X", "I-Y", "O"]) == "[a b: X] [c: Y] d"
    assert not mark_entities(["NOUN", "O"])


def test_numbered_tags_get_their_names_and_testb_does_not_train(tagging):
    for name, word in {"train": "ada", "testa": "king", "testb": "hi"}.items():
        write(Path(f"d/eng.{name}"), json.dumps({"tokens": [word, "#"], "ner_tags": [1, 0]}))
    data = datamodule("d", *tagging, "data.classes=[O,B-PER]")
    assert [data.splits[split].name(0) for split in data.splits] == ["ada #", "king #", "hi #"]
    assert next(iter(data.loaders["val"]))["labels"].tolist() == [[-100, 1, 0, -100]]


def test_the_end_of_a_text_is_held_out(language):
    text = "".join(f"{number:029}\n" for number in range(40))
    data = datamodule(write(Path("a.txt"), text), *language)
    rows = {
        s: [int(own.name(row)[:29]) for row in range(len(own))] for s, own in data.splits.items()
    }
    assert rows == {"train": [*range(36)], "val": [36, 37], "test": [38, 39]}


@pytest.mark.slow
def test_tagging_from_training_to_tagged_words(tagging, capsys):
    result = assert_trains_and_resumes_exactly(tagging, capsys)
    Path("d").mkdir()
    generated.tagged_sentences(Path("d"))
    true, found = (
        read_sentences(p, None, None) for p in (Path("d/test.conll"), predicted("d/test.conll"))
    )
    assert [own.words for own in found] == [own.words for own in true]
    ours, theirs = (
        {(n, e) for n, s in enumerate(own) for e in entities(s.tags)} for own in (found, true)
    )
    f1 = 2 * len(ours & theirs) / (len(ours) + len(theirs))
    assert f1 > 0 and result["metrics"]["test_f1"] == pytest.approx(f1, abs=1e-5)


@pytest.mark.slow
def test_perplexity_is_that_of_the_librarys_own_loss(language, capsys):
    result = assert_trains_and_resumes_exactly(language, capsys)
    assert result["text"]["real_token_share"] == 1 and result["metrics"]["test_perplexity"] < 100
    source = write(Path("new.txt"), "It seems that the baker left")
    [row], model = table(predicted(source)), stoker.load("run")
    tokenizer = model.trained.facts["tokenizer"]
    tokens = torch.tensor(
        [[*tokenizer.backend.encode(source.read_text("utf-8")).ids, tokenizer.end_id]]
    )
    expected = model.network.model(tokens, labels=tokens).loss.exp().item()
    assert float(row["perplexity"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_model_that_sees_ahead_is_no_language_model(tagging):
    with pytest.raises(UserError, match="sees the tokens that follow"):
        stoker.run("experiment=language", "model.name=bert", "data.max_length=16")


@needs_gloo
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric"), [("tagging", "test_f1"), ("language", "test_perplexity")]
)
def test_two_devices_score_as_one(request, name, metric):
    assert_two_devices_score_as_one(
        [*request.getfixturevalue(name), "loader.batch_size=15"], metric
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tagging", "language"])
def test_the_doctor_and_the_benchmark_take_a_recipe(request, name):
    # In rows of 30 letters, the generated text would repeat itself.
    text = write(Path("a.txt"), "".join(f"{number:029}\n" for number in range(200)))
    root = [f"data.root={text}"] * (name == "language")
    assert_can_be_checked_and_timed([*request.getfixturevalue(name), *root])
