"""The built-in transforms, with torchvision's as the reference."""

from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as reference

from stoker import UserError
from stoker.images import device
from stoker.images.augment import Augment
from stoker.images.compiled.calls import ImagePointers
from stoker.images.crops import CenterCrop, PadCrop, RandomResizedCrop, Resize
from stoker.images.rules import NOTHING

from crop_fixtures import boxes_and_flips, cropped, drawn, drawn_for_shape
from fixtures import datamodule, noise, slow
from image_fixtures import smooth


def chw(pixels):
    return torch.from_numpy(np.ascontiguousarray(pixels)).movedim(-1, -3)


def rng():
    return np.random.default_rng(0)


def with_draws(crop, images):
    boxes, flips = boxes_and_flips(drawn(crop, images))
    return list(zip(map(chw, images), boxes.tolist(), flips, strict=True))


def flipped(image, flip):
    return reference.horizontal_flip(image) if flip else image


@given(st.integers(1, 12), st.integers(0, 5), st.integers(1, 9), st.booleans())
def test_pad_crop_equals_torchvisions(size, padding, count, stacked):
    images = [noise(size, size, seed) for seed in range(count)]
    crop = PadCrop(size, 0.5, padding)
    expected = [
        flipped(
            reference.crop(
                reference.pad(image, padding), top + padding, left + padding, size, size
            ),
            flip,
        )
        for image, (top, left, _, _), flip in with_draws(crop, images)
    ]
    got = cropped(crop, np.stack(images) if stacked else images)
    assert torch.equal(chw(got), torch.stack(expected))


def test_every_sample_has_its_own_shift_and_flip():
    boxes, flips = boxes_and_flips(drawn_for_shape(PadCrop(32, 0.5, 4), [32, 32], 4000))
    assert {tuple(box[:2]) for box in boxes} == {(y, x) for y in range(-4, 5) for x in range(-4, 5)}
    assert 0.47 < flips.mean() < 0.53


def test_random_resized_crop_has_torchvisions_pixels():
    images = [smooth(60 + 9 * n, 200 - 7 * n, n) for n in range(20)]
    crop = RandomResizedCrop(48, 0.5)
    for got, (image, box, flip) in zip(
        chw(cropped(crop, images)), with_draws(crop, images), strict=True
    ):
        expected = flipped(reference.resized_crop(image, *box, [48, 48]), flip)
        assert (got.float() - expected).abs().mean() < 1


@pytest.mark.parametrize("shape", [(256, 341), (300, 100), (20, 900)])
def test_random_resized_crop_has_torchvisions_distribution(shape):
    torch.manual_seed(0)
    theirs, image = v2.RandomResizedCrop(8), torch.empty(3, *shape)
    expected = [theirs.make_params([image]) for _ in range(2000)]
    expected = [[box[key] for key in ("top", "left", "height", "width")] for box in expected]
    got = RandomResizedCrop(8).boxes(np.tile(shape, (2000, 1)), rng())
    quantiles = [np.quantile(boxes, [0.1, 0.3, 0.5, 0.7, 0.9], axis=0) for boxes in (got, expected)]
    assert (np.abs(quantiles[0] - quantiles[1]) <= 0.04 * np.tile(shape, 2) + 1).all()


@given(st.integers(1, 300), st.integers(1, 300))
def test_boxes_lie_inside_any_image(height, width):
    for crop in (RandomResizedCrop(8), CenterCrop(8, share=0.875)):
        boxes = crop.boxes(np.tile([height, width], (20, 1)), rng())
        assert (boxes >= [0, 0, 1, 1]).all()
        assert (boxes[:, :2] + boxes[:, 2:] <= [height, width]).all()


@pytest.mark.parametrize(
    ("shape", "tolerance"), [((256, 341), 0), ((700, 500), 1.5), ((96, 128), 1)]
)
def test_validation_matches_resize_and_centre_crop(shape, tolerance):
    image = smooth(*shape)
    expected = np.asarray(v2.CenterCrop(224)(v2.Resize(256)(Image.fromarray(image))))
    got = cropped(CenterCrop(224, share=0.875), [image])[0]
    assert np.abs(got.astype(float) - expected).mean() <= tolerance


def test_shrinking_far_does_not_alias():
    assert cropped(CenterCrop(32), [noise(320, 320)]).std() < 10


JITTER = Augment(CenterCrop(16), CenterCrop(16), color_jitter=0.4)


def jitter_factors(count, seed):
    shapes = ImagePointers.of_shapes([[16, 16]] * count)
    return JITTER.program(NOTHING, True).draw(shapes, seed).steps["values"][:, 0, :3]


def jittered_by_torchvision(images, factors):
    out = []
    for image, (brightness, contrast, saturation) in zip(images / 255, factors, strict=True):
        image = reference.adjust_contrast(reference.adjust_brightness(image, brightness), contrast)
        out.append(reference.adjust_saturation(image, saturation) * 255)
    return torch.stack(out)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 0.05), (torch.uint8, 1)])
def test_colour_jitter_equals_torchvisions_until_values_clip(dtype, rounding):
    factors = jitter_factors(32, seed=0).tolist()
    vivid = chw(np.stack([smooth(16, 16, seed) for seed in range(32)]))
    dull = vivid // 4 + 80
    expected = jittered_by_torchvision(dull, factors)
    assert torch.allclose(
        JITTER.after_transfer(dull.to(dtype), seed=0).float(), expected, atol=rounding
    )
    got = JITTER.after_transfer(vivid.to(dtype), seed=0)
    assert (got - jittered_by_torchvision(vivid, factors)).abs().mean() < 3
    assert (got.min(), got.max()) == (0, 255)


def test_every_sample_has_its_own_jitter():
    augment = Augment(CenterCrop(4), CenterCrop(4), color_jitter=0.4)
    greys = augment.after_transfer(torch.full((500, 3, 4, 4), 100, dtype=torch.uint8), seed=0)
    assert len(greys[:, 0, 0, 0].unique()) > 75  # Of the 81 levels from 60 to 140.
    assert (greys.min().item(), greys.max().item()) == pytest.approx((60, 140), abs=1)


@pytest.mark.parametrize(
    ("crop", "tolerance"), [(PadCrop(40, 0.5), 0.01), (RandomResizedCrop(36, 0.5), 1)]
)
def test_crops_on_the_device_match_those_in_the_loader(crop, tolerance):
    images = np.stack([smooth(40, 40, seed) for seed in range(16)])
    got = device.executed(chw(images).float(), drawn(crop, images))
    assert (got - chw(cropped(crop, images))).abs().mean() < tolerance


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_normalising_equals_torchvisions(channels_last, count):
    images = chw(np.stack([noise(5, 7, seed) for seed in range(count)]))
    inputs = device.ModelInputs([0.1, 0.5, 0.9], [0.2, 0.3, 0.4], channels_last)
    got = device.normalize(images, inputs)
    assert torch.allclose(
        got, reference.normalize(images / 255, inputs.mean, inputs.std), atol=1e-5
    )
    assert got.is_contiguous() != channels_last


def test_color_jitter_zero_turns_it_off_and_the_loaders_batch_is_left_alone(load, pets):
    for strength in (0, 0.4):
        data = load(pets, f"augment.color_jitter={strength}")
        batch = next(iter(data.train_dataloader()))
        train, val = (data.prepare_batch(batch, train)["image"] for train in (True, False))
        assert torch.equal(train, val) == (strength == 0)
        assert batch["image"].dtype == torch.uint8


@pytest.mark.parametrize("size", [16, 70])
def test_on_device_ends_at_the_image_size(load, pets, size):
    data = load(pets, "augment=on_device", f"data.image_size={size}")
    batch = data.prepare_batch(next(iter(data.train_dataloader())), train=True)
    assert batch["image"].shape == (8, 3, size, size)


@pytest.mark.parametrize(
    ("library", "transform", "message"),
    [
        ("albumentations", "albumentations.Normalize", "float32 images, not uint8"),
        ("torchvision", "torchvision.transforms.ToTensor", "float32 images, not uint8"),
        ("albumentations", "albumentations.HorizontalFlip", "different sizes"),
        ("albumentations", "albumentations.NoSuchThing", "NoSuchThing"),
    ],
)
def test_library_transforms_that_cannot_work_are_explained(load, pets, library, transform, message):
    listed = f"augment.train.transforms=[{{_target_: {transform}}}]"
    with pytest.raises(UserError, match=message):
        list(load(pets, f"augment={library}", listed, "loader=single").train_dataloader())


@pytest.mark.parametrize("shape", [(41, 41), (300, 20), (32, 90)])
def test_shrinking_by_over_a_quarter_gives_torchvisions_own_pixels(shape):
    image = noise(*shape)
    image.flags.writeable = False  # As in the cache.
    [out] = cropped(Resize(32), [image])
    assert torch.equal(chw(out), reference.resize(chw(image.copy()), [32, 32]))


@given(
    st.integers(1, 9),
    st.sampled_from([1, 2, 7, 300]),
    st.sampled_from([1, 5, 330]),
    st.booleans(),
    st.booleans(),
)
@example(3, 900, 1000, True, False)  # It takes two calls.
def test_normalising_equals_torchvisions_in_any_layout(count, height, width, packed, channels_last):
    images = chw(np.stack([noise(height, width, seed) for seed in range(count)]))
    images, inputs = (
        images if packed else images.contiguous(),
        device.ModelInputs(channels_last=channels_last),
    )
    got = device.normalize(images, inputs)
    assert torch.allclose(
        got, reference.normalize(images / 255, inputs.mean, inputs.std), atol=1e-5
    )
    layout = torch.channels_last if channels_last else torch.contiguous_format
    assert got.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("augment", ["cifar", "imagenet"])
def test_batches_that_are_kept_stay_as_they_were(load, pets, augment):
    data, kept, copies = load(pets, f"augment={augment}"), [], []
    for batch in data.train_dataloader():
        kept += [batch["image"][1:], data.prepare_batch(batch, train=True)["image"][1:]]
        copies += [images.clone() for images in kept[-2:]]
    assert len(kept) > 8 and all(map(torch.equal, kept, copies))


def test_small_cached_batches_get_one_thread_and_others_more(load, pets):
    def why(*overrides):
        return load(pets, *overrides).loaders.settings.reasons["num_workers"]

    assert "small batches" in why()
    for other in ("data.cache=none", "data.image_size=224", "loader.engine=processes"):
        assert "small batches" not in why(other)


def test_only_small_uncached_images_count_as_much_python(load, pets):
    assert load(pets, "data.cache=none").loaders.workload.holds_gil
    assert load(pets, "data.cache=none", "data.store_size=null").loaders.workload.holds_gil
    assert not load(pets).loaders.workload.holds_gil
    assert not load(pets, "data.cache=none", "data.image_size=224").loaders.workload.holds_gil


@pytest.mark.parametrize(
    "dataset", ["Attribute", *map(slow, ["Global", "Wrapped", "subset", "Lazy"])]
)
@pytest.mark.parametrize(
    "way", ["loader.persistent_workers=false", slow("loader.start_method=spawn")]
)
def test_albumentations_in_a_users_dataset_draws_anew_and_alike_in_every_engine(dataset, way):
    def three_epochs(*overrides):
        given = ("data=custom", f"data.train._target_=own_tiles.{dataset}", "data.val_share=0")
        with closing(datamodule(None, *given, "loader.batch_size=2", *overrides)) as data:
            return torch.cat([images for _ in range(3) for images, _ in data.train_dataloader()])

    inline = three_epochs("loader=single")
    assert len(inline.unique(dim=0)) == 24
    assert torch.equal(inline, three_epochs("loader.num_workers=2", way))


@given(st.integers(0, 2**64 - 1), st.integers(1, 20))
def test_a_samples_draws_follow_from_the_seed_and_its_place_alone(seed, count):
    shapes = np.random.default_rng(seed).integers(1, 300, (20, 2))
    for crop in (RandomResizedCrop(8, 0.5), PadCrop(8, 0.5)):

        def draws(shapes, seed, crop=crop):
            return np.column_stack(
                boxes_and_flips(drawn(crop, ImagePointers.of_shapes(shapes), seed))
            )

        whole = draws(shapes, seed)
        assert np.array_equal(draws(shapes[:count], seed), whole[:count])
        assert not np.array_equal(draws(shapes, seed ^ 1), whole)


def test_draws_are_even_and_unrelated_across_uses_samples_and_steps():
    crops = [drawn_for_shape(PadCrop(32, 0.5), [32, 32], 100, seed) for seed in range(400)]
    boxes, flips = map(np.stack, zip(*map(boxes_and_flips, crops), strict=True))
    shifts, jitter = boxes[..., :2], np.stack([jitter_factors(100, seed) for seed in range(400)])
    numbers = np.dstack([flips, shifts, jitter])
    neighbours = np.dstack([numbers, np.roll(numbers, 1, 0), np.roll(numbers, 1, 1)]).reshape(
        -1, 18
    )
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(18)).max() < 0.02
    shares = np.bincount(shifts.ravel() + 4) / shifts.size
    assert shares == pytest.approx([1 / 9] * 9, abs=0.004)
    assert flips.mean() == pytest.approx(0.5, abs=0.01)


def test_a_subclass_of_a_built_in_crop_gives_its_own_boxes():
    class Upper(RandomResizedCrop):
        def boxes(self, shapes, rng):
            return super().boxes(shapes // [2, 1], rng)

    boxes, _ = boxes_and_flips(drawn_for_shape(Upper(8), [100, 100], 200))
    assert (boxes[:, 0] + boxes[:, 2]).max() == 50 and len(np.unique(boxes[:, 1])) > 20
