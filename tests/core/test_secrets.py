"""No secret reaches a run folder, a checkpoint, a tracker or the console, and no path a report."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import UserError
from stoker.core.secrets import cleaned, hidden
from stoker.reports.files import without_folders

from fixtures import TRAIN_PY, python, result_of, stop, stopping_at, write

SECRET = "made-up-5ecret-77"
FORMS = [
    "postgresql://ann:{}@db:5432/runs",
    "https://{}@127.0.0.1/a",
    "https://127.0.0.1/a.tgz?X-Amz-Expires=60&X-Amz-Signature={}",
    "https://127.0.0.1/a?sv=1&sig={}#top",
    "Server=db;Uid=ann;Pwd={};",
    "Authorization: Bearer {}",
    "+logger.api_key={}",
    "{{'password': '{}', 'user': 'ann'}}",
]
DATASET = """
import own_data

class Remote(own_data.Planted):
    def __init__(self, address, access_token):
        super().__init__()
        assert address == "db://ann:%s@host/a" % access_token and len(access_token) == 17
        print("connected to", address)
"""
OWN = ("data=custom", "data.train._target_=my_data.Remote", "loader=single", "loader.batch_size=8")
KEYS = (f"+data.train.address=db://ann:{SECRET}@host/a", f"+data.train.access_token={SECRET}")


def holders(*said):
    """The files under the current folder, and the texts, that hold the secret."""
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert len(files) > 5
    return [p for p in files if SECRET.encode() in p.read_bytes()] + [
        t for t in said if SECRET in t
    ]


@given(st.sampled_from(FORMS), st.text("abcXYZ0189-_", min_size=12, max_size=40))
def test_a_secret_is_hidden_by_its_form_under_any_key(form, secret):
    assert cleaned({"note": [form.format(secret)]}) == {"note": [form.format("*hidden*")]}


@pytest.mark.parametrize(
    "text",
    [
        "abfs://box@account/a",
        "http://127.0.0.1:8000/a@2x.png?page=2",
        "pad_token=<|endoftext|>",
        "logger.api_key=${oc.env:KEY}",
        "hf://datasets/a/b@main/c",
    ],
)
def test_what_only_looks_like_one_is_kept(text):
    assert hidden(text) == text


def test_the_value_of_a_secret_variable_is_hidden_wherever_it_turns_up(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "another-made-up-1")
    assert str(UserError("the server refused another-made-up-1")) == "the server refused *hidden*"


@pytest.mark.slow
def test_a_run_stores_and_shows_none_and_asks_for_it_again_to_resume(capsys, monkeypatch):
    monkeypatch.syspath_prepend(write(Path("my_data.py"), DATASET).parent)
    command = (*OWN, "trainer.max_epochs=2", "logger=tensorboard", "run_dir=run")
    stop(*command, *KEYS, stopping_at(3))
    with pytest.raises(UserError, match=r"pass data\.train\.address, data\.train\.access_token"):
        stoker.run("resume=run")
    assert stoker.run("resume=run", *KEYS)["status"] == "finished"
    said = capsys.readouterr()
    assert "connected to db://ann:*hidden*@host/a" in said.out and not holders(*said)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [["-m", "seed=0,1"], ["trainer.accelerator=cpu", "trainer.devices=2"]]
)
def test_jobs_and_ranks_are_given_it_and_store_none(more, monkeypatch):
    write(Path("my_data.py"), DATASET)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    ran = python(TRAIN_PY, *more, *OWN, *KEYS, "trainer.max_epochs=1", "run_dir=run")
    assert ran.returncode == 0, ran.stderr
    assert result_of("run/1" if "-m" in more else "run")["status"] == "finished"
    shown = python(TRAIN_PY, *OWN, *KEYS, "--cfg", "job").stdout
    assert "*hidden*" in shown and not holders(ran.stdout, ran.stderr, shown)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("data.root=/home/ann/client x/photos seed=1", "data.root=.../photos seed=1"),
        (r"'data.root=C:\Users\ann\a.csv'", "'data.root=.../a.csv'"),
        (r"\\server\share\a.csv, line 3", ".../a.csv, line 3"),
        ("model.name=facebook/dinov2-small s3://bucket/a 1/2", None),
    ],
)
def test_an_absolute_path_keeps_only_its_last_name(text, shown):
    assert without_folders(text) == (shown or text)
