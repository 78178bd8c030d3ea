"""The compiled code, against a plain reference. It checks no bounds, so these tests do."""

import os
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer

import stoker
from stoker import UserError
from stoker.images import device
from stoker.images.augment import Augment
from stoker.images.compiled import machine_code, one_pass
from stoker.images.compiled.machine_code import gives_known_answers, kernel
from stoker.images.compiled.one_pass import ImagePointers, Normalization, make_batch, windows_of
from stoker.images.crops import CenterCrop, Crop
from stoker.images.decode import antialiased

from fixtures import PROJECT, noise, python, same_batches, slow
from image_fixtures import beside_a_closed_page

sides = st.one_of(st.integers(1, 70), st.sampled_from([1, 31, 32, 33, 3000]))
MEAN, STD = (0.1, 0.5, 0.9), (0.2, 0.3, 0.4)


@st.composite
def samples(draw):
    """An image, and a window on it."""
    height = draw(sides)
    width = draw(sides if height < 3000 else st.integers(1, 3))
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    box = [top, left, draw(st.integers(1, height)), draw(st.integers(1, width))]
    box = draw(st.sampled_from([box, [0, 0, height, width]]))
    shift = draw(st.one_of(st.just((0, 0)), st.tuples(*[st.integers(-50, 50)] * 2)))
    return noise(height, width, top), [*box, draw(st.booleans()), *shift]


def bilinear(image, size, axis):
    before = image.shape[axis]
    place = np.floor(((np.arange(size) + 0.5) * (before / size) - 0.5) * 256 + 0.5).astype(int)
    first, share = np.divmod(place.clip(0, 256 * (before - 1)), 256)
    near, far = (image.take(at, axis, mode="clip").astype(int) for at in (first, first + 1))
    share = share.reshape(-1, *[1] * (2 - axis))
    return (near * (256 - share) + far * share + 128) >> 8


def reference(image, window, height, width):
    top, left, rows, columns, flip, down, right = window
    box = image[top : top + rows, left : left + columns]
    if box.shape[0] > 1.25 * height or box.shape[1] > 1.25 * width:
        # torch errs where the result is one pixel wide and the height changes, so that comes apart.
        narrow = antialiased(box, len(box), width)
        resized = antialiased(narrow.repeat(2, axis=1), height, 2 * width)[:, ::2]
    else:
        resized = bilinear(bilinear(box, width, 1), height, 0)
    moved = np.pad(resized, [(50, 50), (50, 50), (0, 0)])[50 + down :, 50 + right :]
    return moved[:height, :width][:, :: -1 if flip else 1].transpose(2, 0, 1)


@settings(max_examples=300)
@given(st.lists(samples(), min_size=1, max_size=3), st.integers(1, 70), st.integers(1, 70))
@example([(noise(1, 1), [0, 0, 1, 1, 1, 0, 0])], 1, 1)
@example([(noise(1, 70_000), [0, 0, 1, 70_000, 0, 0, 0])], 3, 2)
@example([(noise(9, 9), [0, 0, 9, 9, flip, 2, -3]) for flip in (0, 1)], 9, 9)
def test_bytes_equal_the_reference_and_nothing_else_is_touched(drawn, height, width):
    expected = np.stack([reference(*sample, height, width) for sample in drawn])
    windows = np.array([window for _, window in drawn], np.int64)
    for at_end in (False, True):
        images = ImagePointers.of([beside_a_closed_page(image, at_end) for image, _ in drawn])
        assert np.array_equal(make_batch(images, (height, width), windows), expected)

        # With no more scratch than it asks for, and with closed pages beside that and the output.
        out = beside_a_closed_page(np.zeros(4 * expected.size, np.uint8), at_end)
        affine, jitter = np.float32([[1] * 3, [0] * 3]), np.ones((len(drawn), 3))
        given = [array.ctypes.data for array in (images.table, windows, jitter, affine, out)]
        arguments = (len(drawn), height, width, 2, 0, *given)
        needed = machine_code.kernel().make_batch(*arguments, 1, 0)
        scratch = beside_a_closed_page(np.zeros(needed, np.uint8), at_end)
        assert machine_code.kernel().make_batch(*arguments, scratch.ctypes.data, needed) == 0
        assert np.array_equal(out.view(np.float32), expected.ravel())


@given(st.lists(samples(), min_size=1, max_size=3), st.integers(1, 40), *[st.booleans()] * 3)
def test_floats_equal_the_same_steps_taken_one_by_one(drawn, size, last, bgr, jitters):
    images, windows = (
        ImagePointers.of([image for image, _ in drawn]),
        [window for _, window in drawn],
    )
    jitter = np.random.default_rng(size).uniform(0.6, 1.4, (len(drawn), 3)) if jitters else None
    floats = Normalization(MEAN, STD, last, bgr)
    got = torch.from_numpy(make_batch(images, (size, size), windows, jitter, floats))
    assert got.is_contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)

    inputs = device.ModelInputs(MEAN, STD, last, bgr)
    cropped = torch.from_numpy(make_batch(images, (size, size), windows))
    in_bytes, by_torch = (
        device.normalize(device.color_jitter(own, jitter) if jitters else own, inputs)
        for own in (cropped, cropped.float())
    )
    assert torch.equal(got, in_bytes)
    assert (got - by_torch).abs().max() < (0.51 / 255 / min(STD) if jitters else 1e-5)


@given(st.integers(1, 50), st.integers(1, 50))
def test_plain_resizing_is_within_rounding_of_opencvs_which_the_first_release_used(height, width):
    image = noise(height, width)
    [got] = make_batch(ImagePointers.of([image]), (40, 40))
    gaps = np.abs(got.transpose(1, 2, 0).astype(int) - cv2.resize(image, (40, 40)))
    assert gaps.max() <= 2 and gaps.mean() < 0.5


@pytest.mark.parametrize("box", [[-1, 0, 4, 4], [0, 9, 4, 4], [0, 0, 0, 4], [0, 0, 4, -4]])
def test_a_box_that_is_empty_or_starts_outside_is_refused(box):
    windows = windows_of([[0, 0, 9, 9], box], np.zeros(2, bool))
    with pytest.raises(UserError, match="outside its image of 9 x 9"):
        make_batch(ImagePointers.of([noise(9, 9)] * 2), (4, 4), windows)


@pytest.mark.parametrize("image", [noise(4, 4)[..., :2], noise(4, 4)[..., 0], noise(4, 4) / 2])
def test_what_is_no_image_of_bytes_never_reaches_the_compiled_code(image):
    for images in ([image], image[None]):
        with pytest.raises(UserError, match="must be uint8"):
            CenterCrop(2).apply(images, np.random.default_rng(0))


@dataclass(frozen=True)
class Corner(Crop):
    def boxes(self, shapes, rng):
        return np.tile([0, 0, self.size, self.size], (len(shapes), 1))


@dataclass(frozen=True)
class Negative(Corner):
    def apply(self, images, rng):
        return 255 - super().apply(images, rng)


def test_a_crop_of_ones_own_may_define_boxes_or_apply(pets):
    batches = []
    for crop in (Corner(8), Negative(8)):
        augment = Augment(crop, crop)
        inputs = device.ModelInputs([0] * 3, [1 / 255] * 3)
        with stoker.image_loader(pets, "test", augment=augment, inputs=inputs) as loader:
            batches.append(next(iter(loader))["image"].round())
            first = loader.data["test"].fields["image"].pixels[0][:8, :8]
    assert batches[0][0].permute(1, 2, 0).tolist() == first.tolist()
    assert torch.equal(batches[1], 255 - batches[0])


class Watcher(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen.append(batch)
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Peeker(Watcher):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert batch["image"].dtype == torch.uint8
        return batch


def fitted(module, data):
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=0, **off)
    trainer.fit(module, data)
    return module.seen, {batch.is_prepared for batch in module.seen}


@pytest.mark.parametrize("augment", ["imagenet", "cifar", slow("albumentations")])
@pytest.mark.slow
def test_workers_prepare_batches_only_where_no_code_expects_bytes(load, pets, augment):
    def data(*overrides):
        return load(pets, f"augment={augment}", "loader.num_workers=2", *overrides)

    plain = data()
    expected = [plain.prepare_batch(batch, train=True) for batch in plain.train_dataloader()]
    for engine in ("threads", "processes"):
        seen, were_prepared = fitted(Watcher(), data(f"loader.engine={engine}"))
        assert same_batches(seen, expected) and were_prepared == {True}

    class Own(type(plain)):
        def prepare_batch(self, batch, train):
            assert batch["image"].dtype == torch.uint8
            return super().prepare_batch(batch, train)

    own, wrapped = data(), data()
    own.__class__ = Own
    own.serve(own.splits, own.sampler)
    wrapped.train_dataloader = lambda: (batch for batch in wrapped.dataloader("train"))
    for module, datamodule in [(Peeker, data()), (Watcher, own), (Watcher, wrapped)]:
        seen, were_prepared = fitted(module(), datamodule)
        assert same_batches(seen, expected) and were_prepared == {False}


SCRIPT = """
import sys, numpy as np, xxhash
from stoker.images.compiled import machine_code, one_pass
if sys.argv[1:]:
    machine_code.folders = lambda: [machine_code.Path("kernels")]
rng, digest = np.random.default_rng(0), xxhash.xxh3_64()
images = one_pass.ImagePointers.of([rng.integers(0, 256, (n, 90, 3), np.uint8) for n in (40, 99)])
for size in (33, 80):
    floats = one_pass.Normalization([0.4] * 3, [0.3] * 3, size > 50, True)
    jitter = one_pass.jitter_factors(0.4, 2, size)
    rule = one_pass.crop_rule(one_pass.RESIZED, 0.5, 0.5, 1, 0.75, 1.33)
    windows = one_pass.drawn_windows(rule, images.shapes, size)
    digest.update(one_pass.make_batch(images, (size, size), windows, jitter, floats).tobytes())
print(digest.hexdigest(), "numba" in sys.modules)
"""


def run_script(*arguments, **environment):
    ran = python("-c", SCRIPT, *arguments, **environment)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.split()


@pytest.mark.slow
@pytest.mark.skipif("x86" not in machine_code.binding.get_process_triple(), reason="names a CPU")
def test_a_cpu_with_no_wide_vectors_gives_the_same_floats():
    assert run_script("x86-64", NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="") == [
        run_script()[0],
        "True",
    ]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows names the user's cache folder itself")
def test_a_read_only_install_compiles_once_and_again_if_the_file_is_damaged(tmp_path):
    unwanted = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PROJECT / "conf", tmp_path / "conf")
    engine = shutil.copytree(PROJECT / "src/stoker", tmp_path / "src/stoker", ignore=unwanted)
    (engine / "images/compiled/__pycache__").touch()  # Unlike a permission, this stops root too.
    home = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    environment = home | {"PYTHONPATH": str(engine.parent)}

    digest, has_compiled = run_script(**environment)
    assert has_compiled == "True" and run_script(**environment) == [digest, "False"]
    [stored] = (tmp_path / "home").rglob("kernel-*.o")
    stored.write_bytes(stored.read_bytes()[:-100])
    assert run_script(**environment) == [digest, "True"]


def test_the_known_answers_tell_a_right_kernel_from_a_wrong_one():
    def with_a_wrong_height(count, height, *others):
        return kernel().make_batch(count, height - 1, *others)

    assert gives_known_answers(kernel())
    assert not gives_known_answers(SimpleNamespace(make_batch=with_a_wrong_height))


@pytest.mark.slow
def test_code_that_gives_a_wrong_answer_is_replaced_by_generic_code(monkeypatch, capsys):
    answers = iter([lambda kernel: False, gives_known_answers])
    monkeypatch.setattr(machine_code, "gives_known_answers", lambda kernel: next(answers)(kernel))
    stoker.core.console.log_to_console()
    assert machine_code._checked_code() and "computes wrong pixels" in capsys.readouterr().err


def test_scratch_memory_grows_with_the_box_and_not_with_the_image():
    vars(one_pass._thread).clear()
    CenterCrop(8).apply([noise(8, 500_000)], np.random.default_rng(0))
    assert one_pass._thread.kernel.size < 100_000
