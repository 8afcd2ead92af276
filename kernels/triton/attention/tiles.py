"""Loads, stores and math on attention tiles. A tile of scores has the shape [BLOCK_OUTER,BLOCK_INNER]."""

import triton
import triton.language as tl

from summ_ops.kernels.triton.attention.bias import add_bias
from summ_ops.kernels.triton.attention.traversal import get_visibility
from summ_ops.kernels.triton.numerics import INF, LOG2_E, compute_tanh
from summ_ops.kernels.triton.views import get_pointers

_GOLDEN_RATIO = tl.constexpr(0x9E3779B9)


@triton.jit
def get_row_pointers(tensor, problem, row, head, tile):
    """Returns pointers [positions,BLOCK_D] into a view whose last stride is 1, for an outer or inner tile.

    The offsets of consecutive positions are 32-bit and loop-invariant, so that only one scalar address changes.
    """
    offsets = tile.offsets.to(tl.int64) if problem.HAS_LARGE_STRIDES else tile.offsets
    offsets = offsets[:, None] * tensor[3] + tl.arange(0, problem.BLOCK_D)[None, :]
    if offsets.dtype == tl.int32:
        offsets = offsets.to(tl.uint32)  # needs no register for the sign extension
    return get_pointers(tensor, (row, head, tile.origin)) + offsets


@triton.jit
def _load_rows(tensor, problem, row, head, tile, mask):
    """Loads from an aligned view, with zeros past the head width and where `mask` is false."""
    in_bounds = mask[:, None] & (tl.arange(0, problem.BLOCK_D)[None, :] < (problem.WIDTH + 15) // 16 * 16)
    return tl.load(get_row_pointers(tensor, problem, row, head, tile), in_bounds, 0.0)


@triton.jit
def load_outer_rows(tensor, problem, tile):
    return _load_rows(tensor, problem, tile.row, tile.head, tile, tile.valid)


@triton.jit
def load_inner_rows(tensor, problem, tile, head, inner):
    return _load_rows(tensor, problem, tile.row, head, inner, inner.mask)


@triton.jit
def store_outer_rows(tensor, problem, tile, values):
    """Stores the tile's rows, with zeros at padding, in a view [B * split_count,H,L,D]."""
    pointers = get_row_pointers(tensor, problem, tile.row * tile.split_count + tile.split, tile.head, tile)
    in_bounds = tile.store_mask[:, None] & (tl.arange(0, problem.BLOCK_D)[None, :] < problem.WIDTH)
    if problem.queries.valid is not None or problem.keys.valid is not None:
        values = tl.where(tile.valid[:, None], values, 0.0)
    tl.store(pointers, values, in_bounds)


@triton.jit
def accumulate_dot(total, problem, weights, rows):
    """Returns `total + weights @ rows`, with `weights` cast to the dtype of `rows`."""
    return tl.dot(weights.to(rows.dtype), rows, total, input_precision=problem.PRECISION)


@triton.jit
def multiply_rows(problem, outer, inner):
    """Returns `outer @ inner.T`."""
    if problem.BLOCK_D > 128 and outer.dtype == tl.float32:
        # The tile has too few rows to split among warps, and a full head would spill, so split D among 8 warps.
        left = outer.reshape(outer.shape[0], 8, problem.BLOCK_D // 8).permute(1, 0, 2)
        right = inner.reshape(inner.shape[0], 8, problem.BLOCK_D // 8).permute(1, 2, 0)
        result = tl.sum(tl.dot(left, right, input_precision=problem.PRECISION), 0)
    else:
        result = tl.dot(outer, tl.trans(inner), input_precision=problem.PRECISION)
    return result


@triton.jit
def compute_scores(problem, tile, inner, head, outer_rows, inner_rows, KEYS_OUTER: tl.constexpr):
    """Returns the masked scores, a positive factor that converts them to base 2, and the slope of the softcap."""
    scores, factor, cap_slope = multiply_rows(problem, outer_rows, inner_rows), 1.0, 1.0
    if problem.softcap is not None:
        capped = compute_tanh(scores * (problem.scale / problem.softcap), outer_rows.dtype)
        scores, cap_slope = capped * (problem.softcap * LOG2_E), 1 - capped * capped
    elif problem.DEFERS_SCALE:
        factor = problem.scale * LOG2_E
    else:
        scores *= problem.scale * LOG2_E
    if problem.bias is not None:
        scores = add_bias(scores, problem, tile, inner, head, KEYS_OUTER)
    if inner.is_edge:
        scores = tl.where(get_visibility(inner), scores, -INF)
    return scores, factor, cap_slope


@triton.jit
def _hash_uint32(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def apply_dropout(values, problem, tile, inner, head, KEYS_OUTER: tl.constexpr):
    """Zeroes the elements that kernels/reference/dropout.py drops. The caller applies `problem.dropout_scale`."""
    if problem.seed is not None:
        queries, keys = tile.positions[:, None], inner.positions[None, :]
        if KEYS_OUTER:
            queries, keys = keys, queries
        head_hash = _hash_uint32((tl.load(problem.seed) + tile.row * problem.head_count + head).to(tl.uint32))
        rows = _hash_uint32(
            head_hash ^ (tl.load(problem.seed + 1).to(tl.uint32) + queries.to(tl.uint32) * _GOLDEN_RATIO)
        )
        hashes = _hash_uint32(rows + keys.to(tl.uint32) * _GOLDEN_RATIO) >> 8
        values = tl.where(hashes.to(tl.int32) >= problem.dropout_threshold, values, 0.0)
    return values
