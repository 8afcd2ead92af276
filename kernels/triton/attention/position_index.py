"""Compacts a mask on the device, so that a loop can visit only the selected positions without a host sync.

A position index is int32 [B,2,L+1]: each position's rank (the number of selected positions before it), and then the
selected positions in order. A slot is an offset into that list. An index of None selects every position.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.launch import ceil_div, launch_kernel
from summ_ops.kernels.triton.views import get_program_id, get_valid_mask, make_view

_SCAN_CONFIG = {"BLOCK": 2048, "num_warps": 16, "maxnreg": 128}
_SEARCH_BLOCK = 128


def build_position_index(mask: Tensor | None, second_mask: Tensor | None = None) -> Tensor | None:
    """Returns the index of the positions that are true in `mask` [B,L] and in the optional `second_mask` [B,L]."""
    if mask is None:
        return None
    row_count, length = mask.shape
    index = mask.new_empty((row_count, 2, length + 1), dtype=torch.int32)
    masks = make_view(mask), make_view(second_mask)
    launch_kernel(_build_position_index, row_count, *masks, index, length, **_SCAN_CONFIG)
    return index


def build_sequence_bounds(cu_seqlens: Tensor | None, length: int) -> Tensor | None:
    """Returns int32 [length,2]: the start and end of the packed sequence that holds each position."""
    if cu_seqlens is None:
        return None
    bounds = cu_seqlens.new_empty((length, 2))
    arguments = cu_seqlens.contiguous(), bounds, len(cu_seqlens) - 1, length
    launch_kernel(_build_sequence_bounds, ceil_div(length, _SEARCH_BLOCK), *arguments, BLOCK=_SEARCH_BLOCK)
    return bounds


@triton.jit(do_not_specialize=["sequence_count", "length"])
def _build_sequence_bounds(cu_seqlens, bounds, sequence_count, length, BLOCK: tl.constexpr):
    """A binary search for the last sequence that starts at or before each position."""
    positions = get_program_id() * BLOCK + tl.arange(0, BLOCK)
    sequences, remaining = tl.full((BLOCK,), 0, tl.int32), sequence_count
    while remaining > 1:
        middle = sequences + remaining // 2
        sequences = tl.where(tl.load(cu_seqlens + middle) <= positions, middle, sequences)
        remaining -= remaining // 2
    tl.store(bounds + 2 * positions, tl.load(cu_seqlens + sequences), positions < length)
    tl.store(
        bounds + 2 * positions + 1, tl.load(cu_seqlens + tl.minimum(sequences + 1, sequence_count)), positions < length
    )


@triton.jit
def _get_ranks_pointer(index, row, length):
    return index + row * 2 * (length + 1)


@triton.jit(do_not_specialize=["length"])
def _build_position_index(mask, second_mask, index, length, BLOCK: tl.constexpr):
    row, count = get_program_id(), 0
    ranks = _get_ranks_pointer(index, row, length)
    for start in range(0, length, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        selected = get_valid_mask(mask, row, positions, length) & get_valid_mask(second_mask, row, positions, length)
        ones = selected.to(tl.int32)
        slots = count + tl.cumsum(ones, 0) - ones
        tl.store(ranks + positions, slots, positions < length)
        tl.store(ranks + length + 1 + slots, positions, selected)
        count += tl.sum(ones, 0)
    tl.store(ranks + length, count)


@triton.jit
def get_rank(index, row, length, positions):
    """Returns the number of selected positions before `positions`, which are clamped to [0, length]."""
    ranks = tl.minimum(tl.maximum(positions, 0), length)
    if index is not None:
        ranks = tl.load(_get_ranks_pointer(index, row, length) + ranks)
    return ranks


@triton.jit
def is_selected(index, row, length, positions, mask):
    """Returns which `positions` are selected and true in `mask`. `mask` must be false outside the row."""
    if index is not None:
        ranks = _get_ranks_pointer(index, row, length) + positions
        mask = tl.load(ranks + 1, mask, 0) > tl.load(ranks, mask, 0)
    return mask


@triton.jit
def get_position(index, row, length, slots, mask):
    """Returns the positions in `slots`. The result is arbitrary where `mask` is false."""
    positions = slots
    if index is not None:
        positions = tl.load(_get_ranks_pointer(index, row, length) + length + 1 + slots, mask, 0)
    return positions
