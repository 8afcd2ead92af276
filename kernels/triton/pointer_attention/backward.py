"""The pointer attention backward pass: a reverse scan over [R,T,S] tensors, then two kernels that recompute tanh."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.launch import ceil_div, launch_kernel
from summ_ops.kernels.triton.numerics import compute_tanh
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.pointer_attention.batched_gemm import group_rows_by_source, run_batched_gemm
from summ_ops.kernels.triton.tuning import get_tuned_config
from summ_ops.kernels.triton.views import get_pointers, get_program_id, get_valid_mask, load_float, make_view

_SCAN_CONFIG = {"BLOCK": 512, "num_warps": 8}
_QUERY_CONFIG = {"BLOCK_S": 32, "BLOCK_A": 64, "num_warps": 4}
_KEYS_CONFIG = {"BLOCK_S": 32, "BLOCK_A": 64, "num_warps": 4}


@cache_launch_plan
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
    _, row_count, steps, length = saved_activations.shape
    if row_count == 0:
        return
    context_term = None
    if grad_context is not None and values is not None:
        context_term = total_grad_scores  # the scan overwrites it step by step
        run_batched_gemm(group_rows_by_source(grad_context, values.shape[0]), values.mT, context_term)
    beam_count = 1 if source_mask is None else row_count // source_mask.shape[0]
    grads = context_term, grad_attention, grad_scores, grad_final_coverage, grad_coverage_loss
    arguments = *map(make_view, (*grads, source_mask, saved_activations)), total_grad_scores, grad_coverage
    launch_kernel(_scan_pointer_steps_backward, row_count, *arguments, beam_count, steps, length, **_SCAN_CONFIG)


def pointer_scores_backward(*arguments: Any) -> None:
    """Sums the weights' partial gradients with a torch operator, which cannot be part of the launch plan."""
    *inputs, grad_query, grad_keys, grad_weights, grad_values = arguments
    keys, partials = inputs[3], None
    if grad_keys is not None and grad_weights is not None:
        source_count, length, width = keys.shape
        tile_count = ceil_div(length, (_KEYS_CONFIG | get_tuned_config("keys_grad", keys.dtype))["BLOCK_S"])
        partials = grad_weights.new_empty((source_count * tile_count, 2, width))
    inputs += grad_query, grad_keys, partials, grad_values
    _launch_input_grads(*inputs)
    if partials is not None:
        torch.sum(partials, 0, out=grad_weights)


@cache_launch_plan
def _launch_input_grads(
    total_grad_scores: Tensor,
    grad_context: Tensor | None,
    query: Tensor,
    keys: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    source_mask: Tensor | None,
    activations: Tensor,
    grad_query: Tensor | None,
    grad_keys: Tensor | None,
    partials: Tensor | None,
    grad_values: Tensor | None,
) -> None:
    row_count, steps, width = query.shape
    source_count, length, _ = keys.shape
    tensors = total_grad_scores, query, keys, score_weight, coverage_weight, source_mask, activations
    inputs = tuple(map(make_view, tensors))
    sizes = row_count // max(source_count, 1), steps, length, width
    if grad_query is not None:
        config = _QUERY_CONFIG | get_tuned_config("query_grad", keys.dtype)
        program_count = row_count * steps * ceil_div(width, config["BLOCK_A"])
        launch_kernel(_compute_pointer_query_grad, program_count, *inputs, grad_query, *sizes, **config)
    if partials is not None:
        config = _KEYS_CONFIG | get_tuned_config("keys_grad", keys.dtype)
        program_count = len(partials) * ceil_div(width, config["BLOCK_A"])
        launch_kernel(_compute_pointer_keys_grad, program_count, *inputs, grad_keys, partials, *sizes, **config)
    if grad_values is not None and grad_context is not None:
        attention = group_rows_by_source(activations[0], source_count)
        grad_rows = group_rows_by_source(grad_context, source_count)
        run_batched_gemm(attention.mT, grad_rows, grad_values, row_mask=source_mask)


@triton.jit
def compute_step_grads(context_term, grad_attention, grad_loss, activations, running_grad, row, step, positions, valid):
    """Returns a step's attention, its total gradient, and the coverage gradient without its term through the scores."""
    attention = load_float(activations, (0, row, step, positions), valid)
    d_coverage = tl.load(running_grad + positions, valid, 0.0)
    d_attention = d_coverage + load_float(context_term, (row, step, positions), valid)
    d_attention += load_float(grad_attention, (row, step, positions), valid)
    if grad_loss is not None:
        step_coverage = load_float(activations, (1, row, step, positions), valid)
        grad_overlap = tl.where(valid, tl.load(get_pointers(grad_loss, (row, step))), 0.0)
        attention_is_less = tl.where(attention == step_coverage, 0.5, tl.where(attention < step_coverage, 1.0, 0.0))
        d_attention += grad_overlap * attention_is_less
        d_coverage += grad_overlap * (1 - attention_is_less)
    return attention, d_attention, d_coverage


@triton.jit(do_not_specialize=["beam_count", "steps", "length"])
def _scan_pointer_steps_backward(
    context_term,
    grad_attention,
    grad_scores,
    grad_final_coverage,
    grad_coverage_loss,
    source_mask,
    activations,
    total_grad_scores,
    grad_coverage,
    beam_count,
    steps,
    length,
    BLOCK: tl.constexpr,
):
    """Each program scans one row. `grad_coverage` holds the running coverage gradient, guarded by barriers."""
    row = get_program_id()
    source, running_grad = row // beam_count, grad_coverage + row * length
    for start in range(0, length, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        valid = get_valid_mask(source_mask, source, positions, length)
        final_grad = load_float(grad_final_coverage, (row, positions), valid)
        tl.store(running_grad + positions, final_grad, positions < length)

    for iteration in range(steps):
        step = steps - 1 - iteration
        tl.debug_barrier()
        weighted = tl.full((BLOCK,), 0.0, tl.float32)
        for start in range(0, length, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            valid = get_valid_mask(source_mask, source, positions, length)
            attention, d_attention, d_coverage = compute_step_grads(
                context_term, grad_attention, grad_coverage_loss, activations, running_grad, row, step, positions, valid
            )
            weighted += attention * d_attention
        mean = tl.sum(weighted, 0)

        for start in range(0, length, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            valid = get_valid_mask(source_mask, source, positions, length)
            attention, d_attention, d_coverage = compute_step_grads(
                context_term, grad_attention, grad_coverage_loss, activations, running_grad, row, step, positions, valid
            )
            slope = load_float(activations, (2, row, step, positions), valid)
            grad = tl.where(valid, attention * (d_attention - mean), 0.0)
            grad += load_float(grad_scores, (row, step, positions), valid)
            tl.debug_barrier()
            tl.store(total_grad_scores + (row * steps + step) * length + positions, grad, positions < length)
            tl.store(running_grad + positions, d_coverage + grad * slope, positions < length)


@triton.jit
def compute_query_grad(
    get_score_grads: tl.constexpr, operands, scoring, source, row, step, a, length, width, BLOCK_S, STAGES: tl.constexpr
):
    """Returns columns `a` of one step's query gradient.

    `get_score_grads(operands, row, step, positions, length)` returns the score gradients and a mask of the valid ones.
    """
    query, keys, score_weight, coverage_weight, activations = scoring
    in_bounds = a < width
    step_query = load_float(query, (row, step, a), in_bounds)
    coverage_scale = load_float(coverage_weight, (a,), in_bounds)

    grad_sum = tl.full((BLOCK_S, a.shape[1]), 0.0, tl.float32)
    for start in tl.range(0, length, BLOCK_S, num_stages=STAGES):
        positions = start + tl.arange(0, BLOCK_S)[:, None]
        total = load_float(keys, (source, positions, a), (positions < length) & in_bounds) + step_query
        if coverage_weight is not None:
            total += load_float(activations, (1, row, step, positions), positions < length) * coverage_scale
        hidden = compute_tanh(total, keys[0].dtype.element_ty)
        grad, is_valid = get_score_grads(operands, row, step, positions, length)
        grad_sum = tl.where(is_valid, grad_sum + grad * (1 - hidden * hidden), grad_sum)
    return tl.sum(grad_sum, 0)[None, :] * load_float(score_weight, (a,), in_bounds)


@triton.jit
def _load_score_grads(operands, row, step, positions, length):
    total_grad_scores, source_mask, source = operands
    grad = load_float(total_grad_scores, (row, step, positions), positions < length)
    return grad, get_valid_mask(source_mask, source, positions, length)


@triton.jit(do_not_specialize=["beam_count", "steps", "length"])
def _compute_pointer_query_grad(
    total_grad_scores,
    query,
    keys,
    score_weight,
    coverage_weight,
    source_mask,
    activations,
    grad_query,
    beam_count,
    steps,
    length,
    width,
    BLOCK_S: tl.constexpr,
    BLOCK_A: tl.constexpr,
):
    """Each program computes BLOCK_A columns of one step's query gradient, summed over positions."""
    tile, tile_count = get_program_id(), tl.cdiv(width, BLOCK_A)
    row, step = tile // tile_count // steps, tile // tile_count % steps
    source, a = row // beam_count, tile % tile_count * BLOCK_A + tl.arange(0, BLOCK_A)[None, :]
    scoring = query, keys, score_weight, coverage_weight, activations
    operands = total_grad_scores, source_mask, source
    grad = compute_query_grad(_load_score_grads, operands, scoring, source, row, step, a, length, width, BLOCK_S, None)
    tl.store(grad_query + (row * steps + step) * width + a, grad, a < width)


@triton.jit(do_not_specialize=["beam_count", "steps", "length"])
def _compute_pointer_keys_grad(
    total_grad_scores,
    query,
    keys,
    score_weight,
    coverage_weight,
    source_mask,
    activations,
    grad_keys,
    partials,
    beam_count,
    steps,
    length,
    width,
    BLOCK_S: tl.constexpr,
    BLOCK_A: tl.constexpr,
):
    """Each program keeps one tile of keys in registers, and sums its gradient over all steps and beams.

    `partials` [position tiles,2,A] receives the tile's terms of the `score_weight` and `coverage_weight` gradients.
    """
    tile, tile_count, position_tiles = get_program_id(), tl.cdiv(width, BLOCK_A), tl.cdiv(length, BLOCK_S)
    partial_id, a = tile // tile_count, tile % tile_count * BLOCK_A + tl.arange(0, BLOCK_A)[None, :]
    source = partial_id // position_tiles
    positions = partial_id % position_tiles * BLOCK_S + tl.arange(0, BLOCK_S)[:, None]
    in_bounds, in_source = a < width, positions < length
    key = load_float(keys, (source, positions, a), in_source & in_bounds)
    coverage_scale = load_float(coverage_weight, (a,), in_bounds)
    clamped = tl.minimum(positions, length - 1)  # cheaper than a mask

    d_key = tl.full((BLOCK_S, BLOCK_A), 0.0, tl.float32)
    d_score_weight = tl.full((BLOCK_S, BLOCK_A), 0.0, tl.float32)
    d_coverage_weight = tl.full((BLOCK_S, BLOCK_A), 0.0, tl.float32)
    for beam in range(beam_count):
        row = source * beam_count + beam
        for step in range(steps):
            total = key + load_float(query, (row, step, a), in_bounds)
            grad = tl.load(get_pointers(total_grad_scores, (row, step, clamped)))
            if coverage_weight is not None:
                step_coverage = tl.load(get_pointers(activations, (1, row, step, clamped)))
                total += step_coverage * coverage_scale
            hidden = compute_tanh(total, keys[0].dtype.element_ty)
            derivative = 1 - hidden * hidden
            d_key += grad * derivative
            d_score_weight += grad * hidden
            if coverage_weight is not None:
                d_coverage_weight += (grad * step_coverage) * derivative

    # No reduction has crossed positions yet, so NaN from padding can still be masked out.
    valid = get_valid_mask(source_mask, source, positions, length)
    score_scale = load_float(score_weight, (a,), in_bounds)
    offsets = (source * length + positions) * width + a
    tl.store(grad_keys + offsets, tl.where(valid, d_key * score_scale, 0.0), in_source & in_bounds)
    out = partials + partial_id * 2 * width + a
    tl.store(out, tl.sum(tl.where(valid, d_score_weight, 0.0), 0)[None, :], in_bounds)
    tl.store(out + width, tl.sum(tl.where(valid, d_coverage_weight, 0.0), 0)[None, :] * score_scale, in_bounds)
