"""Windowed self-attention and token-segment cross-attention: one kernel family, with different key ranges."""

from typing import Any

import torch
from torch import Tensor

from summ_ops.backends import get_requested_backend
from summ_ops.kernels.interface import AttentionOptions, Kernels
from summ_ops.ops.arguments import MAX_SIZE, get_accumulation_dtype
from summ_ops.ops.attention_arguments import (
    Radius,
    check_cu_seqlens,
    check_segment_arguments,
    check_window_arguments,
    split_radius,
)
from summ_ops.ops.dropout import draw_seed
from summ_ops.ops.operators import allocate_like, define_operator


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    radius: Radius,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    global_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    relative_bias: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    mask_queries: bool = True,
) -> Tensor:
    """Self-attention over a sliding window, in time and memory linear in N.

    Position i attends to j if `-left <= j - i <= right`, or if either is global. `causal`, `key_mask` and `cu_seqlens`
    restrict that set. A score is scaled, then capped, then biased. The options combine freely.

    Args:
        q: Queries [B,H,Nq,D], for H heads of width D. They stand at the last Nq positions, as with a KV cache.
        k: Keys [B,Hk,N,D], with Nq <= N. Hk divides H, and query head h reads key head `h // (H // Hk)`.
        v: Values [B,Hk,N,D].
        radius: The number of positions in the window on each side of a query, or the pair `(left, right)`. None
            means no limit.
        causal: Whether a position attends only to itself and to previous positions.
        key_mask: [B,N], True or nonzero for a valid position. A padded position is not attended to, and its output is
            zero.
        global_mask: [B,N], True or nonzero for a position that attends to, and is attended to by, all others.
        dropout_p: The dropout probability of an attention weight. Pass 0 outside training.
        scale: The factor applied to the scores. Defaults to `D ** -0.5`.
        cu_seqlens: [n+1], the boundaries of n packed sequences, from 0 to N and never decreasing. No position attends
            across a boundary. It requires B = 1 and Nq = N.
        relative_bias: [H,2L+1]. Entry `clamp(j - i, -L, L) + L` is added to the score. It is differentiable.
        softcap: If given, a scaled score s becomes `softcap * tanh(s / softcap)`.
        sinks: [H], one more logit in each softmax's denominator, with no value. It is differentiable.
        mask_queries: If False, `key_mask` masks only keys, so a padded position still attends, as in torch's attention.

    Returns:
        The attention output [B,H,Nq,D], in the memory layout of `q`.

    Raises:
        TypeError, ValueError: If an argument has the wrong type, dtype, shape, device or value. On a GPU, a wrong value
            in `cu_seqlens` is a device-side assert, because reading it would need a host sync.
    """
    q, k, v, key_mask, global_mask, cu_seqlens, relative_bias, sinks, left, right, scale, cap = check_window_arguments(
        q, k, v, key_mask, global_mask, cu_seqlens, relative_bias, sinks, *split_radius(radius), scale, softcap
    )
    seed = draw_seed(dropout_p, q.device)
    query_mask = key_mask if mask_queries else None
    options = query_mask, key_mask, global_mask, seed, left, bool(causal), scale, float(dropout_p), right, cu_seqlens
    return _run_forward(q, k, v, *options, relative_bias, sinks, cap, get_requested_backend())[0]


def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    key_mask: Tensor | None = None,
    query_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Cross-attention of N tokens to M segments, with padding on either side.

    Args:
        q: Queries [B,H,N,D], for H heads of width D.
        k: Keys [B,Hk,M,D]. Hk divides H, and query head h reads key head `h // (H // Hk)`.
        v: Values [B,Hk,M,D].
        key_mask: [B,M], True or nonzero for a valid segment. The output of a row with no valid segment is zero.
        query_mask: [B,N], True or nonzero for a valid token. The output of a padded token is zero.
        dropout_p: The dropout probability of an attention weight. Pass 0 outside training.
        scale: The factor applied to the scores. Defaults to `D ** -0.5`.

    Returns:
        The attention output [B,H,N,D], in the memory layout of `q`.

    Raises:
        TypeError, ValueError: If an argument has the wrong type, dtype, shape, device or value.
    """
    q, k, v, key_mask, query_mask, scale = check_segment_arguments(q, k, v, key_mask, query_mask, scale)
    seed = draw_seed(dropout_p, q.device)
    options = query_mask, key_mask, None, seed, MAX_SIZE, False, scale, float(dropout_p), None, None, None, None, 0.0
    return _run_forward(q, k, v, *options, get_requested_backend())[0]


def _build_options(
    q: Tensor,
    k: Tensor,
    query_mask: Tensor | None,
    key_mask: Tensor | None,
    global_mask: Tensor | None,
    seed: Tensor | None,
    left: int,
    causal: bool,
    scale: float | None,
    dropout_p: float,
    right: int | None,
    cu_seqlens: Tensor | None,
    relative_bias: Tensor | None,
    sinks: Tensor | None,
    softcap: float,
) -> AttentionOptions:
    """Resolves the operator's arguments against the sizes. Symbolic sizes are skipped, to avoid adding guards."""
    (_, _, query_count, width), key_count = q.shape, k.shape[2]
    right = left if right is None else right
    if type(query_count) is type(width) is type(key_count) is type(left) is type(right) is int:
        limit = query_count if query_count > key_count else key_count
        left, right = left if left < limit else limit, right if right < limit else limit
        scale = (width or 1) ** -0.5 if scale is None else scale
        if query_mask is not None and query_mask.shape[1] != query_count:
            query_mask = query_mask[:, key_count - query_count :]
    elif scale is None:  # ONNX export traces the kernel with symbolic sizes
        scale = torch.sym_max(width, 1) ** -0.5  # type: ignore[assignment]
    tensors = query_mask, key_mask, global_mask, cu_seqlens if cu_seqlens is None else cu_seqlens.int(), relative_bias
    return AttentionOptions(*tensors, sinks, seed, left, right, causal, scale or 0.0, softcap, dropout_p)


def _allocate_in_layouts(*tensors: Tensor) -> list[Tensor]:
    """Allocates a dense tensor with the dimension order of each of `tensors` [B,H,N,D], if that has D innermost."""
    results = list(map(torch.empty_like, tensors))
    strides = map(Tensor.stride, results)
    return [x if stride[3] == 1 else allocate_like(x) for x, stride in zip(results, strides, strict=True)]


@define_operator("attention")
def _run_forward(
    kernels: Kernels,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_mask: Tensor | None,  # its last columns apply, if it is longer than q
    key_mask: Tensor | None,
    global_mask: Tensor | None,
    seed: Tensor | None,
    radius: int,
    causal: bool,
    scale: float | None,
    dropout_p: float,
    right_radius: int | None = None,  # defaults to `radius`
    cu_seqlens: Tensor | None = None,
    relative_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    rows, heads, length, _ = q.shape
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, length)
    (out,) = _allocate_in_layouts(q)
    outputs = out, q.new_empty(rows, heads, length, 2, dtype=get_accumulation_dtype(q.dtype))
    arguments = query_mask, key_mask, global_mask, seed, radius, causal, scale, dropout_p, right_radius, cu_seqlens
    kernels.attention_forward(q, k, v, _build_options(q, k, *arguments, relative_bias, sinks, softcap), *outputs)
    return outputs


@define_operator("attention_backward", softmax_statistics="log_sums")
def _compute_input_grads(
    kernels: Kernels,
    grad_out: Tensor,
    out: Tensor,
    softmax_statistics: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_mask: Tensor | None,
    key_mask: Tensor | None,
    global_mask: Tensor | None,
    seed: Tensor | None,
    cu_seqlens: Tensor | None,
    relative_bias: Tensor | None,
    sinks: Tensor | None,
    radius: int,
    causal: bool,
    scale: float | None,
    dropout_p: float,
    right_radius: int | None,
    softcap: float,
    needs_bias_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    grad_bias = allocate_like(relative_bias) if needs_bias_grad and relative_bias is not None else None
    grad_q, grad_k, grad_v = _allocate_in_layouts(q, k, v)
    grads = grad_q, grad_k, grad_v, grad_bias, None if sinks is None else allocate_like(sinks)
    arguments = query_mask, key_mask, global_mask, seed, radius, causal, scale, dropout_p, right_radius, cu_seqlens
    options = _build_options(q, k, *arguments, relative_bias, sinks, softcap)
    kernels.attention_backward(grad_out, out, softmax_statistics, q, k, v, options, *grads)
    return grads


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, radius, causal, scale, dropout_p, right_radius, cu_seqlens, bias, sinks, softcap, backend = inputs
    ctx.save_for_backward(*output, *tensors, cu_seqlens, bias, sinks)
    needs_bias_grad = bias is not None and bias.requires_grad
    ctx.scalars = radius, causal, scale, dropout_p, right_radius, softcap, needs_bias_grad, backend
    ctx.mark_non_differentiable(output[1])


def _run_backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    grads = _compute_input_grads(grad, *ctx.saved_tensors, *ctx.scalars)
    return *grads[:3], *(None,) * 10, *grads[3:]  # q, k, v, ..., relative_bias, sinks


_run_forward.register_autograd(_setup_context, _run_backward)
