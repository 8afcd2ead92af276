"""The attention backward pass. Separate kernels compute grad_q and grad_k, grad_v, so that neither needs atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.interface import AttentionOptions
from summ_ops.kernels.triton.attention.bias import accumulate_bias_grad, store_end_sums
from summ_ops.kernels.triton.attention.head_sums import create_sums, get_sums_row, reduce_sums
from summ_ops.kernels.triton.attention.problem import UNSPECIALIZED, build_problem, make_aligned_view
from summ_ops.kernels.triton.attention.splits import count_splits, sum_grads
from summ_ops.kernels.triton.attention.tiles import (
    accumulate_dot,
    apply_dropout,
    compute_scores,
    load_inner_rows,
    load_outer_rows,
    multiply_rows,
    store_outer_rows,
)
from summ_ops.kernels.triton.attention.tilings import get_tiling, get_window_length
from summ_ops.kernels.triton.attention.traversal import Window, locate_outer_tile, visit_inner_tiles
from summ_ops.kernels.triton.launch import ceil_div, launch_kernel
from summ_ops.kernels.triton.numerics import INF, LOG2_E, create_accumulator, get_safe_max
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.views import make_view


@cache_launch_plan
def attention_backward(
    grad_out: Tensor,
    out: Tensor,
    softmax_statistics: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_relative_bias: Tensor | None,
    grad_sinks: Tensor | None,
) -> None:
    problem, *sizes = build_problem(options, q, k, v, out, grad_out, grad_q, grad_k, grad_v)
    row_count, head_count, query_count, _ = q.shape
    allocate = softmax_statistics.new_empty
    # For each query: the exponent's shift, `sum(grad_out * out)`, and the log-sum if the shift does not include it.
    row_terms = allocate((row_count, head_count, query_count, 4))
    arguments = problem, *sizes, *map(make_aligned_view, (q, k, v, grad_out)), row_terms

    tiling = get_tiling("grad_q", q, options)
    program_count = tiling.count_programs(q, problem.queries)
    head_grads = grad_relative_bias, grad_sinks
    has_atomics = program_count > 0 and any(grad is not None for grad in head_grads)
    is_deterministic = has_atomics and torch.are_deterministic_algorithms_enabled()
    head_sums = [create_sums(grad, program_count, is_deterministic) for grad in head_grads]
    operands = make_aligned_view(out), softmax_statistics.contiguous(), make_view(grad_q), *head_sums
    config = tiling.get_launch_options() | {"DETERMINISTIC": is_deterministic}
    launch_kernel(_compute_attention_grad_q, program_count, *arguments, *operands, **config)
    for sums, grad in zip(head_sums, head_grads, strict=True):
        reduce_sums(sums, grad, ceil_div(query_count, tiling.block_outer))

    tiling = get_tiling("grad_kv", q, options)
    program_count = tiling.count_programs(k, problem.keys)
    split_count = count_splits(program_count, get_window_length(options, query_count))
    grads = [grad_k, grad_v] if split_count == 1 else [allocate((row_count * split_count, *k.shape[1:])) for _ in "kv"]
    outputs = split_count if split_count > 1 else None, *map(make_view, grads)
    config = tiling.get_launch_options()
    launch_kernel(_compute_attention_grad_kv, program_count * split_count, *arguments, *outputs, **config)
    if split_count > 1:
        sum_grads(grads[0], grads[1], grad_k, grad_v, split_count)


@triton.jit
def _compute_score_grads(problem, tile, inner, head, outer_rows, inner_rows, row_terms, KEYS_OUTER: tl.constexpr):
    """Returns the weights after dropout, and the gradients of the biased and of the scaled scores.

    `outer_rows` and `inner_rows` are (q, grad_out) and (k, v), or the reverse if `KEYS_OUTER`.
    """
    shift, delta, log_sum = row_terms
    scores, factor, cap_slope = compute_scores(problem, tile, inner, head, outer_rows[0], inner_rows[0], KEYS_OUTER)
    exponents = scores * factor - shift
    if not problem.DEFERS_SCALE:
        exponents -= log_sum
    weights = tl.exp2(exponents)
    retained = apply_dropout(weights, problem, tile, inner, head, KEYS_OUTER)
    grad_weights = multiply_rows(problem, outer_rows[1], inner_rows[1])
    if problem.seed is not None:
        grad_weights = apply_dropout(grad_weights, problem, tile, inner, head, KEYS_OUTER) * problem.dropout_scale
    if outer_rows[0].dtype == tl.float32:
        # If `log_sum` is 0, one key has all the weight. That weight's gradient then equals `delta`, and their
        # difference is only TF32 rounding error, so the score gradient is forced to 0.
        weights = tl.where(weights > tl.where(log_sum == 0, 0.5, INF), 0.0, weights)
    grad_scores = weights * (grad_weights - delta)
    return retained, grad_scores, grad_scores * cap_slope


@triton.jit
def _accumulate_grad_q(state, problem, tile, inner, outer_rows, row_terms, k, v, bias_target):
    total, end_sums = state
    key_head = tile.head // problem.group_size
    k_rows = load_inner_rows(k, problem, tile, key_head, inner)
    v_rows = load_inner_rows(v, problem, tile, key_head, inner)
    _, grad_biased, grad_scores = _compute_score_grads(
        problem, tile, inner, tile.head, outer_rows, (k_rows, v_rows), row_terms, False
    )
    if len(bias_target) > 0:
        end_sums = accumulate_bias_grad(end_sums, grad_biased, problem, tile, inner, *bias_target)
    return accumulate_dot(total, problem, grad_scores, k_rows), end_sums


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _compute_attention_grad_q(
    problem,
    query_count,
    key_count,
    window_left,
    window_right,
    q,
    k,
    v,
    grad_out,
    row_terms,
    out,
    statistics,
    grad_q,
    bias_sums,
    sink_sums,
    BLOCK_OUTER: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
    DETERMINISTIC: tl.constexpr,
):
    """Each program writes `grad_q` and `row_terms` for one tile of queries, and adds to the two sums."""
    tile = locate_outer_tile(problem.queries, problem.head_count, query_count, None, BLOCK_OUTER)
    if tile.is_empty:
        return
    head_offset = (tile.row * problem.head_count + tile.head) * query_count
    q_rows, grad_rows = load_outer_rows(q, problem, tile), load_outer_rows(grad_out, problem, tile)
    delta = tl.sum(grad_rows.to(tl.float32) * load_outer_rows(out, problem, tile).to(tl.float32), 1)
    shift = get_safe_max(tl.load(statistics + 2 * (head_offset + tile.positions), tile.valid, 0.0))
    log_sum = tl.load(statistics + 2 * (head_offset + tile.positions) + 1, tile.valid, 0.0)
    if sink_sums is not None:
        sink_weight = tl.exp2((tl.load(problem.sinks + tile.head) * LOG2_E - shift) - log_sum)
        grad_sink = tl.sum(tl.where(tile.valid, -sink_weight * delta, 0.0), 0)
        tl.atomic_add(sink_sums + get_sums_row(tile, DETERMINISTIC), grad_sink, sem="relaxed")
    if problem.DEFERS_SCALE:
        shift += log_sum
    else:  # float32 inputs, or a large bias, would expose the rounding of that sum
        tl.store(row_terms + 4 * (head_offset + tile.positions) + 2, log_sum, tile.store_mask)
    tl.store(row_terms + 4 * (head_offset + tile.positions), shift, tile.store_mask)
    tl.store(row_terms + 4 * (head_offset + tile.positions) + 1, delta, tile.store_mask)

    bias_target = ()  # a tuple of operands cannot hold None in Triton 3.6
    if bias_sums is not None:
        table_row = get_sums_row(tile, DETERMINISTIC)
        grad_table = bias_sums + table_row * (2 * problem.max_distance + 1) + problem.max_distance
        bias_target = grad_table, DETERMINISTIC  # type: ignore[assignment]
    zeros = tl.full((BLOCK_OUTER,), 0.0, tl.float32)
    state = tl.full(q_rows.shape, 0.0, tl.float32), (zeros, zeros)
    outer_rows = q_rows, grad_rows
    operands = outer_rows, (shift[:, None], delta[:, None], log_sum[:, None]), k, v, bias_target
    window = Window(key_count, key_count - query_count, window_left, window_right)
    total, end_sums = visit_inner_tiles(_accumulate_grad_q, state, operands, problem, tile, window, BLOCK_INNER, False)
    store_outer_rows(grad_q, problem, tile, total * problem.scale)
    if bias_sums is not None:
        store_end_sums(end_sums, grad_table, problem)


@triton.jit
def _accumulate_grad_kv(totals, problem, tile, inner, head, row_terms, query_count, outer_rows, q, grad_out):
    q_rows = load_inner_rows(q, problem, tile, head, inner)
    grad_rows = load_inner_rows(grad_out, problem, tile, head, inner)
    pointers = row_terms + 4 * ((tile.row * problem.head_count + head) * query_count + inner.origin) + 4 * inner.offsets
    # One load of at least an element for each thread; smaller ones are repeated by every thread that needs them.
    packed = tl.load(pointers[:, None] + tl.arange(0, 4)[None, :], inner.mask[:, None], 0.0)
    even, odd = tl.split(packed.reshape(packed.shape[0], 2, 2))
    shift, log_sum = tl.split(even)
    delta, _ = tl.split(odd)
    terms = shift[None, :], delta[None, :], log_sum[None, :]
    retained, _grad_biased, grad_scores = _compute_score_grads(
        problem, tile, inner, head, outer_rows, (q_rows, grad_rows), terms, True
    )
    d_v = accumulate_dot(totals[1], problem, retained, grad_rows)
    d_k = accumulate_dot(totals[0], problem, grad_scores, q_rows)
    return d_k, d_v


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _compute_attention_grad_kv(
    problem,
    query_count,
    key_count,
    window_left,
    window_right,
    q,
    k,
    v,
    grad_out,
    row_terms,
    split_count,
    grad_k,
    grad_v,
    BLOCK_OUTER: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
):
    """Writes `grad_k` and `grad_v` [B * split_count,G,M,D], summed over each group of query heads."""
    key_head_count = problem.head_count // problem.group_size
    tile = locate_outer_tile(problem.keys, key_head_count, key_count, split_count, BLOCK_OUTER)
    if tile.is_empty:
        return
    outer_rows = load_outer_rows(k, problem, tile), load_outer_rows(v, problem, tile)
    window = Window(query_count, query_count - key_count, window_right, window_left)
    totals = create_accumulator(outer_rows[0].shape), create_accumulator(outer_rows[0].shape)
    for member in range(problem.group_size):
        # Triton 3.6 loses the constant stride of a view that precedes a scalar in a tuple.
        operands = tile.head * problem.group_size + member, row_terms, query_count, outer_rows, q, grad_out
        totals = visit_inner_tiles(_accumulate_grad_kv, totals, operands, problem, tile, window, BLOCK_INNER, True)
    store_outer_rows(grad_k, problem, tile, totals[0] * problem.scale)
    store_outer_rows(grad_v, problem, tile, totals[1] * problem.dropout_scale)
