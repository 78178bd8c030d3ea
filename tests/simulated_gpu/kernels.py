"""Replace each CUDA kernel with one that checks a GPU's rules and then runs the CPU's kernel."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torchvision  # noqa: F401
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated_gpu import memory

# The host needs the result of these, or at least its shape.
_MAKE_HOST_WAIT = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
}
_TOUCH_NO_DATA = {"set_", "is_set_to", "_reshape_alias"}
# A registration lasts only as long as its library object.
_libraries = []


def install():
    torch._C._ensureCUDADeviceGuardSet()
    torch.backends.cudnn.enabled = False
    aten, vision = (torch.library.Library(name, "IMPL") for name in ("aten", "torchvision"))
    _libraries.extend([aten, vision])

    copies = {"copy_": memory.copy_into, "_to_copy": memory.copy_to}
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    # torch warns of each kernel that is replaced.
    with warnings.catch_warnings(action="ignore"):
        for name in {*names, *copies, "convolution", "convolution_backward"}:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if name in copies:
                aten.impl(operator, copies[name], "CUDA")
            elif not operator.is_view and packet not in _TOUCH_NO_DATA:
                aten.impl(operator, partial(_run_on_cpu, operator), "CUDA")
        vision.impl("nms", partial(_run_on_cpu, torch.ops.torchvision.nms.default), "CUDA")
        for key in ("CUDA", "AutogradCUDA"):
            aten.impl("scaled_dot_product_attention", _attention, key)


def _run_on_cpu(operator, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    device = _check_rules(operator, tensors, args, kwargs)

    views = {id(tensor): memory.host_view(tensor) for tensor in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: views[id(tensor)], (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    operator, args = _as_the_cpu_takes_it(operator, args)
    with _generator_of(device) if draws else nullcontext():
        result = operator(*args, **kwargs)

    # `out=` and `resize_` may have given a view new memory.
    for tensor in tensors:
        if tensor.is_cuda and views[id(tensor)].shape != tensor.shape:
            tensor.data = memory.gpu_view(device, views[id(tensor)])
    arguments = {id(views[id(tensor)]): tensor for tensor in tensors}

    def on_gpu(output):
        # An in-place operator returns its own argument.
        return arguments[id(output)] if id(output) in arguments else memory.gpu_view(device, output)

    return tree_map_only(torch.Tensor, on_gpu, result)


def _check_rules(operator, tensors, args, kwargs):
    """Raise the errors that a GPU would, count any wait, and return the operator's device."""
    memory.refuse_if_forked()
    name = operator._opname
    is_indexing = name in ("index", "_index_put_impl_")
    indices = [index for index in args[1] if index is not None] if is_indexing else []

    def may_be_on_cpu(tensor):
        is_written = name.endswith("_") and tensor is tensors[0]
        return not is_written and (tensor.ndim == 0 or any(tensor is index for index in indices))

    devices = {tensor.device for tensor in tensors if tensor.is_cuda or not may_be_on_cpu(tensor)}
    if len(devices) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device: {devices} in {operator}"
        )
    if kwargs.get("generator"):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in _MAKE_HOST_WAIT or any(i.is_cpu or i.dtype == torch.bool for i in indices):
        memory.wait_for_gpu()
    return devices.pop() if devices else memory.as_device(kwargs.get("device"))


def _as_the_cpu_takes_it(operator, args):
    """Rewrite the few calls that only CUDA's kernels accept."""
    name = operator._opname
    # CUDA's softmax can read float16 and write float32.
    if name in ("_softmax", "_log_softmax") and args[2]:
        return operator, (args[0].float(), args[1], False)
    if name.endswith("softmax_backward_data"):
        return operator, (*args[:3], args[0].dtype)
    # These may be given a Python number where their signature has a tensor.
    if name in ("remainder", "fmod", "pow", "rsub") or name.startswith("bitwise"):
        return operator.overloadpacket, args
    return operator, args


@contextmanager
def _generator_of(device):
    """Draw from a GPU's own generator, so that the CPU's generator stays where it is."""
    generator, cpu_state = torch.cuda.default_generators[device.index], torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)


def _attention(query, key, value, mask=None, *args, **kwargs):
    """Take the plain implementation, as choosing a fused one would ask the driver."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    plain = torch.ops.aten._scaled_dot_product_attention_math
    return plain(query, key, value, mask, *args, **kwargs)[0]
