"""One decoding step of attention over an indexed KV cache. The beams of a source form one tile and share its keys."""

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton import launch
from summ_ops.kernels.triton.numerics import INF, compute_exp, get_safe_max, get_safe_sum
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.tuning import get_tuned_config
from summ_ops.kernels.triton.views import get_pointers, get_program_id, load_float, make_view

_BLOCK_K = 16  # beams in a tile: the minimum M dimension of `tl.dot`


@cache_launch_plan
def indexed_attention(
    q: Tensor, k: Tensor, v: Tensor, index: Tensor, bias: Tensor | None, scale: float, out: Tensor
) -> None:
    (row_count, head_count, width), (source_count, length) = q.shape, index.shape
    launch.check_width("q", width, launch.MAX_HEAD_WIDTH)
    if out.numel() == 0:
        return
    beam_count, block_d = row_count // source_count, max(1 << (width - 1).bit_length(), 16)
    config = {"BLOCK_L": min(max(8192 // (block_d * q.element_size()), 16), 64), "num_stages": 2, "maxnreg": 255}
    config |= get_tuned_config("attend_indexed", q.dtype, block_d) | launch.ASSERT_OPTIONS
    config |= {"BLOCK_K": _BLOCK_K, "BLOCK_D": block_d}
    arguments = *map(make_view, (q, k, v, index, bias)), out, scale, beam_count, length, len(k), head_count, width
    program_count = source_count * launch.ceil_div(beam_count, _BLOCK_K) * head_count
    precision = launch.get_dot_precision(q.dtype)
    launch.launch_kernel(_compute_indexed_attention, program_count, *arguments, PRECISION=precision, **config)


@triton.jit(do_not_specialize=["beam_count", "length", "key_count"])
def _compute_indexed_attention(
    q,
    k,
    v,
    index,
    bias,
    out,
    scale,
    beam_count,
    length,
    key_count,
    head_count: tl.constexpr,
    width: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
):
    tile, head, tile_count = get_program_id() // head_count, get_program_id() % head_count, tl.cdiv(beam_count, BLOCK_K)
    source, beam = tile // tile_count, tile % tile_count * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
    row, d = source * beam_count + beam, tl.arange(0, BLOCK_D)[None, :]
    queries = tl.load(get_pointers(q, (row, head, d)), (beam < beam_count) & (d < width), 0.0)

    row_max, row_sum = tl.full((BLOCK_K,), -INF, tl.float32), tl.full((BLOCK_K,), 0.0, tl.float32)
    output, max_index = tl.full((BLOCK_K, BLOCK_D), 0.0, tl.float32), tl.full((BLOCK_L,), -1, tl.int64)
    for start in range(0, length, BLOCK_L):
        positions = start + tl.arange(0, BLOCK_L)
        key_indices = tl.load(get_pointers(index, (source, positions)), positions < length, -1)
        max_index = tl.maximum(max_index, key_indices)
        valid = (key_indices >= 0) & (key_indices < key_count)
        kv_index, kv_mask = (key_indices[:, None], head, d), valid[:, None] & (d < width)
        scores = tl.dot(queries, tl.trans(tl.load(get_pointers(k, kv_index), kv_mask, 0.0)), input_precision=PRECISION)
        scores *= scale
        if bias is not None:
            scores += load_float(bias, (head, positions), valid)[None, :]
        scores = tl.where(valid[None, :], scores, -INF)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = compute_exp(scores - get_safe_max(new_max)[:, None])
        rescale = compute_exp(row_max - get_safe_max(new_max))
        values = tl.load(get_pointers(v, kv_index), kv_mask, 0.0)
        output = tl.dot(weights.to(values.dtype), values, output * rescale[:, None], input_precision=PRECISION)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
    tl.device_assert(tl.max(max_index, 0) < key_count, "index holds an entry past the last key")
    pointers = out + (row * head_count + head) * width + d
    tl.store(pointers, output / get_safe_sum(row_sum)[:, None], (beam < beam_count) & (d < width))
