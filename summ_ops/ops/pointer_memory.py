"""Pointer attention inside a caller's step loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from summ_ops.backends import get_requested_backend
from summ_ops.kernels.interface import Kernels
from summ_ops.ops.arguments import FLOAT_DTYPES, ArgumentValidator
from summ_ops.ops.deferred_gradients import GradientTape, Record, defer_gradients
from summ_ops.ops.operators import define_operator, needs_grad, reject_double_backward, select_input_grads
from summ_ops.ops.pointer_attention import (
    PointerAttentionOutput,
    Source,
    allocate_source_grads,
    check_query,
    check_source,
    get_source_grad_flags,
    reorder_source_grads,
    run_pointer_backward,
    run_pointer_forward,
    to_named_output,
)
from summ_ops.ops.torch_compat import DENSE_TENSOR_TYPES, is_transform_active, register_dataclass
from summ_ops.ops.validation_cache import cache_validation


# FSDP finds the tensors whose backward needs gathered parameters in a dataclass or, in torch 2.11, a pytree node.
@register_dataclass
@dataclasses.dataclass(init=False, repr=False, eq=False)
class PointerMemory:
    """A validated source for repeated steps of pointer attention.

    A loop over `summ_ops.pointer_attention` allocates and accumulates a [B,S,A] and a [B,S,C] gradient at every step.
    With a memory, a step's backward computes only the gradients of its query and coverage, and those of the keys,
    values and weights are computed once for the loop. Create a new memory for each forward pass.

    Args:
        keys: Projected source states [B,S,A].
        values: [B,S,C], or None for no context.
        score_weight: [A], which reduces the tanh output to a score.
        coverage_weight: [A]. Without it, coverage is still tracked but does not change the scores.
        source_mask: [B,S], True for a valid position.

    Raises:
        TypeError, ValueError: If an argument has the wrong type, dtype, shape, device or value.
    """

    keys: Tensor
    values: Tensor | None
    score_weight: Tensor
    coverage_weight: Tensor | None
    source_mask: Tensor | None

    def __init__(
        self,
        keys: Tensor,
        values: Tensor | None,
        score_weight: Tensor,
        *,
        coverage_weight: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> None:
        self.source = check_source(ArgumentValidator(), keys, values, score_weight, coverage_weight, source_mask)
        self.keys, self.values, self.score_weight, self.coverage_weight, self.source_mask = self.source
        self._token: Tensor | None = None
        if _can_defer(self.keys) and needs_grad(*self.source):
            self._tape = GradientTape()
            self._token = defer_gradients(self._tape, _reduce_step_records, *self.source)

    def select(self, indices: Tensor) -> "PointerMemory":
        """Returns a memory of the sources at `indices` [N], such as those that a search has not finished."""
        keys, values, score_weight, coverage_weight, mask = self.source
        return PointerMemory(
            keys[indices],
            None if values is None else values[indices],
            score_weight,
            coverage_weight=coverage_weight,
            source_mask=None if mask is None else mask[indices],
        )

    def attend(self, query: Tensor, coverage: Tensor | None = None) -> PointerAttentionOutput:
        """Returns `summ_ops.pointer_attention` of `query` [B*K,T,A], starting from `coverage` [B*K,S].

        A query [B*K,A] is one step, and its outputs have no T dimension.
        """
        source, backend = self.source, get_requested_backend()
        query, coverage, _ = _check_step_arguments(query, coverage, source.keys)
        is_single_step = query.dim() == 2
        # Deferring costs a second tanh pass, which is a net gain only for single steps.
        can_defer = _can_defer(query) and self._token is not None and torch.is_grad_enabled()
        if can_defer and (is_single_step or query.shape[1] == 1):
            outputs = _DeferredStep.apply(query, coverage, self._token, source, self._tape, backend)
            return to_named_output(outputs, source)

        query = query[:, None] if is_single_step else query
        outputs = run_pointer_forward(query, coverage, *source, needs_grad(query, coverage, *source), backend)
        if is_single_step:
            outputs = tuple([x.squeeze(1) if i in _get_stepwise_outputs(source) else x for i, x in enumerate(outputs)])
        return to_named_output(outputs, source)


def _can_defer(tensor: Tensor) -> bool:
    """The tape is state that torch.compile, `torch.func` and DTensor cannot follow. They call the op at every step."""
    return not (torch.compiler.is_compiling() or is_transform_active()) and type(tensor) in DENSE_TENSOR_TYPES


@cache_validation
def _check_step_arguments(query: Tensor, coverage: Tensor | None, keys: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    validator = ArgumentValidator()
    validator.check_tensor("keys", keys, "BSA", FLOAT_DTYPES)
    shape = "RA" if isinstance(query, Tensor) and query.dim() == 2 else "RTA"
    return *check_query(validator, query, coverage, keys.dtype, shape), keys


def _get_stepwise_outputs(source: Source) -> tuple[int, ...]:
    """The indices of the outputs that have a T dimension."""
    return (1, 2, 4) if source.values is None else (0, 1, 2, 4)


class _DeferredStep(torch.autograd.Function):
    """One step. It adds and removes the T dimension internally, because each view would add an autograd node."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, coverage: Tensor | None, _: Tensor, source: Source, tape: GradientTape, backend: str
    ) -> tuple[Tensor, ...]:
        ctx.tape, ctx.backend, ctx.is_single_step = tape, backend, query.dim() == 2
        query = query.unsqueeze(1) if ctx.is_single_step else query
        *outputs, saved_activations = run_pointer_forward(query, coverage, *source, True, backend)
        ctx.save_for_backward(query, saved_activations, *source)
        ctx.set_materialize_grads(False)
        for index in _get_stepwise_outputs(source) if ctx.is_single_step else ():
            outputs[index].squeeze_(1)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        reject_double_backward("pointer_attention")
        query, saved_activations, *saved = ctx.saved_tensors
        source, grads = Source(*saved), list(output_grads)
        for index in _get_stepwise_outputs(source) if ctx.is_single_step else ():
            if (grad := grads[index]) is not None:
                grads[index] = grad.unsqueeze(1)
        for_query = ctx.needs_input_grad[0]
        grad_query, grad_coverage, total_grad_scores, *_ = run_pointer_backward(
            query, *source, saved_activations, *grads, for_query, False, False, ctx.backend
        )
        ctx.tape.add_record(ctx.backend, query.detach(), saved_activations, total_grad_scores, grads[0])
        grad_query = grad_query.squeeze(1) if ctx.is_single_step and for_query else grad_query
        return select_input_grads(ctx, grad_query, grad_coverage, None)


@define_operator("pointer_source_backward", saved_activations="trace")
def _compute_source_grads(
    kernels: Kernels,
    query: Tensor,
    keys: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    source_mask: Tensor | None,
    saved_activations: Tensor,
    total_grad_scores: Tensor,
    grad_context: Tensor | None,
    for_keys: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    grads = allocate_source_grads(keys, score_weight, grad_context, for_keys)
    scoring = query, keys, score_weight, coverage_weight, source_mask, saved_activations
    kernels.pointer_scores_backward(total_grad_scores, grad_context, *scoring, None, *grads)
    return grads


def _reduce_step_records(
    shared: tuple[Any, ...], records: list[Record], needs_input_grad: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The steps are independent once their score gradients are known, so they are concatenated into one call."""
    keys, values, *scoring = shared
    backends, queries, activations, score_grads, grad_contexts = zip(*records, strict=True)
    has_fixed_beam_count = len({query.shape[0] for query in queries}) == 1

    def concatenate_steps(steps: Sequence[Tensor]) -> Tensor:
        """Concatenates [...,B*K,1,width] along T. If K varies, each is first viewed as [...,B,K,width]."""
        if not has_fixed_beam_count:
            steps = [step.squeeze(-2).unflatten(-2, (len(keys), -1)) for step in steps]
        return torch.cat(list(steps), dim=-2)

    grad_context = None
    if values is not None and needs_input_grad[1]:
        pairs = zip(queries, grad_contexts, strict=True)
        grad_context = concatenate_steps(
            [q.new_zeros((len(q), 1, values.shape[2])) if grad is None else grad for q, grad in pairs]
        )
    for_keys, for_values = get_source_grad_flags(needs_input_grad, grad_context)
    query, *step_tensors = map(concatenate_steps, (queries, activations, score_grads))
    grads = _compute_source_grads(query, keys, *scoring, *step_tensors, grad_context, for_keys, backends[0])
    return reorder_source_grads(grads, for_keys, for_values)
