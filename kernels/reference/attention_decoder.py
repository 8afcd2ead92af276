"""The attention decoder's recurrence, one step at a time, built on the pointer attention kernels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.kernels.reference.masking import apply_mask, repeat_for_beams
from summ_ops.kernels.reference.pointer_attention import (
    pointer_forward,
    pointer_scores_backward,
    pointer_steps_backward,
)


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
    (row_count, steps, length), dtype = scores.shape, score_weight.dtype
    hidden, cell, keys, gate_weight, gate_bias, query_weight, query_bias = (
        tensor.to(dtype) for tensor in (hidden, cell, keys, gate_weight, gate_bias, query_weight, query_bias)
    )
    valid_positions = None if source_mask is None else repeat_for_beams(source_mask, row_count)
    coverage = torch.zeros_like(final_coverage) if coverage is None else apply_mask(coverage, valid_positions)
    valid_steps = get_valid_steps(target_lengths, scores)
    attention, fed_context = final_coverage.new_empty(scores.shape), final_coverage.new_zeros(())

    for t in range(steps):
        is_valid = valid_steps[:, t, None]
        step_inputs = apply_mask(token_inputs[:, t].to(dtype) + fed_context, is_valid)
        logits = F.linear(torch.cat([step_inputs, hidden], 1), gate_weight, gate_bias).unflatten(1, (4, cell.shape[1]))
        input_gate, forget_gate, _, output_gate = logits.sigmoid().unbind(1)
        candidate, previous_cell = logits[:, 2].tanh(), cell
        cell = forget_gate * cell + input_gate * candidate
        hidden = output_gate * cell.tanh()
        state = torch.cat([cell, hidden], 1)
        query = F.linear(state, query_weight, query_bias)

        step_attention, step_scores = attention.new_empty((2, row_count, 1, length))
        next_coverage, step_loss = torch.empty_like(final_coverage), attention.new_empty((row_count, 1))
        step_activations = attention.new_empty((3, row_count, 1, length))
        step_outputs = step_attention, step_scores, next_coverage, step_loss, step_activations
        scoring = score_weight, coverage_weight, coverage, source_mask
        pointer_forward(query[:, None], keys, None, *scoring, None, *step_outputs)
        coverage = torch.where(is_valid, next_coverage, coverage)

        inputs[:, t], states[:, t] = step_inputs, apply_mask(state, is_valid)
        attention[:, t] = apply_mask(step_attention[:, 0], is_valid)
        scores[:, t] = apply_mask(step_scores[:, 0], is_valid, -math.inf)
        coverage_loss[:, t] = apply_mask(step_loss, is_valid)[:, 0]
        if queries is not None and gates is not None and saved_activations is not None:
            queries[:, t] = apply_mask(query, is_valid)
            saved_activations[:, :, t] = apply_mask(step_activations[:, :, 0], is_valid)
            step_gates = torch.cat([input_gate, forget_gate, candidate, output_gate, previous_cell], 1)
            gates[:, t] = apply_mask(step_gates, is_valid)
        if value_inputs is not None:
            fed_context = compute_context(attention[:, t, None], value_inputs, source_mask)[:, 0]

    final_coverage.copy_(coverage)
    contexts.copy_(apply_mask(compute_context(attention, values, source_mask), valid_steps[..., None]))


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
    (_, row_count, steps, length), dtype = saved_activations.shape, saved_activations.dtype
    input_size, hidden_size = value_inputs.shape[2], grad_hidden.shape[1]
    keys, gate_weight, query_weight = keys.to(dtype), gate_weight.to(dtype), query_weight.to(dtype)
    valid_steps = get_valid_steps(target_lengths, total_grad_scores)

    def read_step(grad: Tensor | None, t: int, width: int) -> Tensor:
        """Returns `grad[:, t]` as [R,1,width], zeroed at padded steps so that they pass only the coverage gradient."""
        if grad is None:
            return saved_activations.new_zeros((row_count, 1, width))
        return apply_mask(grad[:, t, None].to(dtype), valid_steps[:, t, None, None])

    # The next step's input gradient reaches the attention through `value_inputs`, as a context's does through `values`.
    joined_values = torch.cat([values, value_inputs], 2).to(dtype)
    d_inputs = saved_activations.new_zeros((row_count, input_size))
    d_hidden, d_cell = saved_activations.new_zeros((2, row_count, hidden_size))
    valid_positions = None if source_mask is None else repeat_for_beams(source_mask, row_count)
    grad_coverage.zero_()
    if grad_final_coverage is not None:
        grad_coverage += apply_mask(grad_final_coverage, valid_positions)

    for t in reversed(range(steps)):
        d_joined = torch.cat([read_step(grad_contexts, t, values.shape[2]), d_inputs[:, None]], 2)
        d_loss = read_step(None if grad_coverage_loss is None else grad_coverage_loss[..., None], t, 1)[..., 0]
        step_grads = d_joined, None, read_step(grad_scores, t, length), grad_coverage.clone(), d_loss
        d_scores = saved_activations.new_empty((row_count, 1, length))
        d_query = saved_activations.new_empty((row_count, 1, keys.shape[2]))
        step_activations = saved_activations[:, :, t, None]
        pointer_steps_backward(*step_grads, joined_values, source_mask, step_activations, d_scores, grad_coverage)
        scoring = queries[:, t, None].to(dtype), keys, score_weight, coverage_weight, source_mask, step_activations
        pointer_scores_backward(d_scores, None, *scoring, d_query, None, None, None)

        d_state = (read_step(grad_states, t, 2 * hidden_size) + d_query @ query_weight)[:, 0]
        d_hidden = d_hidden + d_state[:, hidden_size:]
        input_gate, forget_gate, candidate, output_gate, previous_cell = gates[:, t].split([hidden_size] * 5, 1)
        tanh_cell = (forget_gate * previous_cell + input_gate * candidate).tanh()
        d_cell = d_cell + d_state[:, :hidden_size] + d_hidden * output_gate * (1 - tanh_cell**2)
        d_logits = (
            d_cell * candidate * input_gate * (1 - input_gate),
            d_cell * previous_cell * forget_gate * (1 - forget_gate),
            d_cell * input_gate * (1 - candidate**2),
            d_hidden * tanh_cell * output_gate * (1 - output_gate),
        )
        d_gates, d_cell = torch.cat(d_logits, 1), d_cell * forget_gate
        d_inputs, d_hidden = (d_gates @ gate_weight).split([input_size, hidden_size], 1)
        d_inputs = d_inputs + read_step(grad_inputs, t, input_size)[:, 0]

        total_grad_inputs[:, t], grad_gates[:, t] = d_inputs, d_gates
        grad_queries[:, t], total_grad_scores[:, t] = d_query[:, 0], d_scores[:, 0]

    grad_hidden.copy_(d_hidden)
    grad_cell.copy_(d_cell)


def get_valid_steps(target_lengths: Tensor | None, like: Tensor) -> Tensor:
    """Returns the mask [R,T] of steps that have a target, for `like` of shape [R,T,...]."""
    if target_lengths is None:
        return like.new_ones(like.shape[:2], dtype=torch.bool)
    return torch.arange(like.shape[1], device=like.device) < target_lengths[:, None]


def compute_context(attention: Tensor, values: Tensor, source_mask: Tensor | None) -> Tensor:
    """Returns `attention` [R,T,S] times each row's `values` [B,S,width], ignoring the values at padding."""
    values = apply_mask(values.to(attention.dtype), None if source_mask is None else source_mask[..., None])
    return attention @ repeat_for_beams(values, attention.shape[0])
