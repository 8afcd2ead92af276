"""Additive attention with coverage."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from summ_ops.backends import get_requested_backend
from summ_ops.kernels.interface import Kernels
from summ_ops.ops.arguments import FLOAT_DTYPES, MASK_DTYPES, ArgumentValidator, apply_autocast, is_autocast_applicable
from summ_ops.ops.operators import allocate_like, define_operator, needs_grad, require_saved_activations
from summ_ops.ops.torch_compat import register_output_type
from summ_ops.ops.validation_cache import cache_validation


@register_output_type
class PointerAttentionOutput(NamedTuple):
    """The result of `pointer_attention`.

    Attributes:
        context: The attention-weighted values [B,T,C], or None without `values`.
        attention: The attention weights [B,T,S].
        scores: The scores before the softmax [B,T,S], -inf at padding.
        coverage: The coverage after the last step [B,S].
        coverage_loss: Each step's coverage loss [B,T].
    """

    context: Tensor
    attention: Tensor
    scores: Tensor
    coverage: Tensor
    coverage_loss: Tensor


class Source(NamedTuple):
    """The validated tensors that every step reads."""

    keys: Tensor
    values: Tensor | None
    score_weight: Tensor
    coverage_weight: Tensor | None
    mask: Tensor | None


def pointer_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor | None,
    score_weight: Tensor,
    *,
    coverage_weight: Tensor | None = None,
    coverage: Tensor | None = None,
    source_mask: Tensor | None = None,
) -> PointerAttentionOutput:
    """T steps of additive attention with coverage, without storing a [B,T,S,A] tensor.

    With `c[0] = coverage`, for each step t:

        scores[t]        = tanh(keys + query[t] + c[t] * coverage_weight) @ score_weight     (-inf at padding)
        attention[t]     = softmax(scores[t])
        context[t]       = attention[t] @ values
        coverage_loss[t] = sum(min(attention[t], c[t]))
        c[t + 1]         = c[t] + attention[t]

    Args:
        query: [B,T,A], or [B*K,T,A] for K beams: row r reads source r // K.
        keys: Projected source states [B,S,A].
        values: [B,S,C], or None for no context.
        score_weight: [A], which reduces the tanh output to a score.
        coverage_weight: [A]. Without it, coverage is still tracked but does not change the scores.
        coverage: [B,S] or [B*K,S], the attention accumulated before this call. Defaults to zeros.
        source_mask: [B,S], True for a valid position.

    Returns:
        Context, attention, scores, `c[T]` and the coverage loss, all differentiable. The last two are float32 for
        half-precision inputs, so that T calls of one step equal one call of T steps.

    Raises:
        TypeError, ValueError: If an argument has the wrong type, dtype, shape, device or value.
    """
    inputs = _check_arguments(query, coverage, keys, values, score_weight, coverage_weight, source_mask)
    outputs = run_pointer_forward(*inputs, needs_grad(*inputs), get_requested_backend())
    return to_named_output(outputs, Source(*inputs[2:]))


@cache_validation
def _check_arguments(query: Tensor, coverage: Tensor | None, *source_tensors: Any) -> tuple[Any, ...]:
    validator = ArgumentValidator()
    source = check_source(validator, *source_tensors)
    return *check_query(validator, query, coverage, source.keys.dtype), *source


def check_source(
    validator: ArgumentValidator,
    keys: Tensor,
    values: Tensor | None,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    source_mask: Tensor | None,
) -> Source:
    keys, values = apply_autocast(keys), apply_autocast(values)
    validator.check_tensor("keys", keys, "BSA", FLOAT_DTYPES)
    if values is not None:
        validator.check_tensor("values", values, "BSC", (keys.dtype,))
    score_weight = validator.check_and_upcast("score_weight", score_weight, "A", keys.dtype)
    if coverage_weight is not None:
        coverage_weight = validator.check_and_upcast("coverage_weight", coverage_weight, "A", keys.dtype)
    if source_mask is not None:
        validator.check_tensor("source_mask", source_mask, "BS", MASK_DTYPES)
    return Source(keys, values, score_weight, coverage_weight, source_mask)


def check_query(
    validator: ArgumentValidator, query: Tensor, coverage: Tensor | None, dtype: torch.dtype, shape: str = "RTA"
) -> tuple[Tensor, Tensor | None]:
    if is_autocast_applicable(query) and dtype != torch.float64:
        query = query.to(dtype)  # the keys' dtype: a `PointerMemory` may have been built outside autocast
    validator.check_tensor("query", query, shape, (dtype,))
    validator.check_beams()
    return query, None if coverage is None else validator.check_and_upcast("coverage", coverage, "RS", dtype)


def to_named_output(outputs: tuple[Tensor, ...], source: Source) -> PointerAttentionOutput:
    return PointerAttentionOutput(cast(Tensor, None if source.values is None else outputs[0]), *outputs[1:5])


@define_operator("pointer_attention", save_activations="traced")
def run_pointer_forward(
    kernels: Kernels,
    query: Tensor,
    coverage: Tensor | None,
    keys: Tensor,
    values: Tensor | None,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    source_mask: Tensor | None,
    save_activations: bool,
) -> tuple[Tensor | None, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """The five outputs, and the activations that backward reads."""
    rows, steps, length = query.shape[0], query.shape[1], keys.shape[1]
    outputs = (
        None if values is None else query.new_empty((rows, steps, values.shape[2])),
        query.new_empty((rows, steps, length)),
        query.new_empty((rows, steps, length)),
        score_weight.new_empty((rows, length)),
        score_weight.new_empty((rows, steps)),
        score_weight.new_empty((3, rows, steps, length)) if save_activations else None,
    )
    kernels.pointer_forward(query, keys, values, score_weight, coverage_weight, coverage, source_mask, *outputs)
    return outputs


@define_operator("pointer_attention_backward", saved_activations="trace")
def run_pointer_backward(
    kernels: Kernels,
    query: Tensor,
    keys: Tensor,
    values: Tensor | None,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    source_mask: Tensor | None,
    saved_activations: Tensor,
    grad_context: Tensor | None,
    grad_attention: Tensor | None,
    grad_scores: Tensor | None,
    grad_final_coverage: Tensor | None,
    grad_coverage_loss: Tensor | None,
    for_query: bool,
    for_keys: bool,
    for_values: bool,
) -> tuple[Tensor | None, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the query, the initial coverage and the scores, then those of `allocate_source_grads`."""
    require_saved_activations("pointer_attention", saved_activations)
    _, rows, steps, length = saved_activations.shape
    total_grad_scores = saved_activations.new_empty((rows, steps, length))
    grad_coverage = saved_activations.new_empty((rows, length))
    grads = grad_context, grad_attention, grad_scores, grad_final_coverage, grad_coverage_loss
    kernels.pointer_steps_backward(*grads, values, source_mask, saved_activations, total_grad_scores, grad_coverage)

    grad_query = allocate_like(query) if for_query else None
    grad_context = grad_context if for_values else None
    source_grads = allocate_source_grads(keys, score_weight, grad_context, for_keys)
    scoring = query, keys, score_weight, coverage_weight, source_mask, saved_activations
    kernels.pointer_scores_backward(total_grad_scores, grad_context, *scoring, grad_query, *source_grads)
    return grad_query, grad_coverage, total_grad_scores, *source_grads


def allocate_source_grads(
    keys: Tensor, score_weight: Tensor, grad_context: Tensor | None, for_keys: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the keys and the two stacked weights if `for_keys`, and of the values if `grad_context`."""
    sources, length, width = keys.shape
    return (
        allocate_like(keys) if for_keys else None,
        score_weight.new_empty((2, width)) if for_keys else None,
        None if grad_context is None else keys.new_empty((sources, length, grad_context.shape[2])),
    )


def get_source_grad_flags(needs_input_grad: tuple[bool, ...], grad_context: Tensor | None) -> tuple[bool, bool]:
    """Maps a `Source`'s flags to `for_keys` and `for_values`. The key pass also computes both weight gradients."""
    for_keys, for_values, for_score_weight, for_coverage_weight = needs_input_grad[:4]
    return for_keys or for_score_weight or for_coverage_weight, for_values and grad_context is not None


def reorder_source_grads(grads: list[Tensor], for_keys: bool, for_values: bool) -> tuple[Tensor | None, ...]:
    """Converts from the order of `allocate_source_grads` to the field order of `Source`."""
    grad_keys, grad_weights, grad_values = grads
    return grad_keys, grad_values if for_values else None, *(grad_weights.unbind() if for_keys else ())


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, _, *source, _, ctx.backend = inputs
    ctx.save_for_backward(query, *source, output[-1])
    ctx.has_context = Source(*source).values is not None
    ctx.mark_non_differentiable(output[-1])


def _run_backward(ctx: Any, grad_context: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_context = grad_context if ctx.has_context else None
    flags = get_source_grad_flags(ctx.needs_input_grad[2:], grad_context)
    grad_query, grad_coverage, _, *source_grads = run_pointer_backward(
        *ctx.saved_tensors, grad_context, *grads[:-1], ctx.needs_input_grad[0], *flags, ctx.backend
    )
    return grad_query, grad_coverage, *reorder_source_grads(source_grads, *flags)


run_pointer_forward.register_autograd(_setup_context, _run_backward)
