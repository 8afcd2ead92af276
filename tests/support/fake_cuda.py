"""Fake CUDA tensors, which have a device but no values, and need no GPU.

An operator on them raises if its tensors are on different devices, or if it would make a host sync.
"""

import contextlib
import graphlib
from collections import defaultdict
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.autograd.function import BackwardCFunction

DEVICE = torch.device("cuda", 0)


def _trace_gru_cell(input_gates, hidden_gates, hidden, *biases):
    return torch.empty_like(hidden), hidden.new_empty(len(hidden), 5 * hidden.shape[1])


def _trace_gru_cell_backward(grad_hidden, workspace, has_bias):
    grad_gates = grad_hidden.repeat(1, 3)
    return grad_gates, grad_gates.clone(), grad_hidden.clone(), grad_gates.sum(0), grad_gates.sum(0)


# The meta kernels that a supported torch version lacks. The optimizers work in place, and return nothing.
_META_KERNELS = {"_thnn_fused_gru_cell": _trace_gru_cell, "_thnn_fused_gru_cell_backward": _trace_gru_cell_backward} | {
    f"_fused_{name}_.tensor_lr": lambda *args, **kwargs: None for name in ("adamw", "adagrad", "sgd")
}


@contextlib.contextmanager
def use_fake_cuda():
    """Autocast, `GradScaler` and `backward` work inside the block."""
    with (
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
        mock.patch("torch.cuda.is_bf16_supported", return_value=True),
        mock.patch.object(torch.Tensor, "backward", run_backward),
        torch.backends.cudnn.flags(enabled=False),
        torch.library._scoped_library("aten", "FRAGMENT") as library,
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        for name, kernel in _META_KERNELS.items():
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
                library.impl(name, kernel, "Meta")
        yield


def make_fake(tensors):
    return {name: torch.empty_like(tensor, device=DEVICE) for name, tensor in tensors.items()}


@torch.no_grad()
def run_backward(loss):
    """Calls each node of the autograd graph. torch's engine would ask the CUDA driver for its streams.

    Gradients have no values, so of several that reach one output, the last represents their sum.
    """
    sorter, pending, visited = graphlib.TopologicalSorter(), [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            for successor, _ in _get_edges(node):
                sorter.add(successor, node)
                pending.append(successor)

    gradients = defaultdict(dict, {loss.grad_fn: {loss.output_nr: torch.ones_like(loss)}})
    for node in sorter.static_order():
        for (successor, index), gradient in zip(_get_edges(node), _call_node(node, gradients[node]), strict=True):
            if gradient is not None:
                assert gradient.device == DEVICE, f"{node.name()} gives a gradient on {gradient.device}"
                metadata = successor._input_metadata[index]
                gradients[successor][index] = gradient.sum_to_size(metadata.shape).to(metadata.dtype)


def _get_edges(node):
    return [(successor, index) for successor, index in node.next_functions if successor is not None]


def _call_node(node, gradients):
    """Returns a gradient for each edge. The engine would pass zeros to a Python function for an unused output."""
    if not isinstance(node, BackwardCFunction):
        results = node(*map(gradients.get, range(len(node._input_metadata))))
        is_needed = [successor is not None for successor, _ in node.next_functions]
    else:
        zeros = [torch.zeros(output.shape, dtype=output.dtype, device=DEVICE) for output in node._input_metadata]
        results = node.apply(*(gradients.get(index, default) for index, default in enumerate(zeros)))
        is_needed = node.needs_input_grad
    results = results if isinstance(results, tuple) else (results,)
    return [result for result, needed in zip(results, is_needed, strict=False) if needed]
