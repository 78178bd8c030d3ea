"""These tests need a CUDA GPU. Without one, run them with `--simulate-gpu`."""

import pytest
import torch

import simulated_gpu


@pytest.fixture
def is_simulated(request):
    return request.config.getoption("--simulate-gpu")


@pytest.fixture(autouse=True)
def needs_gpu(is_simulated):
    if is_simulated and (reason := simulated_gpu.why_unavailable()):
        pytest.skip(reason)
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, or --simulate-gpu")


@pytest.fixture
def only_simulated(is_simulated):
    if not is_simulated:
        pytest.skip("needs --simulate-gpu")
