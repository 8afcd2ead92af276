"""The problem description that the host passes to each attention kernel.

Triton specializes every integer in a tuple (1, a multiple of 16, or other), so lengths are passed outside `Problem`.
"""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.interface import AttentionOptions
from summ_ops.kernels.triton.attention.position_index import build_position_index, build_sequence_bounds
from summ_ops.kernels.triton.launch import ceil_div, get_dot_precision
from summ_ops.kernels.triton.views import make_view

UNSPECIALIZED = ["query_count", "key_count", "window_left", "window_right", "split_count"]
_MAX_SMALL_STRIDE = 2**31 // 256  # no tile has 256 rows


class SequenceIndices(NamedTuple):
    """The position indices of one sequence's valid tokens, and of the valid tokens that are global."""

    valid: Tensor | None
    global_tokens: Tensor | None


class Problem(NamedTuple):
    queries: SequenceIndices
    keys: SequenceIndices
    sequence_bounds: Tensor | None  # [M,2]: the start and end of each position's packed sequence
    bias: Tensor | None  # [H,2L+1], contiguous
    max_distance: int  # L
    sinks: Tensor | None
    seed: Tensor | None
    dropout_threshold: int  # a weight is retained if its 24-bit hash is at least this
    dropout_scale: float  # multiplies the retained weights
    scale: float
    softcap: float | None
    head_count: int
    group_size: int  # the number of query heads that share a key head
    CAUSAL: tl.constexpr
    DEFERS_SCALE: tl.constexpr  # whether the scale commutes with the mask and the maximum, and so can join the exponent
    HAS_LARGE_STRIDES: tl.constexpr  # whether the offsets within a tile need 64 bits
    WIDTH: tl.constexpr
    BLOCK_D: tl.constexpr
    PRECISION: tl.constexpr


def build_problem(
    options: AttentionOptions, q: Tensor, k: Tensor, *others: Tensor
) -> tuple[Problem, int, int, int, int]:
    """Returns the leading arguments of a kernel: the problem, both lengths, and both sides of the window.

    `others` are the other tensors [B,H,L,D] that the kernels read or write.
    """
    (_, head_count, query_count, width), (_, key_head_count, key_count, _) = q.shape, k.shape
    query_mask, key_mask, global_mask = options.query_mask, options.key_mask, options.global_mask
    keys = queries = SequenceIndices(build_position_index(key_mask), build_position_index(global_mask, key_mask))
    if query_mask is not key_mask or query_count != key_count:
        global_queries = None if global_mask is None else global_mask[:, key_count - query_count :]
        queries = SequenceIndices(build_position_index(query_mask), build_position_index(global_queries, query_mask))
    bias, sinks, seed = (
        x if x is None else x.contiguous() for x in (options.relative_bias, options.sinks, options.seed)
    )
    defers_scale = q.dtype != torch.float32 and options.scale > 1e-30 and not options.softcap and bias is None
    has_large_strides = max(tensor.stride(2) for tensor in (q, k, *others)) >= _MAX_SMALL_STRIDE
    constants = options.causal, defers_scale, has_large_strides, width, get_block_width(width)
    problem = Problem(
        queries,
        keys,
        build_sequence_bounds(options.cu_seqlens, key_count),
        bias,
        0 if bias is None else bias.shape[1] // 2,
        sinks,
        seed,
        round(options.dropout_p * 2**24),
        1 / (1 - options.dropout_p) if options.dropout_p < 1 else 0.0,
        float(options.scale),
        float(options.softcap) or None,
        head_count,
        head_count // max(key_head_count, 1),
        *map(tl.constexpr, (*constants, get_dot_precision(q.dtype))),
    )
    return problem, query_count, key_count, options.window_left, options.window_right


def get_block_width(width: int) -> int:
    return max(1 << (width - 1).bit_length(), 16)


def make_aligned_view(tensor: Tensor) -> tuple[Any, ...] | None:
    """Returns a view of `tensor` [B,H,L,D] that allows 16-byte loads, zero-padding a copy of it if necessary.

    Without such loads, the inner loop is not pipelined and spills registers, which costs far more than the copy.
    """
    *sizes, width = tensor.shape
    *strides, last_stride = tensor.stride()
    if last_stride == 1 and math.gcd(16, width, tensor.data_ptr(), *strides) == 16:
        return make_view(tensor)
    padded = tensor.new_zeros(*sizes, ceil_div(width, 16) * 16)
    padded[..., :width] = tensor
    return make_view(padded)
