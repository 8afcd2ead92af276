"""Pointer attention, one step at a time. The R rows are viewed as [B,K], so that beams broadcast over their source."""

import math

import torch
from torch import Tensor

from summ_ops.kernels.reference.masking import apply_mask, masked_log_softmax, repeat_for_beams, store_optional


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
    row_count, steps, _ = query.shape
    mask = None if source_mask is None else repeat_for_beams(source_mask, row_count)
    keys = _cast_and_mask(keys, source_mask, score_weight.dtype)
    weights = final_coverage.new_empty(attention.shape)
    step_coverage = torch.zeros_like(final_coverage) if coverage is None else apply_mask(coverage, mask)

    for t in range(steps):
        step = compute_pointer_step(query[:, t], step_coverage, keys, score_weight, coverage_weight, mask)
        hidden, scores[:, t], weights[:, t], coverage_loss[:, t] = step
        if saved_activations is not None:
            saved_activations[0, :, t], saved_activations[1, :, t] = weights[:, t], step_coverage
            saved_activations[2, :, t] = 0.0
            if coverage_weight is not None:
                saved_activations[2, :, t] = apply_mask((1 - hidden**2) @ (score_weight * coverage_weight), mask)
        step_coverage = step_coverage + weights[:, t]

    attention.copy_(weights)
    final_coverage.copy_(step_coverage)
    if values is not None and context is not None:
        by_source = _group_by_source(weights, keys.shape[0]) @ _cast_and_mask(values, source_mask, weights.dtype)
        context.copy_(by_source.view(context.shape))


def compute_pointer_step(
    query: Tensor,
    coverage: Tensor,
    keys: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the tanh activations, scores, attention and coverage loss for `query` [R,A], under `mask` [R,S]."""
    hidden = _compute_hidden(keys, query, coverage, coverage_weight)
    scores = apply_mask(hidden @ score_weight, mask, -math.inf)
    attention = masked_log_softmax(scores).exp()
    return hidden, scores, attention, torch.minimum(attention, coverage).sum(-1)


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
    attention, step_coverage, slope = saved_activations
    row_count, steps, _ = attention.shape
    mask = None if source_mask is None else repeat_for_beams(source_mask, row_count)[:, None]

    # The gradients that each step's outputs contribute directly to its attention and coverage.
    d_attention, d_coverage = torch.zeros_like(attention), torch.zeros_like(attention)
    if grad_attention is not None:
        d_attention += grad_attention
    if grad_context is not None and values is not None:
        grad_rows = _group_by_source(grad_context.to(attention.dtype), values.shape[0])
        d_attention += (grad_rows @ values.to(attention.dtype).mT).view(attention.shape)
    if grad_coverage_loss is not None:
        attention_is_less = (1 + (step_coverage - attention).sign()) / 2  # a tie splits the gradient
        d_attention += grad_coverage_loss[..., None] * attention_is_less
        d_coverage += grad_coverage_loss[..., None] * (1 - attention_is_less)

    step_mask = None if mask is None else mask[:, 0]
    running_grad = torch.zeros_like(grad_coverage) if grad_final_coverage is None else grad_final_coverage
    for t in reversed(range(steps)):
        weighted = attention[:, t] * apply_mask(d_attention[:, t] + running_grad, step_mask)
        step = weighted - attention[:, t] * weighted.sum(-1, keepdim=True)
        total_grad_scores[:, t] = apply_mask(step if grad_scores is None else step + grad_scores[:, t], step_mask)
        running_grad = running_grad + d_coverage[:, t] + total_grad_scores[:, t] * slope[:, t]
    grad_coverage.copy_(apply_mask(running_grad, step_mask))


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
    attention, step_coverage, _ = saved_activations
    row_count, steps, width = query.shape
    source_count = keys.shape[0]
    keys = _cast_and_mask(keys, source_mask, saved_activations.dtype)
    if source_mask is not None:
        query = apply_mask(query, repeat_for_beams(source_mask.any(-1), row_count)[:, None, None])
    d_keys, d_weights = torch.zeros_like(keys), saved_activations.new_zeros(2, width)

    for t in range(steps):
        hidden = _compute_hidden(keys, query[:, t], step_coverage[:, t], coverage_weight)
        grad_sum = total_grad_scores[:, t, :, None] * score_weight * (1 - hidden**2)
        if grad_query is not None:
            grad_query[:, t] = grad_sum.sum(1)
        if grad_keys is not None:
            d_keys += _split_beams(grad_sum, source_count).sum(1)
            d_weights[0] += (total_grad_scores[:, t, None] @ hidden).sum((0, 1))
            if coverage_weight is not None:
                d_weights[1] += (step_coverage[:, t, None] @ grad_sum).sum((0, 1))

    store_optional(grad_keys, d_keys)
    store_optional(grad_weights, d_weights)
    if grad_values is not None and grad_context is not None:
        grad_rows = _group_by_source(grad_context.to(attention.dtype), source_count)
        d_values = _group_by_source(attention, source_count).mT @ grad_rows
        grad_values.copy_(_cast_and_mask(d_values, source_mask, attention.dtype))


def _compute_hidden(keys: Tensor, query: Tensor, step_coverage: Tensor, coverage_weight: Tensor | None) -> Tensor:
    """Returns one step's tanh activations [R,S,A]."""
    total = (keys[:, None] + _split_beams(query, keys.shape[0])[:, :, None]).flatten(0, 1)
    if coverage_weight is not None:
        total = total.addcmul_(step_coverage[..., None], coverage_weight)
    return total.tanh_()


def _cast_and_mask(tensor: Tensor, source_mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns `tensor` [B,S,width] in `dtype`, with zeros at padding."""
    return apply_mask(tensor.to(dtype), None if source_mask is None else source_mask[..., None])


def _split_beams(tensor: Tensor, source_count: int) -> Tensor:
    """Reshapes [R,...] to [B,K,...]."""
    return tensor.unflatten(0, (source_count, tensor.shape[0] // max(source_count, 1)))


def _group_by_source(tensor: Tensor, source_count: int) -> Tensor:
    """Reshapes [R,T,width] to [B,K*T,width]."""
    return _split_beams(tensor, source_count).flatten(1, 2)
