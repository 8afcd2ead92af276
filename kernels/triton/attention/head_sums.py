"""Gradients [H,...] of the bias and the sinks, to which every program of a head adds atomically.

For reproducible results, each program adds to a row of its own instead, and the rows are then summed in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.launch import ceil_div, launch_kernel
from summ_ops.kernels.triton.views import get_program_id

_FILL_BLOCK = 1024


def create_sums(grad: Tensor | None, program_count: int, is_deterministic: bool) -> Tensor | None:
    """Returns zeros with a row for each program if `is_deterministic`, and otherwise `grad`, zeroed."""
    if grad is None:
        return None
    sums = grad.new_empty((program_count, *grad.shape[1:])) if is_deterministic else grad
    # A launch plan cannot replay `zero_`.
    launch_kernel(_fill_zeros, ceil_div(sums.numel(), _FILL_BLOCK), sums, sums.numel(), BLOCK=_FILL_BLOCK)
    return sums


def reduce_sums(sums: Tensor | None, grad: Tensor | None, tile_count: int) -> None:
    """Sums the programs' rows into `grad`. Programs are ordered by batch row, head and tile."""
    if sums is not None and grad is not None and sums is not grad:
        torch.sum(sums.unflatten(0, (-1, len(grad), tile_count)), (0, 2), out=grad)


@triton.jit
def get_sums_row(tile, DETERMINISTIC: tl.constexpr):
    return get_program_id() if DETERMINISTIC else tile.head


@triton.jit(do_not_specialize=["size"])
def _fill_zeros(tensor, size, BLOCK: tl.constexpr):
    offsets = get_program_id() * BLOCK + tl.arange(0, BLOCK)
    tl.store(tensor + offsets, 0.0, offsets < size)
