"""Formulas for `torch.utils.flop_counter`, which counts two FLOPs for each multiply-add of a matrix product.

Each formula returns multiply-adds, and takes its operator's arguments by name. As in torch, masked positions count.
Inductor evaluates the formulas on symbolic sizes, so none of them branches on a size.
"""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from summ_ops.ops.torch_compat import DENSE_TENSOR_TYPES

if TYPE_CHECKING:
    from summ_ops.ops.operators import Operator


def register_flop_formula(operator: "Operator") -> None:
    from torch.utils import flop_counter

    def count_flops(*args: Any, out_val: Any) -> int:
        arguments = operator.bind_arguments(operator.from_schema_order(args))
        return 2 * _FORMULAS[operator.name](**arguments, outputs=out_val)

    if operator.name in _FORMULAS:
        flop_counter.register_flop_formula(operator.overload.overloadpacket, get_raw=True)(count_flops)


def _sum_integers(last: int) -> int:
    """1 + 2 + ... + `last`, or 0 if `last` is negative."""
    return cast(int, torch.sym_max(last, 0)) * (last + 1) // 2


def _count_window_pairs(query_count: int, key_count: int, left: int, right: int) -> int:
    after_window = _sum_integers(query_count - 1 - right)
    before_window = _sum_integers(key_count - 1 - left) - _sum_integers(key_count - query_count - 1 - left)
    return query_count * key_count - after_window - before_window


def _count_attention_gemm(
    q: Tensor, k: Tensor, radius: int, right_radius: int | None, causal: bool, cu_seqlens: Tensor | None, **_: Any
) -> int:
    """One product over the pairs in the window. The pairs that only a global token adds are not counted."""
    lengths = [(q.shape[2], k.shape[2])]
    if cu_seqlens is not None and type(cu_seqlens) in DENSE_TENSOR_TYPES and not cu_seqlens.is_meta:
        lengths = [(end - start, end - start) for start, end in itertools.pairwise(cu_seqlens.tolist())]
    right = 0 if causal else radius if right_radius is None else right_radius
    return q.shape[0] * q.shape[1] * q.shape[3] * sum(_count_window_pairs(*pair, radius, right) for pair in lengths)


def _count_additive_attention(
    steps: Tensor, keys: Tensor, values: Tensor | None, key_products: int, value_products: int
) -> int:
    """For `steps` [R,T,...], the products with the score weight, and those with `values` [...,C]."""
    width = key_products * keys.shape[2] + (0 if values is None else value_products * values.shape[2])
    return steps.shape[0] * steps.shape[1] * keys.shape[1] * width


def _count_pointer_attention(query: Tensor, keys: Tensor, values: Tensor | None, **_: Any) -> int:
    return _count_additive_attention(query, keys, values, 1, 1)


def _count_pointer_backward(
    query: Tensor,
    keys: Tensor,
    grad_context: Tensor | None,
    for_query: bool,
    for_keys: bool,
    for_values: bool,
    **_: Any,
) -> int:
    return _count_additive_attention(query, keys, grad_context, for_query + for_keys, 1 + for_values)


def _count_pointer_source_backward(
    query: Tensor, keys: Tensor, grad_context: Tensor | None, for_keys: bool, **_: Any
) -> int:
    return _count_additive_attention(query, keys, grad_context, for_keys, 1)


def _count_decoder_layers(steps: Tensor, *weights: Tensor) -> int:
    return steps.shape[0] * steps.shape[1] * sum(weight.numel() for weight in weights)


def _count_decoder(
    embedded: Tensor,
    keys: Tensor,
    values: Tensor,
    feed_weight: Tensor,
    gate_weight: Tensor,
    query_weight: Tensor,
    **_: Any,
) -> int:
    layers = _count_decoder_layers(embedded, feed_weight, gate_weight, query_weight)
    return layers + _count_additive_attention(embedded, keys, values, 1, 1)


def _count_decoder_backward(
    queries: Tensor, keys: Tensor, values: Tensor, for_keys: bool, for_values: bool, **arguments: Any
) -> int:
    source_grads = _count_additive_attention(queries, keys, values, for_keys, for_values)
    return _count_decoder(queries, keys, values, **arguments) + source_grads


def _count_copy_loss(hidden: Tensor | None, weight: Tensor | None, needs_input_grad: list[bool], **_: Any) -> int:
    """The logits, and the gradients of `hidden` and `weight` that the same call computes."""
    return 0 if hidden is None or weight is None else hidden.numel() * weight.shape[0] * (1 + sum(needs_input_grad[:2]))


def _count_lstm(inputs: Tensor, weight: Tensor, gru: bool, **_: Any) -> int:
    """A quarter of a GRU's weight is zeros."""
    return inputs.shape[0] * inputs.shape[1] * weight.numel() // 4 * (3 if gru else 4)


def _count_pool_backward(grad_segments: Tensor, tokens: Tensor | None, weights: Tensor, **_: Any) -> int:
    return weights.numel() * grad_segments.shape[2] * (1 if tokens is None else 2)


_FORMULAS: dict[str, Callable[..., int]] = {
    "attention": lambda **arguments: 2 * _count_attention_gemm(**arguments),
    "attention_backward": lambda **arguments: 5 * _count_attention_gemm(**arguments),  # it recomputes the scores
    "attention_decoder": _count_decoder,
    "attention_decoder_backward": _count_decoder_backward,
    "attention_decoder_parameter_backward": lambda embedded, outputs, **_: _count_decoder_layers(
        embedded, *outputs[::2]
    ),
    "copy_loss": _count_copy_loss,
    "indexed_attention": lambda q, index, **_: 2 * q.numel() * index.shape[1],
    "int8_linear": lambda input, codes, **_: input.numel() * codes.shape[0],
    "linear": lambda input, weight, **_: input.shape[0] * weight.numel(),
    "project_logits": lambda hidden, weight, **_: hidden.shape[0] * weight.numel(),
    "lstm": _count_lstm,
    "lstm_backward": lambda **arguments: 2 * _count_lstm(**arguments),
    "matmul": lambda a, b, **_: a.shape[0] * b.numel(),
    "pointer_attention": _count_pointer_attention,
    "pointer_attention_backward": _count_pointer_backward,
    "pointer_source_backward": _count_pointer_source_backward,
    "segment_pool": lambda tokens, outputs, **_: outputs[2].numel() * tokens.shape[2],
    "segment_pool_backward": _count_pool_backward,
}
