from pathlib import Path

import pytest
import torch

import stoker
from stoker import UserError

from fixtures import doctor, failed, stopping_at
from image_fixtures import TINY_RUN, smooth, write_dataset, write_image

pytest.importorskip("nvidia.dali")


@pytest.mark.parametrize("augment", ["imagenet", "cifar", "none"])
@pytest.mark.slow
def test_it_gives_the_plans_rows_as_normalised_floats(load, pets, augment):
    given = (f"augment={augment}", "sampler=weighted", "loader.batch_size=2")
    ours, dali = load(pets, *given), load(pets, *given, "loader=dali")
    pairs = [*zip(ours.train_dataloader(), dali.train_dataloader(), strict=True)]
    for expected, batch in pairs:
        assert all(torch.equal(expected[key], batch[key]) for key in ("index", "label"))
        images = dali.prepare_batch(batch, train=True)["image"].cpu()
        assert images.shape == expected["image"].shape and images.abs().max() < 3
        assert images.mean(dim=(2, 3)).argmax(dim=1).tolist() == batch["label"].tolist()


def test_validation_pixels_are_close_to_the_built_in_ones_and_upright(load, tmp_path):
    from PIL import Image

    turned = Image.Exif()
    turned[0x0112] = 6
    write_image(tmp_path / "d/a/1.jpg", smooth(90, 120), exif=turned)
    write_image(tmp_path / "d/b/1.png", smooth(90, 120, seed=1))
    given = (f"data.test={tmp_path / 'd'}", "data.image_size=64", "data.val_share=0")
    ours, dali = load(tmp_path / "d", *given), load(tmp_path / "d", *given, "loader=dali")
    [expected], [batch] = ours.test_dataloader(), dali.test_dataloader()
    difference = ours.prepare_batch(expected, train=False)["image"] - batch["image"].cpu()
    assert difference.abs().mean(dim=(1, 2, 3)).max() < 0.15


@pytest.mark.slow
def test_a_run_resumes_on_the_same_rows(pets):
    command = (
        f"data.root={pets}",
        *TINY_RUN,
        "loader=dali",
        "sampler=weighted",
        "trainer.max_epochs=2",
    )
    with pytest.raises(KeyboardInterrupt):
        stoker.run(*command, "run_dir=cut", stopping_at(2))
    assert (
        stoker.run("resume=cut")["per_class"]["drawn"] == stoker.run(*command)["per_class"]["drawn"]
    )


def test_what_it_cannot_do_is_refused(load, monkeypatch):
    root = write_dataset(Path("pets"))
    with pytest.raises(UserError, match="cannot do the augmentation Albumentations"):
        load(root, "loader=dali", "augment=albumentations")
    with pytest.raises(UserError, match="is for training on images"):
        stoker.datamodule("data=projectiles", "loader=dali")
    cut = root / "test/cat/0.jpg"
    cut.write_bytes(cut.read_bytes()[:-200])
    with pytest.raises(UserError, match=r"0\.jpg: the file ends early"):
        list(load(root, "loader=dali").test_dataloader())
    monkeypatch.setattr("stoker.loading.dali.sys", type("System", (), {"platform": "win32"}))
    with pytest.raises(UserError, match=r"only on Linux.*loader=auto"):
        load(root, "loader=dali")


@pytest.mark.slow
def test_the_doctor_asks_nothing_of_it_that_only_worker_processes_need(pets):
    result = doctor(f"data.root={pets}", *TINY_RUN, "loader=dali")
    assert not failed(result) and "learning" in result["checks"]
    assert not {"cpu data", "worker"} & result["checks"].keys()  # On a GPU, its batches are there.


def test_it_follows_a_pretrained_models_crop_and_order_of_colours(load, tmp_path):
    for name, seed in (("a", 0), ("b", 1)):
        write_image(tmp_path / f"d/{name}/1.png", smooth(60, 120, seed))
    given = ["+inputs.bgr=true", "+inputs.squash=true", "+inputs.crop_share=0.8"]
    given += [f"data.test={tmp_path / 'd'}", "data.image_size=64", "data.val_share=0"]
    ours, dali = load(tmp_path / "d", *given), load(tmp_path / "d", *given, "loader=dali")
    [expected], [batch] = ours.test_dataloader(), dali.test_dataloader()
    difference = ours.prepare_batch(expected, train=False)["image"] - batch["image"].cpu()
    assert difference.abs().mean() < 0.05
