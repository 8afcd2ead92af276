"""Masking helpers, and math in which -inf marks a masked element and never produces NaN."""

import math

import torch
from torch import Tensor


def repeat_for_beams(tensor: Tensor, row_count: int) -> Tensor:
    """Expands [B,...] to [R,...] by repeating each source once for each of its beams."""
    source_count = tensor.shape[0]
    if row_count == source_count:
        return tensor
    # ONNX export mistranslates `repeat_interleave` with a symbolic count.
    return tensor.index_select(0, torch.arange(row_count, device=tensor.device) // (row_count // source_count))


def apply_mask(tensor: Tensor, mask: Tensor | None, fill: float = 0.0) -> Tensor:
    return tensor if mask is None else torch.where(mask, tensor, fill)


def masked_log_softmax(scores: Tensor) -> Tensor:
    """Returns the log-softmax over the last dimension. A fully masked row is -inf, not NaN."""
    return scores.log_softmax(-1).masked_fill(scores == -math.inf, -math.inf)


def compute_ratio(log_numerator: Tensor, log_denominator: Tensor) -> Tensor:
    """Returns `exp(log_numerator - log_denominator)`, or 0 where `log_numerator` is -inf."""
    return (log_numerator - log_denominator).exp().masked_fill(log_numerator == -math.inf, 0.0)


def store_optional(out: Tensor | None, value: Tensor) -> None:
    if out is not None:
        out.copy_(value)
