"""Two simulated CUDA GPUs, which compute on the CPU but enforce a real GPU's rules.

A simulated tensor is a real `cuda` tensor whose memory happens to be the host's. So torch,
Lightning and every `device.type == "cuda"` branch treat it as they would on a GPU, and autocast
uses its lists for CUDA. The simulation raises an error for:

- an operation on tensors of different devices, and `.numpy()` on a GPU tensor;
- a stream that reads a tensor before it has waited for the copy that fills the tensor;
- a pinned buffer that is changed before its copy is known to be over;
- any use of CUDA in a forked process.

It also counts each time that the host waits for the GPU, in `waits`. It says nothing of speed,
of a GPU's rounding, or of NCCL.

`pytest --simulate-gpu` calls `install`. To run a script under it, from the folder `tests`:

    python -m simulated_gpu ../train.py experiment=smoke
"""

import torch

from simulated_gpu import backward, driver, kernels
from simulated_gpu.memory import waits

__all__ = ["install", "waits", "why_unavailable"]


def why_unavailable():
    """Return the reason that this torch cannot simulate a GPU, or None if it can."""
    if not torch.version.cuda:
        return "simulating a GPU needs torch's CUDA build"
    return None


def install():
    """Give this process two GPUs. It cannot be undone."""
    kernels.install()
    driver.install()
    backward.install()
