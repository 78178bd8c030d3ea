"""An `Image` field gives what `image_loader` gives."""

import numpy as np
import pytest
import torch
from PIL import Image

import stoker
from stoker import DataLoader, Samples, UserError, fields

from fixtures import same_batches, write
from image_fixtures import samples_in


def photos(pets, form=lambda path: path, **more):
    files, names = zip(*samples_in(pets, "train"), strict=True)
    return Samples(image=fields.Image(map(form, files), 16), label=fields.Classes(names), **more)


@pytest.mark.parametrize("augment", ["imagenet", "cifar"])
def test_training_batches_are_those_of_the_folder(pets, augment):
    expected = stoker.image_loader(pets, image_size=16, augment=augment, batch_size=8, val_share=0)
    for settings in ({"num_workers": 0}, {"engine": "processes", "num_workers": 1}):
        with stoker.loader(
            photos(pets).with_augment(augment), 8, shuffle=True, **settings
        ) as loader:
            expected.set_epoch(0)
            assert same_batches(list(loader), list(expected))


def composes():
    import albumentations
    from torchvision import transforms
    from torchvision.transforms import v2

    half = {"mean": [0.5] * 3, "std": [0.5] * 3}
    yield transforms.Compose(
        [transforms.RandomCrop(8), transforms.ToTensor(), transforms.Normalize(**half)]
    )
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    yield v2.Compose([v2.RandomCrop(8), *floats, v2.Normalize(**half)])
    yield albumentations.Compose(
        [albumentations.RandomCrop(8, 8), albumentations.Normalize(**half)]
    )


@pytest.mark.slow
def test_a_compose_runs_on_the_cached_pixels_with_its_own_normalising():
    pixels = np.zeros((16, 16, 3), np.uint8)
    pixels[:, 8:] = 255
    samples = Samples(image=fields.Image([pixels] * 12, 16))
    for compose in composes():
        [batch] = DataLoader(samples, 12, augment=compose, seed=0)
        assert batch["image"].shape == (12, 3, 8, 8)
        assert batch["image"].unique().tolist() == pytest.approx([-1, 1], abs=1e-5)
        assert len(batch["image"].mean((1, 2, 3)).unique()) > 2


@pytest.mark.slow
def test_a_compose_is_given_the_image_of_a_cached_sample():
    for compose in composes():
        image, label = stoker.cached([(Image.new("RGB", (12, 9), "white"), 3)], compose)[0]
        assert sorted(image.shape) == [3, 8, 8] and label == 3
        assert float(image.min()) == pytest.approx(1)


def test_a_path_its_bytes_and_its_pixels_are_one_image(pets):
    forms = [str, lambda path: path.read_bytes(), lambda path: np.array(Image.open(path))]
    batches = [next(iter(DataLoader(photos(pets, form), 36)))["image"] for form in forms]
    assert batches[0].shape == (36, 3, 16, 16) and torch.equal(batches[0], batches[1])
    assert torch.equal(batches[0][2], photos(pets)[2]["image"])
    assert (batches[0] - batches[2]).abs().mean() < 0.05  # A JPEG may be decoded at half its size.


def test_deep_arrays_are_scaled_by_their_range():
    steps = np.arange(256).reshape(16, 16)
    deep, plain = (1000 + 3 * steps).astype(np.uint16), steps.astype(np.uint8)
    made = [Samples(image=fields.Image([pixels], 16))[0]["image"] for pixels in (deep, plain)]
    torch.testing.assert_close(*made)


def test_further_fields_follow_their_images_through_a_split(pets):
    samples = photos(pets, age=fields.Values(np.arange(36) * 2))
    train, val = samples.split(val_share=0.25, groups=np.arange(36) // 2)
    [batch] = DataLoader(val, 36)
    assert (len(train), len(val)) == (24, 12) and torch.equal(batch["age"], batch["index"] * 2.0)
    for index, label, image in zip(batch["index"], batch["label"], batch["image"], strict=True):
        assert samples.classes[label] in samples.name(index)
        assert torch.equal(image, samples[int(index)]["image"])


def test_unreadable_files_are_named(pets, tmp_path):
    files = [pets / "train/cat/1.png", write(tmp_path / "empty.png", ""), tmp_path / "gone.png"]
    with pytest.raises(
        UserError, match=r"2 of the 3 values of `image` .*empty\.png \(the file is empty\).*gone"
    ):
        Samples(image=fields.Image(files))
