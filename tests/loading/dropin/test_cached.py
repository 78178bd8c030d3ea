"""`stoker.cached`."""

import copy
import os
import pickle
import random
import subprocess
import sys
import time
from pathlib import Path

import albumentations as A
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from their_data import Noisy, Numbers, Pair, Records, Scaled, Stream, plain
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker import UserError

from fixtures import free_port, needs_gloo, noise, python, write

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


def entries():
    """The kind of each entry in the cache, and of any other file that a temporary entry left."""
    paths = Path(os.environ["STOKER_CACHE"]).iterdir()
    kinds = ((path.name.partition("-")[0], path.is_dir()) for path in paths)
    return sorted(kind for kind, is_entry in kinds if is_entry or kind == "run")


def test_with_a_key_samples_are_made_once_and_again_when_the_key_or_the_spot_check_changes():
    write(Path("content"), "old")
    assert stoker.cached(Files(), key="v1").classes == ["a", "b"]
    before = reads()
    assert [*stoker.cached(Files(), key="v1")] == [(index, "old") for index in range(100)]
    assert reads() - before == 2 * 16
    stoker.cached(Files(), key="v2")
    assert reads() - before == 4 * 16 + 100
    write(Path("content"), "new")
    assert [*stoker.cached(Files(), key="v1")] == [(index, "new") for index in range(100)]


def test_splits_under_one_key_do_not_collide():
    zeros = [0] * 50 + [1] + [0] * 49
    splits = [Subset(zeros, range(50)), Subset(zeros, range(49, 99)), range(9), range(1, 10)]
    for _ in range(2):
        assert [sum(stoker.cached(split, key="v1")) for split in splits] == [0, 1, 36, 45]
    assert entries().count("samples") == 4


def test_a_build_can_be_shared_among_workers():
    assert [*stoker.cached(Numbers(200), num_workers=2)] == [*range(200)]


def test_without_a_key_an_edit_of_one_sample_is_seen_and_nothing_is_left(capsys):
    labels = [0] * 100
    first = stoker.cached(labels)
    labels[1] = 7
    second = stoker.cached(labels)
    assert (sum(first), sum(second)) == (0, 7)
    assert "list is cached for this run only" in "".join(capsys.readouterr())
    copied = copy.deepcopy(second)
    del first, second
    assert sum(pickle.loads(pickle.dumps(copied))) == 7
    del copied
    assert entries() == []


def photos(transform=None, **options):
    if not Path("photos").exists():
        for number in range(40):
            Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(noise(8, 8, number)).save(f"photos/{number % 2}/{number:02}.png")
    return ImageFolder("photos", transform, **options)


def test_an_image_folder_is_kept_until_a_file_or_a_label_changes():
    def checked(dataset):
        assert plain([*stoker.cached(dataset)]) == plain([dataset[n] for n in range(len(dataset))])
        return entries().count("samples")

    def subset(fill=0):
        steps = transforms.Compose([transforms.Pad(1, fill), transforms.PILToTensor()])
        return ConcatDataset([Subset(photos(steps), range(1, 40))])

    assert (checked(subset()), checked(subset())) == (1, 1)
    # The spot check reads neither of these two samples.
    Image.new("RGB", (8, 8)).save("photos/0/04.png")
    assert checked(subset()) == 2
    relabelled = subset()
    relabelled.datasets[0].dataset.samples[2] = ("photos/0/04.png", 1)
    assert checked(relabelled) == 3
    # The transform stays outside the cache.
    assert checked(subset(fill=9)) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"target_transform": abs},
        {"loader": lambda path: path},
    ],
)
def test_an_image_folder_with_the_users_code_is_cached_for_one_run(options):
    dataset = stoker.cached(photos(**options))
    assert len(dataset) == 40 and {*entries()} == {"run"}


IMAGE = np.zeros((8, 10, 3), np.uint8)
IMAGE[:, :3] = 255
MASK, TENSOR = IMAGE[..., 0] // 255, torch.from_numpy(IMAGE).permute(2, 0, 1)


@pytest.mark.parametrize("sample", [{"image": IMAGE, "mask": MASK, "id": 3}, (IMAGE, MASK, 3)])
def test_albumentations_moves_a_mask_with_its_image(sample):
    flipped = stoker.cached([sample], A.Compose([A.HorizontalFlip(p=1)]))[0]
    image, mask, number = flipped.values() if isinstance(flipped, dict) else flipped
    assert (image[..., 0] // 255 == mask).all() and mask[0, -1] and number == 3


def test_albumentations_moves_boxes_and_drops_their_labels_with_them():
    boxes = A.BboxParams("pascal_voc", label_fields=["labels"])
    crop = A.Compose([A.Crop(4, 0, 10, 8)], bbox_params=boxes)
    sample = {"image": IMAGE, "bboxes": [[0, 0, 3, 3], [5, 1, 9, 4]], "labels": [1, 2]}
    cropped = stoker.cached([sample], crop)[0]
    assert np.allclose(cropped["bboxes"], [[1, 1, 5, 4]]) and [*cropped["labels"]] == [2]


def test_tv_tensors_keep_their_types_and_move_together():
    boxes = tv_tensors.BoundingBoxes([[0, 0, 3, 8]], format="XYWH", canvas_size=(8, 10))
    target = {"boxes": boxes, "masks": tv_tensors.Mask(MASK), "labels": torch.tensor([1])}
    [(image, flipped)] = stoker.cached(
        [(tv_tensors.Image(TENSOR), target)], v2.RandomHorizontalFlip(1)
    )
    assert type(image) is tv_tensors.Image and type(flipped["masks"]) is tv_tensors.Mask
    assert flipped["boxes"].tolist() == [[7, 0, 3, 8]] and flipped["boxes"].format == boxes.format
    assert torch.equal(image[0] // 255, flipped["masks"])


@pytest.mark.parametrize(
    ("transform", "sample"),
    [
        (transforms.RandomHorizontalFlip(), (TENSOR, MASK)),
        (transforms.Resize(4), (Image.fromarray(IMAGE), Image.fromarray(MASK))),
        (transforms.RandomCrop(4), {"image": TENSOR, "target": {"boxes": [[0, 0, 3, 3]]}}),
        (v2.RandomHorizontalFlip(), (TENSOR, torch.from_numpy(MASK))),
        (v2.Compose([v2.Resize(4)]), (TENSOR, {"found": torch.ones(2, 4)})),
        (A.Compose([A.HorizontalFlip()]), {"image": IMAGE, "bboxes": [[0, 0, 3, 3]]}),
        (A.HorizontalFlip(), {"image": IMAGE, "label": MASK}),
    ],
)
def test_a_transform_that_would_leave_a_mask_or_boxes_behind_is_refused(transform, sample):
    with pytest.raises(UserError, match="looks like a mask or boxes, would stay where it is"):
        stoker.cached([sample], transform)


def test_a_transform_that_moves_no_pixel_or_a_sample_with_no_mask_is_allowed():
    colours = transforms.Compose([transforms.ToTensor(), transforms.ColorJitter(0.1)])
    assert (stoker.cached([(IMAGE, MASK)], colours)[0][1] == MASK).all()
    captioned = {"image": TENSOR, "attention_mask": torch.ones(5), "tags": torch.ones(4)}
    assert stoker.cached([captioned], transforms.RandomCrop(4))[0]["image"].shape == (3, 4, 4)


class Rarely(Numbers):
    def __init__(self, draw):
        super().__init__(100)
        self.draw = draw

    def sample(self, index):
        return index + (self.draw(index) < 1e-9)


FLIP = A.Compose([A.HorizontalFlip(p=1e-9)])


@pytest.mark.parametrize(
    "draw",
    [
        lambda index: random.random(),
        lambda index: np.random.rand(),
        lambda index: float(torch.rand(())) if index == 1 else 1,
        lambda index, rng=np.random.default_rng(0): rng.random(),  # noqa: B008
        lambda index: int(FLIP(image=IMAGE)["image"][0, 0, 0]),
    ],
)
def test_a_random_step_is_refused_even_if_it_rarely_fires(draw):
    with pytest.raises(UserError, match="random augmentation inside"):
        stoker.cached(Rarely(draw))


def test_draws_that_follow_from_the_index_and_fixed_transforms_are_not_random():
    resize = A.Compose([A.Resize(4, 4)])
    for draw in (
        lambda index: np.random.seed(index) or np.random.rand(),
        lambda index: random.Random(index).random(),
        lambda index: resize(image=IMAGE)["image"].size,
    ):
        assert [*stoker.cached(Rarely(draw))] == [*range(100)]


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
        (Stream(3), "empty or cannot be indexed"),
        ([Scaled()], "holds a Scaled, which cannot be cached"),
    ],
)
def test_what_cannot_be_cached_is_refused(dataset, message):
    with pytest.raises(UserError, match=message):
        stoker.cached(dataset)


SCRIPT = """
import stoker
from test_cached import Files
assert [*stoker.cached(Files(2000), key=1)] == [(index, "same") for index in range(2000)]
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
    assert reads() - before == 2000 + 3 * 32


RANKS = """
import lightning, stoker, torch
from test_cached import Files
from test_trainers import Watcher, trainer

class Module(Watcher):
    def training_step(self, batch):
        return self.weight * batch[0].sum()

if __name__ == "__main__":
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    loader = stoker.DataLoader(stoker.cached(Files(2000)), 500, **options)
    trainer(max_epochs=1, devices=2, strategy="ddp").fit(Module(), loader)
"""


@needs_gloo
@pytest.mark.slow
@pytest.mark.parametrize("has_launcher", [False, True])
def test_ranks_and_workers_share_a_cache_for_one_run_and_leave_nothing(has_launcher):
    write(Path("content"), "same")
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    launcher = (*launcher, "--master-addr=127.0.0.1") if has_launcher else ()
    ran = python(*launcher, write(Path("script.py"), RANKS))
    assert ran.returncode == 0, ran.stderr
    assert reads() == 2000 + 2 * 32 and entries() == []


@pytest.mark.slow
def test_the_cache_that_a_killed_run_left_is_never_used_and_soon_removed():
    script = "import os, stoker; kept = stoker.cached([0, 1]); os._exit(9)"
    assert python("-c", script).returncode == 9 and entries()
    for path in Path(os.environ["STOKER_CACHE"]).rglob("*"):
        os.utime(path, (time.time() - 600,) * 2)
    assert [*stoker.cached([0, 2])] == [0, 2] and entries() == []


def test_a_run_caches_a_dataset_only_if_that_is_typed():
    command = ("data=custom", "data.train._target_=their_data.Labelled", "loader=single")
    uncached = plain([*stoker.datamodule(*command).train_dataloader()])
    assert not [*Path(os.environ["STOKER_CACHE"]).glob("samples*")]
    data = stoker.datamodule(*command, "data.cache=disk", "data.cache_key=v1")
    assert plain([*data.train_dataloader()]) == uncached and data.summary.cache == "disk"
    assert [*Path(os.environ["STOKER_CACHE"]).glob("samples*")]
