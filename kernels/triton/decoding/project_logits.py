"""A decode step's vocabulary projection, from half precision to float32 logits.

It is bound by reading the weight. cuBLAS would round the logits, and has no fast kernel for an odd vocabulary size.
"""

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.launch import ceil_div, is_hopper, launch_kernel
from summ_ops.kernels.triton.numerics import create_accumulator
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.views import get_pointers, get_program_id, load_float, make_view

_CONFIG = {"BLOCK_E": 64, "num_stages": 3, "num_warps": 8}


@cache_launch_plan
def project_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    (row_count, width), vocab_size = hidden.shape, weight.shape[0]
    block_r, block_v = (128, 64) if row_count > 32 and is_hopper() else (32, 128)  # larger tiles spill registers
    program_count = ceil_div(row_count, block_r) * ceil_div(vocab_size, block_v)
    arguments = *map(make_view, (hidden, weight, bias)), out, row_count, vocab_size, width
    launch_kernel(_project_logits, program_count, *arguments, BLOCK_R=block_r, BLOCK_V=block_v, **_CONFIG)


@triton.jit(do_not_specialize=["row_count"])
def _project_logits(
    hidden,
    weight,
    bias,
    out,
    row_count,
    vocab_size,
    width,
    BLOCK_R: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    # Consecutive programs share a tile of the weight, which all but one then read from L2.
    row_tile_count = tl.cdiv(row_count, BLOCK_R)
    rows = get_program_id() % row_tile_count * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    ids = get_program_id() // row_tile_count * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    logits = create_accumulator((BLOCK_R, BLOCK_V))
    for start in range(0, width, BLOCK_E):
        columns = start + tl.arange(0, BLOCK_E)
        left_mask, right_mask = (
            (rows < row_count) & (columns[None, :] < width),
            (ids < vocab_size) & (columns[:, None] < width),
        )
        left = tl.load(get_pointers(hidden, (rows, columns[None, :])), left_mask, 0.0)
        logits = tl.dot(left, tl.load(get_pointers(weight, (ids, columns[:, None])), right_mask, 0.0), logits)
    logits += load_float(bias, (ids,), ids < vocab_size)
    tl.store(out + rows * vocab_size + ids, logits, (rows < row_count) & (ids < vocab_size))
