"""Window and segment attention, computed for one block of queries at a time over the keys in its window."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from summ_ops.kernels.interface import AttentionOptions
from summ_ops.kernels.reference.dropout import compute_dropout_factors
from summ_ops.kernels.reference.masking import apply_mask, masked_log_softmax

_QUERY_BLOCK_SIZE = 256


class Block(NamedTuple):
    weights: Tensor  # [B,H,queries,keys], before dropout
    dropout: Tensor | float
    cap_slope: Tensor | float  # the derivative of the capped scores by the scaled scores
    bias_index: Tensor | None  # [queries,keys]
    sink_weights: Tensor | None  # [B,H,queries,1]


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, out: Tensor, softmax_statistics: Tensor
) -> None:
    q = upcast_and_mask(q, options.query_mask)
    k, v = upcast_and_mask(k, options.key_mask), upcast_and_mask(v, options.key_mask)
    for queries, keys, block in _iterate_blocks(q, k, options):
        out[:, :, queries] = multiply_grouped(block.weights * block.dropout, v[:, :, keys])
    softmax_statistics.zero_()  # unused: the backward pass recomputes each softmax


def attention_backward(
    grad_out: Tensor,
    out: Tensor,
    softmax_statistics: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_relative_bias: Tensor | None,
    grad_sinks: Tensor | None,
) -> None:
    query_mask, key_mask = options.query_mask, options.key_mask
    if key_mask is not None:  # a query without keys is treated as padding
        has_key = key_mask.any(1, keepdim=True)
        query_mask = has_key.expand(-1, q.shape[2]) if query_mask is None else query_mask & has_key
    q, grad_out = upcast_and_mask(q, query_mask), upcast_and_mask(grad_out, query_mask)
    k, v = upcast_and_mask(k, key_mask), upcast_and_mask(v, key_mask)
    d_k, d_v = torch.zeros_like(k), torch.zeros_like(v)
    for grad in grad_relative_bias, grad_sinks:
        if grad is not None:
            grad.zero_()
    for queries, keys, block in _iterate_blocks(q, k, options._replace(query_mask=query_mask)):
        retained = block.weights * block.dropout
        weighted = retained * multiply_grouped(grad_out[:, :, queries], v[:, :, keys].mT)
        delta = weighted.sum(-1, keepdim=True)
        grad_scores = weighted - block.weights * delta
        if grad_relative_bias is not None and block.bias_index is not None:
            grad_relative_bias.index_add_(1, block.bias_index.flatten(), grad_scores.sum(0).flatten(1))
        if grad_sinks is not None and block.sink_weights is not None:
            grad_sinks -= (block.sink_weights * delta).sum((0, 2, 3))
        grad_scores = grad_scores * (options.scale * block.cap_slope)
        grad_q[:, :, queries] = multiply_grouped(grad_scores, k[:, :, keys])
        d_k[:, :, keys] += _stack_group_rows(grad_scores, k).mT @ _stack_group_rows(q[:, :, queries], k)
        d_v[:, :, keys] += _stack_group_rows(retained, k).mT @ _stack_group_rows(grad_out[:, :, queries], k)
    grad_k.copy_(upcast_and_mask(d_k, key_mask))
    grad_v.copy_(upcast_and_mask(d_v, key_mask))


def _iterate_blocks(q: Tensor, k: Tensor, options: AttentionOptions) -> Iterator[tuple[slice, slice, Block]]:
    """Finding the global positions would need a host sync, so every block covers all keys if there may be any."""
    query_count, key_count = q.shape[2], k.shape[2]
    offset, indices = key_count - query_count, torch.arange(max(query_count, key_count), device=q.device)
    left, right = (options.window_left, options.window_right) if options.global_mask is None else (len(indices),) * 2
    for start in range(0, query_count, _QUERY_BLOCK_SIZE):
        end = min(start + _QUERY_BLOCK_SIZE, query_count)
        queries = slice(start, end)
        keys = slice(max(start + offset - left, 0), min(end + offset + (0 if options.causal else right), key_count))
        block = compute_block(q[:, :, queries], k[:, :, keys], options, indices[queries], indices[keys], offset)
        yield queries, keys, block


def compute_block(
    q: Tensor, k: Tensor, options: AttentionOptions, queries: Tensor, keys: Tensor, offset: int | Tensor
) -> Block:
    """`q` and `k` hold the rows at the indices `queries` and `keys`. Query n stands at position `offset + n`."""
    distance = keys - (queries[:, None] + offset)
    scores = multiply_grouped(options.scale * q, k.mT)
    cap_slope: Tensor | float = 1.0
    if options.softcap:
        capped = (scores / options.softcap).tanh()
        scores, cap_slope = options.softcap * capped, 1 - capped.square()
    bias_index = sink_weights = None
    if options.relative_bias is not None:
        max_distance = options.relative_bias.shape[1] // 2
        bias_index = distance.clamp(-max_distance, max_distance) + max_distance
        scores = scores + options.relative_bias[:, bias_index]
    scores = apply_mask(scores, _compute_visibility(options, queries, keys, offset, distance), -math.inf)
    if options.sinks is None:
        weights = masked_log_softmax(scores).exp()
    else:
        sinks = options.sinks[:, None, None].expand(*scores.shape[:3], 1)
        weights = masked_log_softmax(torch.cat([scores, sinks], -1)).exp()
        weights, sink_weights = weights[..., :-1], weights[..., -1:]
    dropout = (
        1.0 if options.seed is None else compute_dropout_factors(options.seed, options.dropout_p, q, queries, keys)
    )
    return Block(weights, dropout, cap_slope, bias_index, sink_weights)


def _compute_visibility(
    options: AttentionOptions, queries: Tensor, keys: Tensor, offset: int | Tensor, distance: Tensor
) -> Tensor:
    """Returns which pairs attend, broadcastable to [B,H,queries,keys]. `distance` is j - i."""
    visible = (distance >= -options.window_left) & (distance <= options.window_right)
    if options.global_mask is not None:
        is_global = options.global_mask[:, None, queries + offset, None]
        visible = visible | is_global | options.global_mask[:, None, None, keys]
    if options.causal:
        visible = visible & (distance <= 0)
    if options.cu_seqlens is not None:
        boundaries = options.cu_seqlens.contiguous()
        query_ids, key_ids = (torch.bucketize(part, boundaries, right=True) for part in (queries, keys))
        visible = visible & (query_ids[:, None] == key_ids)
    if options.query_mask is not None:
        visible = visible & options.query_mask[:, None, queries, None]
    if options.key_mask is not None:
        visible = visible & options.key_mask[:, None, None, keys]
    return visible


def _stack_group_rows(tensor: Tensor, k: Tensor) -> Tensor:
    """Reshapes [B,H,N,X] to [B,G,H/G*N,X], for the G heads of `k`."""
    row_count, head_count, length, width = tensor.shape
    return tensor.reshape(row_count, k.shape[1], head_count // max(k.shape[1], 1) * length, width)


def multiply_grouped(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies [B,H,N,X] by [B,G,X,Y] without repeating `right` for each head of a group."""
    return (_stack_group_rows(left, right) @ right).reshape(*left.shape[:3], right.shape[3])


def upcast_and_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """Returns `tensor` [B,H,N,D] in the accumulation dtype, with zeros at padding."""
    upcast = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return apply_mask(upcast, None if mask is None else mask[:, None, :, None])
