"""From text files to splits, classes, batches and a finished run."""

import gzip
import os
from pathlib import Path

import pytest
import torch
from hydra.utils import instantiate
from lightning.pytorch import Trainer

import stoker
from stoker import UserError
from stoker_project.module import Classifier

from fixtures import CHOICES, config_of, same_batches, slow, swap, write
from text_fixtures import as_csv, reviews, rows_of

ROWS, OTHERS = reviews(60), reviews(20, seed=1)


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "data" / "reviews.csv", as_csv(ROWS))


def test_a_folder_gives_its_splits_and_shards(load_text, tmp_path):
    root = tmp_path / "data"
    write(root / "train-00000-of-00002.csv", as_csv(ROWS[:25]))
    write(
        root / "train-00001-of-00002.csv",
        as_csv([row[::-1] for row in ROWS[25:]], ("label", "text")),
    )
    write(root / "dev" / "part.tsv", as_csv(OTHERS[:5], None, delimiter="\t"))
    (root / "test.csv.gz").write_bytes(gzip.compress(as_csv(OTHERS).encode()))
    for litter in ("README.txt", "._train.csv", "~$train.csv"):
        write(root / litter, "x")
    data = load_text(root)
    assert [rows_of(data, s) for s in ("train", "val", "test")] == [ROWS, OTHERS[:5], OTHERS]
    assert rows_of(load_text(root / "train-*.csv")) == ROWS


def test_a_column_may_give_the_splits(load_text, tmp_path):
    rows = [(*row, "train") for row in ROWS] + [(*row, "Test") for row in OTHERS]
    data = load_text(write(tmp_path / "all.csv", as_csv(rows, ("text", "label", "split"))))
    assert (rows_of(data), rows_of(data, "test")) == (ROWS, OTHERS)


def test_several_tables_with_no_split_names_are_not_guessed_at(load_text, table):
    assert rows_of(load_text(table.parent)) == ROWS
    write(table.with_name("other.csv"), as_csv(OTHERS))
    with pytest.raises(UserError, match=r"several tables: other\.csv, reviews\.csv"):
        load_text(table.parent)


def test_numbers_are_mapped_and_keep_their_names(load_text, tmp_path):
    rows = [(text, ("2", "10", "1")[at % 3]) for at, (text, _) in enumerate(ROWS)]
    write(tmp_path / "d/train.csv", as_csv(rows))
    write(tmp_path / "d/test.csv", as_csv([("a", "10.0"), ("b", "10")]))
    data = load_text(tmp_path / "d")
    assert (data.classes, rows_of(data)) == (["1", "2", "10"], rows)
    assert rows_of(data, "test") == [("a", "10"), ("b", "10")]
    write(tmp_path / "d/test.csv", as_csv([("a", "7")]))
    with pytest.raises(UserError, match=r"test split.*lacks: 7.*known classes are 1, 2, 10"):
        load_text(tmp_path / "d")


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ("01", "sad\nglad\n"),
        ("12", "sad\r\nglad"),
        ("37", "7 glad\n3 sad\n"),
        ("37", "sad\t3\nglad\t7\n"),
    ],
)
def test_a_class_file_names_the_numbers(load_text, tmp_path, labels, names):
    write(tmp_path / "d/train.txt", "".join(f"{t}\t{labels[y == 'pos']}\n" for t, y in ROWS))
    write(tmp_path / "d/class.txt", names)
    assert rows_of(load_text(tmp_path / "d")) == [
        (t, "glad" if y == "pos" else "sad") for t, y in ROWS
    ]
    assert load_text(tmp_path / "d", "data.class_file=null").classes == list(labels)


@pytest.mark.parametrize(
    ("names", "message"), [("a", "one name to each"), ("a\nb\nc", "0 or from 1")]
)
def test_a_class_file_that_does_not_fit_is_refused(load_text, tmp_path, names, message):
    write(tmp_path / "d/train.csv", as_csv([("x", 1), ("y", 2)]))
    write(tmp_path / "d/classes.txt", names)
    with pytest.raises(UserError, match=message):
        load_text(tmp_path / "d")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (as_csv(ROWS), as_csv([(n, t) for n, (t, _) in enumerate(OTHERS)], ("id", "text"))),
        (as_csv(ROWS), as_csv([(t,) for t, _ in OTHERS], ("text",))),
        (as_csv(ROWS), as_csv([(t, "") for t, _ in OTHERS])),
        (as_csv(ROWS), as_csv([(t, -1) for t, _ in OTHERS])),
        (as_csv(ROWS, None, delimiter="\t"), "".join(f"{t}\n" for t, _ in OTHERS)),
        ("".join(f"{y} {t}\n" for t, y in ROWS), "".join(f"{t}\n" for t, _ in OTHERS)),
    ],
    ids=range(6),
)
def test_a_test_split_may_have_no_labels(load_text, tmp_path, train, test):
    write(tmp_path / "d/train.txt", train)
    write(tmp_path / "d/test.txt", test)
    data = load_text(tmp_path / "d")
    assert data.summary.unlabelled == ["test"]
    assert rows_of(data, "test") == [(text, None) for text, _ in OTHERS]


def test_bad_rows_follow_on_error(load_text, tmp_path):
    path = write(tmp_path / "a.csv", as_csv([("", "pos"), *ROWS, ("lost", "")]))
    with pytest.raises(UserError, match=r"(?s)2 samples.*line 2: .*line 63: .*data\.on_error=skip"):
        load_text(path)
    data = load_text(path, "data.on_error=skip")
    assert (rows_of(data), data.summary.skipped) == (ROWS, 2)


def test_a_label_that_occurs_once_is_pointed_out(load_text, tmp_path, capsys):
    load_text(write(tmp_path / "a.csv", as_csv([*ROWS, ("a slip", "60")])))
    assert "occur only once, and may be slips: '60'" in capsys.readouterr().err


def test_a_wrong_column_of_endless_labels_is_refused(load_text, table, monkeypatch):
    monkeypatch.setattr("stoker.readers.texts.scan.MAX_CLASSES", 50)
    with pytest.raises(UserError, match="more than 50 different labels"):
        load_text(table, "data.label_column=text", "data.text_column=label")


def test_tokens_are_cached_until_the_file_or_tokenizer_changes(load_text, table, capsys):
    def tokenised(*overrides):
        capsys.readouterr()
        load_text(table, *overrides)
        return "tokenising" in capsys.readouterr().out

    assert [tokenised(), tokenised(), tokenised("inputs.vocab_size=300")] == [True, False, True]
    write(table, as_csv(OTHERS))
    assert rows_of(load_text(table)) == OTHERS
    assert os.listdir(table.parent) == [table.name]


def test_the_scratch_tokenizer_learns_from_training_alone(load_text, tmp_path):
    def words(*overrides):
        data = load_text(path, "data.val_share=0.5", *overrides)
        known = {word for word in rare if f"Ġ{word}" in data.tokenizer.backend.get_vocab()}
        return known, {text.split()[0] for text, _ in rows_of(data)}

    rare = [letter * 2 + "x" for letter in "bcdfghjk"]
    path = write(tmp_path / "a.csv", as_csv([(f"{w} {w} {w}", n % 2) for n, w in enumerate(rare)]))
    for kind in ("text", "text_stream"):
        known, trained_on = words(f"data={kind}")
        assert known == trained_on and len(known) == 4


@pytest.mark.parametrize(
    "overrides",
    [
        *(slow([own]) for own in CHOICES if own.startswith("loader=") and own != "loader=dali"),
        ["loader.engine=threads", "data.cache=none"],
        slow(["loader.start_method=spawn", "data.cache=none"]),
        ["loader.engine=processes", "data.cache=memory"],
    ],
    ids=str,
)
def test_loader_settings_change_no_batch(load_text, table, overrides):
    plain, other = (
        load_text(table).train_dataloader(),
        load_text(table, *overrides).train_dataloader(),
    )
    assert same_batches([*plain, *plain], [*other, *other])


def test_auto_starts_no_worker_and_a_batch_has_four_keys(load_text, table):
    data = load_text(table, "trainer.accelerator=cpu")
    assert data.loaders.settings.num_workers == 0
    assert list(next(iter(data.train_dataloader()))) == [
        "input_ids",
        "attention_mask",
        "label",
        "index",
    ]


@pytest.mark.parametrize("kind", ["text", "text_stream"])
@pytest.mark.slow
def test_buckets_save_padding_and_predictions_keep_the_files_order(load_text, tmp_path, kind):
    def real_share(*overrides):
        masks = [
            b["attention_mask"] for b in load_text(path, *given, *overrides).train_dataloader()
        ]
        return sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks)

    path = write(tmp_path / "a.csv", as_csv(reviews(800)))
    given = [f"data={kind}", f"data.test={path}", "data.max_length=64"]
    assert real_share() > 0.9 > 0.7 > real_share("data.bucket=false") > 0.4
    assert real_share("data.padding=max_length") < 0.4

    data = load_text(path, *given)
    model = config_of("data=text", "model=text_scratch").model
    network = instantiate(model, _partial_=True)(num_classes=2, tokenizer=data.tokenizer)
    module = Classifier(network, optim=None, num_classes=2)
    outputs = Trainer(accelerator="cpu", barebones=True).predict(module, datamodule=data)
    assert torch.cat([output["index"] for output in outputs]).tolist() == list(range(800))
    scores = torch.cat([output["scores"] for output in outputs])
    for batch in data.test_dataloader():  # Other neighbours and other padding change no score.
        assert torch.allclose(module.eval()(batch).softmax(1), scores[batch["index"]], atol=1e-6)


@pytest.mark.parametrize("kind", ["text", "text_stream"])
@pytest.mark.slow
def test_a_run_learns_and_reports_its_tokens(tmp_path, capsys, kind):
    write(tmp_path / "d/train.csv", as_csv([("good " * 5, "pos"), ("bad " * 50, "neg")] * 100))
    write(tmp_path / "d/test.csv", as_csv([("good good", "pos"), ("bad bad", "neg")]))
    settings = ["data.max_length=12", "data.padding=max_length", "data.val_share=0"]
    result = stoker.run(
        f"data={kind}",
        "model=text_scratch",
        f"data.root={tmp_path / 'd'}",
        *settings,
        "trainer.max_epochs=3",
    )
    assert result["metrics"]["test_accuracy"] == 1
    assert (result["text"]["real_token_share"], result["text"]["truncated_share"]) == (0.75, 0.5)
    assert "train.csv: comma-separated, utf-8, a header" in capsys.readouterr().out
    stored = torch.load(Path(result["run_dir"], "checkpoints/best.ckpt"), weights_only=True)["run"]
    assert '"BPE"' in stored["preprocessing"]["tokenizer"]["definition"]


@pytest.mark.slow
def test_with_no_root_a_sample_is_used_and_marked(capsys):
    result = stoker.run("data=text", "model=text_scratch", "trainer.max_epochs=2")
    assert result["data"]["is_sample"] and result["metrics"]["test_accuracy"] > 0.6
    assert "NOT real data" in capsys.readouterr().out


def test_a_model_for_another_kind_of_data_is_refused(load_text, table):
    with pytest.raises(UserError, match="no tokenizer"):
        load_text(table, "model=mlp")


def test_texts_are_balanced_too_and_a_stream_says_why_not(load_text, tmp_path):
    rows = [("word " * (n % 9 + 1), "rare" if n < 20 else "usual") for n in range(1000)]
    table = write(tmp_path / "a.csv", as_csv(rows))
    labels = torch.cat(
        [b["label"] for b in load_text(table, "sampler=weighted").train_dataloader()]
    )
    assert 0.43 < labels.float().mean() < 0.57
    with pytest.raises(UserError, match="no index of rows"):
        load_text(table, "data=text_stream", "sampler=sqrt")


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps no time of a file's last change")
def test_the_next_run_sees_tables_of_one_size_and_time_change_places(load_text, tmp_path):
    paths = [
        write(tmp_path / f"d/{name}.csv", as_csv(ROWS[::step]))
        for name, step in (("train", 1), ("test", -1))
    ]
    for path in paths:
        os.utime(path, (1e9, 1e9))
    assert rows_of(load_text(tmp_path / "d")) == ROWS
    swap(*paths)
    assert rows_of(load_text(tmp_path / "d")) == ROWS[::-1]


def test_a_class_file_keeps_the_marks_that_belong_to_a_name(load_text, tmp_path):
    write(tmp_path / "d/train.csv", as_csv([("x", 0), ("y", 1)]))
    for text, names in {
        "0 .NET\n1 :)": [".NET", ":)"],
        "0. a\n1 : b": ["a", "b"],
        "0.5\n1.25": ["0.5", "1.25"],
    }.items():
        write(tmp_path / "d/classes.txt", text)
        assert load_text(tmp_path / "d").classes == names
