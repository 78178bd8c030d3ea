"""`finetune=lora`: what a checkpoint stores, and that every task works from such a checkpoint."""

import shutil
import signal
from pathlib import Path

import pytest

import stoker
from stoker import UserError

from fixtures import TRAIN_PY, python, same_weights, stopping_at, weights, write
from image_fixtures import tiny_vit
from recipe_fixtures import assert_trains_and_resumes_exactly
from text_fixtures import as_csv, reviews, tiny_bert, tiny_chat, tiny_gpt
from vision_fixtures import tiny_task_model

pytest.importorskip("peft")
pytestmark = pytest.mark.slow

LORA = ("finetune=lora", "finetune.rank=2", "optim.lr=0.02", "trainer.precision=32")
BRIEF = ("trainer.max_epochs=1", "trainer.limit_train_batches=4")


def others_than_adapters(run):
    names = [name for name in weights(run) if name.startswith("network.")]
    assert any(weights(run)[name].any() for name in names if "lora_B" in name)
    return {name.removeprefix("network.") for name in names if "lora_" not in name}


def assert_scores_as_in_training(result, metric, *overrides):
    """Training scores with separate adapters, and `task=eval` with merged adapters."""
    scores = stoker.run("task=eval", f"checkpoint={result['run_dir']}", *overrides)["metrics"]
    name = next(name for name in scores if name.endswith(metric))
    assert scores[name] == pytest.approx(result["metrics"][name], rel=1e-4)


def test_a_chat_model_stores_only_its_adapters_and_needs_its_own_base(capsys):
    command = ("experiment=chat", f"model.name={tiny_chat('base')}", "loader.batch_size=16", *LORA)
    result = assert_trains_and_resumes_exactly(command, capsys)
    assert not others_than_adapters("run")
    replies = stoker.load("run", "data.max_new_tokens=5")("What is 2 + 2?")
    stoker.run("task=export", "checkpoint=run", "run_dir=out")

    # The exported model has the adapters merged in, so it is another base.
    shutil.move("base", "moved")
    shutil.copytree("out/huggingface", "base")
    with pytest.raises(UserError, match="does not have the weights that they were trained on"):
        stoker.load("run")
    assert_scores_as_in_training(result, "perplexity", "model.name=moved")
    assert (
        stoker.load("run", "model.name=moved", "data.max_new_tokens=5")("What is 2 + 2?") == replies
    )


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="Windows has no SIGKILL")
def test_a_killed_chat_run_resumes_exactly():
    command = ("experiment=chat", f"model.name={tiny_chat('base')}", *LORA, *BRIEF)
    command += ("finetune.dropout=0.1", "save_minutes=0")
    stoker.run(*command, "run_dir=whole")
    killed = python(TRAIN_PY, *command, stopping_at(3, number=int(signal.SIGKILL)), "run_dir=cut")
    assert killed.returncode and not same_weights("whole", "cut")
    stoker.run("resume=cut", "trainer.callbacks=[]")
    assert same_weights("whole", "cut")


def test_a_classifier_stores_its_new_layers_and_exports_merged_weights():
    from transformers import BertModel

    # This model has no pooler, so the pooler is random in every run.
    BertModel.from_pretrained(tiny_bert("bert"), add_pooling_layer=False).save_pretrained("bert")
    table = write(Path("reviews.csv"), as_csv(reviews(60)))
    command = ("data=text", f"data.root={table}", "model.name=bert", "callbacks=ema")
    result = stoker.run(*command, *LORA, *BRIEF, "run_dir=run")
    layers = {name.rpartition(".")[0] for name in others_than_adapters("run")}
    assert layers == {"model.classifier", "model.bert.pooler.dense.base_layer"}
    assert_scores_as_in_training(result, "loss")
    stoker.run("task=export", "checkpoint=run", "task.format=safetensors", "run_dir=out")
    assert b"lora" not in Path("out/huggingface/model.safetensors").read_bytes()


def test_weights_that_cannot_be_loaded_again_are_stored():
    command = ("experiment=language", f"model.name={tiny_gpt('gpt')}", "data.max_length=16", *BRIEF)
    first = stoker.run(*command, *LORA, "finetune.layers=[c_attn]", "run_dir=first")
    second = stoker.run(*command, *LORA, "checkpoint=first", "optim.lr=1e-9", "run_dir=second")
    before, after = (run["metrics"]["test_perplexity"] for run in (first, second))
    assert after == pytest.approx(before, rel=1e-5)
    with pytest.raises(UserError, match=r"names query, but the backbone has only c_attn, c_proj"):
        stoker.run(*command, *LORA, "finetune.layers=[query]")
    shutil.rmtree("gpt")
    assert_scores_as_in_training(second, "perplexity")


@pytest.mark.parametrize("is_pretrained", [True, False])
def test_an_image_classifier_is_adapted(pets, is_pretrained):
    model = ("model=timm", "model.name=test_resnet", "model.pretrained=false")
    if is_pretrained:
        model = ("model=huggingface", f"model.name={tiny_vit('vit')}")
    command = ("data=image_folder", f"data.root={pets}", "data.image_size=16", *model)
    result = stoker.run(*command, *LORA, *BRIEF, "loader.batch_size=8", "run_dir=run")
    assert (len(others_than_adapters("run")) == 2) == is_pretrained
    assert_scores_as_in_training(result, "loss")


@pytest.mark.parametrize("is_pretrained", [True, False])
def test_a_detector_keeps_its_new_heads(is_pretrained):
    model = (f"model.name={tiny_task_model('rt_detr')}", f"model.pretrained={is_pretrained}")
    command = ("experiment=detection", *model, "data.image_size=64", "loader.batch_size=4")
    stoker.run(*command, *LORA, *BRIEF, "run_dir=run")
    stored = others_than_adapters("run")
    assert any("enc_score_head" in name for name in stored)
    assert any("q_proj" in name for name in stored) != is_pretrained
    first, second = (stoker.load("run").network.state_dict() for _ in range(2))
    assert all(first[name].equal(second[name]) for name in first)


def test_a_tagger_is_adapted_and_exported():
    command = ("experiment=tagging", f"model.name={tiny_bert('bert')}", *LORA, *BRIEF)
    assert_scores_as_in_training(stoker.run(*command, "run_dir=run"), "accuracy")
    assert others_than_adapters("run") == {"model.classifier.weight", "model.classifier.bias"}
    assert stoker.run("task=export", "checkpoint=run")["export"]["samples"] == 16
