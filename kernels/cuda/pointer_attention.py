"""The pointer attention kernels. A single step, or a shape that does not fit, falls back to Triton."""

import torch
from torch import Tensor

from summ_ops.kernels import triton
from summ_ops.kernels.cuda import library
from summ_ops.kernels.triton.pointer_attention.batched_gemm import group_rows_by_source, run_batched_gemm


def pointer_forward(
    query: Tensor,
    keys: Tensor,
    values: Tensor | None,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    coverage: Tensor | None,
    source_mask: Tensor | None,
    context: Tensor | None,
    attention: Tensor,
    scores: Tensor,
    final_coverage: Tensor,
    coverage_loss: Tensor,
    saved_activations: Tensor | None,
) -> None:
    scoring = score_weight, coverage_weight, coverage, source_mask
    outputs = attention, scores, final_coverage, coverage_loss
    activations = (None,) * 3 if saved_activations is None else saved_activations
    is_scan = coverage_weight is not None and _has_multiple_steps(query, keys)
    if not (is_scan and library.try_launch("pointer_forward", query, keys, *scoring, *outputs, *activations)):
        triton.pointer_forward(query, keys, values, *scoring, context, *outputs, saved_activations)
    elif values is not None and context is not None:
        run_batched_gemm(group_rows_by_source(attention, len(keys)), values, context, inner_mask=source_mask)


def pointer_steps_backward(
    grad_context: Tensor | None,
    grad_attention: Tensor | None,
    grad_scores: Tensor | None,
    grad_final_coverage: Tensor | None,
    grad_coverage_loss: Tensor | None,
    values: Tensor | None,
    source_mask: Tensor | None,
    saved_activations: Tensor,
    total_grad_scores: Tensor,
    grad_coverage: Tensor,
) -> None:
    grads = grad_attention, grad_scores, grad_final_coverage, grad_coverage_loss
    outputs, context_term = (total_grad_scores, grad_coverage), None
    if _has_multiple_steps(total_grad_scores):
        if grad_context is not None and values is not None:
            context_term = total_grad_scores  # the kernel overwrites it in place
            run_batched_gemm(group_rows_by_source(grad_context, len(values)), values.mT, context_term)
        if library.try_launch(
            "pointer_steps_backward", context_term, *grads, source_mask, *saved_activations, *outputs
        ):
            return
    triton.pointer_steps_backward(grad_context, *grads, values, source_mask, saved_activations, *outputs)


def pointer_scores_backward(
    total_grad_scores: Tensor,
    grad_context: Tensor | None,
    query: Tensor,
    keys: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    source_mask: Tensor | None,
    saved_activations: Tensor,
    grad_query: Tensor | None,
    grad_keys: Tensor | None,
    grad_weights: Tensor | None,
    grad_values: Tensor | None,
) -> None:
    inputs = query, keys, score_weight, coverage_weight, source_mask
    if _has_multiple_steps(query, keys) and (grad_query is not None or grad_keys is not None):
        coverage = None if coverage_weight is None else saved_activations[1]
        partial_sums = None if grad_weights is None else grad_weights.new_empty((len(keys), *grad_weights.shape))
        grads = grad_query, grad_keys, partial_sums
        if library.try_launch("pointer_scores_backward", total_grad_scores, *inputs, coverage, *grads):
            if partial_sums is not None:
                torch.sum(partial_sums, 0, out=grad_weights)
            grad_query = grad_keys = grad_weights = None
    outputs = grad_query, grad_keys, grad_weights, grad_values
    triton.pointer_scores_backward(total_grad_scores, grad_context, *inputs, saved_activations, *outputs)


def _has_multiple_steps(sequence: Tensor, *others: Tensor) -> bool:
    """Whether `sequence` [R,T,·] has T > 1, and no tensor is empty."""
    return sequence.shape[1] > 1 and all(tensor.numel() for tensor in (sequence, *others))
