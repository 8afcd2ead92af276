"""Segment pooling, as a weighted sum over unfolded windows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.kernels.reference.masking import apply_mask, masked_log_softmax


def segment_pool_forward(
    tokens: Tensor,
    importance: Tensor | None,
    mask: Tensor | None,
    stride: int,
    segments: Tensor,
    segment_mask: Tensor,
    weights: Tensor,
) -> None:
    row_count, length, _ = tokens.shape
    if length == 0:
        return
    positions = _get_positions(weights, stride)
    scores = apply_mask(weights.new_zeros(row_count, length) if importance is None else importance, mask, -math.inf)
    if mask is not None:
        starts = _count_leading_padding(mask)
        tokens, scores, mask = (_rotate_rows(tensor, starts) for tensor in (tokens, scores, mask))
    scores = F.pad(scores, (0, weights.shape[2]), value=-math.inf)[:, positions]
    if mask is not None:
        last = apply_mask(torch.arange(length, device=mask.device), mask, 0).amax(1, keepdim=True)
        scores[:, 1:] = apply_mask(scores[:, 1:], (last > positions[:-1, -1])[..., None], -math.inf)
    segment_mask.copy_((scores != -math.inf).any(2))
    weights.copy_(masked_log_softmax(scores).exp())
    segments.copy_((weights[..., None] * _gather_windows(tokens, weights, positions)).sum(2))


def segment_pool_backward(
    grad_segments: Tensor,
    tokens: Tensor | None,
    weights: Tensor,
    mask: Tensor | None,
    stride: int,
    grad_tokens: Tensor,
    grad_importance: Tensor | None,
) -> None:
    positions = _get_positions(weights, stride)
    grad = apply_mask(grad_segments.to(weights.dtype)[:, :, None], weights[..., None] != 0)  # [B,M,K,E]
    starts = None if mask is None else _count_leading_padding(mask)
    _fold_windows(weights[..., None] * grad, stride, starts, grad_tokens)
    if tokens is not None and grad_importance is not None:
        tokens = tokens if starts is None else _rotate_rows(tokens, starts)
        weighted = weights * (grad * _gather_windows(tokens, weights, positions)).sum(3)
        d_scores = apply_mask(weighted - weights * weighted.sum(2, keepdim=True), weights != 0)
        _fold_windows(d_scores, stride, starts, grad_importance)


def _count_leading_padding(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) == 0).sum(1, keepdim=True)


def _rotate_rows(tensor: Tensor, shifts: Tensor) -> Tensor:
    """Rotates each row of `tensor` [B,N,...] to the left by `shifts` [B,1], which are from -N to N."""
    row_count, length = tensor.shape[:2]
    positions = shifts + torch.arange(length, device=tensor.device)  # indexing wraps the negative ones
    rows = torch.arange(row_count, device=tensor.device)[:, None]
    return tensor[rows, positions.where(positions < length, positions - length)]


def _get_positions(weights: Tensor, stride: int) -> Tensor:
    """Returns the token positions [M,K] of each segment. Those of the last segment may exceed the length."""
    count, size = weights.shape[1:]
    return stride * torch.arange(count, device=weights.device)[:, None] + torch.arange(size, device=weights.device)


def _gather_windows(tokens: Tensor, weights: Tensor, positions: Tensor) -> Tensor:
    """Returns each segment's tokens [B,M,K,E], with zeros where the weight is 0."""
    return apply_mask(tokens[:, positions.clamp(max=tokens.shape[1] - 1)].to(weights.dtype), weights[..., None] != 0)


def _fold_windows(windows: Tensor, stride: int, starts: Tensor | None, out: Tensor) -> None:
    """Sums the overlapping `windows` [B,M,K,...], the first of which is at `starts` [B,1], into `out` [B,N,...]."""
    row_count, count, size, *rest = windows.shape
    total = windows.new_zeros(row_count, count * stride + size, *rest)
    for offset in range(size):
        total[:, offset : offset + count * stride : stride] += windows[:, :, offset]
    total = total[:, : out.shape[1]]
    out.copy_(total if starts is None else _rotate_rows(total, -starts))
