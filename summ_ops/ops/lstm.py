"""An LSTM or a GRU over full sequences, on the C++ and CUDA backends. Elsewhere, the layers use torch's."""

from typing import Any

import torch
from torch import Tensor

from summ_ops.backends import find_backend_for_kernel
from summ_ops.kernels.interface import OptionalKernels
from summ_ops.ops.arguments import apply_autocast, is_autocast_applicable
from summ_ops.ops.operators import define_operator, needs_grad, require_saved_activations
from summ_ops.ops.torch_compat import mark_constant_result

# Each thread-block cluster of 8 rows reads all recurrent weights at every step, so cuDNN's GEMMs are faster above
# these limits. The second bounds `rows * hidden_size**2 * bytes per element`.
_MAX_CUDA_HIDDEN_SIZE, _MAX_CUDA_ROWS_TIMES_WEIGHT_BYTES = 512, 1 << 27


def can_use_lstm_kernel(inputs: Tensor, hidden_size: int) -> bool:
    """Whether the current backend has an `lstm` kernel that is faster than torch's for `inputs` [B,T,E]."""
    if inputs.is_cuda:
        dtype = torch.get_autocast_dtype("cuda") if is_autocast_applicable(inputs) else inputs.dtype
        rows_times_weight_bytes = inputs.shape[0] * hidden_size**2 * dtype.itemsize
        if hidden_size > _MAX_CUDA_HIDDEN_SIZE or not 0 < rows_times_weight_bytes <= _MAX_CUDA_ROWS_TIMES_WEIGHT_BYTES:
            return _is_exporting_to_onnx()
    backend = find_backend_for_kernel("lstm_forward", inputs)
    has_kernel = backend is not None and (backend != "cuda" or _supports_clusters(inputs.device))
    return has_kernel or _is_exporting_to_onnx()


def _is_exporting_to_onnx() -> bool:
    """ONNX export expands the op on any backend, whereas torch's kernel would fix the length."""
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


@mark_constant_result
def _supports_clusters(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (9, 0)


def lstm(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    hidden: Tensor,
    cell: Tensor,
    mask: Tensor | None,
    *,
    gru: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs D directions, the second from right to left, over the valid positions. The layers validate the arguments.

    Args:
        inputs: [B,T,E].
        weight: [D,4H,E+H], applied to the input and the hidden state concatenated.
        bias: [D,4H].
        hidden: [D,B,H], the initial state.
        cell: [D,B,H].
        mask: [B,T], True for a valid position, or None.
        gru: Whether the four gates are a GRU's reset and update gates, and the input's and the hidden state's parts of
            its candidate. Its cell must equal its hidden state.

    Returns:
        Outputs [B,T,D*H], zero at padding, and the final hidden and cell states [D,B,H].
    """
    inputs = apply_autocast(inputs)
    # Each device's LSTM kernel is in the backend of the same name. Another thread may have selected a different
    # backend since the caller's `can_use_lstm_kernel`, so this must not look it up again.
    backend = inputs.device.type
    # A jit trace records one graph for both grad modes.
    save_activations = needs_grad(inputs, weight, bias, hidden, cell) or torch.jit.is_tracing()
    return _run_forward(inputs, weight, bias, hidden, cell, mask, gru, save_activations, backend)[:3]


@define_operator("lstm", save_activations="traced")
def _run_forward(
    kernels: OptionalKernels,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    hidden: Tensor,
    cell: Tensor,
    mask: Tensor | None,
    gru: bool,
    save_activations: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    (directions, rows, width), length = hidden.shape, inputs.shape[1]
    outputs = (
        inputs.new_empty((rows, length, directions * width)),
        inputs.new_empty(hidden.shape),
        inputs.new_empty(hidden.shape),
        inputs.new_empty((directions, rows, length, 6 * width), dtype=torch.float32) if save_activations else None,
    )
    kernels.lstm_forward(inputs, weight, bias, hidden, cell, mask, gru, *outputs)
    return outputs


@define_operator("lstm_backward", saved_activations="trace")
def _compute_input_grads(
    kernels: OptionalKernels,
    grad_outputs: Tensor,
    grad_hidden: Tensor,
    grad_cell: Tensor,
    inputs: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    saved_activations: Tensor,
    gru: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    require_saved_activations("the LSTM", saved_activations)
    shapes = (weight.shape[0], *inputs.shape), weight.shape, weight.shape[:2], grad_hidden.shape, grad_cell.shape
    grads = [saved_activations.new_empty(shape) for shape in shapes]  # inputs (per direction), weight, bias, state
    kernels.lstm_backward(grad_outputs, grad_hidden, grad_cell, inputs, weight, mask, saved_activations, gru, *grads)
    return grads[0].sum(0), grads[1], grads[2], grads[3], grads[4]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], inputs[1], inputs[5], output[3])
    ctx.gru, ctx.backend = inputs[6], inputs[-1]
    ctx.mark_non_differentiable(output[3])
    ctx.shapes = [tensor.shape for tensor in output[:3]]


def _run_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    output_grads = [
        saved[0].new_zeros(()).expand(shape) if grad is None else grad
        for grad, shape in zip(grads[:3], ctx.shapes, strict=True)
    ]
    return _compute_input_grads(*output_grads, *saved, ctx.gru, ctx.backend)


_run_forward.register_autograd(_setup_context, _run_backward)
