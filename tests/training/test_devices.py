"""Whatever about GPUs and clusters can be tested without one."""

import os

import pytest
import torch
from torch import nn

import stoker
from stoker import UserError
from stoker.images import device as on_device
from stoker.runs import ranks
from stoker.samples import batch as batches
from stoker.training import devices, full_precision, trainer
from stoker.training.adapters import SyncBatchNorm

from fixtures import PLANTED

STEP = {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    ("env", "has_terminal", "tasks"),
    [
        (STEP, False, 2),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, False, 1),
        (STEP | {"SLURM_PTY_PORT": "40000"}, True, 1),
        (STEP | {"SLURM_PTY_PORT": "40000"}, False, 2),
        (STEP | {"SLURM_STEP_ID": "4294967290"}, False, 1),
    ],
    ids=["srun", "batch script", "srun --pty", "srun inside that", "salloc"],
)
def test_only_a_task_that_srun_started_is_a_rank(monkeypatch, env, has_terminal, tasks):
    monkeypatch.setattr(ranks, "_has_terminal", lambda: has_terminal)
    assert ranks.srun_tasks(env) == tasks


def test_one_process_of_several_tasks_trains_and_says_so(monkeypatch, capsys):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}.items():
        monkeypatch.setenv(name, value)
    assert stoker.run(*PLANTED, "trainer=debug")["devices"] == 1
    assert "start it by srun" in capsys.readouterr().err and "RANK" not in os.environ


@pytest.mark.parametrize(("typed", "given"), [("2,3", [2, 3]), ([3, 1], [3, 1]), ("2", 2), (1, 2)])
def test_ranks_get_the_gpus_that_were_named(monkeypatch, typed, given):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    options = {"accelerator": "cuda", "devices": typed, "strategy": "auto", "sync_batchnorm": True}
    found = trainer._ranks(options, 2)
    assert found["devices"] == given
    assert any(isinstance(plugin, SyncBatchNorm) for plugin in found["plugins"])
    with pytest.raises(UserError, match="launcher started 2"):
        trainer._ranks(options | {"devices": [3]}, 2)


def test_a_task_of_one_process_takes_the_named_gpu_if_torch_can_use_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    faults = {3: "no kernel image is available"}
    monkeypatch.setattr(devices, "cuda_fault", lambda device: faults.get(device.index))
    chosen = [devices.first_device("auto", typed).index for typed in (1, "2,3", [1], "auto")]
    assert chosen == [0, 2, 1, 0]
    with pytest.raises(UserError, match=r"cuda:3: no kernel image.*V100"):
        devices.first_device("auto", [3])
    with pytest.raises(UserError, match="names GPU 4, and there are 4"):
        devices.first_device("auto", [4])


no_gpu_needed = pytest.mark.filterwarnings(
    "ignore:.*device_type of 'cuda'", "ignore:CUDA is not available"
)


@no_gpu_needed
@pytest.mark.parametrize("choices", [("tf32", "ieee"), ("ieee", "ieee"), ("tf32", "tf32")])
def test_scoring_works_with_the_new_precision_flags_and_restores_them(choices):
    conv, rnn = torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    conv.fp32_precision, rnn.fp32_precision = choices
    try:
        with full_precision(torch.device("cuda")):
            assert conv.fp32_precision == rnn.fp32_precision == "ieee"
        assert (conv.fp32_precision, rnn.fp32_precision) == choices
    finally:
        torch.backends.cudnn.allow_tf32 = True


@no_gpu_needed
def test_tf32_is_off_for_scores_and_on_again_for_training():
    assert torch.backends.cudnn.allow_tf32
    with full_precision(torch.device("cuda")):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_apple_gpus_get_no_float64_and_with_an_older_torch_no_channels_last(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    moved = batches.to_device([torch.ones(1).double(), torch.ones(1).long()], torch.device("mps"))
    assert [tensor.dtype for tensor in moved] == [torch.float32, torch.int64]
    for version, suits in (("2.9.1", False), ("2.13.0", False), ("2.14.0", True)):
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        assert on_device.suits_channels_last("mps") == suits
        assert on_device.suits_channels_last("cuda")


def test_a_batch_norm_with_a_forward_of_its_own_is_never_replaced():
    class Gated(nn.BatchNorm1d):
        def forward(self, values):
            return super().forward(values).sigmoid()

    assert isinstance(SyncBatchNorm().apply(nn.Sequential(nn.BatchNorm1d(2)))[0], nn.SyncBatchNorm)
    with pytest.raises(UserError, match="would replace 1, a Gated"):
        SyncBatchNorm().apply(nn.Sequential(nn.Identity(), Gated(2)))
