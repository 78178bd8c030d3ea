"""Images at a URL give the batches that they give from a disk, and are fetched once."""

import os
import shutil
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import stoker
from stoker import UserError

from bucket_fixtures import PAGE, checking_signatures
from fixtures import doctor, failed, predict, write
from image_fixtures import TINY_RUN, assert_loads_like, samples_in, write_image

pytestmark = pytest.mark.slow
SAMPLE = "pets/train/cat/4.jpg"


def test_a_bucket_is_listed_once_a_run_and_fetched_once_in_parallel(s3, load, pets):
    url = s3.upload(pets)
    s3.delay = 0.3
    assert_loads_like(load(url), load(pets))
    assert len(s3.reads) == s3.reads.total() == 45 and s3.most_at_once > 1
    assert s3.pages == -(-len([*pets.rglob("*")]) // PAGE)

    built = sorted(Path(os.environ["STOKER_CACHE"]).glob("images-*"))
    s3.reset()
    for way in ([], ["data.cache=none"], [f"data.test={url}/test/"]):
        assert_loads_like(load(url, *way), load(pets))
    assert not s3.reads and sorted(Path(os.environ["STOKER_CACHE"]).glob("images-*")) == built


def test_the_copy_follows_what_is_added_changed_and_deleted(s3, load, pets, tmp_path):
    local, url = shutil.copytree(pets, tmp_path / "pets"), s3.upload(pets)
    load(url)
    for name in ("train/cat/é 猫 #1.png", "train/dog/1.png"):
        s3.put(f"{url}/{name}", write_image(local / name).read_bytes())
    for path in local.glob("*/bird/*"):
        s3.put(f"{url}/{path.relative_to(local).as_posix()}", None)
    for folder in local.glob("*/bird"):
        shutil.rmtree(folder)
    s3.reset()
    assert_loads_like(load(url), load(local))
    assert s3.reads.total() == 2


def test_dropped_connections_are_tried_again(s3, load, pets):
    url = s3.upload(pets)
    s3.drops = lambda key: s3.reads[key] == 1
    assert_loads_like(load(url), load(pets))
    assert set(s3.reads.values()) == {2}


def test_a_fetch_that_breaks_off_goes_on_from_where_it_stopped(s3, load, pets):
    url = s3.upload(pets)
    s3.drops = lambda key: key == "pets/train/dog/9.png"
    with pytest.raises(UserError, match=r"dog/9\.png cannot be read.*fetched is kept"):
        load(url)
    s3.reset()
    assert_loads_like(load(url), load(pets))
    assert [*s3.reads] == ["pets/train/dog/9.png"]


def test_a_missing_key_stops_the_run_or_is_counted_until_it_is_back(s3, load, pets):
    url = s3.upload(pets)
    s3.hides = SAMPLE.__eq__
    with pytest.raises(UserError, match=f"{url}/train/cat/4.jpg does not exist"):
        load(url)
    for _ in range(2):
        summary = load(url, "data.on_error=skip").summary
        assert summary.skipped == 1 and "4.jpg" in summary.skipped_samples[0]
    s3.reset()
    assert_loads_like(load(url, "data.on_error=skip"), load(pets))
    for place in (f"{url}/nothing", f"{url}/*.tar", "s3://no-such-bucket/pets"):
        with pytest.raises(UserError, match="does not exist"):
            load(place)


@pytest.mark.parametrize("wrong", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_are_named_and_never_shown(s3, pets, monkeypatch, capsys, wrong):
    url = s3.upload(pets)
    monkeypatch.setenv(wrong, secret := os.environ[wrong][::-1])
    with checking_signatures(), pytest.raises(UserError, match="Check the credentials") as caught:
        stoker.run("data=image_folder", f"data.root={url}", *TINY_RUN, "run_dir=run")
    said = "".join([*capsys.readouterr(), str(caught.value), *map(text_of, Path().rglob("*"))])
    assert "may not be read" in Path("run/run.log").read_text("utf-8")
    assert secret not in said and s3.secret not in said


def test_an_expired_token_stops_the_run_although_there_is_an_earlier_copy(s3, load, pets):
    load(url := s3.upload(pets))
    s3.refuses = lambda key: (400, "ExpiredToken")
    with pytest.raises(UserError, match="Check the credentials"):
        load(url)


def test_credentials_that_reach_only_one_folder_are_enough(s3, load, pets):
    url = s3.upload(pets)
    s3.refuses = lambda key: None if key.startswith("pets/") else (403, "AccessDenied")
    assert_loads_like(load(url), load(pets))


def text_of(path):
    return path.read_bytes().decode("latin-1") if path.is_file() else ""


def test_a_run_trains_resumes_scores_and_predicts_and_stores_no_secret(s3, pets, tmp_path, capsys):
    url = s3.upload(pets)
    run = ["data=image_folder", f"data.root={url}", *TINY_RUN, "trainer.max_epochs=1"]
    stoker.run(*run, "run_dir=run")
    result = stoker.run("resume=run", "trainer.max_epochs=2")
    assert f"root: {url}" in Path("run/config.yaml").read_text("utf-8")
    scored = stoker.run("task=eval", "checkpoint=run")
    assert scored["metrics"]["test_loss"] == pytest.approx(result["metrics"]["test_loss"])
    assert stoker.run("task=eval", "checkpoint=run", f"input={url}/train")["trained_on"] == 33
    assert predict("run", f"{url}/test")[0]["input"] == f"{url}/test/bird/0.jpg"
    assert s3.reads.total() == 45
    said = "".join([*capsys.readouterr(), *map(text_of, tmp_path.rglob("*"))])
    assert s3.secret not in said and s3.key_id not in said

    elsewhere = ["task=eval", "checkpoint=run", f"data.cache_dir={tmp_path / 'other'}"]
    with pytest.raises(UserError, match="checkpoint alone does not start a download"):
        stoker.run(*elsewhere)
    assert stoker.run(*elsewhere, f"data.root={url}")["metrics"] == scored["metrics"]
    assert not failed(doctor(*run)).keys() & {"readable", "cache", "files"}


def test_with_no_network_an_earlier_copy_serves(s3, load, pets, monkeypatch, closed_port, capsys):
    url = s3.upload(pets)
    load(url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed_port}")
    assert_loads_like(load(url), load(pets))
    assert "may be out of date" in capsys.readouterr().err
    with pytest.raises(UserError, match="Check the address and the network"):
        load(f"{url}-other")


def test_a_list_comes_with_the_images_beside_it_or_with_its_image_dir(s3, load, pets, tmp_path):
    local = shutil.copytree(pets, tmp_path / "pets")
    rows = [
        f"{path.relative_to(local).as_posix()},{name}" for path, name in samples_in(local, "test")
    ]
    write(local / "labels.csv", "\n".join(["path,label", *rows]))
    write(local / "lists/short.csv", "\n".join(["path,label", *rows]).replace("test/", ""))
    write(local / "weights.bin", "large")
    url = s3.upload(local)
    expected = partial(load, local / "labels.csv", "data=image_list")
    elsewhere = load(f"{url}/lists/short.csv", "data=image_list", f"data.image_dir={url}/test")
    assert_loads_like(elsewhere, expected())
    assert len(s3.reads) == 10
    assert_loads_like(load(f"{url}/labels.csv", "data=image_list"), expected())
    assert "pets/weights.bin" not in s3.reads


@pytest.mark.parametrize("key", ["../../../../out.jpg", "train/cat/4.jpg/inner.jpg"])
def test_a_key_that_cannot_be_a_path_is_refused(s3, load, pets, tmp_path, key):
    url = s3.upload(pets)
    s3.put(f"{url}/{key}", b"any")
    with pytest.raises(UserError, match="Rename"):
        load(url)
    assert not [*tmp_path.parent.rglob("out.jpg")]


def test_other_urls_that_fsspec_reads(load, pets, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "pets.zip", "w") as packed:
        for path in pets.rglob("*.*"):
            packed.write(path, path.relative_to(pets.parent))
    handler = partial(SimpleHTTPRequestHandler, directory=pets.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        urls = [f"http://127.0.0.1:{web.server_port}/pets/", f"zip://pets::{archive.as_uri()}"]
        for url in (*urls, pets.as_uri()):
            assert_loads_like(load(url), load(pets))
        web.shutdown()
    with pytest.raises(UserError, match=r"data\.root=odd://pets cannot be opened"):
        load("odd://pets")
