"""Masks, boxes and views follow their image, with torchvision's transforms as the reference."""

import albumentations as a
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as reference

import stoker
from stoker import DataLoader, Samples, UserError, fields
from stoker.images import Augment, CenterCrop, ModelInputs, PadCrop, RandomResizedCrop
from stoker.images.compiled.calls import ImagePointers
from stoker.images.crops import ModelCrop
from stoker.images.libraries import is_visible
from stoker.samples.field import DeviceStep

from crop_fixtures import Given, boxes_and_flips, drawn_for_shape
from fixtures import noise, same_batches, same_weights, slow, stop, stopping_at
from image_fixtures import beside_a_closed_page

AS_BYTES = ModelInputs([0] * 3, [1 / 255] * 3)
NEAREST = v2.InterpolationMode.NEAREST_EXACT


@st.composite
def views(draw):
    height, width = draw(st.integers(2, 60)), draw(st.integers(2, 60))
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    box = [top, left, draw(st.integers(1, height - top)), draw(st.integers(1, width - left))]
    return (height, width), box, draw(st.booleans())


def by_torchvision(target, box, flip, size, **options):
    target = reference.resized_crop(target, *box, [size, size], **options)
    return reference.horizontal_flip(target) if flip else target


def moved_mask(instructions, mask):
    return instructions.masks(ImagePointers(np.array([[mask.ctypes.data, *mask.shape]]), mask))


@given(views(), st.sampled_from([1, 8, 16, 32, 64]))
def test_a_mask_is_cropped_as_torchvision_does_it(view, size):
    shape, box, flip = view
    mask, instructions = noise(*shape)[..., 0], drawn_for_shape(Given(size, flip, [box]), shape, 1)
    expected = by_torchvision(torch.tensor(mask)[None], box, flip, size, interpolation=NEAREST)
    for at_end in (False, True):
        got = moved_mask(instructions, beside_a_closed_page(mask, at_end))
        assert got.dtype == np.int64 and np.array_equal(got, expected)


@given(st.integers(1, 40), st.integers(0, 20), st.integers(0, 999))
def test_what_a_shift_brings_into_a_mask_is_ignored(size, padding, seed):
    mask = noise(size, size)[..., 0]
    instructions = drawn_for_shape(PadCrop(size, 0.5, padding), mask.shape, 1, seed)
    [[top, left, _, _]], [flip] = boxes_and_flips(instructions)
    padded = np.pad(mask, padding, constant_values=255)[top + padding :, left + padding :]
    for at_end in (False, True):
        [got] = moved_mask(instructions, beside_a_closed_page(mask, at_end))
        assert np.array_equal(got[:, :: -1 if flip else 1], padded[:size, :size])


@given(views(), st.integers(1, 64), st.integers(0, 99))
def test_boxes_are_moved_and_clipped_as_torchvision_does_it(view, size, seed):
    shape, box, flip = view
    shares = np.sort(np.random.default_rng(seed).random((20, 2, 2)), axis=1).reshape(20, 4)
    boxes = torch.from_numpy(shares * (shape[::-1] * 2))
    clipped, whole = (
        by_torchvision(
            tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=shape, clamping_mode=mode),
            box,
            flip,
            size,
        )
        for mode in ("soft", None)
    )
    instructions = drawn_for_shape(Given(size, flip, [box]), shape, 1)
    got, unclipped = instructions.boxes(boxes.numpy(), np.zeros(20, int))
    is_kept = is_visible(got, unclipped)
    assert got == pytest.approx(clipped.numpy(), abs=1e-3)
    left, had = ((each[:, 2:] - each[:, :2]).numpy() for each in (clipped, whole))
    assert is_kept.tolist() == ((left.prod(1) >= had.prod(1) / 4) & (left.min(1) > 0.01)).tolist()


def scene(number, height=90, width=120):
    """A white rectangle on grey, with its mask and its box."""
    left, top = np.random.default_rng(number).integers(20, 40, 2).tolist()
    image, mask = np.full((height, width, 3), 100, np.uint8), np.ones((height, width), np.uint8)
    image[top : top + 30, left : left + 40], mask[top : top + 30, left : left + 40] = 255, 7
    return image, mask, [[left, top, left + 40, top + 30]]


def scenes(count=12, size=48, **options):
    images, masks, boxes = zip(*map(scene, range(count)), strict=True)
    return Samples(
        boxes=fields.Boxes(boxes, [["cell"]] * count),
        image=fields.Image(images, size, inputs=AS_BYTES, **options),
        mask=fields.Mask(masks),
    )


def assert_aligned(image, mask, target):
    assert set(mask.unique().tolist()) <= {1, 7, 255}
    for value, grey in ((7, 255), (1, 100), (255, 0)):
        assert (((image[0] - grey).abs() < 60) != (mask == value)).float().mean() < 0.06
    for box in target["boxes"]:
        ys, xs = torch.where(mask == 7)
        outline = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).tolist()
        assert box.tolist() == pytest.approx(outline, abs=2.5)


PADS = ModelCrop(48, 0.5, 1.5, inputs=ModelInputs(crop_share=1.5))
FLIP = v2.RandomHorizontalFlip()
CROPS = {
    "resized": Augment(RandomResizedCrop(48, 0.5, (0.2, 1)), CenterCrop(48)),
    "padded": Augment(PadCrop(48, 0.5, 9), CenterCrop(48)),
    "a model's": Augment(PADS, PADS),
    "albumentations": a.Compose([a.Pad(9), a.RandomCrop(48, 48), a.HorizontalFlip()]),
    "torchvision": v2.Compose([v2.RandomCrop(48, padding=9), FLIP]),
}


@pytest.mark.parametrize("crop", CROPS)
def test_image_mask_and_boxes_share_one_draw_whatever_the_workers(crop):
    samples = scenes()
    if crop == "a model's":
        samples = scenes(augment="none")
        samples.fields["image"].augment = CROPS[crop]
    augment = None if crop == "a model's" else CROPS[crop]
    batches = [*DataLoader(samples, 6, True, augment=augment, seed=0, num_workers=0)]
    masks = torch.cat([batch["mask"] for batch in batches])
    assert masks.shape == (12, 48, 48) and (masks == 255).any() == (crop != "resized")
    assert sum(len(target["labels"]) for batch in batches for target in batch["boxes"]) > 6
    for batch in batches:
        for image, mask, target in zip(batch["image"], batch["mask"], batch["boxes"], strict=True):
            assert_aligned(image, mask, target)
            assert target["labels"].tolist() == [1] * len(target["boxes"])
    with DataLoader(samples, 6, True, augment=augment, seed=0, num_workers=2) as loader:
        assert same_batches([*loader], batches)


@pytest.mark.parametrize("start", [None, slow("spawn")])
def test_each_view_has_its_own_draws_in_every_engine(start):
    samples, augment = scenes(views=2), Augment(RandomResizedCrop(48, 0.5), CenterCrop(48), 0.1)
    [batch] = DataLoader(samples, 12, augment=augment, seed=0, num_workers=0)
    assert not any(map(torch.equal, *batch["image"]))
    for view in range(2):
        assert_aligned(*(batch[name][view][0] for name in ("image", "mask", "boxes")))
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    with DataLoader(samples, 12, augment=augment, seed=0, **options) as loader:
        assert same_batches([*loader], [batch])
    assert [view.shape for view in samples[3]["image"]] == [(3, 48, 48)] * 2


def test_views_get_the_same_colours_from_the_device_as_from_the_loader():
    image = fields.Image(
        [noise(20, 20)] * 4, 16, Augment(CenterCrop(16), CenterCrop(16), 0.4), views=2
    )
    samples = Samples(image=image).for_training(True)
    step = DeviceStep(True, False, lambda: 5, 0)
    late = samples.inputs.prepare(samples.fetcher()(np.arange(4), 5), "image", step)
    assert same_batches(late, samples.fetcher()(np.arange(4), 5, prepare=True))
    assert not torch.equal(*late["image"])


@pytest.mark.parametrize("suffix", ["jpg", slow("tif"), slow("png")])
def test_exif_orientation_turns_all_of_a_samples_fields_alike(tmp_path, suffix):
    image, mask, boxes = scene(0)
    files = [tmp_path / f"{orientation}.{suffix}" for orientation in range(1, 9)]
    for orientation, file in enumerate(files, 1):
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(image).save(file, exif=exif)
        Image.fromarray(mask).save(tmp_path / f"mask{orientation}.png", exif=exif)
    tagged = sorted(tmp_path.glob("mask*"))
    turned = [mask] * 4 + [np.asarray(ImageOps.exif_transpose(Image.open(f))) for f in tagged[4:]]
    for masks in ([mask] * 8, tagged, turned):
        samples = Samples(
            image=fields.Image(files, 48, inputs=AS_BYTES),
            mask=fields.Mask(masks, grid="stored"),
            boxes=fields.Boxes([boxes] * 8, [[3]] * 8, grid="stored"),
        )
        for row in range(8):
            assert_aligned(*(samples[row][name] for name in ("image", "mask", "boxes")))
            assert samples[row]["boxes"]["labels"].tolist() == [3]


def with_mask(mask, **options):
    image = fields.Image([noise(2, 2)], 2)
    return Samples(image=image, mask=fields.Mask([mask], **options))[0]["mask"].tolist()


NUMBERS = np.array([[0, 1], [2, 1]], np.uint8)
COLOURS = np.array([[0, 0, 0], [200, 0, 0], [0, 0, 90]], np.uint8)


def test_masks_are_read_as_people_save_them(tmp_path):
    indexed = Image.fromarray(NUMBERS).convert("P")
    indexed.putpalette(COLOURS[::-1].ravel())
    painted = Image.fromarray(COLOURS[NUMBERS])
    forms = [indexed, Image.fromarray(NUMBERS.astype(np.uint16))]
    forms += [Image.fromarray(NUMBERS).convert(mode) for mode in ("L", "RGB", "RGBA")]
    for number, form in enumerate(forms):
        form.save(path := tmp_path / f"{number}.png")
        assert with_mask(path) == with_mask(path.read_bytes()) == NUMBERS.tolist()
    assert with_mask(painted, palette=COLOURS) == NUMBERS.tolist()
    assert with_mask(painted, palette=COLOURS[:2], void=COLOURS[2]) == [[0, 1], [255, 1]]
    assert with_mask(NUMBERS.astype(int) - 1, void=-1) == [[255, 0], [1, 0]]
    assert with_mask(Image.fromarray(NUMBERS == 1)) == [[0, 1], [0, 1]]
    assert with_mask((NUMBERS == 1) * 255, palette=[0, 255]) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("a.png", None, r"a\.png: it is missing, so .*photo\.png has no mask"),
        ("a.png", np.zeros((2, 3), np.uint8), r"a\.png is 3 x 2, and its image is 2 x 2"),
        ("a.png", NUMBERS.astype(np.uint16) + 399, r"a\.png cannot be used: it holds 399"),
        ("a.jpg", COLOURS[NUMBERS], r"a\.jpg cannot be told from their \d colours"),
        ("a.jpg", NUMBERS, r"a\.jpg cannot be used: it is a JPEG"),
    ],
)
def test_a_bad_mask_is_named(tmp_path, name, mask, message):
    Image.fromarray(noise(2, 2)).save(tmp_path / "photo.png")
    if mask is not None:
        Image.fromarray(mask).save(tmp_path / name)
    with pytest.raises(UserError, match=message):
        Samples(image=fields.Image([tmp_path / "photo.png"]), mask=fields.Mask([tmp_path / name]))


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0, 0, 12, 5]], "is empty or lies outside it, which is 10 x 8"),
        ([[3, 3, 3, 5]], "is empty or lies outside"),
        ([[0, 0, np.nan, 5]], "is empty or lies outside"),
        ([0, 0, 5, 5], "need rows"),
        ([[0, 0, 5, 5]] * 2, "one label for each row"),
    ],
)
def test_a_bad_box_is_named_with_its_image(tmp_path, boxes, message):
    Image.fromarray(noise(8, 10)).save(path := tmp_path / "photo.png")
    with pytest.raises(UserError, match=rf"photo\.png.*{message}"):
        Samples(image=fields.Image([path]), boxes=fields.Boxes([boxes], [["cell"]]))


@pytest.mark.parametrize("augment", ["none", a.Compose([a.Resize(8, 8)]), v2.Resize([8, 8])])
def test_an_image_may_have_no_box(augment):
    boxes = fields.Boxes([[], [[0, 0, 9, 4], [2, 2, 4, 6]], []], [[], ["dog", "cat"], []])
    samples = Samples(image=fields.Image([noise(8, 8, n) for n in range(3)], 8), boxes=boxes)
    [batch] = DataLoader(samples, 3, augment=augment, num_workers=0)
    assert [own["boxes"].shape for own in batch["boxes"]] == [(0, 4), (2, 4), (0, 4)]
    assert batch["boxes"][1]["boxes"].tolist() == [[0, 0, 8, 4], [2, 2, 4, 6]]
    assert batch["boxes"][1]["labels"].tolist() == [2, 1] and boxes.classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (Augment(PadCrop(8), CenterCrop(8), mixup=0.2), "MixUp and CutMix cannot mix masks"),
        (Augment(PadCrop(8), CenterCrop(8), on_device=True), "on_device cannot crop masks"),
        (v1.Compose([v1.ElasticTransform()]), "ElasticTransform cannot move a mask"),
    ],
)
def test_a_step_that_would_leave_the_mask_behind_is_refused(augment, message):
    with pytest.raises(UserError, match=message):
        list(DataLoader(scenes(2), 2, augment=augment, num_workers=0))


def test_a_mask_needs_an_image_and_follows_a_split():
    with pytest.raises(UserError, match="`mask` lies on an image, and there is none"):
        Samples(mask=fields.Mask([NUMBERS]))
    samples = scenes()
    _, val = samples.split(0.3)
    [batch] = DataLoader(val, 12, num_workers=0)
    assert all(
        torch.equal(samples[row]["mask"], mask)
        for row, mask in zip(batch["index"], batch["mask"], strict=True)
    )


def test_other_masks_make_another_dataset_of_the_same_samples():
    one, other = (
        Samples(image=fields.Image([noise(2, 2)], 2), mask=fields.Mask([NUMBERS + n]))
        for n in range(2)
    )
    assert one.ids() == other.ids() and one.digest() != other.digest()


class Segmenter(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Conv2d(3, 8, 3, padding=1)

    def training_step(self, batch):
        logits = self.network(batch["image"] / 255)
        return torch.nn.functional.cross_entropy(logits, batch["mask"], ignore_index=255)

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=len(batch["boxes"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.slow
def test_a_run_trains_on_them_and_resumes_exactly():
    data = ["data=custom", f"data.train._target_={__name__}.scenes", "+data.train.augment=cifar"]
    run = [*data, "~module", f"+module._target_={__name__}.Segmenter", "loader.batch_size=4"]
    run += ["trainer.max_epochs=2", "monitor.metric=val_loss", "monitor.mode=min"]
    assert stoker.run(*run, "run_dir=whole")["metrics"]["val_loss"] < np.log(8)
    stop(*run, "run_dir=cut", stopping_at(4))
    stoker.run("resume=cut", "loader.engine=processes", "loader.num_workers=2")
    assert same_weights("whole", "cut")
