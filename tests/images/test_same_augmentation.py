"""A compiled transform gives its library's pixels, and draws from its library's distribution."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from timm.data import auto_augment, create_transform
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import stoker
from stoker.images.compile import form_of
from stoker.images.compiled.calls import ImagePointers, Output
from stoker.images.torch_executor import run_each

from transform_fixtures import (
    BICUBIC,
    BILINEAR,
    LANCZOS,
    MEAN,
    STD,
    error,
    fixed_albumentations,
    fixed_torchvision,
    levels,
    name_of,
    photo,
    random_albumentations,
    random_torchvision,
)

FIXED = [*fixed_torchvision(v1), *fixed_torchvision(v2)]
FIXED_ALBUMENTATIONS = fixed_albumentations()
PHOTOS = [photo(), photo(97, 71, "flower.jpg")]


def wholly_compiled(transform, image):
    fast = stoker.compile(transform)
    assert fast.whole(form_of(image)), fast.plan(form_of(image))
    return fast


def drawn_for(transform, image, seed):
    pointers = ImagePointers.of([np.asarray(image)])
    return stoker.compile(transform).whole(form_of(image)).program.draw(pointers, seed)


@pytest.mark.parametrize("step", FIXED, ids=name_of)
def test_a_torchvision_transform_gives_its_own_pixels_on_images_and_tensors(step):
    for image in PHOTOS:
        inputs = [image, F.pil_to_tensor(image)]
        if not isinstance(getattr(step, "fill", 0), tuple) and "Gray" not in name_of(step):
            inputs.append(image.convert("L"))
        for given_image in inputs:
            # On tensors, torchvision takes only one number to pad with.
            if torch.is_tensor(given_image) and name_of(step) == "Pad" and step.fill:
                continue
            assert error(wholly_compiled(step, given_image)(given_image), step(given_image)) < 1


@pytest.mark.parametrize(
    "step",
    [
        v1.Resize(40, LANCZOS),
        v1.Resize(140, LANCZOS),
        v2.RandomRotation((20, 20), BICUBIC, fill=(124, 116, 104)),
        v1.Grayscale(),
        v1.Compose([v1.Grayscale(), v1.ToTensor(), v1.Normalize(0.5, 1)]),
        v2.Compose([v2.Grayscale(), v2.RGB(), v2.ToImage()]),
    ],
    ids=name_of,
)
def test_what_only_pillow_can_do_is_compiled_too(step):
    for image in PHOTOS:
        assert error(wholly_compiled(step, image)(image), step(image)) < 1


@pytest.mark.parametrize("step", FIXED_ALBUMENTATIONS, ids=name_of)
def test_an_albumentations_transform_gives_its_own_pixels_masks_and_boxes(step):
    for image in map(np.asarray, PHOTOS):
        compose = A.Compose(
            [step], A.BboxParams("coco", label_fields=["labels"], min_visibility=0.3)
        )
        data = {"image": image, "mask": image[..., 0] // 64, "masks": [image[..., 1:] / 2]}
        data |= {"bboxes": [[5, 9, 30, 41], [40, 30, 30, 50], [1, 1, 6, 5]], "labels": [*"abc"]}
        ours, theirs = stoker.compile(compose)(**data), compose(**data)
        assert np.allclose(ours["bboxes"], theirs["bboxes"], atol=0.01)
        assert ours["labels"] == theirs["labels"]
        del data["bboxes"], data["labels"]
        ours = wholly_compiled(A.Compose([step]), image)(**data)
        assert error(ours["image"], theirs["image"]) < 1
        assert ours["mask"].dtype == np.uint8 and (ours["mask"] != theirs["mask"]).mean() < 0.01
        assert (ours["masks"][0] != theirs["masks"][0]).mean() < 0.02


@pytest.mark.parametrize("step", fixed_torchvision(v2)[:22], ids=name_of)
def test_masks_and_boxes_follow_a_v2_transform(step):
    if isinstance(getattr(step, "fill", 0), tuple):
        step = v2.Pad(5, fill={tv_tensors.Mask: 9, "others": (10, 200, 30)})
    image = photo()
    boxes = tv_tensors.BoundingBoxes(
        [[5.0, 9, 30, 41], [70, 30, 45, 50]], format="XYWH", canvas_size=(90, 120)
    )
    target = {
        "boxes": boxes,
        "masks": tv_tensors.Mask(F.pil_to_tensor(image).long() // 64),
        "id": 7,
    }
    # torchvision pads boxes only with a constant.
    if getattr(step, "padding_mode", "constant") != "constant":
        del target["boxes"]
    (ours, our_target), (theirs, their_target) = (
        stoker.compile(step)(image, target),
        step(image, target),
    )
    assert error(ours, theirs) < 1 and our_target["id"] == 7
    assert type(our_target["masks"]) is tv_tensors.Mask and our_target["masks"].dtype == torch.int64
    assert (our_target["masks"] != their_target["masks"]).float().mean() < 0.01
    if "boxes" in target:
        assert our_target["boxes"].canvas_size == their_target["boxes"].canvas_size
        assert torch.allclose(our_target["boxes"], their_target["boxes"], atol=0.01)


@given(st.integers(0, 2**40), st.sampled_from([BILINEAR, BICUBIC]), st.integers(8, 160))
def test_a_random_resized_crop_resizes_the_box_that_it_drew(seed, interpolation, size):
    drawn = drawn_for(v1.RandomResizedCrop(size, interpolation=interpolation), photo(), seed)
    box = [int(drawn.steps[0, 0][name]) for name in ("top", "left", "rows", "columns")]
    theirs = F.resized_crop(photo(), *box, [size, size], interpolation)
    assert error(drawn.each(Output())[0], np.asarray(theirs)) < 0.5


@given(st.integers(0, 2**40), st.sampled_from(["constant", "reflect"]))
def test_a_random_crop_and_a_perspective_move_the_pixels_as_they_drew(seed, mode):
    drawn = drawn_for(v2.RandomCrop(88, 9, padding_mode=mode), photo(), seed)
    left, top = drawn.steps[0, 0]["matrix"][:2, 2].astype(int) + 9
    theirs = F.crop(F.pad(photo(), 9, padding_mode=mode), top, left, 88, 88)
    assert np.array_equal(drawn.each(Output())[0], theirs)

    drawn = drawn_for(v2.RandomPerspective(p=1, fill=50), photo(), seed)
    corners = np.array([[0, 0, 1], [119, 0, 1], [119, 89, 1], [0, 89, 1]])
    moved = corners @ np.linalg.inv(drawn.steps[0, 0]["matrix"]).T
    moved = moved[:, :2] / moved[:, 2:]
    assert np.allclose(moved, moved.round(), atol=1e-6)
    theirs = F.perspective(photo(), corners[:, :2].tolist(), moved.round().tolist(), fill=50)
    assert error(drawn.each(Output())[0], np.asarray(theirs)) < 0.5


@pytest.mark.parametrize(
    "policy",
    [
        v1.RandAugment(1, 11),
        v2.RandAugment(1, 30, interpolation=BILINEAR, fill=128),
        v1.TrivialAugmentWide(3),
        v2.TrivialAugmentWide(4),
        *(
            auto_augment.rand_augment_transform(f"rand-m{m}-n1-p1{more}", {"interpolation": 3})
            for m, more in [(7, "-inc1"), (3, "")]
        ),
    ],
    ids=name_of,
)
def test_a_policy_makes_the_images_that_its_library_makes_and_no_others(policy):
    def different_results(transform):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        results = (np.asarray(transform(image)) for _ in range(900))
        return np.array([*{result.tobytes(): result for result in results}.values()], float)

    image = photo(30, 37)
    ours, theirs = different_results(wholly_compiled(policy, image)), different_results(policy)
    errors = np.array([np.abs(theirs - result).mean(axis=(1, 2, 3)) for result in ours])
    assert errors.min(axis=0).max() < 1 and errors.min(axis=1).max() < 1


@pytest.mark.parametrize("name", sorted(auto_augment.NAME_TO_OP.keys() - {"GaussianBlurRand"}))
def test_each_operation_of_timm_gives_its_own_pixels(name):
    op = auto_augment.AugmentOp(name, 1, 6, {"interpolation": 2, "translate_const": 31})
    policy = auto_augment.RandAugment([op], 1)
    random.seed(0)
    theirs, ours = [policy(photo()) for _ in range(8)], wholly_compiled(policy, photo())(photo())
    assert min(error(ours, result) for result in theirs) < 1


# These turn a difference of one level into many, so they are tested where their input is exact.
STEPPED = (
    "Posterize",
    "Solarize",
    "Equalize",
    "AutoContrast",
    "RandomApply",
    "RandomChoice",
    "OneOf",
)


def smooth(steps):
    return [step for step in steps if not any(word in name_of(step) for word in STEPPED)]


@settings(max_examples=150)
@given(st.sampled_from([v1, v2]), st.data())
def test_a_torchvision_pipeline_in_any_order_gives_its_own_pixels(T, data):
    steps = data.draw(st.lists(st.sampled_from(SMOOTH[T]), min_size=2, max_size=4))
    to_floats = [T.ToTensor()] if T is v1 else [T.ToImage(), T.ToDtype(torch.float32, scale=True)]
    pipeline = T.Compose([*steps, *to_floats, T.Normalize(MEAN, STD)])
    assert error(wholly_compiled(pipeline, photo())(photo()), pipeline(photo()), STD) < 1


SMOOTH = {T: smooth(fixed_torchvision(T)) for T in (v1, v2)}


@settings(max_examples=150)
@given(st.lists(st.sampled_from(smooth(FIXED_ALBUMENTATIONS)), min_size=2, max_size=4))
def test_an_albumentations_pipeline_in_any_order_gives_its_own_pixels(steps):
    pipeline, image = A.Compose([*steps, A.Normalize(), ToTensorV2()]), np.asarray(photo())
    ours = wholly_compiled(pipeline, image)(image=image)["image"]
    assert error(ours, pipeline(image=image)["image"], STD) < 1


@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor(), v1.Resize(64), v1.ColorJitter((1.3, 1.3)), v1.Normalize(MEAN, STD)],
        [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomRotation((9, 9)), v1.Pad(4)],
        [v1.ToTensor(), v1.RandomSolarize(0.6, 1), v1.Normalize(MEAN, STD), v1.CenterCrop(100)],
        [v1.PILToTensor(), v1.ToPILImage(), v1.Resize(50), v1.ToTensor(), v1.Normalize(MEAN, STD)],
    ],
)
def test_steps_after_a_conversion_are_compiled_with_its_meaning(steps):
    pipeline = v1.Compose(steps)
    assert error(wholly_compiled(pipeline, photo())(photo()), pipeline(photo()), STD) < 1


def test_an_erased_box_holds_exactly_the_value_or_standard_normal_noise():
    def erased(value):
        erasing = v1.RandomErasing(1, (0.3, 0.3), value=value)
        fast = wholly_compiled(v1.Compose([*plain.transforms, erasing]), image)
        made = fast(image)
        return made[(made - plain(image)).abs() > 1e-4]

    image, plain = photo(200, 200), v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])
    assert len(zeros := erased(0)) > 30_000 and not zeros.any()
    assert ks_2samp(erased("random"), np.random.default_rng(0).normal(size=40_000)).pvalue > 1e-3


def statistics_of(transform, call, count=700):
    """Return numbers that depend on every parameter: means of regions, and the roughness."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    rows = []
    for _ in range(count):
        image = levels(call(transform))
        y, x = len(image) // 2, image.shape[1] // 2
        regions = image[:y, :x, 0], image[:y, x:, 1], image[y:, :x, 2], image[y:, x:], image[y]
        rows.append(
            [*map(np.mean, regions), image.std(), np.abs(np.diff(image, axis=0)).mean(), x, y]
        )
    # The noise keeps a difference of a fraction of a level from counting.
    return np.array(rows) + np.random.default_rng(0).normal(size=np.shape(rows))


def assert_same_distribution(ours, theirs):
    assert ks_2samp(ours, theirs).pvalue.min() > 1e-4


TIMM = [
    create_transform(24, is_training=True, **settings)
    for settings in [
        {
            "auto_augment": "rand-m9-mstd0.5-inc1",
            "interpolation": "bicubic",
            "re_prob": 0.25,
            "re_mode": "pixel",
        },
        {
            "auto_augment": "rand-m7-n3-mstd101-mmax15",
            "interpolation": "random",
            "re_prob": 0.9,
            "re_count": 3,
        },
        {
            "auto_augment": "rand-m6-mstd2-p0.9-t3aw",
            "re_prob": 0.5,
            "re_mode": "rand",
            "vflip": 0.5,
        },
        {"auto_augment": "original", "use_prefetcher": True},
        {"color_jitter_prob": 0.8, "grayscale_prob": 0.2, "gaussian_blur_prob": 0.5},
    ]
]


@pytest.mark.parametrize(
    "step",
    [
        *random_torchvision(v1),
        *TIMM[:1],
        *(pytest.param(s, marks=pytest.mark.slow) for s in [*random_torchvision(v2), *TIMM[1:]]),
    ],
    ids=name_of,
)
def test_torchvision_and_timm_draw_from_their_own_distributions(step):
    image = photo(30, 37)
    both = wholly_compiled(step, image), step
    assert_same_distribution(*(statistics_of(each, lambda t: t(image)) for each in both))


@pytest.mark.parametrize("step", random_albumentations(), ids=name_of)
def test_albumentations_draws_from_its_own_distribution(step):
    image, compose = np.asarray(photo(30, 37)), A.Compose([step], seed=0)
    both = wholly_compiled(compose, image), compose
    assert_same_distribution(*(statistics_of(t, lambda t: t(image=image)["image"]) for t in both))


def test_the_comparison_of_distributions_notices_a_slightly_wrong_range():
    image = photo(30, 37)
    ours, theirs = stoker.compile(v1.RandomRotation(25)), v1.RandomRotation(20)
    with pytest.raises(AssertionError):
        assert_same_distribution(*(statistics_of(t, lambda t: t(image)) for t in (ours, theirs)))


@pytest.mark.parametrize("step", [*fixed_torchvision(v2), *FIXED_ALBUMENTATIONS], ids=name_of)
def test_the_torch_executor_agrees_with_the_kernel(step):
    image = np.asarray(photo())
    is_albumentations = isinstance(step, A.BasicTransform | A.BaseCompose)
    drawn = drawn_for(step, image if is_albumentations else Image.fromarray(image), seed=0)
    [by_torch] = run_each([image * np.uint16(257)], drawn.steps, 3)
    difference = np.abs(by_torch.permute(1, 2, 0).numpy() - drawn.each(Output())[0]).mean()
    # torch has other filters for areas and for Pillow's bicubic warps.
    assert difference < (5 if getattr(step, "interpolation", None) == 3 else 1)
