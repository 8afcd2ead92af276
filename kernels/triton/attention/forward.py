"""The attention forward pass: an online softmax over the keys that are visible to a tile of queries."""

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.interface import AttentionOptions
from summ_ops.kernels.triton.attention.problem import UNSPECIALIZED, build_problem, make_aligned_view
from summ_ops.kernels.triton.attention.splits import count_splits, merge_outputs
from summ_ops.kernels.triton.attention.tiles import (
    accumulate_dot,
    apply_dropout,
    compute_scores,
    load_inner_rows,
    load_outer_rows,
    store_outer_rows,
)
from summ_ops.kernels.triton.attention.tilings import get_tiling, get_window_length
from summ_ops.kernels.triton.attention.traversal import Window, locate_outer_tile, visit_inner_tiles
from summ_ops.kernels.triton.launch import launch_kernel
from summ_ops.kernels.triton.numerics import INF, LOG2_E, get_safe_max, get_safe_sum
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.views import make_view


@cache_launch_plan
def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, out: Tensor, softmax_statistics: Tensor
) -> None:
    window_length = get_window_length(options, k.shape[2])
    tiling, (problem, *sizes) = get_tiling("attend", q, options), build_problem(options, q, k, v, out)
    program_count = tiling.count_programs(q, problem.queries)
    split_count = count_splits(program_count, window_length) if q.shape[2] <= tiling.block_outer else 1
    outputs = [out, softmax_statistics]
    if split_count > 1:
        outputs = [softmax_statistics.new_empty((len(q) * split_count, *x.shape[1:])) for x in outputs]
    arguments = (
        problem,
        *sizes,
        split_count if split_count > 1 else None,
        *map(make_aligned_view, (q, k, v)),
        make_view(outputs[0]),
        outputs[1],
    )
    launch_kernel(_compute_attention, program_count * split_count, *arguments, **tiling.get_launch_options())
    if split_count > 1:
        merge_outputs(outputs[0], outputs[1], out, softmax_statistics, split_count)


@triton.jit
def _accumulate_output(state, problem, tile, inner, q_rows, k, v):
    row_max, row_sum, output = state
    key_head = tile.head // problem.group_size
    k_rows = load_inner_rows(k, problem, tile, key_head, inner)
    scores, factor, _ = compute_scores(problem, tile, inner, tile.head, q_rows, k_rows, False)
    new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
    shift = get_safe_max(new_max)
    weights, rescale = tl.exp2(scores * factor - shift[:, None]), tl.exp2(row_max - shift)
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    retained = apply_dropout(weights, problem, tile, inner, tile.head, False)
    v_rows = load_inner_rows(v, problem, tile, key_head, inner)
    return new_max, row_sum, accumulate_dot(output * rescale[:, None], problem, retained, v_rows)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _compute_attention(
    problem,
    query_count,
    key_count,
    window_left,
    window_right,
    split_count,
    q,
    k,
    v,
    out,
    statistics,
    BLOCK_OUTER: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
):
    """Writes `out` [B * split_count,H,N,D] and `statistics`. A split that sees nothing has a row maximum of -inf."""
    tile = locate_outer_tile(problem.queries, problem.head_count, query_count, split_count, BLOCK_OUTER)
    if tile.is_empty:
        return
    q_rows = load_outer_rows(q, problem, tile)
    row_max, row_sum = tl.full((BLOCK_OUTER,), -INF, tl.float32), tl.full((BLOCK_OUTER,), 0.0, tl.float32)
    if problem.sinks is not None:
        row_max = tl.where(tile.split == 0, tl.load(problem.sinks + tile.head) * LOG2_E, row_max)
        row_sum = tl.where(row_max == -INF, 0.0, 1.0)
    state = row_max, row_sum, tl.full(q_rows.shape, 0.0, tl.float32)
    window = Window(key_count, key_count - query_count, window_left, window_right)
    row_max, row_sum, output = visit_inner_tiles(
        _accumulate_output, state, (q_rows, k, v), problem, tile, window, BLOCK_INNER, False
    )
    row_sum = get_safe_sum(row_sum)
    store_outer_rows(out, problem, tile, output * (problem.dropout_scale / row_sum)[:, None])
    offsets = (
        (tile.row * tile.split_count + tile.split) * problem.head_count + tile.head
    ) * query_count + tile.positions
    tl.store(statistics + 2 * offsets, tl.where(tile.valid, row_max, -INF), tile.store_mask)
    tl.store(statistics + 2 * offsets + 1, tl.where(tile.valid, tl.log2(row_sum), 0.0), tile.store_mask)
