"""Tagging and language modelling, on data in the forms that it is published in."""

import json
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import UserError
from stoker.readers import SentenceReader
from stoker.text import entities, marked, marks_entities
from stoker_project.recipes import generated

from fixtures import datamodule, files_limited_to, needs_gloo, table, write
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
    "numbered": "#\tsource\n1\tAda\tB-PER\n2\t#\tO\n3\tKing\tB-PER\n\n1\tHi\tO\n",
    "with ids": "doc 0 Ada B-PER\ndoc 1 # O\ndoc 2 King B-PER\n\ndoc 0 Hi O\n",
    "conllu": "# sent_id = 1\n# checked twice\n#\n"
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
    found = SentenceReader().read(write(Path("a.txt"), FORMS[form]))
    assert found == [*zip(WORDS, TAGS, strict=True)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ada B-PER\nKing\n", "line 2, has 1 columns"),
        ('{"text": "a", "ner_tags": ["O"]}', "Each line needs a list of `tokens`"),
        ('{"tokens": ' + "[" * 100_000, "nested too deeply"),
        ('{"tokens": ["a", "b"], "ner_tags": [0]}', "2 tokens and 1 tags"),
    ],
)
def test_a_word_with_no_tag_is_named(text, message):
    with pytest.raises(UserError, match=rf"a\.txt.*{message}"):
        SentenceReader().read(write(Path("a.txt"), text))


def test_the_word_column_may_be_named():
    columns = write(Path("a.txt"), "ada Ada B-PER\nhi Hi O\n")
    record = write(Path("a.jsonl"), '{"form": ["Ada", "Hi"], "tags": ["B-PER", "O"]}')
    for path, column in ((columns, 1), (record, "form")):
        assert SentenceReader(word_column=column).read(path) == [(["Ada", "Hi"], ["B-PER", "O"])]


def write_tagged(path, sentences):
    tags = {"ada": "B-PER", "king": "I-PER", "oslo": "B-LOC", "hi": "0"}
    blocks = ("".join(f"{w} {tags.get(w, 'O')}\n" for w in each.split()) for each in sentences)
    return write(Path(path), "\n".join(blocks))


def test_a_long_sentence_is_divided_between_entities_and_predicted_whole(tagging):
    long = "the ada king ada king " * 30 + "9" * 200
    write_tagged("d/train.conll", ["ada king was good", long])
    train = datamodule("d", *tagging, "data.val_share=0").splits["train"]
    parts = [train.original(row) for row in range(1, len(train))]
    assert [word for part in parts for word in part] == long.split()
    assert all(part[0] != "king" for part in parts)
    stoker.run(*tagging, "data.root=d", "data.val_share=0", "trainer.max_epochs=1", "run_dir=run")
    blocks = predicted(write(Path("new.txt"), f"{long}\nada king")).read_text("utf-8").split("\n\n")
    assert [block.split()[::2] for block in blocks] == [long.split(), ["ada", "king"], []]


def test_a_pretrained_tagger_keeps_its_tags_and_a_stray_tag_keeps_the_metric(tagging):
    from transformers import AutoTokenizer, BertForTokenClassification

    tags = {"the": "O", "oslo": "B-LOC", "king": "I-PER", "ada": "B-PER", "lima": "B-MISC"}
    model = BertForTokenClassification.from_pretrained(
        "bert", id2label=dict(enumerate(tags.values()))
    )
    tokens = AutoTokenizer.from_pretrained("bert").convert_tokens_to_ids([*tags])
    with torch.no_grad():
        model.bert.embeddings.word_embeddings.weight[tokens] = 10 * torch.eye(5, 16)
        model.classifier.weight.copy_(torch.eye(5, 16))
    model.save_pretrained("bert")
    write_tagged("d/train.conll", ["the ada king", "oslo hi"])
    write_tagged("d/val.conll", ["ada king the oslo"])
    with pytest.warns(UserWarning, match=r"tags \['0'\] are neither O nor part of an entity"):
        result = stoker.run(*tagging, "data.root=d", "optim.lr=0", "trainer.max_epochs=1")
    assert result["metrics"]["val_f1"] == 1


def test_predictions_are_absent_if_the_disk_fills(tagging):
    stoker.run(*tagging, "trainer.max_epochs=1", "trainer.limit_train_batches=1", "run_dir=run")
    source = write(Path("new.txt"), f"{'x' * 300} king\n" * 200)
    predicted(source)
    with files_limited_to(50_000), pytest.raises(UserError, match="predictions cannot be written"):
        stoker.run("task=predict", "checkpoint=run", f"input={source}", "run_dir=full")
    assert not [*Path("full").rglob("predictions*")]


def test_a_recipe_is_not_told_to_use_a_classifier():
    with pytest.raises(UserError, match="cannot be loaded") as raised:
        datamodule(None, "experiment=tagging", "model.name=nowhere")
    assert "text_scratch" not in str(raised.value)


def texts_in(data):
    return "".join(data.splits["train"].name(row) for row in range(len(data.splits["train"])))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt", "a.parquet"])
def test_only_the_texts_of_records_are_learnt(language, name):
    rows = [{"id": 7, "text": "one two"}, {"id": 8, "text": ""}, {"id": 9, "text": "three"}]
    forms = {"a.json": json.dumps(rows, indent=1)}
    path = write(Path("d", name), forms.get(name) or "\n".join(map(json.dumps, rows)))
    if name == "a.parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    data = datamodule("d", *language, "data.val_share=0")
    assert texts_in(data) == "one two<|endoftext|>three<|endoftext|>"
    assert sum(data.summary.left_out.values()) == 1
    with pytest.raises(UserError, match=r"no text under `body`.*'id', 'text'.*data.text_column"):
        datamodule("d", *language, "data.text_column=body")


def test_a_table_is_not_learnt_as_raw_text(language):
    with pytest.raises(UserError, match="is a table"):
        datamodule(write(Path("a.csv"), "id,text\n7,one two\n"), *language)


def test_a_title_names_no_split(language):
    for name in ("Article", "Dog training basics", "test_driven", "wiki.valid"):
        write(Path(f"d/{name}.txt"), name)
    data = datamodule("d", *language)
    assert texts_in(data).count("<|endoftext|>") == 3 and len(data.splits["val"]) == 1


def test_a_document_in_two_splits_is_noticed(language, capsys):
    for name, text in {"train/1": "a" * 7, "train/2": "xyz" * 40, "val/3": "xyz" * 40}.items():
        write(Path(f"d/{name}.txt"), text)
    assert datamodule("d", *language).summary.overlap == {"val": 1}
    assert "1 of the 1 val documents are in training too" in capsys.readouterr().err


@pytest.mark.parametrize("make", [tiny_bert, tiny_gpt])
def test_a_text_that_is_tokenised_in_chunks_has_the_tokens_of_the_whole(make, monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setattr("stoker.text.field._CHUNK", 50)
    text = " ".join(random.Random(0).choices(["good", "the film", "123456", "né\n\n", "好"], k=300))
    field = stoker.fields.Text([text, "bad"], make("model"), pack=16)
    batches = stoker.DataLoader(stoker.Samples(text=field), 8)
    found = [n for b in batches for n in b["input_ids"][b["attention_mask"] > 0].tolist()]
    whole = AutoTokenizer.from_pretrained("model")
    end = [whole.eos_token_id] if whole.eos_token else []
    assert found == [*whole.encode(text.strip()), *end, *whole.encode("bad"), *end]


def test_new_input_may_have_a_word_or_a_sentence_a_line():
    numbered = "1 Ada\n2 #\n3 King\n\n1 Hi"
    for text in ("Ada\n#\nKing\n\nHi", "Ada # King\nHi", numbered, FORMS["tabs"]):
        found = SentenceReader(known_tags=["O", "B-PER"]).read(write(Path("a.txt"), text))
        assert [sentence.words for sentence in found] == WORDS


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3), st.sampled_from(["A", "B-C"]))))
def test_entities_are_found_in_any_scheme(spans):
    bio, bioes, expected = [], [], set()
    for gap, length, kind in spans:
        expected.add((len(bio) + gap, len(bio) + gap + length, kind))
        marks = "S" if length == 1 else f"B{'I' * (length - 2)}E"
        bio += ["O"] * gap + [f"{mark}-{kind}" for mark in "B" + "I" * (length - 1)]
        bioes += ["O"] * gap + [f"{mark}-{kind}" for mark in marks]
    assert entities(bio) == entities(bioes) == expected and marks_entities(bio + bioes)


def test_a_stray_inside_tag_begins_an_entity():
    assert marked("abcd", ["I-X", "I-X", "I-Y", "O"]) == "[a b: X] [c: Y] d"
    assert not marks_entities(["NOUN", "O"])


def test_numbered_tags_get_their_names_and_testb_does_not_train(tagging):
    for name, word in {"train": "ada", "testa": "king", "testb": "hi"}.items():
        write(Path(f"d/eng.{name}"), json.dumps({"tokens": [word, "#"], "ner_tags": [1, 0]}))
    data = datamodule("d", *tagging, "data.classes=[O,B-PER]")
    assert [data.splits[split].name(0) for split in data.splits] == ["ada #", "king #", "hi #"]
    assert next(iter(data.dataloader("val")))["labels"].tolist() == [[-100, 1, 0, -100]]


def test_the_end_of_a_text_is_held_out(language):
    text = "".join(f"{number:029}\n" for number in range(40))
    data = datamodule(write(Path("a.txt"), text), *language)
    rows = {
        s: [int(own.name(row)[:29]) for row in range(len(own))] for s, own in data.splits.items()
    }
    assert rows == {"train": [*range(36)], "val": [36, 37], "test": [38, 39]}


@pytest.mark.slow
def test_tagging_from_training_to_tagged_words(tagging, capsys):
    from transformers import pipeline

    result = assert_trains_and_resumes_exactly(tagging, capsys)
    Path("d").mkdir()
    generated.tagged_sentences(Path("d"))
    true, found = (
        SentenceReader().read(p) for p in (Path("d/test.conll"), predicted("d/test.conll"))
    )
    assert [own.words for own in found] == [own.words for own in true]
    ours, theirs = (
        {(n, e) for n, s in enumerate(own) for e in entities(s.tags)} for own in (found, true)
    )
    f1 = 2 * len(ours & theirs) / (len(ours) + len(theirs))
    assert f1 > 0 and result["metrics"]["test_f1"] == pytest.approx(f1, abs=1e-5)
    for row in table("run/classes.csv"):
        of_ours, of_theirs = ({e for e in own if e[1][2] == row["class"]} for own in (ours, theirs))
        assert int(row["count"]) == len(of_theirs) > 0
        f1 = 2 * len(of_ours & of_theirs) / (len(of_ours) + len(of_theirs))
        assert float(row["f1"]) == pytest.approx(f1, abs=1e-4)

    long = true[0].words * 20
    tagged = stoker.load("run")([" ".join(true[0].words), long, true[1].words])
    assert tagged[::2] == [[*zip(*own, strict=True)] for own in found[:2]]
    assert [word for word, _ in tagged[1]] == long
    stoker.run("task=export", "checkpoint=run", "run_dir=out")
    tagger = pipeline("token-classification", "out/huggingface", ignore_labels=[], device="cpu")
    assert tagger(" ".join(true[0].words))[0]["entity"] == found[0].tags[0]


@pytest.mark.slow
def test_perplexity_is_that_of_the_librarys_own_loss(language, capsys):
    from transformers import pipeline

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
    expected = model.network.model(tokens[:, :-1], labels=tokens[:, :-1]).loss.exp().item()
    assert model([source.read_text("utf-8"), "Another"])[0] == pytest.approx(expected, rel=1e-4)

    prompts, setting = ["It seems that", "On"], "data.max_new_tokens=6"
    source = write(Path("prompts.txt"), "\n\n".join(prompts))
    rows = table(
        stoker.run("task=predict", "checkpoint=run", f"input={source}", setting)["predictions"]
    )
    stoker.run("task=export", "checkpoint=run", "run_dir=out")
    writer = pipeline("text-generation", "out/huggingface", device="cpu")
    options = {"max_new_tokens": 6, "do_sample": False, "return_full_text": False}
    expected = [writer(prompt, **options)[0]["generated_text"] for prompt in prompts]
    assert stoker.load("run", setting)(prompts) == [row["continuation"] for row in rows] == expected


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
