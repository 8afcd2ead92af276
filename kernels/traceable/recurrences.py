"""Pointer attention, the attention decoder and the LSTM, each as a scan over its steps."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.kernels.reference.attention_decoder import compute_context, get_valid_steps
from summ_ops.kernels.reference.masking import apply_mask, repeat_for_beams
from summ_ops.kernels.reference.pointer_attention import compute_pointer_step
from summ_ops.kernels.traceable.scan import scan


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
    mask, coverage = _prepare_coverage(source_mask, coverage, final_coverage)
    source = keys.to(coverage.dtype), score_weight, coverage_weight, mask

    def run_step(coverage: Tensor, query: Tensor, *source: Any) -> tuple[Tensor, ...]:
        _, scores, attention, loss = compute_pointer_step(query, coverage, *source)
        return coverage + attention, attention, scores, loss

    coverage, *steps = scan(run_step, [coverage], [query.transpose(0, 1)], source)
    final_coverage.copy_(coverage)
    for output, stacked in zip((attention, scores, coverage_loss), steps, strict=True):
        output.copy_(stacked.transpose(0, 1))
    if values is not None and context is not None:
        context.copy_(compute_context(steps[0].transpose(0, 1), values, source_mask))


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
    *saved_activations: Tensor | None,
) -> None:
    mask, coverage = _prepare_coverage(source_mask, coverage, final_coverage)
    dtype, valid_steps = coverage.dtype, get_valid_steps(target_lengths, scores)[..., None]
    if value_inputs is not None:
        value_inputs = repeat_for_beams(value_inputs.to(dtype), scores.shape[0])
        value_inputs = apply_mask(value_inputs, None if mask is None else mask[..., None])
    weights = [weight.to(dtype) for weight in (gate_weight, gate_bias, query_weight, query_bias)]
    state = hidden.to(dtype), cell.to(dtype), coverage, token_inputs.new_zeros(inputs[:, 0].shape, dtype=dtype)
    sequences = token_inputs.transpose(0, 1), valid_steps.transpose(0, 1)
    constants = value_inputs, *weights, keys.to(dtype), score_weight, coverage_weight, mask
    _, _, coverage, _, *steps = scan(_run_decoder_step, state, sequences, constants)
    step_inputs, step_states, step_scores, attention, losses = (stacked.transpose(0, 1) for stacked in steps)
    inputs.copy_(apply_mask(step_inputs, valid_steps))
    states.copy_(apply_mask(step_states, valid_steps))
    contexts.copy_(apply_mask(compute_context(attention, values, source_mask), valid_steps))
    scores.copy_(apply_mask(step_scores, valid_steps, -math.inf))
    coverage_loss.copy_(apply_mask(losses, valid_steps[..., 0]))
    final_coverage.copy_(coverage)


def _run_decoder_step(
    hidden: Tensor,
    cell: Tensor,
    coverage: Tensor,
    fed_context: Tensor,
    token_inputs: Tensor,
    is_valid: Tensor,
    value_inputs: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    query_weight: Tensor,
    query_bias: Tensor,
    *source: Any,
) -> tuple[Tensor, ...]:
    """No valid step follows an invalid one, so only the coverage must be preserved there."""
    inputs = token_inputs + fed_context
    hidden, cell = _apply_lstm_gates(F.linear(torch.cat([inputs, hidden], 1), gate_weight, gate_bias), cell)
    state = torch.cat([cell, hidden], 1)
    _, scores, attention, loss = compute_pointer_step(F.linear(state, query_weight, query_bias), coverage, *source)
    if value_inputs is not None:
        fed_context = (attention[:, None] @ value_inputs).squeeze(1)
    coverage = (coverage + attention).where(is_valid, coverage)
    return hidden, cell, coverage, fed_context, inputs, state, scores, attention, loss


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
    mask = inputs.new_ones(inputs.shape[:2], dtype=torch.bool) if mask is None else mask
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    inputs, mask = inputs.to(dtype).transpose(0, 1), mask.T[..., None]
    input_weight, hidden_weight = weight.to(dtype).split([inputs.shape[2], hidden.shape[2]], 2)
    directions = []
    for index in range(weight.shape[0]):
        sequences = [F.linear(inputs, input_weight[index], bias[index].to(dtype)), mask]
        sequences = [sequence.flip(0) for sequence in sequences] if index else sequences
        state = [hidden[index].to(dtype), cell[index].to(dtype)]
        *state, steps = scan(_run_lstm_step, state, sequences, [hidden_weight[index].T, is_gru])
        directions.append((*state, steps.flip(0) if index else steps))
    hiddens, cells, direction_outputs = zip(*directions, strict=True)
    final_hidden.copy_(torch.stack(hiddens))
    final_cell.copy_(torch.stack(cells))
    outputs.copy_(torch.cat(direction_outputs, 2).transpose(0, 1))


def _run_lstm_step(
    hidden: Tensor, cell: Tensor, input_logits: Tensor, is_valid: Tensor, hidden_weight: Tensor, is_gru: bool
) -> tuple[Tensor, Tensor, Tensor]:
    logits = input_logits + hidden @ hidden_weight
    if is_gru:
        reset_gate, update_gate, input_term, hidden_term = logits.split([hidden.shape[1]] * 4, 1)
        candidate = (input_term + reset_gate.sigmoid() * hidden_term).tanh()
        next_hidden = next_cell = candidate + update_gate.sigmoid() * (hidden - candidate)
    else:
        next_hidden, next_cell = _apply_lstm_gates(logits, cell)
    return next_hidden.where(is_valid, hidden), next_cell.where(is_valid, cell), apply_mask(next_hidden, is_valid)


def _apply_lstm_gates(logits: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    input_gate, forget_gate, candidate, output_gate = logits.split([cell.shape[1]] * 4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _prepare_coverage(
    source_mask: Tensor | None, coverage: Tensor | None, like: Tensor
) -> tuple[Tensor | None, Tensor]:
    """Returns each row's mask [R,S], and the initial coverage with zeros at padding."""
    mask = None if source_mask is None else repeat_for_beams(source_mask, like.shape[0])
    return mask, torch.zeros_like(like) if coverage is None else apply_mask(coverage, mask)
