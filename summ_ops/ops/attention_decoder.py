"""An attentional LSTM decoder with input feeding, over all target steps at once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from summ_ops.backends import get_requested_backend
from summ_ops.kernels.interface import Kernels
from summ_ops.ops.arguments import ArgumentValidator, is_autocast_applicable
from summ_ops.ops.operators import define_operator, needs_grad, require_saved_activations
from summ_ops.ops.pointer_attention import (
    allocate_source_grads,
    check_source,
    get_source_grad_flags,
    reorder_source_grads,
)
from summ_ops.ops.torch_compat import register_output_type
from summ_ops.ops.validation_cache import cache_validation


@register_output_type
class AttentionDecoderOutput(NamedTuple):
    """The result of `attention_decoder`.

    Attributes:
        inputs: The LSTM cell's inputs [B,T,E].
        states: The cell state concatenated with the hidden state [B,T,2H].
        contexts: The attention-weighted values [B,T,C].
        scores: The attention scores before the softmax [B,T,S], -inf at padding.
        coverage_loss: Each step's coverage loss [B,T].
        coverage: The coverage after each row's last step [B,S].
    """

    inputs: Tensor
    states: Tensor
    contexts: Tensor
    scores: Tensor
    coverage_loss: Tensor
    coverage: Tensor


def attention_decoder(
    embedded: Tensor,
    keys: Tensor,
    values: Tensor,
    hidden: Tensor,
    cell: Tensor,
    *,
    feed_weight: Tensor,
    feed_bias: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor,
    query_weight: Tensor,
    query_bias: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None = None,
    context: Tensor | None = None,
    coverage: Tensor | None = None,
    source_mask: Tensor | None = None,
    target_lengths: Tensor | None = None,
) -> AttentionDecoderOutput:
    """T steps of an LSTM decoder in which each step reads the previous step's attention context.

    For each step t, with `linear` as in torch and `[a; b]` a concatenation:

        inputs[t]          = linear([embedded[t]; contexts[t - 1]], feed_weight, feed_bias)
        hidden[t], cell[t] = lstm_gates(linear([inputs[t]; hidden[t - 1]], gate_weight, gate_bias), cell[t - 1])
        states[t]          = [cell[t]; hidden[t]]
        query[t]           = linear(states[t], query_weight, query_bias)

    and `contexts[t]`, `scores[t]`, `coverage_loss[t]` and the coverage are one step of `pointer_attention`.

    Args:
        embedded: Target embeddings [B,T,D]. For K beams, it and the states have B*K rows: row r reads source r // K.
        keys: Projected source states [B,S,A].
        values: Source states [B,S,C].
        hidden: The initial hidden state [B,H].
        cell: The initial cell state [B,H].
        feed_weight: [E,D+C].
        feed_bias: [E].
        gate_weight: [4H,E+H], in torch's gate order: input, forget, candidate, output.
        gate_bias: [4H].
        query_weight: [A,2H].
        query_bias: [A].
        score_weight: [A], which reduces the tanh output to a score.
        coverage_weight: [A]. Without it, coverage is still tracked but does not change the scores.
        context: [B,C], the context before the first step. Defaults to zeros.
        coverage: [B,S], the attention accumulated before the first step. Defaults to zeros.
        source_mask: [B,S], True for a valid position.
        target_lengths: [B], the number of steps that each row takes, clamped to 0..T. Later steps are padding: their
            outputs are 0, and their scores -inf.

    Returns:
        Every step's inputs, states, contexts, scores and coverage loss, and the final coverage, all differentiable.
        The last two are float32 for half-precision inputs.

    Raises:
        TypeError, ValueError: If an argument has the wrong type, dtype, shape, device or value.
    """
    state = embedded, hidden, cell, context, coverage
    parameters = feed_weight, feed_bias, gate_weight, gate_bias, query_weight, query_bias
    source = keys, values, score_weight, coverage_weight, source_mask
    tensors = _check_arguments(*state, *parameters, *source, target_lengths)
    return AttentionDecoderOutput(*_run_forward(*tensors, needs_grad(*tensors), get_requested_backend())[:6])


@cache_validation
def _check_arguments(
    embedded: Tensor,
    hidden: Tensor,
    cell: Tensor,
    context: Tensor | None,
    coverage: Tensor | None,
    feed_weight: Tensor,
    feed_bias: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor,
    query_weight: Tensor,
    query_bias: Tensor,
    keys: Tensor,
    values: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    source_mask: Tensor | None,
    target_lengths: Tensor | None,
) -> tuple[Tensor | None, ...]:
    validator = ArgumentValidator()
    if values is None:
        raise TypeError("values must be a tensor, not None: each step reads the previous attention context")
    source = check_source(validator, keys, values, score_weight, coverage_weight, source_mask)
    dtype = source.keys.dtype

    def check_operand(name: str, tensor: Tensor, shape: str) -> Tensor:
        if is_autocast_applicable(tensor) and dtype != torch.float64:
            tensor = tensor.to(dtype)
        validator.check_tensor(name, tensor, shape, (dtype,))
        return tensor

    embedded = check_operand("embedded", embedded, "RTD")
    validator.check_beams()
    hidden, cell = check_operand("hidden", hidden, "RH"), check_operand("cell", cell, "RH")
    context = None if context is None else check_operand("context", context, "RC")
    coverage = None if coverage is None else validator.check_and_upcast("coverage", coverage, "RS", dtype)
    target_lengths = None if target_lengths is None else validator.check_ids("target_lengths", target_lengths, "R")
    parameters = (
        check_operand("feed_weight", feed_weight, "EF"),
        check_operand("feed_bias", feed_bias, "E"),
        check_operand("gate_weight", gate_weight, "GJ"),
        check_operand("gate_bias", gate_bias, "G"),
        check_operand("query_weight", query_weight, "AQ"),
        check_operand("query_bias", query_bias, "A"),
    )
    input_size, hidden_size = feed_weight.shape[0], hidden.shape[1]
    _check_shape("feed_weight", feed_weight, "E, D + C", input_size, embedded.shape[2] + values.shape[2])
    _check_shape("gate_weight", gate_weight, "4H, E + H", 4 * hidden_size, input_size + hidden_size)
    _check_shape("query_weight", query_weight, "A, 2H", keys.shape[2], 2 * hidden_size)
    return embedded, hidden, cell, context, coverage, *parameters, *source, target_lengths


def _check_shape(name: str, weight: Tensor, formula: str, rows: int, columns: int) -> None:
    if weight.shape[0] != rows or weight.shape[1] != columns:
        raise ValueError(f"{name} must have shape [{formula}] = [{rows}, {columns}], not {list(weight.shape)}")


def _run_gemm(kernels: Kernels, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, for `left` [...,K] and `right` [K,N], in one GEMM."""
    out = left.new_empty((*left.shape[:-1], right.shape[1]))
    kernels.gemm(left.flatten(0, -2), right, bias, out.flatten(0, -2))
    return out


@define_operator("attention_decoder")
def _run_forward(
    kernels: Kernels,
    embedded: Tensor,
    hidden: Tensor,
    cell: Tensor,
    context: Tensor | None,
    coverage: Tensor | None,
    feed_weight: Tensor,
    feed_bias: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor,
    query_weight: Tensor,
    query_bias: Tensor,
    keys: Tensor,
    values: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    source_mask: Tensor | None,
    target_lengths: Tensor | None,
    save_activations: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The six outputs, then the tensors for backward: `value_inputs`, queries, gates and attention activations."""
    (rows, steps, embedding_size), (_, length, width), hidden_size = embedded.shape, keys.shape, hidden.shape[1]

    # `feed` is linear, so its GEMMs are hoisted: each step adds `attention @ value_inputs` to `token_inputs`.
    if context is not None and not save_activations and isinstance(steps, int) and steps == 1:  # a decode step
        token_inputs = _run_gemm(kernels, torch.cat([embedded, context[:, None]], 2), feed_weight.T, feed_bias)
        value_inputs = None
    else:
        token_weight, context_weight = feed_weight.T.split_with_sizes([embedding_size, values.shape[2]])
        token_inputs = _run_gemm(kernels, embedded, token_weight, feed_bias)
        if context is not None:
            token_inputs[:, :1].add_(_run_gemm(kernels, context[:, None], context_weight))
        needs_value_inputs = save_activations or not (isinstance(steps, int) and steps <= 1)
        value_inputs = _run_gemm(kernels, values, context_weight) if needs_value_inputs else None

    outputs = (
        torch.empty_like(token_inputs),
        embedded.new_empty((rows, steps, 2 * hidden_size)),
        embedded.new_empty((rows, steps, values.shape[2])),
        embedded.new_empty((rows, steps, length)),
        score_weight.new_empty((rows, steps)),
        score_weight.new_empty((rows, length)),
    )
    activations = (
        embedded.new_empty((rows, steps, width)) if save_activations else None,
        score_weight.new_empty((rows, steps, 5 * hidden_size)) if save_activations else None,
        score_weight.new_empty((3, rows, steps, length)) if save_activations else None,
    )
    row_tensors = token_inputs, hidden, cell, coverage, target_lengths
    source_tensors = keys, values, value_inputs, source_mask
    weights = gate_weight, gate_bias, query_weight, query_bias, score_weight, coverage_weight
    arguments = *row_tensors, *source_tensors, *weights, *outputs, *activations
    kernels.decoder_forward(*arguments)
    return *outputs, value_inputs if save_activations else None, *activations


@define_operator("attention_decoder_backward", saved_activations="trace")
def _compute_recurrence_grads(
    kernels: Kernels,
    keys: Tensor,
    values: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    source_mask: Tensor | None,
    target_lengths: Tensor | None,
    feed_weight: Tensor,
    gate_weight: Tensor,
    query_weight: Tensor,
    value_inputs: Tensor,
    queries: Tensor,
    gates: Tensor,
    saved_activations: Tensor,
    grad_inputs: Tensor | None,
    grad_states: Tensor | None,
    grad_contexts: Tensor | None,
    grad_scores: Tensor | None,
    grad_coverage_loss: Tensor | None,
    grad_final_coverage: Tensor | None,
    for_keys: bool,
    for_values: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of `embedded`, the initial state, each linear layer's output, and the source tensors."""
    require_saved_activations("attention_decoder", saved_activations)
    (_, rows, steps, length), hidden_size = saved_activations.shape, query_weight.shape[1] // 2
    total_grad_inputs = queries.new_empty((rows, steps, feed_weight.shape[0]))
    grad_gates, grad_queries = queries.new_empty((rows, steps, 4 * hidden_size)), queries.new_empty(queries.shape)
    total_grad_scores = saved_activations.new_empty((rows, steps, length))
    grad_coverage = saved_activations.new_empty((rows, length))
    grad_hidden, grad_cell = queries.new_empty((rows, hidden_size)), queries.new_empty((rows, hidden_size))
    arguments = (
        *(grad_inputs, grad_states, grad_contexts, grad_scores, grad_coverage_loss, grad_final_coverage),
        *(target_lengths, keys, values, value_inputs, source_mask),
        *(gate_weight, query_weight, score_weight, coverage_weight, queries, gates, saved_activations),
        *(total_grad_inputs, grad_gates, grad_queries, total_grad_scores, grad_hidden, grad_cell, grad_coverage),
    )
    kernels.decoder_backward(*arguments)

    token_weight, context_weight = feed_weight.split_with_sizes(
        [feed_weight.shape[1] - values.shape[2], values.shape[2]], 1
    )
    grad_embedded = _run_gemm(kernels, total_grad_inputs, token_weight)
    grad_previous_contexts = _run_gemm(kernels, total_grad_inputs, context_weight)
    total_grad_contexts = None
    if for_values:
        total_grad_contexts = grad_previous_contexts.roll(-1, 1)
        total_grad_contexts[:, -1:] = 0
        if grad_contexts is not None:
            if target_lengths is not None:
                grad_contexts = grad_contexts.masked_fill(_get_padded_steps(target_lengths, steps), 0)
            total_grad_contexts += grad_contexts
    source_grads = allocate_source_grads(keys, score_weight, total_grad_contexts, for_keys)
    scoring = queries, keys, score_weight, coverage_weight, source_mask, saved_activations
    kernels.pointer_scores_backward(total_grad_scores, total_grad_contexts, *scoring, None, *source_grads)

    grad_state = grad_hidden, grad_cell, grad_previous_contexts[:, :1].sum(1), grad_coverage
    return grad_embedded, *grad_state, total_grad_inputs, grad_gates, grad_queries, *source_grads


@define_operator("attention_decoder_parameter_backward")
def _compute_parameter_grads(
    kernels: Kernels,
    embedded: Tensor,
    hidden: Tensor,
    context: Tensor | None,
    target_lengths: Tensor | None,
    inputs: Tensor,
    states: Tensor,
    contexts: Tensor,
    grad_inputs: Tensor,
    grad_gates: Tensor,
    grad_queries: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The weight and bias gradients of the three linear layers, each in one GEMM or one sum over all steps."""

    def join_with_previous(current: Tensor, initial: Tensor | None, recurrent: Tensor) -> Tensor:
        """`[current[t]; recurrent[t - 1]]` for every step t, and zeros at padding."""
        joined = current.new_empty((*current.shape[:2], current.shape[2] + recurrent.shape[2]))
        joined[..., : current.shape[2]] = current
        joined[:, :1, current.shape[2] :] = 0 if initial is None else initial[:, None]
        joined[:, 1:, current.shape[2] :] = recurrent[:, :-1]
        # A NaN at a padded step would reach the weight gradient as 0 * NaN.
        return joined if is_padding is None else joined.masked_fill_(is_padding, 0)

    def compute_linear_grads(layer_inputs: Tensor, grad_outputs: Tensor) -> tuple[Tensor, Tensor]:
        grad_rows = grad_outputs.flatten(0, 1)
        return _run_gemm(kernels, grad_rows.T, layer_inputs.flatten(0, 1)), grad_rows.sum(0)

    is_padding = None if target_lengths is None else _get_padded_steps(target_lengths, embedded.shape[1])
    feed_inputs = join_with_previous(embedded, context, contexts)
    gate_inputs = join_with_previous(inputs, hidden, states[..., hidden.shape[1] :])
    return (
        *compute_linear_grads(feed_inputs, grad_inputs),
        *compute_linear_grads(gate_inputs, grad_gates),
        *compute_linear_grads(states, grad_queries),
    )


def _get_padded_steps(target_lengths: Tensor, step_count: int) -> Tensor:
    """[R,T,1], True from each row's length onwards."""
    return torch.arange(step_count, device=target_lengths.device)[:, None] >= target_lengths[:, None, None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    embedded, hidden, _, context, _, *parameters = inputs[:11]
    *source, target_lengths, _, ctx.backend = inputs[11:]
    layer_inputs = embedded, hidden, context, target_lengths, *output[:3]
    ctx.save_for_backward(*layer_inputs, *source, target_lengths, *parameters[::2], *output[6:])
    ctx.mark_non_differentiable(*output[6:])


def _run_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, needs_input_grad = ctx.saved_tensors, ctx.needs_input_grad
    flags = get_source_grad_flags(needs_input_grad[11:], saved[6])
    results = _compute_recurrence_grads(*saved[7:], *grads[:6], *flags, ctx.backend)
    parameter_grads = (None,) * 6
    if any(needs_input_grad[5:11]):
        parameter_grads = _compute_parameter_grads(*saved[:7], *results[5:8], ctx.backend)
    return *results[:5], *parameter_grads, *reorder_source_grads(results[8:], *flags)


_run_forward.register_autograd(_setup_context, _run_backward)
