"""`finetune=`, and the default rate."""

import json
from pathlib import Path

import pytest
import torch
from hydra.utils import instantiate

import stoker
from stoker import UserError
from stoker.training import Head

from fixtures import checkpoint, config_of, same_weights, slow, stop, stopping_at, weights, write
from image_fixtures import TINY_RUN, write_dataset, write_image


@pytest.fixture(scope="module")
def pretrained(pets, tmp_path_factory):
    home = tmp_path_factory.mktemp("pretrained")
    places = (f"run_dir={home / 'run'}", f"data.cache_dir={home / 'cache'}")
    stoker.run("data=image_folder", f"data.root={pets}", *TINY_RUN, "trainer.max_epochs=2", *places)
    return home / "run"


def tuning(root, pretrained, *overrides):
    data = ("data=image_folder", f"data.root={root}", "data.image_size=16", "loader.batch_size=8")
    return (*data, f"checkpoint={pretrained}", "trainer.max_epochs=2", *overrides)


def changed(run, pretrained):
    before = weights(pretrained, "best")
    return {name for name, own in weights(run).items() if not torch.equal(own, before[name])}


HEAD = {"network.head.1.weight", "network.head.1.bias"}


@pytest.mark.slow
def test_a_frozen_backbone_keeps_its_weights_and_its_statistics(pets, pretrained, capsys):
    stoker.run(*tuning(pets, pretrained, "finetune=head", "run_dir=r"))
    assert changed("r", pretrained) == HEAD
    assert "trains  99 parameters" in capsys.readouterr().out


@pytest.mark.parametrize("optim", ["adamw", slow("one_cycle")])
def test_gradual_trains_the_head_first_and_then_all_at_falling_rates(pets, pretrained, optim):
    command = tuning(pets, pretrained, "finetune=gradual", "finetune.head_share=0.5")
    stop(*command, f"optim={optim}", "optim.lr=0.01", "run_dir=run", stopping_at(2))
    assert changed("run", pretrained) == HEAD
    stoker.run("resume=run", "+trainer.callbacks=[]")
    assert changed("run", pretrained) == weights("run").keys()
    groups = checkpoint("last")["optimizer_states"][0]["param_groups"]
    rates = [group.get("max_lr", group["initial_lr"]) for group in groups]
    assert (min(rates), max(rates)) == pytest.approx((0.001, 0.1)) and len(set(rates)) == 7


@pytest.mark.slow
def test_a_probe_computes_features_once_and_its_checkpoint_is_an_ordinary_one(pretrained, capsys):
    def probe(*overrides, source=pretrained):
        result = stoker.run(*tuning(root, source, "finetune=probe", *overrides))
        return result["metrics"], capsys.readouterr().out.count("computing the features")

    root = write_dataset(Path("../pets").resolve(), seed=1)
    metrics, computed = probe("optim.lr=0.05", "run_dir=r")
    assert computed == 2 and metrics["test_accuracy"] == 1 and changed("r", pretrained) == HEAD
    from_files = stoker.run("task=eval", "checkpoint=r")["metrics"]
    assert from_files["test_loss"] == pytest.approx(metrics["test_loss"], abs=1e-4)
    assert probe("seed=1", "data.folds=3", "data.fold=1")[1] == 0

    stop(
        *tuning(root, pretrained, "finetune=probe", "optim.lr=0.05", "run_dir=cut", stopping_at(2))
    )
    stoker.run("resume=cut")
    assert same_weights("r", "cut") and "computing" not in capsys.readouterr().out

    full = stoker.run(*tuning(root, "r", "optim.lr=0.00001", "run_dir=full"))
    assert full["metrics"]["test_accuracy"] > 0.8 and changed("full", pretrained) > HEAD
    capsys.readouterr()
    write_image(root / "test/cat/1.png")
    assert probe()[1] == 1
    assert probe(source="full")[1] == probe("tta=flip")[1] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "head"),
    [
        (("model=timm", "model.name=test_convnext"), "head.fc"),
        (("model=timm", "model.name=test_vit"), "head"),
        (("model=torchvision", "model.name=mobilenet_v3_small"), "classifier.3"),
        (("model=torchvision", "model.name=squeezenet1_1"), "classifier.1"),
    ],
)
def test_the_head_is_found_in_each_library(pets, overrides, head):
    command = ("data=image_folder", *overrides, "model.pretrained=false", "data.image_size=32")
    network = instantiate(config_of(*command).model, num_classes=3)
    Head().prepare(network)
    trained = {name for name, own in network.named_parameters() if own.requires_grad}
    assert trained == {f"{head}.weight", f"{head}.bias"}
    probe = (*command, f"data.root={pets}", "finetune=probe", "trainer.max_epochs=1", "run_dir=r")
    if "squeezenet" in overrides[1]:
        with pytest.raises(UserError, match="finetune=head"):
            stoker.run(*probe)
    else:
        loss = stoker.run(*probe)["metrics"]["test_loss"]
        again = stoker.run("task=eval", "checkpoint=r")["metrics"]["test_loss"]
        assert loss == pytest.approx(again, abs=0.01)


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ((), 1e-3),
        (("model.name=vit_base_patch16_224",), 5e-5),
        (("model.name=vit_base_patch16_224", "model.pretrained=false"), 1e-3),
        (("model=torchvision", "model.name=convnext_tiny"), 1e-4),
        (("model=huggingface", "model.name=facebook/dinov2-small"), 1e-5),
        (("model=huggingface", "model.name=mine"), 1e-5),
        (("model=huggingface", "model.name=mine", "finetune=head"), 1e-3),
    ],
)
def test_the_default_rate_suits_the_family(overrides, rate):
    write(Path("mine/config.json"), json.dumps({"model_type": "dinov2"}))
    assert config_of("data=image_folder", *overrides).optim.lr == rate
