"""Argument validation for `window_attention` and `segment_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from summ_ops.ops.arguments import FLOAT_DTYPES, ID_DTYPES, MAX_SIZE, ArgumentValidator, apply_autocast, check_count
from summ_ops.ops.torch_compat import assert_on_device
from summ_ops.ops.validation_cache import cache_validation

type Radius = int | tuple[int | None, int | None] | None
_MASK_DTYPES = (torch.bool, *ID_DTYPES, torch.int16, torch.int8, torch.uint8)


@cache_validation
def check_window_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    global_mask: Tensor | None,
    cu_seqlens: Tensor | None,
    relative_bias: Tensor | None,
    sinks: Tensor | None,
    left: int | None,
    right: int | None,
    scale: float | None,
    softcap: float | None,
) -> tuple[Any, ...]:
    """Returns the arguments in the operator's dtypes, with MAX_SIZE for no limit and 0 for no `softcap`."""
    left, right = check_radius(left), check_radius(right)
    validator = ArgumentValidator()
    q, k, v = _check_qkv(validator, q, k, v, scale)
    query_count, key_count = q.shape[2], k.shape[2]
    if query_count > key_count:
        raise ValueError(f"q has {query_count} positions, which is more than the {key_count} in k")
    key_mask = check_mask(validator, "key_mask", key_mask, "BM")
    global_mask = check_mask(validator, "global_mask", global_mask, "BM")
    if cu_seqlens is not None:
        validator.check_tensor("cu_seqlens", cu_seqlens, "n", ID_DTYPES)
        if cu_seqlens.shape[0] == 0:
            raise ValueError("cu_seqlens is empty, but it must run from 0 to the number of positions")
        if q.shape[0] != 1 or query_count != key_count:
            raise ValueError(
                f"cu_seqlens requires a batch of 1 with as many queries as keys, but q is {list(q.shape)} "
                f"and k is {list(k.shape)}"
            )
    if relative_bias is not None:
        relative_bias = validator.check_and_upcast("relative_bias", relative_bias, "HW", q.dtype)
        if relative_bias.shape[1] % 2 == 0:
            raise ValueError(f"relative_bias must have an odd width 2L+1, not {relative_bias.shape[1]}")
    if sinks is not None:
        sinks = validator.check_and_upcast("sinks", sinks, "H", q.dtype)
    return q, k, v, key_mask, global_mask, cu_seqlens, relative_bias, sinks, left, right, scale, check_softcap(softcap)


@cache_validation
def check_segment_arguments(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, query_mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, float | None]:
    validator = ArgumentValidator()
    q, k, v = _check_qkv(validator, q, k, v, scale)
    key_mask = check_mask(validator, "key_mask", key_mask, "BM")
    return q, k, v, key_mask, check_mask(validator, "query_mask", query_mask, "BN"), scale


def check_cu_seqlens(cu_seqlens: Tensor, length: int) -> None:
    """Checks the values, on the device unless they are in host memory."""
    is_valid = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == length) & (cu_seqlens.diff() >= 0).all()
    message = "cu_seqlens must start at 0, never decrease, and end at the number of positions"
    if type(cu_seqlens) is not Tensor or not cu_seqlens.is_cpu:
        assert_on_device(is_valid, message)
    elif not is_valid:
        raise ValueError(f"{message} ({length}), but it is {cu_seqlens}")


def _check_qkv(
    validator: ArgumentValidator, q: Tensor, k: Tensor, v: Tensor, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(scale, Tensor):
        raise TypeError("scale must be a number; to learn one, multiply q by it")
    q, k, v = apply_autocast(q), apply_autocast(k), apply_autocast(v)
    validator.check_tensor("q", q, "BHND", FLOAT_DTYPES)
    validator.check_tensor("k", k, "BGMD", (q.dtype,))
    validator.check_tensor("v", v, "BGMD", (q.dtype,))
    head_count, key_head_count = q.shape[1], k.shape[1]
    if head_count != key_head_count and (not 0 < key_head_count < head_count or head_count % key_head_count != 0):
        raise ValueError(f"k has {key_head_count} heads, which does not divide the {head_count} in q")
    return q, k, v


def check_mask(validator: ArgumentValidator, name: str, mask: Tensor | None, shape: str) -> Tensor | None:
    if mask is None:
        return None
    validator.check_tensor(name, mask, shape, _MASK_DTYPES)
    return mask if mask.dtype == torch.bool else mask.bool()


def split_radius(radius: Radius) -> tuple[int | None, int | None]:
    """Returns `radius` as the pair (left, right)."""
    if type(radius) is int or not isinstance(radius, (tuple, list)):
        return radius, radius
    if len(radius) != 2:
        raise ValueError(f"radius must be an integer, a pair (left, right) or None, not {radius}")
    return radius


def check_radius(radius: int | None) -> int:
    if radius is None:
        return MAX_SIZE
    check_count("radius", radius, 0)
    return min(radius, MAX_SIZE)


def check_softcap(softcap: float | None) -> float:
    if softcap is None:
        return 0.0
    if isinstance(softcap, bool) or not isinstance(softcap, (int, float, torch.SymFloat)):
        raise TypeError(f"softcap must be a number or None, not {type(softcap).__name__}")
    if not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, not {softcap}")
    return float(softcap)
