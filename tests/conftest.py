import gc
import os
import socket
import sys

import pytest
import torch
from hypothesis import settings

from stoker.images.compiled.machine_code import kernel

import fork_fixtures
import simulated_gpu
from bucket_fixtures import s3, server  # noqa: F401
from fixtures import PROJECT, datamodule
from image_fixtures import write_dataset

# The tests run side by side, and so do the processes that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--simulate-gpu", action="store_true", help="run tests/gpu with no real GPU")


def pytest_configure(config):
    if config.getoption("--simulate-gpu") and not simulated_gpu.why_unavailable():
        simulated_gpu.install()


def pytest_collection_finish():
    """Or each full collection of garbage would walk the million objects of the imports."""
    kernel()  # Or the first test to need it would find its message in the output.
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and cache, and never asks a hub or a proxy."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("STOKER_PROJECT", str(PROJECT))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("no_proxy", "*")
    for folder in ("tests", "src"):
        monkeypatch.setenv("PYTHONPATH", str(PROJECT / folder), prepend=os.pathsep)
    yield
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]  # Several tests write a user's module of the same name.


@pytest.fixture(scope="session")
def warm_interpreter():
    with fork_fixtures.serving() as executable:
        yield executable


@pytest.fixture(autouse=True)
def quick_starts(request, isolated, monkeypatch):
    """New interpreters would spend most of the slow tests' time on their imports."""
    marks = {mark.name for mark in request.node.iter_markers()}
    if "slow" in marks and "new_interpreters" not in marks:
        monkeypatch.setattr(sys, "executable", request.getfixturevalue("warm_interpreter"))


@pytest.fixture
def no_change_times(monkeypatch):
    """As on Windows, where only a file's size and its time of modification show an overwrite."""
    monkeypatch.setattr("stoker.cache.stamps._last_change", lambda stat: 0)


@pytest.fixture
def closed_port():
    """A port of this machine that is held, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(autouse=True)
def no_plots(request, monkeypatch):
    """Drawing would take most of the time of the many small runs."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *given, **named: None)
        monkeypatch.setenv(fork_fixtures.NO_PLOTS, "1")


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
        made.append(datamodule(root, *base, "model=cifar_resnet", *overrides))
        return made[-1]

    yield make
    for data in made:
        data.close()
