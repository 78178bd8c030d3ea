"""The simulated GPU catches each mistake that it claims to catch."""

import pytest
import torch

import simulated_gpu

pytestmark = pytest.mark.usefixtures("only_simulated")


def test_tensors_of_different_devices_do_not_mix():
    on_gpu = torch.ones(2, device="cuda")
    assert (on_gpu + torch.tensor(1.0)).tolist() == [2, 2]
    for other in (torch.ones(2), torch.ones(2, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            on_gpu + other
    with pytest.raises(TypeError, match="numpy"):
        on_gpu.numpy()


def test_a_stream_must_wait_for_a_copy():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        moved = torch.ones(2).pin_memory().to("cuda", non_blocking=True)
    with pytest.raises(RuntimeError, match="has not waited"):
        moved + 1
    torch.cuda.current_stream().wait_stream(stream)
    assert (moved + 1).tolist() == [2, 2]


def test_a_pinned_buffer_must_not_change_during_its_copy():
    buffer = torch.ones(2).pin_memory()
    buffer.to("cuda", non_blocking=True)
    buffer.zero_()
    with pytest.raises(RuntimeError, match="used again"):
        torch.cuda.synchronize()


def test_waits_are_counted():
    total, before = torch.ones(2, device="cuda").sum(), simulated_gpu.waits.total()
    assert total.item() == 2 and simulated_gpu.waits.total() == before + 1


def test_gradients_are_those_of_the_cpu():
    def gradient(device):
        weight = torch.arange(6.0).view(2, 3).to(device).requires_grad_()
        (weight.softmax(dim=1) * weight).sum().backward()
        return weight.grad.cpu()

    assert torch.allclose(gradient("cuda"), gradient("cpu"))
