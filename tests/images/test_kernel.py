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
from torchvision.transforms import v2

import stoker
from stoker import UserError
from stoker.images import device
from stoker.images.augment import Augment
from stoker.images.compiled import calls, machine_code
from stoker.images.compiled.calls import ImagePointers, Output
from stoker.images.compiled.instructions import BYTES, PACKED, PLANAR
from stoker.images.compiled.machine_code import gives_known_answers, kernel
from stoker.images.crops import CenterCrop, Crop, Resize
from stoker.images.rules import Form

from crop_fixtures import Given, cropped, drawn
from fixtures import PROJECT, noise, python, same_batches, slow
from image_fixtures import beside_a_closed_page

sides = st.one_of(st.integers(1, 70), st.sampled_from([1, 31, 32, 33, 3000]))
MEAN, STD = (0.1, 0.5, 0.9), (0.2, 0.3, 0.4)


@st.composite
def samples(draw):
    """An image, and a box on it, which may reach past its far edges."""
    height = draw(sides)
    width = draw(sides if height < 3000 else st.integers(1, 3))
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    box = [top, left, draw(st.integers(1, height)), draw(st.integers(1, width))]
    return noise(height, width, top), draw(st.sampled_from([box, [0, 0, height, width]]))


def bilinear(image, size, axis):
    before = image.shape[axis]
    place = np.floor(((np.arange(size) + 0.5) * (before / size) - 0.5) * 256 + 0.5).astype(int)
    first, share = np.divmod(place.clip(0, 256 * (before - 1)), 256)
    near, far = (image.take(at, axis, mode="clip").astype(int) for at in (first, first + 1))
    share = share.reshape(-1, *[1] * (2 - axis))
    return (near * (256 - share) + far * share + 128) >> 8


def antialiased(image, height, width):
    planes = torch.from_numpy(image.copy()).permute(2, 0, 1)
    return v2.functional.resize(planes, [height, width]).permute(1, 2, 0).numpy()


def reference(image, box, height, width, flip):
    top, left, rows, columns = box
    box = image[top : top + rows, left : left + columns]
    if box.shape[0] > 1.25 * height or box.shape[1] > 1.25 * width:
        # torch errs where the result is one pixel wide and the height changes, so that comes apart.
        narrow = antialiased(box, len(box), width)
        resized = antialiased(narrow.repeat(2, axis=1), height, 2 * width)[:, ::2]
    else:
        resized = bilinear(bilinear(box, width, 1), height, 0)
    return resized[:, :: -1 if flip else 1]


def written_between_closed_pages(instructions, output, at_end):
    """Run with no more scratch memory than the kernel asks for, and return the batch."""
    steps, table = instructions.steps, instructions.images.table
    shape = len(steps), *output.shape(*instructions.common_size())
    nbytes = np.prod(shape) * np.dtype(output.dtype).itemsize
    out = beside_a_closed_page(np.zeros(nbytes, np.uint8), at_end)
    targets = out.ctypes.data + np.arange(len(steps), dtype=np.int64) * (nbytes // len(steps))
    arguments = (len(steps), table.ctypes.data, 3, steps.ctypes.data, steps.shape[1], output.form)
    arguments += (0, output.scale_and_shift.ctypes.data, targets.ctypes.data, at_end)
    needed = kernel().run_instructions(*arguments, 1, 0)
    scratch = beside_a_closed_page(np.zeros(needed, np.uint8), at_end)
    assert kernel().run_instructions(*arguments, scratch.ctypes.data, needed) == 0
    return out.view(output.dtype).reshape(shape)


@settings(max_examples=300)
@given(st.lists(samples(), min_size=1, max_size=3), *[st.integers(1, 70)] * 2, st.booleans())
@example([(noise(1, 1), [0, 0, 1, 1])], 1, 1, True)
@example([(noise(1, 70_000), [0, 0, 1, 70_000])], 3, 2, False)
def test_a_crop_equals_the_reference_and_touches_nothing_else(chosen, height, width, flip):
    expected = np.stack([reference(*sample, height, width, flip) for sample in chosen])
    crop = Given((height, width), flip, [box for _, box in chosen])
    for at_end in (False, True):
        instructions = drawn(crop, [beside_a_closed_page(image, at_end) for image, _ in chosen])
        assert np.array_equal(instructions.batch(Output()), expected)
        planes = written_between_closed_pages(instructions, Output.floats(0, 1, PLANAR), at_end)
        assert np.array_equal(planes, expected.transpose(0, 3, 1, 2))


ANY_STEP = v2.RandomChoice(
    [
        *(v2.Resize((23, 37), way) for way in (0, 1, 2, 3)),
        *(v2.RandomAffine(180, (0.9, 0.9), (0.05, 9), 60, way) for way in (0, 2, 3)),
        *(v2.Pad(5, padding_mode=way) for way in ("constant", "edge", "symmetric")),
        v2.RandomPerspective(1, p=1),
        v2.RandomCrop((19, 33), pad_if_needed=True),
        v2.RandomHorizontalFlip(1),
        v2.ColorJitter(0.5, 0.5, 0.5, 0.5),
        v2.GaussianBlur(1),
        v2.GaussianBlur(23, 5),
        v2.TrivialAugmentWide(),
    ]
)
EVERY_INSTRUCTION = stoker.compile(
    v2.Compose([*[ANY_STEP] * 3, v2.PILToTensor(), v2.RandomErasing()])
).whole(Form("PIL image"))


@settings(max_examples=300)
@given(sides, st.integers(1, 40), st.integers(0, 10**6), st.sampled_from([BYTES, PACKED, PLANAR]))
def test_no_instruction_reads_or_writes_outside_its_memory(height, width, seed, form):
    output, results = Output() if form == BYTES else Output.floats(MEAN, STD, form), []
    for at_end in (False, True):
        images = ImagePointers.of([beside_a_closed_page(noise(height, width), at_end)])
        instructions = EVERY_INSTRUCTION.program.draw(images, seed)
        results += [instructions.batch(output)]
        results += [written_between_closed_pages(instructions, output, at_end)]
    assert all(np.array_equal(results[0], other) for other in results)


@given(st.lists(samples(), min_size=1, max_size=3), st.integers(1, 40), *[st.booleans()] * 3)
def test_floats_equal_the_same_steps_taken_one_by_one(chosen, size, last, bgr, jitters):
    images, boxes = zip(*chosen, strict=True)
    crop, inputs = Given(size, 0.5, boxes), device.ModelInputs(MEAN, STD, last, bgr)
    augment = Augment(crop, crop, color_jitter=0.4 * jitters)
    program = augment.program(crop.rule(), jitters=True)
    made = program.draw(ImagePointers.of(images), size, boxes).batch(inputs.floats)
    got = torch.from_numpy(inputs.floats.as_nchw(made))
    assert got.is_contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)

    made = augment.program(crop.rule(), False).draw(ImagePointers.of(images), size, boxes)
    plain = torch.from_numpy(made.batch(Output())).permute(0, 3, 1, 2)
    in_bytes, by_torch = (
        device.normalize(augment.after_transfer(own, size), inputs)
        for own in (plain, plain.float())
    )
    assert torch.equal(got, in_bytes)
    assert (got - by_torch).abs().max() < (0.51 / 255 / min(STD) if jitters else 1e-5)


@given(st.integers(1, 50), st.integers(1, 50))
def test_plain_resizing_is_within_rounding_of_opencvs_which_the_first_release_used(height, width):
    image = noise(height, width)
    [got] = cropped(Resize(40), [image])
    gaps = np.abs(got.astype(int) - cv2.resize(image, (40, 40)))
    assert gaps.max() <= 2 and gaps.mean() < 0.5


@pytest.mark.parametrize("box", [[-1, 0, 4, 4], [0, 9, 4, 4], [0, 0, 0, 4], [0, 0, 4, -4]])
def test_a_box_that_is_empty_or_starts_outside_is_refused(box):
    with pytest.raises(UserError, match="outside its image of 9 x 9"):
        cropped(Given(4, 0, [[0, 0, 9, 9], box]), [noise(9, 9)] * 2)


@pytest.mark.parametrize("image", [noise(4, 4)[..., :2], noise(4, 4)[..., 0], noise(4, 4) / 2])
def test_what_is_no_image_of_bytes_never_reaches_the_compiled_code(image):
    for images in ([image], image[None]):
        with pytest.raises(UserError, match="must be uint8"):
            cropped(CenterCrop(2), images)


@dataclass(frozen=True)
class Corner(Crop):
    def boxes(self, shapes, rng):
        return np.tile([0, 0, self.size, self.size], (len(shapes), 1))


def test_a_crop_of_ones_own_defines_boxes(pets):
    augment = Augment(Corner(8), Corner(8))
    inputs = device.ModelInputs([0] * 3, [1 / 255] * 3)
    with stoker.image_loader(pets, "test", augment=augment, inputs=inputs) as loader:
        batch = next(iter(loader))["image"].round()
        first = loader.data["test"].fields["image"].pixels[0][:8, :8]
    assert batch[0].permute(1, 2, 0).tolist() == first.tolist()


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
from stoker.images.compiled import calls, machine_code
if sys.argv[1:]:
    machine_code.folders = lambda: [machine_code.Path("kernels")]
from stoker.images import ModelInputs, augment
rng, digest = np.random.default_rng(0), xxhash.xxh3_64()
images = calls.ImagePointers.of([rng.integers(0, 256, (n, 90, 3), np.uint8) for n in (40, 99)] * 9)
for size, name in [(33, "imagenet"), (80, "imagenet"), (70, "simclr"), (70, "trivial")]:
    chosen, floats = augment.named_augment(name, size), ModelInputs(channels_last=size > 50).floats
    digest.update(chosen.program(chosen.train.rule(), True).draw(images, size).batch(floats).data)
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
    def with_one_image_less(count, *others):
        return kernel().run_instructions(count - 1, *others)

    assert gives_known_answers(kernel())
    assert not gives_known_answers(SimpleNamespace(run_instructions=with_one_image_less))


@pytest.mark.slow
def test_code_that_gives_a_wrong_answer_is_replaced_by_generic_code(monkeypatch, capsys):
    answers = iter([lambda kernel: False, gives_known_answers])
    monkeypatch.setattr(machine_code, "gives_known_answers", lambda kernel: next(answers)(kernel))
    stoker.core.console.log_to_console()
    assert machine_code._checked_code() and "computes wrong pixels" in capsys.readouterr().err


def test_scratch_memory_grows_with_the_box_and_not_with_the_image():
    vars(calls._thread).clear()
    cropped(Given(8, 0, [[0, 0, 8, 9]]), [noise(8, 500_000)])
    cropped(CenterCrop(8), [noise(8, 500_000)])
    assert calls._thread.kernel.size < 100_000
