"""Training on a GPU gives the CPU's batches, scores and predictions."""

import pytest
import torch

import stoker
from stoker.samples.batch import to_device

from fixtures import doctor, failed, predict, same_weights, stop, stopping_at
from image_fixtures import TINY_RUN

DEVICE = "cuda"
ON_DEVICE = f"trainer.accelerator={DEVICE}"
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


def train(pets, *overrides):
    return stoker.run(f"data.root={pets}", *TINY_RUN, "trainer.max_epochs=2", ON_DEVICE, *overrides)


@pytest.mark.parametrize("engine", ["threads", "processes"])
@pytest.mark.parametrize("augment", ["imagenet", "on_device"])
def test_pinned_batches_are_prepared_on_the_gpu_as_on_the_cpu(load, pets, engine, augment):
    data = load(pets, f"loader.engine={engine}", f"augment={augment}", ON_DEVICE)
    for batch in data.train_dataloader():
        assert batch["image"].is_pinned()
        on_gpu = data.prepare_batch(to_device(batch, torch.device(DEVICE)), train=True)
        on_cpu = data.prepare_batch(batch, train=True)  # A CPU jitters bytes.
        assert torch.allclose(on_gpu["image"].cpu(), on_cpu["image"], atol=0.02)


def test_batches_that_are_copied_while_the_gpu_is_busy_arrive_whole(load, pets, is_simulated):
    data, device = load(pets, "loader.num_workers=2", ON_DEVICE), torch.device(DEVICE)
    work, sums, expected = torch.rand(8 if is_simulated else 2048, 2048, device=device), [], []
    for batch in (batch for _ in range(10) for batch in data.train_dataloader()):
        expected.append(int(batch["image"].sum()))
        moved = to_device(batch, device)
        work @ work.T  # Python runs ahead, and its buffers are used again meanwhile.
        sums.append(moved["image"].sum())
    assert torch.stack(sums).tolist() == expected


@pytest.mark.parametrize("augment", ["cifar", "none"])
def test_data_that_the_gpu_holds_gives_the_hosts_batches(load, pets, augment):
    held, usual = (
        load(pets, f"augment={augment}", f"data.cache={mode}", ON_DEVICE)
        for mode in ("device", "disk")
    )
    for ours, theirs in zip(held.train_dataloader(), usual.train_dataloader(), strict=True):
        assert {tensor.device.type for tensor in ours.values()} == {DEVICE}
        assert all(torch.equal(ours[name].cpu(), theirs[name]) for name in theirs)


def test_a_run_on_the_gpu_uses_mixed_precision(pets, capsys):
    result = train(pets, "trainer.max_epochs=8")
    assert (result["loader"]["pin_memory"], result["metrics"]["test_accuracy"]) == (True, 1)
    assert "16-mixed" in capsys.readouterr().out


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_other_precisions_train_and_clip_gradients(pets, precision):
    given = (f"trainer.precision={precision}", "optim=adamw", "trainer.gradient_clip_val=1")
    assert 0 < train(pets, *given)["metrics"]["test_loss"] < 2


def test_scores_and_predictions_are_those_of_the_cpu(pets):
    result = train(pets, "model.width=32", "run_dir=r")
    again = stoker.run("task=eval", "checkpoint=r", "trainer=cpu")["metrics"]
    assert result["metrics"]["test_loss"] == pytest.approx(again["test_loss"], rel=1e-4)
    tables = (predict("r", pets / "test", device) for device in (ON_DEVICE, "trainer=cpu"))
    on_gpu, on_cpu = ([float(row["score"]) for row in rows] for rows in tables)
    assert on_gpu == pytest.approx(on_cpu, abs=2e-5)  # TF32 would be ten times as far off.


def test_with_deterministic_kernels_a_run_resumes_exactly(pets):
    command = (f"data.root={pets}", *TINY_RUN, "model.dropout=0.3", "trainer.max_epochs=2")
    command += (ON_DEVICE, "+trainer.deterministic=warn")
    try:
        stoker.run(*command, "run_dir=whole")
        stop(*command, "run_dir=cut", stopping_at(7))
        stoker.run("resume=cut")
    finally:
        torch.use_deterministic_algorithms(False)  # Lightning sets it for the whole process.
    assert same_weights("whole", "cut")


@pytest.mark.parametrize("loader", ["notebook", "dali"])
def test_the_doctor_finds_no_fault(pets, loader, is_simulated):
    if loader == "dali":
        if is_simulated:
            pytest.skip("DALI's decoder needs a real GPU")
        pytest.importorskip("nvidia.dali")
    assert not failed(doctor(f"data.root={pets}", *TINY_RUN, f"loader={loader}", ON_DEVICE))


def test_bench_times_the_transfer(pets):
    assert train(pets, "task=bench", "task.seconds=0.5")["bench"]["stage_s"]["transfer"] > 0


@needs_two
def test_predict_takes_the_named_gpu(pets):
    train(pets, "run_dir=r")
    predictor = stoker.load("r", "trainer.devices=[1]")
    assert predictor.device.index == 1 and predictor(pets / "test/cat/1.png").labels


@needs_two
def test_two_gpus_share_batch_norm_and_resume(pets, is_simulated):
    if is_simulated:
        pytest.skip("NCCL needs real GPUs")
    command = (f"data.root={pets}", *TINY_RUN, ON_DEVICE, "trainer.max_epochs=2", "run_dir=r")
    stop(*command, "trainer.devices=2", "trainer.sync_batchnorm=true", stopping_at(2, rank=1))
    result = stoker.run("resume=r")
    assert (result["devices"], sum(result["per_class"]["drawn"].values())) == (2, 2 * 33)


@pytest.mark.parametrize("finetune", ["gradual", "probe"])
def test_the_recipes_train_on_the_gpu_and_score_as_on_the_cpu(pets, finetune):
    recipes = ("augment=strong", "callbacks=ema", "tta=flip", "metrics=[auc,f1]")
    trained = train(pets, *recipes, f"finetune={finetune}", "run_dir=r")["metrics"]
    on_cpu = stoker.run("task=eval", "checkpoint=r", "trainer.accelerator=cpu")["metrics"]
    assert trained["test_loss"] == pytest.approx(on_cpu["test_loss"], abs=1e-3)
