"""The LSTM and GRU: cuBLAS GEMMs over all steps, and one persistent kernel per pass."""

import torch
from torch import Tensor

from summ_ops.kernels.cuda import library
from summ_ops.kernels.cuda.recurrent import allocate_packed_weights


def lstm_forward(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    hidden: Tensor,
    cell: Tensor,
    mask: Tensor | None,
    is_gru: bool,
    outputs: Tensor,
    final_hidden: Tensor,
    final_cell: Tensor,
    saved_activations: Tensor | None,
) -> None:
    input_weight, hidden_weight = weight.split([inputs.shape[2], hidden.shape[2]], 2)
    input_logits = inputs @ input_weight.flatten(0, 1).to(inputs.dtype).T
    weights = hidden_weight.unbind()
    scratch = allocate_packed_weights(inputs, *weights)
    arguments = input_logits, weights[0], weights[-1], bias, hidden, cell, mask, is_gru, scratch
    activations = None if saved_activations is None else saved_activations.flatten(0, 1)
    _launch_or_raise("lstm_forward", *arguments, outputs, final_hidden, final_cell, activations)


def lstm_backward(
    grad_outputs: Tensor,
    grad_final_hidden: Tensor,
    grad_final_cell: Tensor,
    inputs: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    saved_activations: Tensor,
    is_gru: bool,
    grad_inputs: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_hidden: Tensor,
    grad_cell: Tensor,
) -> None:
    (row_count, length, input_size), (direction_count, gate_size, _) = inputs.shape, weight.shape
    input_weight, hidden_weight = weight.split([input_size, gate_size // 4], 2)
    weights, grad_gates = hidden_weight.mT.unbind(), inputs.new_empty((row_count, length, direction_count * gate_size))
    arguments = grad_outputs, grad_final_hidden, grad_final_cell, weights[0], weights[-1], mask
    activations, scratch = saved_activations.flatten(0, 1), allocate_packed_weights(inputs, *weights)
    _launch_or_raise("lstm_backward", *arguments, activations, is_gru, scratch, grad_gates, grad_hidden, grad_cell)

    # Each step's input and previous hidden state. Masked inputs are zeroed, because NaN would propagate in the GEMM.
    step_inputs = inputs.new_empty((direction_count, row_count, length, weight.shape[2]))
    step_inputs[..., :input_size] = inputs if mask is None else inputs.where(mask[..., None], 0)
    step_inputs[..., input_size:] = saved_activations[..., -(gate_size // 4) :]
    grad_gates = grad_gates.view(row_count * length, direction_count, gate_size).transpose(0, 1)
    grad_inputs.flatten(1, 2).copy_(grad_gates @ input_weight.to(inputs.dtype))
    grad_weight.copy_(grad_gates.mT @ step_inputs.flatten(1, 2))
    torch.sum(grad_gates, 1, dtype=grad_bias.dtype, out=grad_bias)


def _launch_or_raise(name: str, *arguments: library.Argument) -> None:
    if not library.try_launch(name, *arguments):
        raise RuntimeError(f'{name} does not fit this GPU; summ_ops.backend("triton") runs the layer in cuDNN')
