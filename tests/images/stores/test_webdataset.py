import gzip
import io
import json
import tarfile

import pytest

from stoker import UserError

from image_fixtures import assert_loads_like, every_way, samples_in

webdataset = pytest.importorskip("webdataset")


@pytest.fixture
def shards(pets, tmp_path):
    root = tmp_path / "shards"
    root.mkdir()
    for split, size in (("train", 10), ("test", 99)):
        samples = samples_in(pets, split)
        for start in range(0, len(samples), size):
            with (
                open(root / f"pets-{split}-{start // size:03d}.tar", "wb") as file,
                webdataset.TarWriter(file) as tar,
            ):
                for at, (path, name) in enumerate(samples[start : start + size], start):
                    label = {"cls": "bcd".index(name[0]), "json": {"kind": name}}
                    tar.write({"__key__": f"a.b/{at}", path.suffix[1:]: path.read_bytes(), **label})
    (root / "classes.txt").write_text("bird\ncat\ndog\n", encoding="utf-8")
    return root


@every_way
def test_shards_give_the_batches_of_the_folder(load, pets, shards, overrides):
    assert_loads_like(load(shards, "data=webdataset", *overrides), load(pets))


def test_patterns_and_json_labels(load, pets, shards):
    (shards / "classes.txt").unlink()
    given = ("data=webdataset", "data.reader.label=json:kind", f"data.test={shards / '*test*'}")
    assert_loads_like(load(shards / "pets-train-{000..003}.tar", *given), load(pets))
    with pytest.raises(UserError, match=r"no shard .*train-004\.tar"):
        load(shards / "pets-train-{000..004}.tar", *given)
    with pytest.raises(UserError, match=r"train-000\.tar/a\.b/0\.jpg has no label"):
        load(shards, "data=webdataset", "data.reader.label=txt")


@pytest.mark.parametrize("length", [0, 700, 512 * 8, 512 * 12, -10240])
def test_a_cut_off_shard_is_named(load, shards, length):
    path = shards / "pets-train-001.tar"
    path.write_bytes(path.read_bytes().rstrip(b"\0")[:length])
    with pytest.raises(UserError, match=r"train-001\.tar is cut off"):
        load(shards, "data=webdataset")


def test_a_compressed_shard_gets_advice(load, shards):
    path = shards / "pets-train-001.tar"
    path.with_suffix(".tar.gz").write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(UserError, match=r"001\.tar\.gz is compressed.*gunzip"):
        load(shards, "data=webdataset")


def test_names_with_dots_and_fields_for_groups_and_splits(load, pets, tmp_path):
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        for at, (path, name) in enumerate(samples_in(pets, "train")):
            fields = {"kind": name, "owner": at % 9, "part": "test" if at < 4 else "train"}
            for suffix, data in {
                path.suffix: path.read_bytes(),
                ".json": json.dumps(fields).encode(),
            }.items():
                member = tarfile.TarInfo(f"{at // 2}_jpg.rf.ab{at}{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    keys = ("data.label_column=kind", "data.group_column=owner", "data.split_column=part")
    data = load(tmp_path / "all.tar", "data=webdataset", *keys)
    train, val, test = (
        set(data.splits[split].fields["image"].rows.tolist()) for split in ("train", "val", "test")
    )
    assert test == {0, 1, 2, 3} and len(train | val) == 32 and val
    assert not {row % 9 for row in train} & {row % 9 for row in val}


@pytest.mark.slow
def test_shards_in_a_bucket_are_fetched_once_and_only_those_that_are_named(s3, load, pets, shards):
    url = s3.upload(shards)
    some = load(f"{url}/pets-train-{{000..001}}.tar", "data=webdataset", "data.val_share=0")
    assert some.summary.counts["train"] == 20 and len(s3.reads) == 3  # With classes.txt.
    assert_loads_like(load(url, "data=webdataset"), load(pets))
    assert len(s3.reads) == s3.reads.total() == 6
