import os
import socket

import pytest
import torch
from hypothesis import settings

import stoker
from fixtures import write_dataset

# The tests run side by side, and so do the processes that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and cache, and never asks a hub or a proxy."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    """Class folders of mixed sizes: 36 images to train on and 9 to test. Do not change them."""
    return write_dataset(tmp_path_factory.mktemp("shared") / "pets")


@pytest.fixture
def load():
    """Makes data modules for small images, and stops their workers afterwards."""
    made = []

    def make(root, *overrides):
        base = ["data=image_folder", "data.image_size=16", "loader.batch_size=8"]
        base += ["model=cifar_resnet", *([f"data.root={root}"] if root else [])]
        made.append(stoker.datamodule(*base, *overrides))
        return made[-1]

    yield make
    for datamodule in made:
        datamodule.close()


@pytest.fixture
def load_text():
    """Makes text data modules, by default with no hold-out, and stops their workers afterwards."""
    made = []

    def make(root, *overrides):
        base = ["data=text", "model=text_scratch", "data.val_share=0", "loader.batch_size=8"]
        made.append(stoker.datamodule(*base, *[f"data.root={root}"] * bool(root), *overrides))
        return made[-1]

    yield make
    for datamodule in made:
        datamodule.close()


@pytest.fixture
def closed_port():
    """A port of this machine that is held, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
