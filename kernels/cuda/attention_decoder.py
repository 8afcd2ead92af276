"""The persistent attention decoder kernels. A single step, or a shape that does not fit, falls back to Triton."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.kernels import triton
from summ_ops.kernels.cuda import library
from summ_ops.kernels.cuda.recurrent import allocate_packed_weights
from summ_ops.kernels.triton.pointer_attention.batched_gemm import group_rows_by_source, run_batched_gemm

_VECTOR_SIZE = 4  # kVectorSize in pointer/scoring.cuh
_MAX_WEIGHT_BYTES = 16 << 20  # every cluster reads all the weights at every step


def decoder_forward(
    token_inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    coverage: Tensor | None,
    target_lengths: Tensor | None,
    keys: Tensor,
    values: Tensor,
    value_inputs: Tensor | None,
    source_mask: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    query_weight: Tensor,
    query_bias: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    inputs: Tensor,
    states: Tensor,
    contexts: Tensor,
    scores: Tensor,
    coverage_loss: Tensor,
    final_coverage: Tensor,
    queries: Tensor | None,
    gates: Tensor | None,
    saved_activations: Tensor | None,
) -> None:
    row_inputs = token_inputs, hidden, cell, coverage, target_lengths
    weights = gate_bias, query_weight, query_bias, score_weight, coverage_weight
    if value_inputs is not None and _should_use_kernel(token_inputs, keys, gate_weight, query_weight):
        gate_weights = gate_weight.split([token_inputs.shape[2], hidden.shape[1]], 1)
        activations = final_coverage.new_empty((3, *scores.shape)) if saved_activations is None else saved_activations
        attention, step_coverage, slopes = activations
        if library.try_launch(
            "decoder_forward",
            *(*row_inputs, _align_rows(keys), _align_rows(value_inputs), source_mask, *gate_weights, *weights),
            allocate_packed_weights(keys, *gate_weights, query_weight),
            *(inputs, states, scores, final_coverage, queries, gates, attention, step_coverage, slopes),
        ):
            run_batched_gemm(group_rows_by_source(attention, len(keys)), values, contexts, inner_mask=source_mask)
            torch.sum(torch.minimum(attention, step_coverage), 2, out=coverage_loss)
            return
    outputs = inputs, states, contexts, scores, coverage_loss, final_coverage, queries, gates, saved_activations
    triton.decoder_forward(*row_inputs, keys, values, value_inputs, source_mask, gate_weight, *weights, *outputs)


def decoder_backward(
    grad_inputs: Tensor | None,
    grad_states: Tensor | None,
    grad_contexts: Tensor | None,
    grad_scores: Tensor | None,
    grad_coverage_loss: Tensor | None,
    grad_final_coverage: Tensor | None,
    target_lengths: Tensor | None,
    keys: Tensor,
    values: Tensor,
    value_inputs: Tensor,
    source_mask: Tensor | None,
    gate_weight: Tensor,
    query_weight: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    queries: Tensor,
    gates: Tensor,
    saved_activations: Tensor,
    total_grad_inputs: Tensor,
    grad_gates: Tensor,
    grad_queries: Tensor,
    total_grad_scores: Tensor,
    grad_hidden: Tensor,
    grad_cell: Tensor,
    grad_coverage: Tensor,
) -> None:
    grads = grad_scores, grad_coverage_loss, grad_final_coverage, target_lengths
    scoring = score_weight, coverage_weight, queries, gates
    outputs = total_grad_inputs, grad_gates, grad_queries, total_grad_scores, grad_hidden, grad_cell, grad_coverage
    if _should_use_kernel(total_grad_inputs, keys, gate_weight, query_weight):
        context_terms = None
        if grad_contexts is not None:
            context_terms = total_grad_scores  # the kernel overwrites it in place
            run_batched_gemm(group_rows_by_source(grad_contexts, len(values)), values.mT, context_terms)
        weights = *gate_weight.T.split([value_inputs.shape[2], grad_hidden.shape[1]]), query_weight.T
        if library.try_launch(
            "decoder_backward",
            *(grad_inputs, grad_states, context_terms, *grads, _align_rows(keys), _align_rows(value_inputs)),
            *(source_mask, *weights, *scoring, *saved_activations, allocate_packed_weights(keys, *weights), *outputs),
        ):
            return
    source = keys, values, value_inputs, source_mask, gate_weight, query_weight
    arguments = grad_inputs, grad_states, grad_contexts, *grads, *source, *scoring, saved_activations, *outputs
    triton.decoder_backward(*arguments)


def _should_use_kernel(inputs: Tensor, keys: Tensor, gate_weight: Tensor, query_weight: Tensor) -> bool:
    weight_bytes = (gate_weight.numel() + query_weight.numel()) * keys.itemsize
    is_empty = not (inputs.numel() and keys.numel() and query_weight.numel())
    return inputs.shape[1] > 1 and not is_empty and weight_bytes <= _MAX_WEIGHT_BYTES


def _align_rows(tensor: Tensor) -> Tensor:
    """Returns `tensor` [B,S,width] if its rows allow aligned vector loads, and otherwise a zero-padded copy."""
    *strides, last_stride = tensor.stride()
    offset = tensor.data_ptr() // tensor.itemsize
    if last_stride == 1 and math.gcd(_VECTOR_SIZE, tensor.shape[2], offset, *strides) == _VECTOR_SIZE:
        return tensor
    return F.pad(tensor, (0, -tensor.shape[2] % _VECTOR_SIZE)).clone(memory_format=torch.contiguous_format)
