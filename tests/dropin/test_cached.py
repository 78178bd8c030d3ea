"""`stoker.cached`."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from their_data import Noisy, Numbers, Pair, Records, Scaled, Stream, plain

import stoker
from stoker import UserError

from fixtures import python, write

ARRAYS = arrays.arrays(
    st.sampled_from(["u1", "i8", "?", "f2", "f8"]),
    arrays.array_shapes(min_dims=0, min_side=0),
    elements={"allow_nan": False},
)
LEAVES = st.one_of(
    st.none(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(),
    st.binary(),
    st.integers(0, 9).map(np.int16),
    ARRAYS,
    ARRAYS.map(lambda array: torch.from_numpy(array).permute([*range(array.ndim)][::-1])),
    st.just(torch.ones(3, dtype=torch.bfloat16)),
)
SAMPLES = st.recursive(
    LEAVES,
    lambda parts: st.one_of(
        st.lists(parts, max_size=3),
        st.tuples(parts, parts),
        st.builds(Pair, parts, parts),
        st.dictionaries(st.text(max_size=2) | st.integers(), parts, max_size=3),
    ),
    max_leaves=6,
)


class Files(Numbers):
    """Each read leaves a mark, in whichever process."""

    def __init__(self, count=100):
        super().__init__(count)
        self.classes = ["a", "b"]

    def sample(self, index):
        with Path("reads").open("ab") as file:
            file.write(b".")
        if os.environ.get("DIE_AT") == str(index):
            os._exit(9)
        return index, Path("content").read_text("utf-8")


def reads():
    return Path("reads").stat().st_size


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(st.lists(SAMPLES, min_size=1, max_size=4))
def test_every_sample_comes_back_as_it_was(samples):
    assert plain([*stoker.cached(samples)]) == plain(samples)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA", "I;16", "F", "1"])
def test_an_image_keeps_its_mode_and_pixels(mode):
    pixels = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8))
    image = (pixels.convert("L") if mode == "I;16" else pixels).convert(mode)
    [(again,)] = stoker.cached([(image,)])
    assert (again.mode, again.size, again.tobytes()) == (mode, (7, 5), image.tobytes())
    assert again.getpalette() == image.getpalette()


def test_samples_are_made_once_and_again_when_the_data_changes():
    write(Path("content"), "old")
    assert stoker.cached(Files()).classes == ["a", "b"]
    before = reads()
    assert [*stoker.cached(Files())] == [(index, "old") for index in range(100)]
    assert reads() - before <= 16
    write(Path("content"), "new")
    assert [*stoker.cached(Files())] == [(index, "new") for index in range(100)]


@pytest.mark.slow
def test_a_long_build_is_shared_among_workers():
    assert [*stoker.cached(Numbers(200, 0.03))] == [*range(200)]


def test_an_attribute_that_changes_one_sample_is_noticed():
    class Patched(Numbers):
        def sample(self, index):
            return self.patches.get(index, 0)

    for patches in ({}, {1: 7}):
        dataset = Patched(100)
        dataset.patches = patches
        assert sum(stoker.cached(dataset)) == sum(patches.values())


def test_changed_source_is_noticed(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    source = "class Data:\n def __len__(s): return 100\n def __getitem__(s, i): return {}\n"
    for body, total in (("0", 0), ("int(i == 1)", 1)):
        write(Path("my_data.py"), source.format(body))
        sys.modules.pop("my_data", None)
        assert sum(stoker.cached(__import__("my_data").Data())) == total


def double(sample):
    sample["x"] *= 2
    return sample


def test_a_transform_runs_on_every_read_and_cannot_spoil_the_cache():
    dataset = stoker.cached(Records(), double)
    assert dataset[3]["x"].tolist() == dataset[3]["x"].tolist() == [6, 6]
    assert plain(pickle.loads(pickle.dumps(dataset))[-1]) == plain(dataset[23])


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Noisy(), "random augmentation inside.*`transform`"),
        (Stream(3), "no numbered samples"),
        ([Scaled()], "holds a Scaled, which cannot be cached"),
    ],
)
def test_what_cannot_be_cached_is_refused(dataset, message):
    with pytest.raises(UserError, match=message):
        stoker.cached(dataset)


SCRIPT = """
import stoker
from test_cached import Files
assert [*stoker.cached(Files(2000))] == [(index, "same") for index in range(2000)]
"""


@pytest.mark.slow
def test_a_killed_build_is_safe_and_several_processes_build_once(monkeypatch):
    write(Path("content"), "same")
    script = write(Path("script.py"), SCRIPT)
    with monkeypatch.context() as dying:
        dying.setenv("DIE_AT", "1500")
        assert python(script).returncode == 9
    before = reads()
    ranks = [subprocess.Popen([sys.executable, script]) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert reads() - before < 2000 + 3 * 32


def test_a_run_caches_a_dataset_only_if_that_is_typed():
    command = ("data=custom", "data.train._target_=their_data.Labelled", "loader=single")
    uncached = plain([*stoker.datamodule(*command).train_dataloader()])
    assert not [*Path(os.environ["STOKER_CACHE"]).glob("samples*")]
    data = stoker.datamodule(*command, "data.cache=disk")
    assert plain([*data.train_dataloader()]) == uncached and data.summary.cache == "disk"
    assert [*Path(os.environ["STOKER_CACHE"]).glob("samples*")]
