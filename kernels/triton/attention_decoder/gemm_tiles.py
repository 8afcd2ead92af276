"""The GEMMs of one decoder step. They have few rows, so narrow column tiles spread the weights over the SMs."""

from typing import Any

import triton
import triton.language as tl

from summ_ops.kernels.triton.launch import ceil_div
from summ_ops.kernels.triton.views import get_pointers, get_program_id

BLOCK_R = tl.constexpr(16)  # the M dimension of one `mma` instruction


def count_tiles(row_count: int, column_count: int, config: dict[str, Any]) -> int:
    return ceil_div(row_count, BLOCK_R.value) * ceil_div(column_count, config["BLOCK_N"])


@triton.jit
def locate_tile(row_count, BLOCK_N: tl.constexpr):
    """Returns this program's row indices [BLOCK_R,1] and its first column."""
    row_tiles = tl.cdiv(row_count, BLOCK_R)
    rows = get_program_id() % row_tiles * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    return rows, (get_program_id() // row_tiles).to(tl.int32) * BLOCK_N


@triton.jit
def get_chunk_columns(first_unit, hidden_size, CHUNKS: tl.constexpr, BLOCK_N: tl.constexpr):
    """Returns the columns [1,CHUNKS*BLOCK_N] of BLOCK_N hidden units in each chunk of [CHUNKS*H], and their mask."""
    index = tl.arange(0, CHUNKS * BLOCK_N)[None, :]
    units = first_unit + index % BLOCK_N
    return index // BLOCK_N * hidden_size + units, units < hidden_size


@triton.jit
def split_columns(tile):
    """Returns the left and right halves of `tile`."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def multiply_tile(left, rows, step, row_count, right, columns, column_mask, k_size, BLOCK_K, PRECISION):
    """Returns `left[rows, step] @ right[:, columns]` in float32, for views `left` [R,T,K] and `right` [K,N]."""
    total = tl.full((BLOCK_R, columns.shape[1]), 0.0, tl.float32)
    for start in range(0, k_size, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(get_pointers(left, (rows, step, k[None, :])), (rows < row_count) & (k[None, :] < k_size), 0.0)
        b = tl.load(get_pointers(right, (k[:, None], columns)), (k[:, None] < k_size) & column_mask, 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total
