"""Parquet and Arrow files, as Hugging Face's `datasets`, Spark and Dask write them."""

import json
import uuid
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stoker import UserError
from stoker.readers.tables import columnar

from fixtures import write
from text_fixtures import reviews, rows_of

ROWS, OTHERS = reviews(30), reviews(10, seed=1)


def plain(rows):
    return pa.table({"text": [text for text, _ in rows], "label": [label for _, label in rows]})


def numbered(rows, names):
    """With a ClassLabel, whose names are in the file's own metadata."""
    info = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = plain([(text, names.index(label)) for text, label in rows])
    return table.replace_schema_metadata({"huggingface": json.dumps(info)})


def save(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(str(path), table.schema) as stream:
            stream.write_table(table)


def test_a_folder_of_save_to_disk(load_text, tmp_path):
    write(tmp_path / "d/dataset_dict.json", '{"splits": ["train", "test"]}')
    for split, rows in {"train": ROWS, "test": OTHERS}.items():
        save(tmp_path / f"d/{split}/data-00000-of-00001.arrow", numbered(rows, ["pos", "neg"]))
        save(tmp_path / f"d/{split}/cache-0a1b.arrow", pa.table({"indices": [0]}))
        for name in ("state.json", "dataset_info.json"):
            write(tmp_path / f"d/{split}/{name}", "{}")
    data = load_text(tmp_path / "d")
    assert (data.classes, rows_of(data), rows_of(data, "test")) == (["pos", "neg"], ROWS, OTHERS)


@pytest.mark.parametrize("kind", ["text", "text_stream"])
def test_each_file_numbers_its_classes_by_itself(load_text, tmp_path, kind):
    save(tmp_path / "d/train-0.parquet", numbered(ROWS[:20], ["neg", "pos"]))
    save(tmp_path / "d/train-1.parquet", numbered(ROWS[20:], ["pos", "neg"]))
    save(tmp_path / "d/validation.parquet", plain(OTHERS))
    save(tmp_path / "d/test.parquet", numbered(OTHERS, ["unused", "pos", "neg"]))
    data = load_text(tmp_path / "d", f"data={kind}")
    assert [rows_of(data, s) for s in ("train", "val", "test")] == [ROWS, OTHERS, OTHERS]
    save(tmp_path / "d/test.parquet", numbered([("so so", "mixed")], ["mixed", "pos"]))
    with pytest.raises(UserError, match="mixed"):
        load_text(tmp_path / "d", f"data={kind}")


def test_sparks_parts_of_which_some_are_empty(load_text, tmp_path):
    job = uuid.UUID(int=7)
    for number, (start, count) in enumerate([(0, 0), (0, 20), (20, 0), (20, 10)]):
        name = f"d/part-{number:05}-{job}-c000.snappy.parquet"
        save(tmp_path / name, plain(ROWS).slice(start, count))
    write(tmp_path / "d/_SUCCESS", "")
    assert rows_of(load_text(tmp_path / "d")) == ROWS


def test_labels_in_the_names_of_partitions(load_text, tmp_path):
    pq.write_to_dataset(plain(ROWS), tmp_path / "d", partition_cols=["label"])
    assert sorted(rows_of(load_text(tmp_path / "d"))) == sorted(ROWS)


def test_a_column_that_is_not_used_is_named_and_not_read(load_text, tmp_path, monkeypatch, capsys):
    table = plain(ROWS).append_column("sound", pa.array([b"\xff" * 99] * 30))
    table = table.append_column("at", pa.array([datetime(2020, 1, 1)] * 30, pa.timestamp("ns")))
    save(tmp_path / "a.parquet", table)
    read, as_list = set(), columnar._as_list
    monkeypatch.setattr(columnar, "_as_list", lambda own: read.add(own.type) or as_list(own))
    assert rows_of(load_text(tmp_path / "a.parquet")) == ROWS and read == {pa.string()}
    assert "not used: 'sound', 'at'" in capsys.readouterr().out
