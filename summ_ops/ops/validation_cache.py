"""Validates an op's arguments once for each signature."""

import functools
import operator
from collections.abc import Callable, Hashable
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor

from summ_ops.ops.torch_compat import DENSE_TENSOR_TYPES, is_forward_ad_active, is_jit_tracing

MAX_SIGNATURES = 4096
_SCALAR_TYPES = {type(None), bool, int, float, str, torch.dtype}
_get_metadata = operator.attrgetter("shape", "dtype", "device")

# The results that differ from their arguments: the index, and either the tensor's new dtype or a constant.
_Changes = list[tuple[int, torch.dtype | None, Any]]


def cache_validation[F: Callable[..., tuple[Any, ...]]](validate: F) -> F:
    """Runs `validate` once for each signature that it accepts, and only repeats its casts in later calls.

    A signature is each tensor's shape, dtype and device, the other arguments' types and values, and autocast's state.
    `validate` takes its arguments by position, and returns one result for each: the tensor itself, the tensor cast
    to another dtype, or a scalar that depends only on the signature.
    """

    @functools.wraps(validate)
    def validate_cached(*args: Any) -> tuple[Any, ...]:
        if torch.compiler.is_compiling() or is_forward_ad_active() or is_jit_tracing():
            return validate(*args)
        types = tuple(map(type, args))
        if not (masks := _get_masks(types)):
            return validate(*args)
        tensors = list(compress(args, masks[0]))
        device_type = tensors[0].device.type
        entry = _get_entry(
            validate,
            device_type != "meta" and torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
            types,
            *compress(args, masks[1]),
            *map(_get_metadata, tensors),
        )
        if not entry:
            results = validate(*args)
            entry[:] = [_find_changes(args, results)]
            return results
        if not entry[0]:
            return args
        changed = list(args)
        for index, dtype, constant in entry[0]:
            changed[index] = constant if dtype is None else args[index].to(dtype)
        return tuple(changed)

    return cast(F, validate_cached)


@functools.lru_cache(MAX_SIGNATURES)
def _get_entry(*signature: Hashable) -> list[_Changes]:
    """The cache entry for `signature`, which is empty until validation has accepted it."""
    return []


@functools.lru_cache(MAX_SIGNATURES)
def _get_masks(types: tuple[type, ...]) -> tuple[list[bool], list[bool]] | None:
    """Which arguments are tensors, and which are scalars. None for any other type, such as a subclass or a SymInt."""
    if set(types) <= _SCALAR_TYPES or set(types).difference(DENSE_TENSOR_TYPES, _SCALAR_TYPES):
        return None
    return [item in DENSE_TENSOR_TYPES for item in types], [item in _SCALAR_TYPES for item in types]


def _find_changes(args: tuple[Any, ...], results: tuple[Any, ...]) -> _Changes:
    return [
        (index, result.dtype, None) if isinstance(result, Tensor) else (index, None, result)
        for index, (arg, result) in enumerate(zip(args, results, strict=True))
        if result is not arg
    ]
