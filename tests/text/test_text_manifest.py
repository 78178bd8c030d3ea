"""Every row is accounted for, none is on both sides, and the labels are what they seem."""

import json
import os
import re
import shlex
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import UserError

from fixtures import predict, write
from text_fixtures import as_csv, reviews, rows_of

ROWS, OTHERS = reviews(60), reviews(20, seed=1)
MARKS = ["train", "train", "train", "val", "test"]
TINY = ("data=text", "model=text_scratch", "model.width=4", "trainer.max_epochs=1")


def advice_in(text):
    """The overrides that a message says to pass."""
    words = shlex.split(re.search(r"pass (.*?)\.?$", text, re.MULTILINE)[1])
    return [word for word in words if "=" in word]


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 15),
            st.sampled_from(["a", "b", "", "-"]),
            st.sampled_from(["train", "test", "?"]),
        ),
        max_size=40,
    ),
    st.booleans(),
)
def test_every_row_is_in_one_split_or_is_left_out(drawn, has_title):
    rows = [
        ("one", "a", "train"),
        ("two", "b", "train"),
        *((f"text {n}", *rest) for n, *rest in drawn),
    ]
    text = "Our texts\n" * has_title + as_csv(rows, ("text", "label", "split"))
    keys = {"cache": "none", "on_error": "skip", "ignore_labels": ["-"], "val_share": 0.3}
    data = stoker.text_loader(write(Path("a.csv"), text), tokenizer="text_scratch", **keys).data
    counts = {split: len(samples) for split, samples in data.items()}
    assert sum(counts.values()) + data.left_out.counts.total() == len(rows) + has_title
    train, val = ({data[s].name(n) for n in range(counts.get(s, 0))} for s in ("train", "val"))
    assert not train & val


@pytest.mark.parametrize("name", ["dataset", "Usage", "whatever"])
def test_a_column_of_split_names_is_obeyed_whatever_it_is_called(load_text, tmp_path, name):
    rows = [(*row, MARKS[at % 5]) for at, row in enumerate(ROWS)]
    path = write(tmp_path / "all.csv", as_csv(rows, ("text", "mood", name)))
    named = [f"data.{split}={path}" for split in ("train", "val", "test")]
    for data in (load_text(path), load_text(None, *named)):
        assert (rows_of(data, "val"), rows_of(data, "test")) == (ROWS[3::5], ROWS[4::5])
        assert data.summary.counts["train"] == 36 and not data.summary.left_out


def test_a_flag_is_obeyed_and_a_doubtful_one_is_asked_about(load_text, tmp_path):
    rows = [(*row, at >= 50) for at, row in enumerate(ROWS)]
    path = write(tmp_path / "a.csv", as_csv(rows, ("text", "mood", "is_valid")))
    assert rows_of(load_text(path), "val") == ROWS[50:]
    write(path, as_csv(rows, ("text", "mood", "valid")))
    with pytest.raises(UserError, match=r"(?s)'valid' may say which split.*split_column=false"):
        load_text(path)
    assert rows_of(load_text(path, "data.split_column=valid"), "val") == ROWS[50:]
    assert rows_of(load_text(path, "data.split_column=false")) == ROWS


def test_a_file_that_is_named_as_a_split_leaves_training(load_text, tmp_path):
    for name, rows in {"part0": ROWS[:40], "part1": ROWS[40:], "test": OTHERS}.items():
        write(tmp_path / f"d/{name}.csv", as_csv(rows))
    data = load_text(tmp_path / "d/*.csv", f"data.val={tmp_path / 'd/part1.csv'}")
    assert [rows_of(data, s) for s in ("train", "val", "test")] == [ROWS[:40], ROWS[40:], OTHERS]


def test_unread_tables_overlap_and_repeats_are_warned_of(load_text, tmp_path, capsys):
    for name, rows in {"train": ROWS + ROWS[:9], "train_2": OTHERS, "test": ROWS[:7]}.items():
        write(tmp_path / f"d/{name}.csv", as_csv(rows))
    summary, warned = load_text(tmp_path / "d").summary, capsys.readouterr().err
    assert (summary.left_out, summary.overlap) == ({"a table that is not read": 1}, {"test": 7})
    assert (
        "train_2.csv" in warned and "9 of the 69 samples" in warned and "7 of the 7 test" in warned
    )


@pytest.mark.parametrize("kind", ["text", "text_stream"])
def test_a_column_of_patients_keeps_each_on_one_side(load_text, tmp_path, capsys, kind):
    def on_both_sides(*keys):
        data = load_text(path, f"data={kind}", "data.val_share=0.3", *keys)
        train, val = ({patients[text] for text, _ in rows_of(data, s)} for s in ("train", "val"))
        assert val
        return train & val

    rows = [(text, label, at % 20) for at, (text, label) in enumerate(ROWS)]
    path = write(tmp_path / "a.csv", as_csv(rows, ("text", "label", "patient_id")))
    patients = {text: patient for text, _, patient in rows}
    assert not on_both_sides()
    said = capsys.readouterr()
    assert "share their patient_id stay on one side" in said.out and not said.err
    assert on_both_sides("data.group_column=false")


@pytest.mark.parametrize("kind", ["text", "text_stream"])
def test_a_column_of_folds_is_obeyed(load_text, tmp_path, kind):
    def held(*keys):
        return rows_of(load_text(path, f"data={kind}", *keys), "val")

    rows = [(*row, at % 3 + 1) for at, row in enumerate(ROWS)]
    path = write(tmp_path / "a.csv", as_csv(rows, ("text", "label", "kfold")))
    assert held("data.folds=3", "data.fold=2") == ROWS[2::3]
    assert held("data.val_share=0.1") == ROWS[::3]
    assert held("data.folds=3", "data.fold=2", "data.fold_column=false") != ROWS[2::3]
    with pytest.raises(UserError, match=r"the column kfold has 3 folds"):
        held("data.folds=5")


@pytest.mark.parametrize("kind", ["text", "text_stream"])
def test_folds_validate_each_row_once_and_keep_repeats_together(load_text, tmp_path, kind):
    path = write(tmp_path / "a.csv", as_csv(ROWS + ROWS[:20]))
    folds = [load_text(path, f"data={kind}", "data.folds=3", f"data.fold={n}") for n in range(3)]
    assert sorted(row for data in folds for row in rows_of(data, "val")) == sorted(ROWS + ROWS[:20])
    for data in (*folds, load_text(path, f"data={kind}", "data.val_share=0.3")):
        assert not set(rows_of(data)) & set(rows_of(data, "val"))


@pytest.mark.parametrize("kind", ["text", "text_stream"])
@pytest.mark.parametrize("mark", ["-", "NaN", "n/a", "#DIV/0!"])
def test_a_mark_for_missing_gets_the_command_that_leaves_it_out(load_text, tmp_path, mark, kind):
    path = write(tmp_path / "a.csv", as_csv([*ROWS, ("unsure", mark), ("no idea", mark)]))
    with pytest.raises(UserError, match="a mark for a missing label") as raised:
        load_text(path, f"data={kind}")
    assert mark in load_text(path, f"data={kind}", "data.targets=classes").classes
    data = load_text(path, f"data={kind}", *advice_in(str(raised.value)))
    assert rows_of(data) == ROWS and data.summary.left_out == {"has one of data.ignore_labels": 2}


def test_scores_are_no_classes(load_text, tmp_path):
    path = write(tmp_path / "a.csv", as_csv([(text, at / 8) for at, (text, _) in enumerate(ROWS)]))
    with pytest.raises(UserError, match="look like measured numbers") as raised:
        load_text(path)
    keys = [*advice_in(str(raised.value)), "sampler=sequential", "data.bucket=false"]
    labels = torch.cat([batch["label"] for batch in load_text(path, *keys).train_dataloader()])
    assert labels.tolist() == [at / 8 for at in range(60)]
    assert len(load_text(path, "data.targets=classes").classes) == 60


def test_tags_come_from_cells_lists_and_fasttext_lines(load_text, tmp_path):
    def tags_of(path, *keys):
        data = load_text(path, "sampler=sequential", "data.bucket=false", *keys)
        rows = torch.cat([batch["label"] for batch in data.train_dataloader()]).tolist()
        return [[tag for tag, has in zip(data.classes, row, strict=True) if has] for row in rows]

    tags = [["a"], ["b"], ["c"], ["a", "b"], ["b", "c"]] * 12
    texts = [text for text, _ in ROWS]
    cells = write(
        tmp_path / "a.tsv",
        "".join(f"{x}\t{','.join(y)}\n" for x, y in zip(texts, tags, strict=True)),
    )
    with pytest.raises(UserError, match="look like sets of 3 tags") as raised:
        load_text(cells)
    assert tags_of(cells, *advice_in(str(raised.value))) == tags
    objects = [{"text": x, "labels": y} for x, y in zip(texts, tags, strict=True)]
    assert tags_of(write(tmp_path / "a.json", json.dumps(objects))) == tags
    lines = "".join(
        f"{o['text']} {' '.join('__label__' + t for t in o['labels'])}\n" for o in objects
    )
    assert tags_of(write(tmp_path / "a.txt", lines)) == tags
    assert stoker.run(*TINY, f"data.root={tmp_path / 'a.txt'}")["monitor"]["metric"] == "val_map"


def test_first_words_are_no_labels(load_text, tmp_path):
    firsts = ["I", "the", "we"] * 30 + [f"word{n}" for n in range(40)]
    path = write(
        tmp_path / "train_text.txt", "".join(f"{w} said it {n}\n" for n, w in enumerate(firsts))
    )
    with pytest.raises(UserError, match="first word was taken for its label"):
        load_text(path)


def test_stray_and_single_quotes_get_the_key_that_reads_them(load_text, tmp_path, capsys):
    rows = [*ROWS[:10], ('"best ever', "pos"), *ROWS[10:], ('it is 15"', "neg")]
    path = write(tmp_path / "a.csv", "text,label\n" + "".join(f"{x},{y}\n" for x, y in rows))
    load_text(path)
    assert rows_of(load_text(path, *advice_in(capsys.readouterr().err))) == rows
    rows = [*ROWS, ("it's good; really", "pos")]
    write(path, as_csv(rows, delimiter=";", quotechar="'"))
    with pytest.raises(UserError, match=r"data\.quote=single"):
        load_text(path)
    assert rows_of(load_text(path, "data.quote=single")) == rows


def test_a_column_given_by_name_implies_a_header(load_text, tmp_path):
    path = write(
        tmp_path / "a.csv", as_csv(ROWS, ("what the customer wrote to us in the form", "pos"))
    )
    assert rows_of(load_text(path, "data.label_column=pos")) == ROWS


@pytest.mark.parametrize("kind", ["text", "text_stream"])
def test_class_folders_of_text_files(load_text, tmp_path, kind):
    for split, rows in {"train": ROWS, "test": OTHERS}.items():
        for at, (text, label) in enumerate(rows):
            write(tmp_path / f"imdb/{split}/{label}/{at}.txt", f"{text}\r\n", "utf-8-sig")
    write(tmp_path / "imdb/train/urls_pos.txt", "a\nb")
    data = load_text(tmp_path / "imdb", f"data={kind}")
    assert (sorted(rows_of(data)), sorted(rows_of(data, "test"))) == (sorted(ROWS), sorted(OTHERS))
    assert data.summary.left_out == {"a table that is not read": 1}


def test_a_workbook_and_a_hugging_face_repository(load_text, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for at, row in enumerate([("text", "label"), *((x, int(y == "pos")) for x, y in ROWS)]):
            sheet.write_row(at, 0, row)
    assert rows_of(load_text(tmp_path / "a.xlsx")) == [(x, str(int(y == "pos"))) for x, y in ROWS]

    names = json.dumps({"info": {"features": {"label": {"names": ["pos", "neg"]}}}})
    for name, rows in {"train": ROWS, "validation": OTHERS}.items():
        columns = {"text": [x for x, _ in rows], "label": [int(y == "neg") for _, y in rows]}
        path = write(tmp_path / f"repo/data/{name}-00000-of-00001.parquet", "")
        pyarrow.parquet.write_table(pyarrow.table(columns, metadata={"huggingface": names}), path)
    data = load_text(tmp_path / "repo")
    assert (data.classes, rows_of(data), rows_of(data, "val")) == (["pos", "neg"], ROWS, OTHERS)
    (tmp_path / "repo/other").mkdir()
    (tmp_path / "repo/other/train-00000-of-00001.parquet").write_bytes(path.read_bytes())
    with pytest.raises(UserError, match=r"more than one train split.*data\.train="):
        load_text(tmp_path / "repo")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    path = write(folder / "a.csv", as_csv(ROWS))
    stoker.run(
        *TINY, f"data.root={path}", f"run_dir={folder / 'run'}", f"data.cache_dir={folder / 'c'}"
    )
    return folder


def test_a_run_keeps_its_hold_out_when_its_table_is_sorted(trained):
    before = stoker.run("task=eval", f"checkpoint={trained / 'run'}")
    write(trained / "a.csv", as_csv(sorted(ROWS)))
    after = stoker.run("task=eval", f"checkpoint={trained / 'run'}")
    assert after["metrics"] == pytest.approx(before["metrics"]) and after["trained_on"] == 0
    whole = stoker.run("task=eval", f"checkpoint={trained / 'run'}", f"input={trained / 'a.csv'}")
    assert whole["trained_on"] == 60 - before["data"]["counts"]["val"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "Great, thanks\nYes, no\nText, id\n", ["Great, thanks", "Yes, no", "Text, id"]),
        ("a.txt", "No.\n\npos film\nneg plot\n\n", ["No.", "", "pos film", "neg plot"]),
        ("a.csv", 'text\nwell, hi\n""\ntext\n', ["well, hi", "", "text"]),
        ("a.csv", "My report\n\ntext\nhello\n", ["hello"]),
        (
            "a.csv",
            "id,text,a,b\n7,good,x,y\n3,,x,z\n,,,\n5,bad,w,y\n,,,\n",
            ["good", "", "", "bad"],
        ),
    ],
    ids=range(5),
)
def test_each_input_row_gets_one_output_row(trained, name, text, expected):
    rows = predict(trained / "run", write(Path(name), text))
    assert [row["input"] for row in rows] == expected
    for row in rows:
        assert bool(row["label"]) == bool(row["input"]) != bool(row.get("skipped"))
        line = text.split("\n")[int(row["line"]) - 1]
        assert row["input"] in line and line.startswith(row.get("id", ""))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "text_stream"])
def test_a_table_in_a_bucket_is_read_as_from_a_disk_with_its_class_file(
    s3, load_text, tmp_path, kind
):
    numbered = [(text, number % 2) for number, (text, _) in enumerate(ROWS)]
    write(tmp_path / "own/train.csv", as_csv(numbered))
    write(tmp_path / "own/classes.txt", "even\nodd\n")
    write(tmp_path / "own/weights.bin", "large")
    url, local = s3.upload(tmp_path / "own"), load_text(tmp_path / "own", f"data={kind}")
    for place in (f"{url}/train.csv", f"{url}/*.csv"):
        data = load_text(place, f"data={kind}")
        assert data.classes == ["even", "odd"] and rows_of(data) == rows_of(local)
    assert s3.reads == {"own/train.csv": 1, "own/classes.txt": 1}


@pytest.mark.parametrize("kind", ["text", "text_stream"])
def test_texts_are_not_held_on_the_device(load_text, tmp_path, capsys, kind):
    data = load_text(write(tmp_path / "a.csv", as_csv(ROWS)), f"data={kind}", "data.cache=device")
    assert data.summary.cache == "disk" and "only images and arrays" in capsys.readouterr().err


def test_a_file_of_lines_for_each_class(load_text, tmp_path):
    for name in ("neg", "pos"):
        write(tmp_path / f"d/{name}.txt", "".join(f"{t}\n" for t, own in ROWS if own == name))
    assert sorted(rows_of(load_text(tmp_path / "d"))) == sorted(ROWS)


def test_a_class_that_a_fold_leaves_on_one_side_is_named(load_text, tmp_path, capsys):
    rows = [(*row, at % 6) for at, row in enumerate(ROWS)] + [(t, "odd", 6) for t, _ in OTHERS]
    path = write(tmp_path / "a.csv", as_csv(rows, ("text", "label", "author")))
    for fold in (0, 1):
        load_text(path, "data.folds=2", f"data.fold={fold}")
    warned = capsys.readouterr().err
    assert "Every sample of odd is held out" in warned and "No sample of odd validates" in warned


@pytest.mark.parametrize("kind", ["text", "text_stream"])
def test_a_table_that_is_replaced_at_the_same_size_and_time_is_noticed(
    load_text, tmp_path, no_change_times, kind
):
    for rows in (ROWS, ROWS[::-1]):
        os.utime(write(tmp_path / "a.csv", as_csv(rows)), (1000, 1000))
        assert rows_of(load_text(tmp_path / "a.csv", f"data={kind}")) == rows


def test_samples_are_named_as_they_were_read_after_the_table_is_saved_again(load_text, tmp_path):
    data = load_text(path := write(tmp_path / "a.csv", as_csv(ROWS)))
    write(path, as_csv(sorted(ROWS)))
    assert [data.splits["train"].name(row) for row in range(60)] == [text for text, _ in ROWS]
