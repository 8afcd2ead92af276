"""Splits each window among several programs if the outer tiles alone do not fill the GPU, and merges their results.

Partial results are float32 [B * split_count,H,L,D], and are merged in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.attention.problem import get_block_width
from summ_ops.kernels.triton.launch import ceil_div, launch_kernel
from summ_ops.kernels.triton.numerics import INF, get_safe_max, get_safe_sum
from summ_ops.kernels.triton.views import get_pointers, get_program_id, make_view

_TARGET_PROGRAM_COUNT = 8 * 132  # fills an H100; constant, so that every GPU sums in the same order
_MIN_SPLIT_LENGTH = 512
_BLOCK_ROWS = 8
_UNSPECIALIZED = ["split_count", "length"]


def count_splits(program_count: int, window_length: int) -> int:
    return max(min(_TARGET_PROGRAM_COUNT // max(program_count, 1), window_length // _MIN_SPLIT_LENGTH), 1)


def merge_outputs(
    partials: Tensor, partial_statistics: Tensor, out: Tensor, statistics: Tensor, split_count: int
) -> None:
    """Averages the splits' outputs, weighted by their softmax denominators."""
    arguments = partials, partial_statistics, make_view(out), statistics, split_count, *out.shape[1:3]
    launch_kernel(_merge_attention_outputs, _count_programs(out), *arguments, **_get_constants(out))


def sum_grads(k_partials: Tensor, v_partials: Tensor, grad_k: Tensor, grad_v: Tensor, split_count: int) -> None:
    arguments = k_partials, v_partials, make_view(grad_k), make_view(grad_v), split_count, *grad_k.shape[1:3]
    launch_kernel(_reduce_attention_grad_kv, _count_programs(grad_k), *arguments, **_get_constants(grad_k))


def _count_programs(tensor: Tensor) -> int:
    return tensor.shape[0] * tensor.shape[1] * ceil_div(tensor.shape[2], _BLOCK_ROWS)


def _get_constants(tensor: Tensor) -> dict[str, int]:
    return {"WIDTH": tensor.shape[3], "BLOCK_ROWS": _BLOCK_ROWS, "BLOCK_D": get_block_width(tensor.shape[3])}


@triton.jit
def _locate_rows(split_count, head_count, length, WIDTH, BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr):
    """Returns this program's index into the result, its mask, and its row offsets in the first split."""
    tile_count = tl.cdiv(length, BLOCK_ROWS)
    row, head = get_program_id() // tile_count // head_count, get_program_id() // tile_count % head_count
    positions = (get_program_id() % tile_count * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    columns = tl.arange(0, BLOCK_D)[None, :]
    offsets = (row * split_count * head_count + head) * length + positions
    return (row, head, positions, columns), (positions < length) & (columns < WIDTH), offsets


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _merge_attention_outputs(
    partials,
    partial_statistics,
    out,
    statistics,
    split_count,
    head_count,
    length,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    index, mask, offsets = _locate_rows(split_count, head_count, length, WIDTH, BLOCK_ROWS, BLOCK_D)
    row, head, positions, columns = index
    in_range = positions < length
    row_max, row_sum = tl.full(offsets.shape, -INF, tl.float32), tl.full(offsets.shape, 0.0, tl.float32)
    output = tl.full(mask.shape, 0.0, tl.float32)
    for _ in tl.range(split_count, num_stages=4):
        split_max = tl.load(partial_statistics + 2 * offsets, in_range, 0.0)
        split_log_sum = tl.load(partial_statistics + 2 * offsets + 1, in_range, 0.0)
        new_max = tl.maximum(row_max, split_max)
        shift = get_safe_max(new_max)
        weight, rescale = tl.exp2((split_max - shift) + split_log_sum), tl.exp2(row_max - shift)
        output = output * rescale + weight * tl.load(partials + offsets * WIDTH + columns, mask, 0.0)
        row_max, row_sum = new_max, row_sum * rescale + weight
        offsets += tl.cast(length, tl.int64) * head_count
    row_sum = get_safe_sum(row_sum)
    tl.store(get_pointers(out, index), output / row_sum, mask)
    pointers = statistics + 2 * ((row * head_count + head) * length + positions)
    tl.store(pointers, row_max, in_range)
    tl.store(pointers + 1, tl.log2(row_sum), in_range)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _reduce_attention_grad_kv(
    k_partials,
    v_partials,
    grad_k,
    grad_v,
    split_count,
    head_count,
    length,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    index, mask, offsets = _locate_rows(split_count, head_count, length, WIDTH, BLOCK_ROWS, BLOCK_D)
    d_k, d_v = tl.full(mask.shape, 0.0, tl.float32), tl.full(mask.shape, 0.0, tl.float32)
    for _ in range(split_count):
        d_k += tl.load(k_partials + offsets * WIDTH + index[3], mask, 0.0)
        d_v += tl.load(v_partials + offsets * WIDTH + index[3], mask, 0.0)
        offsets += tl.cast(length, tl.int64) * head_count
    tl.store(get_pointers(grad_k, index), d_k, mask)
    tl.store(get_pointers(grad_v, index), d_v, mask)
