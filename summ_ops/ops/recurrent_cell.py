"""The pointwise part of one LSTM or GRU step, which follows its GEMMs. The C++ backend fuses it into one kernel."""

from typing import Any

import torch
from torch import Tensor

from summ_ops.backends import find_backend_for_kernel
from summ_ops.kernels.interface import OptionalKernels
from summ_ops.ops.arguments import are_dense_cpu_tensors
from summ_ops.ops.operators import define_operator, needs_grad, require_saved_activations
from summ_ops.ops.torch_compat import is_jit_tracing


def apply_lstm_gates(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the next hidden and cell state [B,H], given the gate logits [B,4H] and the cell state [B,H]."""
    if backend := _find_cell_backend(gates, cell, 4):
        return _run_forward(gates, None, cell, needs_grad(gates, cell), backend)[:2]
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * cell.tanh(), cell


def apply_gru_gates(gates: Tensor, hidden_gates: Tensor, hidden: Tensor) -> Tensor:
    """Returns the next hidden state [B,H], given the logits [B,3H] from the inputs and those from `hidden` [B,H]."""
    if (backend := _find_cell_backend(gates, hidden, 3)) and hidden_gates.shape == gates.shape:
        return _run_forward(gates, hidden_gates, hidden, needs_grad(gates, hidden_gates, hidden), backend)[0]
    sizes = 2 * hidden.shape[1], hidden.shape[1]
    (gates, candidate), (hidden_gates, hidden_candidate) = gates.split(sizes, 1), hidden_gates.split(sizes, 1)
    reset_gate, update_gate = (gates + hidden_gates).sigmoid_().chunk(2, 1)
    candidate = torch.addcmul(candidate, reset_gate, hidden_candidate).tanh_()
    return torch.lerp(candidate, hidden.to(candidate.dtype), update_gate)


def _find_cell_backend(gates: Tensor, state: Tensor, gate_count: int) -> str | None:
    """None selects the eager formula, which Inductor fuses, is traceable in any grad mode, and reports errors."""
    if torch.compiler.is_compiling() or is_jit_tracing() or not are_dense_cpu_tensors(gates, state):
        return None
    if state.dim() != 2 or state.dtype == torch.float64 or gates.shape != (state.shape[0], gate_count * state.shape[1]):
        return None
    return find_backend_for_kernel("cell_forward", gates)


@define_operator("cell", hidden_gates="recalled", save_activations="traced")
def _run_forward(
    kernels: OptionalKernels, gates: Tensor, hidden_gates: Tensor | None, state: Tensor, save_activations: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    rows, width = state.shape
    dtype = gates.dtype if hidden_gates is not None or state.dtype == gates.dtype else torch.float32
    outputs = (
        gates.new_empty(rows, width, dtype=dtype),
        gates.new_empty(rows, width, dtype=dtype) if hidden_gates is None else None,
        gates.new_empty(rows, 5 * width, dtype=torch.float32) if save_activations else None,
    )
    kernels.cell_forward(gates, hidden_gates, state, *outputs)
    return outputs


@define_operator("cell_backward", saved_activations="trace", is_gru="gru")
def _compute_input_grads(
    kernels: OptionalKernels,
    grad_hidden: Tensor | None,
    grad_cell: Tensor | None,
    saved_activations: Tensor,
    is_gru: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    like = grad_cell if grad_hidden is None else grad_hidden
    assert like is not None
    require_saved_activations("an LSTM or GRU cell", saved_activations)
    rows, width = like.shape
    shape = rows, (3 if is_gru else 4) * width
    grads = like.new_empty(shape), like.new_empty(shape) if is_gru else None, like.new_empty(rows, width)
    kernels.cell_backward(grad_hidden, grad_cell, saved_activations, *grads)
    return grads


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[2])
    ctx.is_gru, ctx.backend = inputs[1] is not None, inputs[-1]
    ctx.mark_non_differentiable(*output[1 if ctx.is_gru else 2 :])


def _run_backward(ctx: Any, grad_hidden: Tensor | None, grad_cell: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    return _compute_input_grads(grad_hidden, grad_cell, *ctx.saved_tensors, ctx.is_gru, ctx.backend)


_run_forward.register_autograd(_setup_context, _run_backward)
