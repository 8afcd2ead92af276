"""The masked batched GEMM for the context and its gradients. `torch.bmm` would propagate NaN from padding."""

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.launch import ceil_div, get_dot_precision, launch_kernel
from summ_ops.kernels.triton.views import get_pointers, get_program_id, get_valid_mask, make_view


def group_rows_by_source(tensor: Tensor, source_count: int) -> Tensor:
    """Reshapes [R,T,width] to [B,K*T,width]."""
    row_count, steps, width = tensor.shape
    if row_count == source_count:
        return tensor
    return tensor.reshape(source_count, row_count // source_count * steps, width)


def run_batched_gemm(
    left: Tensor, right: Tensor, out: Tensor, *, row_mask: Tensor | None = None, inner_mask: Tensor | None = None
) -> None:
    """Computes `out = left @ right` for [B,M,L] and [B,L,N] in `right`'s dtype. The masks are [B,M] and [B,L]."""
    source_count, row_count, k_size = left.shape
    column_count = right.shape[2]
    # A single step is memory-bound on `right`, so narrow tiles spread its loads over more SMs.
    block_m, block_n, block_l = (16, 32, 256 // right.itemsize) if row_count <= 16 else (64, 64, 32)
    launch_kernel(
        _compute_batched_gemm,
        source_count * ceil_div(row_count, block_m) * ceil_div(column_count, block_n),
        *map(make_view, (left, right, row_mask, inner_mask)),
        *(out, row_count, column_count, k_size),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_L=block_l,
        PRECISION=get_dot_precision(right.dtype),
        maxnreg=255,
    )


@triton.jit
def _compute_batched_gemm(
    left,
    right,
    row_mask,
    inner_mask,
    out,
    row_count,
    column_count,
    k_size,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_L: tl.constexpr,
    PRECISION: tl.constexpr,
):
    row_blocks, column_blocks = tl.cdiv(row_count, BLOCK_M), tl.cdiv(column_count, BLOCK_N)
    tile = get_program_id()
    source = tile // column_blocks // row_blocks
    m = tile // column_blocks % row_blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tile % column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]

    total = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    for start in range(0, k_size, BLOCK_L):
        k = start + tl.arange(0, BLOCK_L)
        valid = get_valid_mask(inner_mask, source, k, k_size)
        a = tl.load(get_pointers(left, (source, m, k[None, :])), (m < row_count) & (k[None, :] < k_size), 0.0)
        b = tl.load(get_pointers(right, (source, k[:, None], n)), valid[:, None] & (n < column_count), 0.0)
        total = tl.dot(a.to(b.dtype), b, total, input_precision=PRECISION)
    if row_mask is not None:
        total = tl.where(get_valid_mask(row_mask, source, m, row_count), total, 0.0)
    tl.store(out + (source * row_count + m) * column_count + n, total, (m < row_count) & (n < column_count))
