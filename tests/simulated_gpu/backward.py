"""A backward pass in Python. torch's own engine would ask the CUDA driver for streams."""

import torch


def install():
    torch.autograd._engine_run_backward = _run_backward


def _run_backward(roots, root_gradients, *ignored, **ignored_options):
    # For each node that is due: the gradient of each of its outputs, as far as it is summed.
    due = {
        root.grad_fn: {root.output_nr: gradient}
        for root, gradient in zip(roots, root_gradients, strict=True)
    }
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        while due:
            node = max(due, key=_creation_order)
            incoming = due.pop(node)
            gradients = [incoming.get(place) for place in range(len(node._input_metadata))]
            outgoing = getattr(node, "apply", node)(*gradients)
            outgoing = outgoing if isinstance(outgoing, tuple) else (outgoing,)
            for (earlier, place), gradient in zip(node.next_functions, outgoing, strict=False):
                if earlier is not None and gradient is not None:
                    _add_gradient(due.setdefault(earlier, {}), earlier, place, gradient)


def _creation_order(node):
    """The newest node has all its gradients. The nodes that store a `.grad` come last."""
    return -1 if hasattr(node, "variable") else node._sequence_nr()


def _add_gradient(sums, node, place, gradient):
    expected = node._input_metadata[place]
    gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
    sums[place] = sums[place] + gradient if place in sums else gradient
