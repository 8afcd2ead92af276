"""Attention as a scan over blocks of queries, so that memory stays linear in the length."""

from typing import Any

import torch
from torch import Tensor

from summ_ops.kernels.interface import AttentionOptions
from summ_ops.kernels.reference.attention import compute_block, multiply_grouped, upcast_and_mask
from summ_ops.kernels.traceable.scan import scan

_QUERY_BLOCK_SIZE = 64


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, out: Tensor, softmax_statistics: Tensor
) -> None:
    query_count, key_count = q.shape[2], k.shape[2]
    query_indices = torch.arange(query_count, device=q.device)
    if (query_mask := options.query_mask) is not None:  # with symbolic sizes, the op has not cropped it
        query_mask = query_mask.index_select(1, query_indices + (query_mask.shape[1] - query_count))
    q = options.scale * upcast_and_mask(q, query_mask)
    k, v = upcast_and_mask(k, options.key_mask), upcast_and_mask(v, options.key_mask)

    # Every block has the same size: the last repeats its last query, and a key range is shifted into bounds.
    block_size = min(query_count, _QUERY_BLOCK_SIZE) if isinstance(query_count, int) else _QUERY_BLOCK_SIZE
    starts = block_size * torch.arange((query_count + block_size - 1) // block_size, device=q.device)[:, None]
    queries = (starts + torch.arange(block_size, device=q.device)).clamp(max=query_count - 1)
    left, right = options.window_left, 0 if options.causal else options.window_right
    width = torch.sym_min(left + block_size + right, key_count) if options.global_mask is None else key_count
    first_keys = (starts + (key_count - query_count - left)).clamp(min=0).clamp(max=key_count - width)
    keys = first_keys + torch.arange(width, device=q.device)

    # A symbolic size enters the scan as a tensor.
    sizes = key_count - query_count, left, options.window_right
    offset, window_left, window_right = (query_indices.new_full((), size) for size in sizes)
    replacements: dict[str, Any] = {"window_left": window_left, "window_right": window_right, "scale": 1.0}
    constants = q, k, v, offset, *options._replace(query_mask=query_mask, **replacements)
    _, blocks = scan(_attend_block, [q.new_zeros(1)], [queries, keys], constants)  # a scan needs a state
    out.copy_(blocks.movedim(0, 2).flatten(2, 3).index_select(2, query_indices))
    softmax_statistics.zero_()


def _attend_block(
    state: Tensor, queries: Tensor, keys: Tensor, q: Tensor, k: Tensor, v: Tensor, offset: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    q, k = q.index_select(2, queries), k.index_select(2, keys)
    block = compute_block(q, k, AttentionOptions(*options), queries, keys, offset)
    return state, multiply_grouped(block.weights * block.dropout, v.index_select(2, keys))
