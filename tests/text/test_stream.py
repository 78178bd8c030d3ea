import gzip
import json
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest
from torch.utils.data import DataLoader

from stoker import UserError

from fixtures import same_batches, slow, write
from text_fixtures import as_csv, reviews, rows_of

ROWS = [(text.replace("film ", 'é"\n'), label) for text, label in reviews(203)]


@pytest.fixture
def stream(load_text, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.readers.texts.scan.PIECE_RECORDS", 16)
    table = write(tmp_path / "a.csv", as_csv(ROWS))
    base = ("data=text_stream", "data.shuffle_buffer=40")
    return lambda *overrides, root=table: load_text(root, *base, *overrides)


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


@pytest.mark.parametrize("engine", ["threads", "processes"])
def test_every_record_of_every_kind_of_file_comes_once(stream, tmp_path, engine):
    write(tmp_path / "d/1.csv", as_csv(ROWS[:50], lineterminator="\r\n"), "utf-16")
    (tmp_path / "d/2.tsv.gz").write_bytes(
        gzip.compress(as_csv(ROWS[50:100], delimiter="\t").encode())
    )
    objects = [{"text": text, "label": label} for text, label in ROWS]
    write(tmp_path / "d/3.jsonl", "\n".join(map(json.dumps, objects[100:150])))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects[150:]), tmp_path / "d/4.parquet")
    data = stream(f"loader.engine={engine}", "loader.num_workers=3", root=tmp_path / "d/*")
    assert rows_of(data) == rows_of(data) == ROWS


@pytest.mark.parametrize("override", ["loader.num_workers=3", slow("loader.start_method=spawn")])
def test_the_order_follows_the_seed_and_epoch_and_not_the_workers(stream, override):
    inline, other = stream("loader=single").train_dataloader(), stream(override).train_dataloader()
    first, second = list(inline), list(inline)
    assert same_batches(first + second, [*other, *other]) and len(first) == len(inline)
    assert indices(second) != indices(first) != indices(stream("seed=1").train_dataloader())
    assert max(indices(first)[:40]) > 100  # Pieces are shuffled too, so a sorted file mixes.
    in_order = stream("sampler=sequential", "data.bucket=false").train_dataloader()
    assert indices(in_order) == list(range(203))


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_ranks_get_disjoint_shares_and_equal_steps(stream, ranks):
    whole = stream().streams["train"]
    shares = [list(replace(whole, rank=rank, ranks=ranks)) for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    assert sorted(index for share in shares for index in indices(share)) == list(range(203))


@pytest.mark.parametrize("workers", [0, 2])
def test_it_is_an_iterable_dataset_for_a_plain_loader(stream, workers):
    loader = DataLoader(stream().streams["train"], batch_size=None, num_workers=workers)
    assert sorted(indices(loader)) == list(range(203))


@pytest.mark.parametrize("engine", ["threads", "processes"])
def test_epochs_of_set_steps_go_on_through_the_passes(stream, engine):
    passes = stream("data.val_share=0.2").train_dataloader()
    expected = [*passes, *passes]
    data = stream("data.val_share=0.2", "data.steps_per_epoch=9", f"loader.engine={engine}")
    loader, seen = data.train_dataloader(), []
    for _ in range(4):
        seen += loader
        held = indices(data.val_dataloader())
    assert same_batches(seen, expected[:36])
    assert sorted(held + indices(expected[: len(passes)])) == list(range(203)) and len(held) == 40
    loader.set_epoch(2)
    assert same_batches(list(loader), expected[18:27])


def test_a_file_that_shrinks_in_mid_run_is_noticed(stream, tmp_path):
    data = stream()
    write(tmp_path / "a.csv", as_csv(ROWS[:100]))
    with pytest.raises(UserError, match=r"a\.csv changed"):
        list(data.train_dataloader())


def test_a_sorted_gzip_file_gets_a_warning(stream, tmp_path, capsys):
    rows = sorted(ROWS, key=lambda row: row[1])
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(as_csv(rows).encode()))
    stream(root=tmp_path / "b.csv.gz")
    assert "seems sorted by label" in capsys.readouterr().err
