"""A residual connection and its LayerNorm in one launch, for inference. A program normalizes one row."""

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.launch import launch_kernel
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.views import get_program_id, load_float, make_view


@cache_launch_plan
def add_layer_norm(input: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
    row_count, width = input.shape
    block = 1 << (width - 1).bit_length()
    arguments = *map(make_view, (input, residual, weight, bias)), out, eps, width
    launch_kernel(_add_and_normalize, row_count, *arguments, BLOCK=block, num_warps=min(max(block // 256, 1), 16))


@triton.jit
def _add_and_normalize(input, residual, weight, bias, out, eps, width, BLOCK: tl.constexpr):
    row, columns = get_program_id(), tl.arange(0, BLOCK)
    mask = columns < width
    values = load_float(input, (row, columns), mask) + load_float(residual, (row, columns), mask)
    scale, shift = load_float(weight, (columns,), mask), load_float(bias, (columns,), mask)
    centered = tl.where(mask, values - tl.sum(values, 0) / width, 0.0)
    normalized = centered * tl.rsqrt(tl.sum(centered * centered, 0) / width + eps)
    tl.store(out + row * width + columns, normalized * scale + shift, mask)
