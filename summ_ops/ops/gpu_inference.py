"""Fused kernels for a Transformer's inference on a GPU, where a decode step is bound by its number of launches."""

import torch
from torch import Tensor

from summ_ops.backends import find_backend_for_kernel
from summ_ops.kernels.interface import OptionalKernels
from summ_ops.ops import torch_compat
from summ_ops.ops.operators import define_operator

_HALF_DTYPES = torch.bfloat16, torch.float16
_MAX_NORM_WIDTH = 8192  # a row is held in registers


def try_add_layer_norm(input: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor | None:
    """Returns `layer_norm(input + residual)` over the last dimension, or None if no kernel supports the call."""
    if not (backend := _find_backend("add_layer_norm", input, residual, weight, bias)):
        return None
    width = input.shape[-1]
    if not (input.shape == residual.shape and weight.shape == bias.shape == (width,) and 0 < width <= _MAX_NORM_WIDTH):
        return None
    rows = input.reshape(-1, width), residual.reshape(-1, width)
    return _run_add_layer_norm(*rows, weight, bias, eps, backend).view(input.shape)


def try_project_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Returns `linear(hidden, weight, bias)` in float32 for half-precision inputs, or None if no kernel supports it."""
    tensors = (hidden, weight) if bias is None else (hidden, weight, bias)
    if not (hidden.dtype in _HALF_DTYPES and (backend := _find_backend("project_logits", *tensors))):
        return None
    if (
        weight.shape[1:] != hidden.shape[-1:]
        or not weight.numel()
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        return None
    logits = _run_project_logits(hidden.reshape(-1, weight.shape[1]), weight, bias, backend)
    return logits.view(*hidden.shape[:-1], weight.shape[0])


def _find_backend(kernel_name: str, first: Tensor, *others: Tensor) -> str | None:
    """The kernels have no backward pass, and a compiler or an exporter needs torch's operators."""
    if (
        not first.is_cuda
        or torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cuda")
    ):
        return None
    if torch_compat.is_jit_tracing() or torch_compat.is_transform_active():
        return None
    for tensor in (first, *others):
        is_dense = type(tensor) in torch_compat.DENSE_TENSOR_TYPES and tensor.layout == torch.strided
        if not (is_dense and tensor.dtype == first.dtype and tensor.device == first.device):
            return None
    return find_backend_for_kernel(kernel_name, first)


@define_operator("add_layer_norm")
def _run_add_layer_norm(
    kernels: OptionalKernels, input: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    out = input.new_empty(input.shape)
    kernels.add_layer_norm(input, residual, weight, bias, eps, out)
    return out


@define_operator("project_logits")
def _run_project_logits(kernels: OptionalKernels, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = hidden.new_empty(hidden.shape[0], weight.shape[0], dtype=torch.float32)
    kernels.project_logits(hidden, weight, bias, out)
    return out
