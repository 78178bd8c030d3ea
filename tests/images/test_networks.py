import pytest
import timm
import torch
from hydra.utils import instantiate

import stoker
from stoker import UserError
from stoker.training.adapters import SyncBatchNorm

from fixtures import config_of, noise, slow
from image_fixtures import tiny_vit


@pytest.mark.parametrize(
    "overrides",
    [
        ("model=cifar_resnet", "model.name=resnet8"),
        ("model=cifar_resnet", "model.name=resnet9"),
        ("model=timm", "model.pretrained=false"),
        ("model=timm", "model.pretrained=false", "model.name=vit_tiny_patch16_224"),
        ("model=torchvision", "model.pretrained=false"),
        ("model=torchvision", "model.pretrained=false", "model.name=squeezenet1_1"),
        ("model=torchvision", "model.pretrained=false", "model.name=mobilenet_v3_small"),
    ],
)
@pytest.mark.slow
def test_networks_give_one_logit_a_class(overrides):
    network = instantiate(config_of(*overrides, "data.image_size=48").model, num_classes=7)
    images = torch.rand(2, 3, 48, 48).contiguous(memory_format=torch.channels_last)
    assert network(images).shape == (2, 7)


def test_mean_and_deviation_follow_the_pretrained_weights(load, pets):
    datamodule = load(pets, "model=timm", "model.name=vit_tiny_patch16_224")
    batch = next(iter(datamodule.test_dataloader()))
    prepared = datamodule.prepare_batch(batch, train=False)
    assert torch.allclose(prepared["image"], batch["image"] / 127.5 - 1, atol=1e-5)
    assert load(pets, "model=torchvision").inputs.mean == (0.485, 0.456, 0.406)


@pytest.mark.slow
def test_a_transformers_model_trains_from_a_folder(pets, tmp_path):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **sizes)
    ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    ViTImageProcessor(image_mean=[0.1, 0.2, 0.3]).save_pretrained(tmp_path / "vit")
    overrides = ["data=image_folder", f"data.root={pets}", "model=huggingface", "experiment=smoke"]
    overrides += [f"model.name={tmp_path / 'vit'}", "run_dir=run"]
    stoker.run(*overrides, "data.image_size=32")
    checkpoint = torch.load("run/checkpoints/best.ckpt", weights_only=True)
    assert checkpoint["run"]["preprocessing"]["mean"] == (0.1, 0.2, 0.3)
    assert checkpoint["state_dict"]["network.model.classifier.weight"].shape == (3, 8)


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_mistyped_network_gets_a_suggestion(load, pets, library):
    with pytest.raises(UserError, match=r"model\.name=resnet_50 .*Did you mean resnet50\?"):
        load(pets, f"model={library}", "model.name=resnet_50")


def test_a_model_for_another_kind_of_data_is_refused(load, pets):
    with pytest.raises(UserError, match="does not take images"):
        load(pets, "~inputs", "+inputs._target_=builtins.dict")


@pytest.mark.parametrize(
    "name", ["mobilenetv3_small_050", *map(slow, ["efficientnet_b0", "regnetx_002", "densenet121"])]
)
def test_sync_batchnorm_keeps_the_activations_and_the_names_of_the_weights(name):
    network, images = timm.create_model(name).eval(), torch.randn(2, 3, 64, 64)
    plugin, before, names = SyncBatchNorm(), network(images), [*network.state_dict()]
    network = plugin.apply(network)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules())
    assert torch.equal(network(images), before) and [*network.state_dict()] == names
    assert torch.equal(plugin.revert(network)(images), before)


@pytest.mark.slow
def test_a_network_that_ignores_the_size_that_it_is_given_asks_for_its_own(pets):
    model = ["model=timm", "model.pretrained=false", "model.name=efficientformer_l1"]
    with pytest.raises(UserError, match=r"needs data\.image_size=224"):
        stoker.run(*model, "data.image_size=96", f"data.root={pets}")


@pytest.mark.slow
def test_a_vit_that_was_trained_at_another_size_is_exported_for_that_size(pets):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model = ("model=huggingface", f"model.name={tiny_vit('vit')}", "data.image_size=32")
    stoker.run("data=image_folder", f"data.root={pets}", *model, "experiment=smoke", "run_dir=r")
    stoker.run("task=export", "task.format=safetensors", "checkpoint=r", "run_dir=out")
    inputs = AutoImageProcessor.from_pretrained("out/huggingface")(
        noise(32, 32), return_tensors="pt"
    )
    logits = AutoModelForImageClassification.from_pretrained("out/huggingface")(**inputs).logits
    expected = stoker.load("r").outputs([noise(32, 32)])
    assert logits.softmax(1).detach().numpy() == pytest.approx(expected, abs=1e-4)
