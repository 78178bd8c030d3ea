"""`stoker.image_loader` gives the batches of `train.py`, and a rebuilt batch keeps its seed."""

import pytest
import torch

import stoker
from stoker import UserError

from fixtures import python, same_batches, write

RUN = ("~inputs.mean", "~inputs.std", "seed=2", "loader=single")


@pytest.mark.parametrize("augment", ["imagenet", "cifar", "none"])
def test_it_gives_the_batches_of_a_run(load, pets, augment):
    data = load(pets, f"augment={augment}", *RUN)
    for split in ("train", "val", "test"):
        options = {"image_size": 16, "batch_size": 8, "seed": 2, "augment": augment}
        with stoker.image_loader(pets, split, **options) as loader:
            for _ in range(2):
                expected = [data.prepare_batch(b, split == "train") for b in data.dataloader(split)]
                for own, other in zip(loader, expected, strict=True):
                    torch.testing.assert_close(dict(own), dict(other), rtol=0, atol=1e-6)
            assert loader.classes == data.classes


def test_a_list_is_read_and_the_dataset_shows_single_samples(pets, tmp_path):
    paths = sorted(pets.glob("train/*/*"))
    listed = write(tmp_path / "list.csv", "".join(f"{path},{path.parent.name}\n" for path in paths))
    loader = stoker.image_loader(listed, image_size=16, val_share=0, augment="none")
    batch = next(iter(loader))
    index = batch["index"][0]
    assert len(loader.dataset) == 36 and loader.dataset.name(index) == str(paths[index])
    assert torch.equal(loader.dataset[index]["image"], batch["image"][0])
    with pytest.raises(UserError, match="has no split 'val'"):
        stoker.image_loader(listed, "val", val_share=0)


def test_a_rebuilt_batch_keeps_its_seed_or_gets_a_warning(load, pets, capsys):
    data = load(pets, "augment=on_device", "loader=single")
    expected = [
        data.prepare_batch(batch, True)
        for batch in load(pets, "augment=on_device").dataloader("train")
    ]
    assert same_batches(
        [data.prepare_batch({**b}, True) for b in data.dataloader("train")], expected
    )
    assert not capsys.readouterr().err
    first, *_ = data.dataloader("train")
    data.prepare_batch({**first}, True)
    assert "A batch has no seed" in capsys.readouterr().err


@pytest.mark.slow
def test_it_imports_neither_hydra_nor_lightning(pets):
    code = (
        f"import stoker, sys; next(iter(stoker.image_loader({str(pets)!r}))); print(*sys.modules)"
    )
    imported = set(python("-c", code).stdout.split())
    assert (
        "llvmlite" in imported and not {"hydra", "omegaconf", "lightning", "torchvision"} & imported
    )
