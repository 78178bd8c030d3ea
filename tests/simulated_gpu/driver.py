"""Stand in for the parts of `torch.cuda` that would talk to the driver."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch

from simulated_gpu import memory

CARD = SimpleNamespace(name="Simulated GPU", major=8, minor=6, total_memory=16 * 2**30)


class Stream:
    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, other):
        memory.hand_to_default_stream(other)

    def synchronize(self):
        memory.wait_for_gpu()

    def is_capturing(self):
        return False


class Event:
    """An event that has passed only once the host has waited for it. No time passes on the GPU."""

    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def query(self):
        return False

    def synchronize(self):
        memory.wait_for_gpu()

    def elapsed_time(self, other):
        return 0.0


_DEFAULT_STREAM = Stream()


@contextmanager
def _on_stream(stream):
    before = memory.current.stream
    memory.current.stream = None if stream is _DEFAULT_STREAM else stream
    try:
        yield
    finally:
        memory.current.stream = before


def _set_device(device):
    """Make a GPU the current one, and return the number of the previous one."""
    before, memory.current.gpu = memory.current.gpu, memory.as_device(device).index
    return before


def _returning(value):
    return lambda *args, **kwargs: value


def _with_pinning(factory, *args, pin_memory=False, **kwargs):
    tensor = factory(*args, **kwargs)
    return memory.pin(tensor) if pin_memory else tensor


def install():
    replacements = {
        "_initialized": True,
        "is_available": _returning(True),
        "device_count": _returning(2),
        "get_device_properties": _returning(CARD),
        "current_accelerator": _returning(torch.device("cuda")),
        "current_device": lambda: memory.current.gpu,
        "current_device_index": lambda: memory.current.gpu,
        "set_device": _set_device,
        "set_device_index": _set_device,
        "_exchange_device": _set_device,
        "_maybe_exchange_device": _set_device,
        "Stream": Stream,
        "Event": Event,
        "stream": _on_stream,
        "current_stream": _returning(_DEFAULT_STREAM),
        "is_current_stream_capturing": _returning(False),
        "synchronize": memory.wait_for_gpu,
        "empty_cache": _returning(None),
        "default_generators": (torch.Generator(), torch.Generator()),
    }
    for module in (torch.cuda, torch.cuda.random, torch.accelerator):
        for name in replacements.keys() & vars(module).keys():
            setattr(module, name, replacements[name])
    torch._C._cuda_clearCublasWorkspaces = _returning(None)

    torch.zeros = partial(_with_pinning, torch.zeros)
    torch.empty = partial(_with_pinning, torch.empty)
    torch.Tensor.pin_memory = memory.pin
    torch.Tensor.is_pinned = memory.is_pinned
    torch.Tensor.record_stream = _returning(None)
    _support_copying_and_loading()


def _support_copying_and_loading():
    """`copy.deepcopy` and `torch.load` work on storages, which no kernel handles."""
    clone = torch.UntypedStorage.clone

    def cloned(storage):
        if storage.is_cuda:
            return memory.storage_on(storage.device, storage.host.clone())
        return clone(storage)

    def restored(storage, location):
        is_for_gpu = location.startswith("cuda")
        return memory.storage_on(memory.as_device(location), storage) if is_for_gpu else None

    torch.UntypedStorage.clone = cloned
    # CUDA's own handler has the priority 20, and a lower number comes first.
    torch.serialization.register_package(19, _returning(None), restored)
