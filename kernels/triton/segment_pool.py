"""Segment pooling. A weight of 0 masks the load of its token, so padding is never read."""

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.attention.position_index import build_position_index, get_position, get_rank
from summ_ops.kernels.triton.launch import ceil_div, launch_kernel
from summ_ops.kernels.triton.numerics import INF, get_safe_max, get_safe_sum, init_exp_sum, update_exp_sum
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.views import get_program_id, get_valid_mask, load_float, make_view

_TILE_CONFIG = {"BLOCK_N": 16, "BLOCK_E": 256, "maxnreg": 255}
_SIZES = ["length", "count", "size", "stride"]  # N, M, `kernel_size` and `stride`


@cache_launch_plan
def segment_pool_forward(
    tokens: Tensor,
    importance: Tensor | None,
    mask: Tensor | None,
    stride: int,
    segments: Tensor,
    segment_mask: Tensor,
    weights: Tensor,
) -> None:
    row_count, length, width = tokens.shape
    inputs = make_view(tokens), make_view(importance), make_view(mask), build_position_index(mask)
    program_count = row_count * weights.shape[1] * _count_column_blocks(width)
    outputs, sizes = (segments, segment_mask, weights), (length, *weights.shape[1:], stride, width)
    launch_kernel(_pool_segments, program_count, *inputs, *outputs, *sizes, **_TILE_CONFIG)


@cache_launch_plan
def segment_pool_backward(
    grad_segments: Tensor,
    tokens: Tensor | None,
    weights: Tensor,
    mask: Tensor | None,
    stride: int,
    grad_tokens: Tensor,
    grad_importance: Tensor | None,
) -> None:
    row_count, length, width = grad_tokens.shape
    inputs = make_view(grad_segments), weights.contiguous(), build_position_index(mask)
    arguments = *inputs, length, *weights.shape[1:], stride, width
    grad_weights = means = None
    if grad_importance is not None:
        grad_weights, means = weights.new_empty(weights.shape), weights.new_empty(weights.shape[:2])
        operands = make_view(tokens), grad_weights, means
        launch_kernel(_compute_pool_weights_grad, means.numel(), *arguments, *operands, **_TILE_CONFIG)
    program_count = row_count * ceil_div(length, _TILE_CONFIG["BLOCK_N"]) * _count_column_blocks(width)
    grads = grad_weights, means, grad_tokens, grad_importance
    launch_kernel(_compute_pool_tokens_grad, program_count, *arguments, *grads, **_TILE_CONFIG)


def _count_column_blocks(width: int) -> int:
    """Returns at least 1, because the first block also writes the outputs that have no E dimension."""
    return max(ceil_div(width, _TILE_CONFIG["BLOCK_E"]), 1)


@triton.jit
def _locate_block(width, BLOCK_E: tl.constexpr):
    """Returns this program's segment or tile index, its columns, and whether they are the first column block."""
    column_blocks = tl.maximum(tl.cdiv(width, BLOCK_E), 1)
    block = tl.program_id(0) % column_blocks
    return get_program_id() // column_blocks, block * BLOCK_E + tl.arange(0, BLOCK_E)[None, :], block == 0


@triton.jit
def _get_row_start(index, row, length):
    """Returns the position of the row's first valid token, or 0 if it has none."""
    start = 0
    if index is not None:
        start = get_position(index, row, length, 0, get_rank(index, row, length, length) > 0)
    return start


@triton.jit
def _load_scores(importance, mask, row, positions, end):
    valid = get_valid_mask(mask, row, positions, end)
    return tl.where(valid, load_float(importance, (row, positions), valid), -INF)


@triton.jit(do_not_specialize=_SIZES)
def _pool_segments(
    tokens,
    importance,
    mask,
    index,
    segments,
    segment_mask,
    weights,
    length,
    count,
    size,
    stride,
    width: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    """Each program pools BLOCK_E columns of one segment, and recomputes the segment's softmax."""
    segment, e, is_first_block = _locate_block(width, BLOCK_E)
    row, m = segment // count, segment % count
    first = _get_row_start(index, row, length) + m * stride
    has_more = get_rank(index, row, length, first - stride + size) < get_rank(index, row, length, length)
    end = tl.where((m == 0) | has_more, tl.minimum(first + size, length), first)

    row_max, row_sum = init_exp_sum()
    for start in range(0, size, BLOCK_N):
        scores = _load_scores(importance, mask, row, first + start + tl.arange(0, BLOCK_N), end)
        row_max, row_sum = update_exp_sum(row_max, row_sum, scores, 1.0)
    tl.store(segment_mask + segment, row_sum != 0, is_first_block)

    pooled = tl.full((BLOCK_N, BLOCK_E), 0.0, tl.float32)
    for start in range(0, size, BLOCK_N):
        i = start + tl.arange(0, BLOCK_N)[:, None]
        scores = _load_scores(importance, mask, row, first + i, end)
        weight = tl.where(scores == -INF, 0.0, tl.exp(scores - get_safe_max(row_max)) / get_safe_sum(row_sum))
        pooled += weight * load_float(tokens, (row, first + i, e), (weight != 0) & (e < width))
        if is_first_block:
            tl.store(weights + segment * size + i, weight, i < size)
    tl.store(segments + segment * width + e, tl.sum(pooled, 0)[None, :], e < width)


@triton.jit(do_not_specialize=_SIZES)
def _compute_pool_weights_grad(
    grad_segments,
    weights,
    index,
    length,
    count,
    size,
    stride,
    width: tl.constexpr,
    tokens,
    grad_weights,
    means,
    BLOCK_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    """Each program computes the gradients of one segment's weights, and their weighted mean."""
    segment = get_program_id()
    row, m = segment // count, segment % count
    first = _get_row_start(index, row, length) + m * stride
    weighted = tl.full((BLOCK_N,), 0.0, tl.float32)
    for start in range(0, size, BLOCK_N):
        i = start + tl.arange(0, BLOCK_N)
        weight = tl.load(weights + segment * size + i, i < size, 0.0)
        products = tl.full((BLOCK_N, BLOCK_E), 0.0, tl.float32)
        for column in range(0, width, BLOCK_E):
            e = column + tl.arange(0, BLOCK_E)[None, :]
            token_tile = load_float(tokens, (row, first + i[:, None], e), (weight[:, None] != 0) & (e < width))
            # Broadcast the load: a single row would get another layout, which needs a shared-memory conversion.
            products += token_tile * load_float(grad_segments, (row, m, e.broadcast_to(BLOCK_N, BLOCK_E)), e < width)
        grad = tl.sum(products, 1)
        tl.store(grad_weights + segment * size + i, grad, i < size)
        weighted += weight * grad
    tl.store(means + segment, tl.sum(weighted, 0))


@triton.jit(do_not_specialize=_SIZES)
def _compute_pool_tokens_grad(
    grad_segments,
    weights,
    index,
    length,
    count,
    size,
    stride,
    width: tl.constexpr,
    grad_weights,
    means,
    grad_tokens,
    grad_importance,
    BLOCK_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    """Each program gathers the gradients of one tile of tokens from the segments that contain them, last to first."""
    tile, e, is_first_block = _locate_block(width, BLOCK_E)
    tile_count = tl.cdiv(length, BLOCK_N)
    row, n = tile // tile_count, (tile % tile_count).to(length.dtype) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    in_bounds, from_start = n < length, n - _get_row_start(index, row, length)
    last_segment = tl.where(from_start < 0, -1, tl.minimum(from_start // stride, count - 1))
    d_tokens, d_importance = tl.full((BLOCK_N, BLOCK_E), 0.0, tl.float32), tl.full((BLOCK_N, 1), 0.0, tl.float32)
    for offset in range(tl.minimum(tl.cdiv(size, stride), count)):
        m = last_segment - offset
        segment, i = row * count + m, from_start - m * stride
        weight = tl.load(weights + segment * size + i, in_bounds & (m >= 0) & (i < size), 0.0)
        in_segment = weight != 0
        d_tokens += weight * load_float(grad_segments, (row, m, e), in_segment & (e < width))
        if grad_importance is not None:
            grad = tl.load(grad_weights + segment * size + i, in_segment, 0.0)
            d_importance += weight * (grad - tl.load(means + segment, in_segment, 0.0))
    tl.store(grad_tokens + (row * length + n) * width + e, d_tokens, in_bounds & (e < width))
    if grad_importance is not None and is_first_block:
        tl.store(grad_importance + row * length + n, d_importance, in_bounds)
