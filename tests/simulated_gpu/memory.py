"""The simulated GPU's tensors, and the copies to and from them."""

import os
import sys
import threading
from collections import Counter
from dataclasses import dataclass

import torch

# How often the host has waited for the GPU, by the file and line that made it wait.
waits = Counter()
_owner = os.getpid()


class _Current(threading.local):
    """As in CUDA, each thread has its own current device and stream."""

    gpu = 0
    # None is the default stream.
    stream = None


current = _Current()


@dataclass(eq=False)
class _QueuedCopy:
    """An asynchronous copy. It runs as late as CUDA allows, so that a missing wait shows."""

    target: torch.Tensor
    values: torch.Tensor
    stream: object

    def run(self):
        _queued.remove(self)
        self.target.data.copy_(self.values)


_queued = []
# Each pinned buffer that a copy may still be reading, with the values that it had.
_buffers_in_flight = []


def refuse_if_forked():
    if os.getpid() != _owner:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")


def as_device(device=None):
    """Return the GPU that a number, a name or None stands for."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.device("cuda", current.gpu if index is None or index < 0 else index)


def storage_on(device, host_storage):
    """Label some host memory as a GPU's."""
    address, size = host_storage.data_ptr(), host_storage.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    storage.host = host_storage
    return storage


def gpu_view(device, tensor):
    """Return a GPU tensor that shares the memory of a CPU tensor."""
    layout = {
        "dtype": tensor.dtype,
        "size": tensor.shape,
        "stride": tensor.stride(),
        "storage_offset": tensor.storage_offset(),
    }
    storage = storage_on(device, tensor.untyped_storage())
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def host_view(tensor):
    """Return a CPU tensor that shares the memory of any tensor, after any copy into it."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage().host
    for copy in [copy for copy in _queued if copy.target.untyped_storage() is storage]:
        if copy.stream is not current.stream:
            raise RuntimeError("A tensor is used by a stream that has not waited for its copy.")
        copy.run()
    view = torch.empty(0, dtype=tensor.dtype)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def hand_to_default_stream(stream):
    """Note that the default stream has waited for all that `stream` was given so far."""
    for copy in _queued:
        if copy.stream is stream:
            copy.stream = None


def wait_for_gpu(*ignored):
    """Finish every queued copy, and count the wait against the caller outside torch."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals["__name__"].startswith(("torch.", "simulated_gpu")):
        frame = frame.f_back
    waits[f"{frame.f_code.co_filename}:{frame.f_lineno}"] += 1
    while _queued:
        _queued[0].run()
    while _buffers_in_flight:
        buffer, sent = _buffers_in_flight.pop()
        if not torch.equal(buffer.nan_to_num(), sent.nan_to_num()):
            raise RuntimeError("A pinned buffer was used again before its copy was over.")


def is_pinned(tensor, *ignored):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "is_page_locked")


def pin(tensor, *ignored):
    refuse_if_forked()
    if tensor.is_cuda:
        raise RuntimeError("Only CPU tensors can be pinned.")
    if is_pinned(tensor):
        return tensor
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    pinned.untyped_storage().is_page_locked = True
    return pinned.copy_(tensor)


def copy_into(target, source, non_blocking=False):
    """Stand in for `Tensor.copy_`. Only a copy from or to pinned memory is asynchronous."""
    destination, values = host_view(target), host_view(source)
    if non_blocking and (is_pinned(source) or is_pinned(target)):
        sent = values.data.clone()
        if source.is_cpu:
            _buffers_in_flight.append((values, sent))
        _queued.append(_QueuedCopy(destination, sent, current.stream))
        return target
    if target.is_cuda != source.is_cuda and not non_blocking:
        wait_for_gpu()
    destination.copy_(values)
    return target


def copy_to(tensor, device=None, non_blocking=False, **options):
    """Stand in for the copy that `Tensor.to` makes."""
    target = torch.empty_like(tensor, device=device, **options | {"pin_memory": None})
    if non_blocking and target.is_cpu:
        target = pin(target)
    return copy_into(target, tensor, non_blocking)
