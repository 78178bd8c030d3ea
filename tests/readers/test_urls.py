"""What holds for a URL, whatever kind of data it has."""

from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker import UserError
from stoker.core.paths import refuse_secret
from stoker.readers import bucket

from fixtures import TRAIN_PY, datamodule, python, same_batches, write

SECRETS = [
    "s3://AKIA:hush/hush@bucket/data",
    "ftp://me:hush@127.0.0.1/data",
    "https://hush@127.0.0.1/data",
    "zip://a::https://127.0.0.1/data.zip?X-Amz-Signature=hush&x=1",
]


@pytest.mark.parametrize("url", SECRETS)
def test_a_url_with_a_secret_is_refused_before_anything_is_written(url, monkeypatch):
    monkeypatch.setenv("MY_URL", url)
    for text in (url, "'${oc.env:MY_URL}'"):
        with pytest.raises(UserError, match="through the environment") as caught:
            stoker.run("data=arrays", f"data.root={text}")
        assert "hush" not in str(caught.value) and not [*Path().iterdir()]


@pytest.mark.slow
def test_a_sweep_refuses_a_secret_too():
    write(Path("conf/experiment/mine.yaml"), f"# @package _global_\ndata: {{root: '{SECRETS[0]}'}}")
    for given in (f"data.root=a,{SECRETS[1]}", "experiment=mine"):
        ran = python(TRAIN_PY, "-m", "data=arrays", "seed=0,1", given)
        assert ran.returncode == 2 and "hush" not in ran.stdout + ran.stderr
        assert not Path("runs").exists()


@pytest.mark.parametrize(
    "url",
    ["abfs://box@account/a", "hf://datasets/a/b@main/c", "http://host:8000/a@2x", "s3://b/a?.tar"],
)
def test_an_at_sign_or_a_question_mark_alone_is_no_secret(url):
    assert refuse_secret("data.root", url) is None


@pytest.mark.slow
def test_a_large_file_goes_on_from_the_block_where_it_stopped(s3, tmp_path, monkeypatch):
    (folder := tmp_path / "own").mkdir()
    values = np.random.default_rng(0).random((500, 500))
    np.savez(folder / "a.npz", x=values, y=np.arange(500) % 2)
    url = f"{s3.upload(folder)}/a.npz"
    monkeypatch.setattr(bucket, "BLOCK", 100_000)
    s3.drops = lambda key: s3.reads[key] > 5
    with pytest.raises(UserError, match="fetched is kept"):
        datamodule(url, "data=arrays")
    s3.reset()
    loaded = [list(datamodule(own, "data=arrays").dataloader("train")) for own in (url, folder)]
    assert same_batches(*loaded)
    assert int(s3.ranges[0].removeprefix("bytes=").partition("-")[0]) >= 500_000
