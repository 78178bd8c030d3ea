"""Engine, workers, prefetching and cache mode change speed, and never results."""

from pathlib import Path

import pytest
import torch

import stoker

from fixtures import same_batches, slow
from image_fixtures import TINY_RUN

WAYS = [
    ("loader=single", "data.cache=none"),
    ("loader.engine=threads", "loader.num_workers=1", "data.cache=memory"),
    (
        "loader.engine=threads",
        "loader.num_workers=3",
        "loader.prefetch_factor=1",
        "data.cache=none",
    ),
    ("loader.engine=processes", "loader.num_workers=3", "data.cache=disk"),
]
SPAWNED = ("loader.start_method=spawn", "loader.num_workers=2", "data.cache=memory")


def two_epochs(datamodule):
    train, test = datamodule.train_dataloader(), datamodule.test_dataloader()
    batches = [datamodule.prepare_batch(batch, train=True) for batch in [*train, *train]]
    return batches + [datamodule.prepare_batch(batch, train=False) for batch in test]


@pytest.mark.parametrize(
    "augment",
    ["cifar", *map(slow, ["on_device", "none", "imagenet", "albumentations", "torchvision"])],
)
def test_batches_are_equal_across_engines_workers_and_cache_modes(load, pets, augment):
    ways = [way for way in WAYS if augment != "torchvision" or "threads" not in way[0]]
    ways += [SPAWNED] * (augment == "imagenet")
    ways += [(*SPAWNED, "loader.num_workers=1")] * (augment in ("albumentations", "torchvision"))
    first, *others = (two_epochs(load(pets, f"augment={augment}", *way)) for way in ways)
    assert [same_batches(first, other) for other in others] == [True] * len(others)
    assert not same_batches(first, two_epochs(load(pets, f"augment={augment}", "seed=1")))


@pytest.mark.parametrize(
    "augment", ["cifar", "imagenet", "on_device", "albumentations", "torchvision"]
)
def test_augmentation_differs_each_epoch_and_evaluation_does_not(load, pets, augment):
    datamodule = load(pets, f"augment={augment}", "sampler=sequential", "loader=single")

    def images(loader, train):
        return torch.cat([datamodule.prepare_batch(batch, train)["image"] for batch in loader])

    train, val = datamodule.train_dataloader(), datamodule.val_dataloader()
    changed = (images(train, True) != images(train, True)).flatten(1).any(dim=1)
    assert changed.float().mean() > 0.8
    assert torch.equal(images(val, False), images(val, False))


def final_weights(pets, *overrides):
    common = ("data=image_folder", f"data.root={pets}", "model.dropout=0.5", "trainer.max_epochs=2")
    result = stoker.run(*common, *TINY_RUN, "trainer.accelerator=cpu", *overrides)
    path = Path(result["run_dir"], "checkpoints", "last.ckpt")
    return [torch.load(path, weights_only=True)["state_dict"]]


@pytest.mark.slow
def test_final_weights_with_dropout_are_equal_across_engines_workers_and_cache_modes(pets):
    ways = [*WAYS, SPAWNED, ("loader.persistent_workers=false", "loader.num_workers=1")]
    first, *others = (final_weights(pets, *way) for way in ways)
    assert [same_batches(first, other) for other in others] == [True] * len(others)
    assert not same_batches(first, final_weights(pets, "model.dropout=0"))
    assert not same_batches(first, final_weights(pets, "seed=1"))


@pytest.mark.slow
def test_transforms_on_the_global_generator_do_not_shift_dropout(pets):
    inline, workers = (final_weights(pets, "augment=torchvision", *WAYS[n]) for n in (0, 3))
    assert same_batches(inline, workers)
