"""MixUp, CutMix, erasing, progressive resizing, averaged weights and the mirrored view."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.images.device import Mixing

from fixtures import assert_resumes_exactly, checkpoint, doctor, failed, same_batches, slow
from image_fixtures import TINY_RUN, write_tree

LABELS = torch.tensor([0, 1, 2, 0])
# Each image is white in the colour of its class.
IMAGES = torch.eye(3)[LABELS][..., None, None].expand(4, 3, 9, 14)


@given(st.integers(0, 2**62), st.sampled_from([(1, 0), (0, 1), (0.2, 1)]))
def test_a_label_has_the_shares_that_its_image_has(seed, strengths):
    images = IMAGES.contiguous(memory_format=torch.channels_last)
    mixed = Mixing(*strengths, 0)(images, LABELS, 3, seed)
    torch.testing.assert_close(mixed["label"], mixed["image"].mean(dim=(2, 3)))
    assert mixed["image"].is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(images, IMAGES) and torch.equal(mixed["own_label"], LABELS)
    tags = Mixing(*strengths, 0)(images, torch.eye(3, dtype=torch.uint8)[LABELS], 0, seed)
    assert torch.equal(tags["label"], mixed["label"])


@pytest.mark.parametrize(
    "loss", ["correction=class_weighted", slow("+module.loss._target_=torch.nn.MultiMarginLoss")]
)
def test_next_to_no_mixing_leaves_any_loss_as_it_is(tmp_path, loss):
    root = write_tree(tmp_path / "d", *(f"{n % 4 > 0}/{n}.png" for n in range(24)))
    command = ("data=image_folder", f"data.root={root}", *TINY_RUN, "trainer.max_epochs=1", loss)
    plain, mixed = (
        stoker.run(*command, "optim.lr=1e-9", "augment=cifar", f"augment.mixup={alpha}")["metrics"]
        for alpha in (0, 0.0001)
    )
    assert mixed["train_loss"] == pytest.approx(plain["train_loss"], rel=1e-2)


def test_classes_that_mirror_each_other_stop_a_run_that_flips(tmp_path):
    root = write_tree(tmp_path / "d", *(f"turn_{side}/1.png" for side in ("left", "right")))
    command = ("data=image_folder", f"data.root={root}", *TINY_RUN, "trainer.max_epochs=1")
    with pytest.raises(stoker.UserError, match="would turn 'turn_left' into 'turn_right'"):
        stoker.run(*command)
    assert stoker.run(*command, "augment.train.flip=0")["status"] == "finished"


def test_erasing_takes_one_box_from_about_its_share_of_the_images():
    erased = Mixing(0, 0, 0.25)(torch.ones(400, 3, 20, 30), None, 0, 1)["image"][:, 0] == 0
    areas = erased.sum(dim=(1, 2))
    assert torch.equal(areas, erased.any(1).sum(1) * erased.any(2).sum(1))
    assert 70 < (areas > 0).sum() < 130 and areas.max() < 0.4 * 600


def test_the_mixed_batches_do_not_depend_on_the_loader(load, pets):
    def epoch(*overrides, prepared=False):
        data = load(pets, "augment=strong", *overrides)
        return [data.prepare_batch(b, True) for _, b in data.training_batches(1, prepared)]

    plain = epoch("loader=single")
    assert plain[0]["label"].shape == (8, 3)
    assert same_batches(plain, epoch("loader.engine=threads", prepared=True))
    assert same_batches(plain, epoch("loader.engine=processes", "data.cache=none"))


@pytest.mark.slow
@pytest.mark.parametrize("own", ["finetune=gradual", "finetune=probe", "model=airbench"])
def test_a_run_with_every_recipe_resumes_exactly(pets, own):
    callbacks = "callbacks=[ema,progressive_resizing]" if "model=" in own else "callbacks=ema"
    recipes = ("augment=strong", callbacks, "tta=flip", own, "model.width=4")
    recipes += ("data.image_size=32",) * ("model=" in own)
    base = [word for word in TINY_RUN if not (word.startswith("model=") and "model=" in own)]
    assert_resumes_exactly(["data=image_folder", f"data.root={pets}", *base, *recipes], [1, 3, 6])


@pytest.mark.slow
def test_the_average_is_what_is_saved_and_the_mirror_is_used_until_it_is_turned_off(pets):
    command = ("data=image_folder", f"data.root={pets}", *TINY_RUN, "trainer.max_epochs=1")
    result = stoker.run(*command, "callbacks=ema", "tta=flip", "augment=none", "run_dir=run")
    saved, key = checkpoint("best"), "network.head.1.weight"
    assert not torch.equal(saved["state_dict"][key], saved["current_model_state"][key])
    scored = stoker.run("task=eval", "checkpoint=run")["metrics"]["test_loss"]
    assert scored == pytest.approx(result["metrics"]["test_loss"])

    image = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    views = [image, image[:, ::-1]]
    both, one = stoker.load("run").outputs(views), stoker.load("run", "tta=null").outputs(views)
    mean = torch.tensor(np.log(one).mean(axis=0)).softmax(0)
    np.testing.assert_allclose(both, [mean, mean], atol=1e-5)
    assert np.abs(one[0] - one[1]).max() > 1e-5


def test_only_the_first_training_steps_see_smaller_images(pets):
    sizes = {True: [], False: []}

    def note(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.in_channels == 3:
            sizes[module.training].append(inputs[0].shape[2:])

    command = ("data=image_folder", f"data.root={pets}", *TINY_RUN, "trainer.max_steps=5")
    resizing = ("callbacks=progressive_resizing", "callbacks.progressive_resizing.scale=0.5")
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        stoker.run(*command, *resizing)
    assert sizes[True] == [(8, 8)] * 3 + [(16, 16)] * 2 and set(sizes[False]) == {(16, 16)}
    with pytest.raises(stoker.UserError, match="trains on cached features"):
        stoker.run(*command, *resizing, "finetune=probe")


@pytest.mark.slow
def test_the_quick_recipe_learns(pets):
    command = ("experiment=cifar_quick", f"data.root={pets}", "loader.batch_size=8")
    assert stoker.run(*command, "trainer.max_epochs=4")["metrics"]["test_accuracy"] == 1


@pytest.mark.slow
def test_the_doctor_does_not_take_mixed_labels_for_a_model_that_cannot_learn(pets):
    command = ("data=image_folder", f"data.root={pets}", *TINY_RUN, "loader=notebook")
    assert not failed(doctor(*command, "augment=cifar", "augment.mixup=100"))
