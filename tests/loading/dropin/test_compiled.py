"""The ways to a compiled transform: `stoker.compile`, `stoker.DataLoader` and `stoker.cached`."""

import pickle
from pathlib import Path

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from timm.data import create_transform
from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import stoker
from stoker import DataLoader, Samples, UserError, fields

from fixtures import noise, slow
from image_fixtures import smooth

NORMALISE = [v1.ToTensor(), v1.Normalize(0.5, 0.25)]
FIXED = v1.Compose([v1.Resize(24), v1.CenterCrop((20, 22)), *NORMALISE])
RANDOM = v1.Compose([v1.RandomResizedCrop(20), v1.RandAugment(), *NORMALISE, v1.RandomErasing()])
# The size of one pixel value after NORMALISE.
LEVEL = 1 / 255 / 0.25


def folder(transform=None, **options):
    """Photos as people have them: JPEGs that are turned, grey or CMYK, and a PNG with alpha."""
    if not Path("photos").exists():
        turned = Image.Exif()
        turned[0x0112] = 6
        for number in range(12):
            mode, suffix = [("L", "jpg"), ("CMYK", "JPG"), ("RGBA", "png"), *[("RGB", "jpg")] * 9][
                number
            ]
            Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(smooth(40 + number, 70 - number, number)).convert(mode)
            image.save(f"photos/{number % 2}/{number}.{suffix}", exif=turned)
    return datasets.ImageFolder("photos", transform, **options)


def in_arrays(kind, transform=None):
    """One of torchvision's Datasets, with the attributes that reading its files would set."""
    dataset, images = object.__new__(kind), np.stack([smooth(32, 32, n) for n in range(12)])
    planes, labels = images.transpose(0, 3, 1, 2).copy(), np.arange(12) % 3
    if kind is datasets.SVHN:
        dataset.data, dataset.labels = planes, labels
    elif kind is datasets.CIFAR10:
        dataset.data, dataset.targets = planes.transpose(0, 2, 3, 1), labels.tolist()
    else:
        dataset.data, dataset.targets = torch.tensor(images[..., 0]), torch.tensor(labels)
    dataset.transform, dataset.target_transform = transform, None
    return dataset


DATASETS = {
    "ImageFolder": folder,
    "CIFAR10": lambda transform: in_arrays(datasets.CIFAR10, transform),
    "MNIST": lambda transform: in_arrays(datasets.MNIST, transform),
    "SVHN": lambda transform: in_arrays(datasets.SVHN, transform),
    "nested": lambda transform: Subset(
        ConcatDataset([folder(transform), in_arrays(datasets.CIFAR10, transform)]),
        [23, 0, 14, 5, 5, 12],
    ),
}
LOADERS = {
    "changed import": lambda dataset: DataLoader(dataset, 5, num_workers=0),
    "cached": lambda dataset: DataLoader(stoker.cached(dataset), 5, num_workers=0),
    "cached under torch": lambda dataset: torch_data.DataLoader(stoker.cached(dataset), 5),
    "own collate": lambda dataset: DataLoader(
        dataset, 5, num_workers=0, collate_fn=lambda samples: torch_data.default_collate(samples)
    ),
}


def assert_close(ours, theirs):
    for (images, labels), (their_images, their_labels) in zip(ours, theirs, strict=True):
        assert (images.shape, images.dtype) == (their_images.shape, their_images.dtype)
        assert images.is_contiguous() and torch.equal(labels, their_labels)
        assert (images.float() - their_images).abs().mean((1, 2, 3)).max() < LEVEL


def images_of(loader):
    return torch.cat([images for images, _ in loader])


@pytest.fixture
def without_pillows_resize(monkeypatch):
    """Return a function after which any use of the library's own resize fails."""
    return lambda: monkeypatch.setattr(Image.Image, "resize", None)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("dataset", DATASETS)
def test_a_compiled_dataset_gives_torchs_batches(dataset, loader, without_pillows_resize):
    data = DATASETS[dataset](FIXED)
    expected = [*torch_data.DataLoader(data, 5)]
    without_pillows_resize()
    assert_close(LOADERS[loader](data), expected)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("dataset", ["CIFAR10", "MNIST"])
def test_tensors_of_bytes_come_out_exactly(dataset, loader):
    data = DATASETS[dataset](v2.Compose([v2.ToImage(), v2.Pad(2), v2.RandomHorizontalFlip(1)]))
    got, expected = images_of(LOADERS[loader](data)), images_of(torch_data.DataLoader(data, 5))
    assert got.dtype == torch.uint8 and torch.equal(got, expected)


def test_compile_false_runs_the_transform_itself():
    got = images_of(DataLoader(folder(FIXED), 5, num_workers=0, compile=False))
    assert torch.equal(got, images_of(torch_data.DataLoader(folder(FIXED), 5)))


@pytest.mark.parametrize("cache", [lambda dataset: dataset, stoker.cached])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_transform_is_read_anew_for_each_epoch(cache, workers):
    dataset = cache(folder(v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor()])))
    with DataLoader(dataset, 5, num_workers=workers) as loader:
        assert images_of(loader).shape[2:] == (8, 8)
        dataset.transform.transforms[0].size = (9, 9)
        assert images_of(loader).shape[2:] == (9, 9)
        dataset.transform = v1.Compose([v1.CenterCrop(6), v1.Lambda(np.array)])
        assert images_of(loader).shape[1:] == (6, 6, 3)


def test_the_changed_import_leaves_the_dataset_alone_and_writes_nothing(tmp_path):
    dataset = folder(RANDOM)
    before = {*tmp_path.rglob("*")}
    assert len(images_of(DataLoader(dataset, 5))) == 12
    assert dataset.transform is RANDOM and {*tmp_path.rglob("*")} == before


def test_images_of_different_sizes_reach_a_collate_function_and_fail_in_torchs():
    dataset = folder(v1.Compose([v1.Resize(16), v1.ToTensor()]))
    [samples] = DataLoader(dataset, 12, num_workers=0, collate_fn=list)
    assert [image.shape for image, _ in samples] == [image.shape for image, _ in dataset]
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        images_of(DataLoader(dataset, 12, num_workers=0))


def test_a_file_that_cannot_be_read_is_named():
    dataset = folder(FIXED)
    Path("photos/0/4.jpg").write_bytes(Path("photos/0/4.jpg").read_bytes()[:700])
    with pytest.raises(OSError, match=r"(?s)truncated.*4\.jpg"):
        images_of(DataLoader(dataset, 5, num_workers=0))


@pytest.mark.parametrize("cache", [lambda dataset: dataset, stoker.cached])
@pytest.mark.parametrize(
    "options", [{}, {"collate_fn": list}, slow({"multiprocessing_context": "spawn"})]
)
def test_random_batches_follow_from_the_seed_and_resume_exactly(cache, options):
    dataset = cache(folder(RANDOM))

    def batches(loader):
        pairs = (torch_data.default_collate(b) if len(b) > 2 else b for b in loader)
        return [images for images, _ in pairs]

    inline = DataLoader(dataset, 4, True, num_workers=0, seed=3)
    first, second = batches(inline), batches(inline)
    assert len(torch.cat(first + second).unique(dim=0)) == 24
    with DataLoader(dataset, 4, True, num_workers=2, seed=3, **options) as loader:
        assert all(map(torch.equal, batches(loader), first))
        next(iter(loader))
        state = loader.state_dict()
    resumed = DataLoader(dataset, 4, True, num_workers=0, seed=3)
    resumed.load_state_dict(state)
    assert torch.equal(torch.cat(batches(resumed)), torch.cat(second[1:]))


def test_a_wholly_compiled_dataset_gets_threads_and_a_step_in_python_gets_processes(capsys):
    def engine(*steps):
        dataset = in_arrays(datasets.CIFAR10, v1.Compose([*steps, v1.ToTensor()]))
        return DataLoader(dataset, 4, num_workers=2).settings.engine

    assert engine(v1.RandomRotation(9)) == "threads" and not "".join(capsys.readouterr())
    assert engine(v1.ElasticTransform()) == "processes"
    assert "stay in Python, and the rest is compiled: ElasticTransform" in " ".join(
        "".join(capsys.readouterr()).split()
    )


def test_cached_stores_the_images_after_a_leading_resize():
    whole, resized = stoker.cached(folder()), stoker.cached(folder(FIXED))
    assert resized.entry.nbytes < whole.entry.nbytes / 3
    resized.transform = v1.Compose([v1.Resize(24), v1.CenterCrop(4), v1.ToTensor()])
    with pytest.raises(UserError, match="does not start with that step"):
        resized.transform = RANDOM


def test_store_size_reduces_the_shorter_side_and_enlarges_nothing():
    sizes = [image.size for image, _ in stoker.cached(folder(), store_size=45)]
    assert [*map(min, sizes)] == [min(45, *image.size) for image, _ in folder()]
    with pytest.raises(UserError, match="no masks or boxes"):
        stoker.cached([{"image": noise(9, 9), "mask": noise(9, 9)[..., 0]}], store_size=4)


@pytest.mark.parametrize(
    "sample",
    [
        lambda image, n: (image, n),
        lambda image, n: {"name": f"{n}.png", "weights": np.arange(n, n + 3), "image": image},
        lambda image, n: image,
    ],
)
def test_cached_compiles_albumentations_for_a_users_own_samples(sample):
    compose = A.Compose([A.Resize(16, 20), A.HorizontalFlip(p=1), A.Normalize(), ToTensorV2()])
    images = [smooth(30 + n, 40, n) for n in range(6)]
    dataset = stoker.cached([sample(image, n) for n, image in enumerate(images)], compose)
    assert dataset.image_reader()
    [got] = DataLoader(dataset, 6, num_workers=0)
    expected = [sample(compose(image=image)["image"], n) for n, image in enumerate(images)]
    expected = torch_data.default_collate(expected)
    if isinstance(got, dict):
        assert got.pop("name") == expected.pop("name")
    torch.testing.assert_close(got, expected, atol=0.04, rtol=0)


@pytest.mark.parametrize(
    "transform",
    [
        RANDOM,
        create_transform(20, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5),
        A.Compose([A.RandomResizedCrop((20, 20)), A.CLAHE(), A.Normalize(), ToTensorV2()]),
    ],
)
def test_a_compiled_transform_pickles_and_follows_torchs_seed(transform):
    def results(fast, seed):
        torch.manual_seed(seed)
        if isinstance(transform, A.Compose):
            return torch.stack([fast(image=smooth(40, 50))["image"] for _ in range(4)])
        return torch.stack([fast(Image.fromarray(smooth(40, 50))) for _ in range(4)])

    fast = stoker.compile(transform)
    assert torch.equal(results(fast, 0), results(pickle.loads(pickle.dumps(fast)), 0))
    assert len(torch.cat([results(fast, 0), results(fast, 1)]).unique(dim=0)) == 8


class OwnFlip(v1.RandomHorizontalFlip):
    def forward(self, image):
        assert isinstance(image, Image.Image)
        return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)


def test_a_subclass_stays_in_python_between_compiled_steps(without_pillows_resize):
    transform = v1.Compose([v1.Resize(24), OwnFlip(), v1.Resize(16), *NORMALISE])
    image, fast = Image.fromarray(smooth(40, 50)), stoker.compile(transform)
    expected = transform(image)
    without_pillows_resize()
    assert (fast(image) - expected).abs().mean() < LEVEL
    lines = [line.split() for line in str(fast).splitlines()]
    assert " ".join(lines[0]) == "stoker.compile: 4 of 5 steps are compiled"
    assert [line[:2] for line in lines[1:3]] == [["Resize", "compiled"], ["OwnFlip", "Python,"]]


@pytest.mark.parametrize("augment", ["randaugment", "trivial", "simclr", "rotate"])
def test_a_ready_list_is_the_same_by_name_in_python_and_in_a_run(load, pets, augment):
    data = load(pets, f"augment={augment}", "loader.num_workers=2")
    in_a_run = data.splits["train"].inputs.for_training(True)
    by_name = in_a_run.with_augment(augment)
    programs = [f.augment.program(f.transform.rule(), True).rules for f in (in_a_run, by_name)]
    assert programs[0].tobytes() == programs[1].tobytes()
    assert data.loaders.settings.engine == "threads"
    assert next(iter(data.train_dataloader()))["image"].shape[1:] == (3, *[in_a_run.size] * 2)


@pytest.mark.parametrize("extra", [[], [v1.Lambda(lambda image: image)]])
@pytest.mark.parametrize("erases", [[], [v1.RandomErasing(1, (0.01, 0.01), (1, 1))]])
def test_a_compose_as_augment_gives_its_own_floats(extra, erases):
    images = [smooth(40, 50, n) for n in range(4)]
    compose = v1.Compose([*FIXED.transforms[:2], *extra, *NORMALISE, *erases])
    samples = Samples(image=fields.Image(images, (20, 22), store_size=None))
    [batch] = DataLoader(samples, 4, augment=compose, num_workers=0)
    expected = torch.stack([FIXED(Image.fromarray(image)) for image in images])
    is_erased = (batch["image"] == 0).all(1, keepdim=True)
    assert is_erased.sum() == 4 * 4 * len(erases)
    assert ((batch["image"] - expected) * ~is_erased).abs().mean() < LEVEL
