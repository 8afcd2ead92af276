"""Dropout from a hashed seed. On a CPU, torch's dropout samples its mask on one thread and stores it as floats."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.backends import find_backend_for_kernel
from summ_ops.kernels.interface import OptionalKernels
from summ_ops.ops.arguments import are_dense_cpu_tensors
from summ_ops.ops.operators import allocate_like, define_operator


def draw_seed(dropout_p: float, device: torch.device) -> Tensor | None:
    """The seed stays on the device, so that a CUDA graph draws a new one at each replay."""
    if not 0.0 <= dropout_p <= 1.0:
        raise ValueError(f"dropout_p must be between 0 and 1, not {dropout_p}")
    return torch.randint(2**32, (2,), device=device) if dropout_p > 0 else None


def dropout(input: Tensor, p: float) -> Tensor:
    """`torch.nn.functional.dropout` in training mode. The backend's kernel saves only a seed for backward."""
    is_supported = p != 0 and input.dim() >= 2 and are_dense_cpu_tensors(input)
    if not (is_supported and (backend := find_backend_for_kernel("dropout", input))):
        return F.dropout(input, p)
    return _apply_dropout(input.flatten(0, -2), draw_seed(p, input.device), float(p), backend).view(input.shape)


@define_operator("dropout")
def _apply_dropout(kernels: OptionalKernels, input: Tensor, seed: Tensor, p: float) -> Tensor:
    out = allocate_like(input)
    kernels.dropout(input, seed, p, out)
    return out


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.options = inputs[2:]


def _run_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return (_apply_dropout(grad, *ctx.saved_tensors, *ctx.options),)


_apply_dropout.register_autograd(_setup_context, _run_backward, double_backward=True)
