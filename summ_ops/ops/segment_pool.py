"""Pooling of tokens into overlapping segments."""

from typing import Any, cast

import torch
from torch import Tensor

from summ_ops.backends import get_requested_backend
from summ_ops.kernels.interface import Kernels
from summ_ops.ops.arguments import FLOAT_DTYPES, MASK_DTYPES, ArgumentValidator, check_count, get_accumulation_dtype
from summ_ops.ops.operators import define_operator
from summ_ops.ops.validation_cache import cache_validation


def segment_pool(
    tokens: Tensor, kernel_size: int, stride: int, *, importance: Tensor | None = None, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Averages `kernel_size` tokens into a segment every `stride` tokens, including the last partial window.

    Windows start at a row's first valid token, so n > 0 tokens give `ceil(max(n - kernel_size, 0) / stride) + 1`
    segments, regardless of the padding on either side. A segment is the mean of its valid tokens, or their average
    under a softmax of `importance`.

    Args:
        tokens: Token states [B,N,E].
        kernel_size: The number of tokens in a segment.
        stride: The offset between consecutive segments, at most `kernel_size`.
        importance: Pooling logits [B,N]. A token with -inf gets no weight.
        mask: [B,N], True for a valid token.

    Returns:
        Segments [B,M,E], and their mask [B,M]. A segment that is past its row's count or has no valid token is zero
        and False.

    Raises:
        TypeError, ValueError: If an argument has the wrong type, dtype, shape, device or value.
    """
    inputs = _check_arguments(tokens, importance, mask, kernel_size, stride)
    return _run_forward(*inputs, get_requested_backend())[:2]


@cache_validation
def _check_arguments(
    tokens: Tensor, importance: Tensor | None, mask: Tensor | None, kernel_size: int, stride: int
) -> tuple[Tensor, Tensor | None, Tensor | None, int, int]:
    check_count("kernel_size", kernel_size, 1)
    check_count("stride", stride, 1)
    if stride > kernel_size:
        raise ValueError(f"stride ({stride}) must be at most kernel_size ({kernel_size}), or tokens would be dropped")
    validator = ArgumentValidator()
    validator.check_tensor("tokens", tokens, "BNE", FLOAT_DTYPES)
    if importance is not None:
        # Under autocast, `tokens` are often float32 (from a norm), and `importance` is half precision.
        validator.check_tensor("importance", importance, "BN", FLOAT_DTYPES)
        importance = importance.to(get_accumulation_dtype(tokens.dtype))
    if mask is not None:
        validator.check_tensor("mask", mask, "BN", MASK_DTYPES)
    return tokens, importance, mask, kernel_size, stride


def _clamp_stride(stride: int, length: int) -> int:
    """Every stride of at least `length` gives the same single segment."""
    return cast(int, torch.sym_min(stride, torch.sym_max(length, 1)))


@define_operator("segment_pool")
def _run_forward(
    kernels: Kernels, tokens: Tensor, importance: Tensor | None, mask: Tensor | None, kernel_size: int, stride: int
) -> tuple[Tensor, Tensor, Tensor]:
    rows, length, width = tokens.shape
    segment_count = (torch.sym_max(length - kernel_size, 0) + stride - 1) // stride + torch.sym_min(length, 1)
    window_size = torch.sym_min(kernel_size, length)
    outputs = (
        tokens.new_empty((rows, segment_count, width)),
        tokens.new_empty((rows, segment_count), dtype=torch.bool),
        tokens.new_empty((rows, segment_count, window_size), dtype=get_accumulation_dtype(tokens.dtype)),
    )
    kernels.segment_pool_forward(tokens, importance, mask, _clamp_stride(stride, length), *outputs)
    return outputs


@define_operator("segment_pool_backward")
def _compute_input_grads(
    kernels: Kernels,
    grad_segments: Tensor,
    tokens: Tensor | None,
    weights: Tensor,
    length: int,
    stride: int,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    rows, _, width = grad_segments.shape
    grads = (
        grad_segments.new_empty((rows, length, width)),
        None if tokens is None else weights.new_empty((rows, length)),
    )
    kernels.segment_pool_backward(grad_segments, tokens, weights, mask, _clamp_stride(stride, length), *grads)
    return grads


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tokens, importance, mask, _, ctx.stride, ctx.backend = inputs
    ctx.length = tokens.shape[1]
    ctx.save_for_backward(tokens if importance is not None and importance.requires_grad else None, output[2], mask)
    ctx.mark_non_differentiable(output[2])


def _run_backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    tokens, weights, mask = ctx.saved_tensors
    return _compute_input_grads(grad, tokens, weights, ctx.length, ctx.stride, mask, ctx.backend)


_run_forward.register_autograd(_setup_context, _run_backward)
