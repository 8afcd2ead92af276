"""Strided tensors as kernel arguments.

A view is the tuple `(pointer, *strides)`, or None for an omitted tensor. Triton specializes on None and on a stride of
1, so neither has a run-time cost. Outputs and scratch buffers are contiguous and are passed as raw pointers.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor


def make_view(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


@triton.jit
def get_program_id():
    """Returns the program id as int64, so that every offset derived from it is 64-bit."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def get_pointers(tensor, index):
    """Returns pointers to `tensor[index]` for a view `tensor`. The elements of the tuple `index` are broadcast."""
    pointers = tensor[0]
    for axis in tl.static_range(len(index)):
        pointers = pointers + tl.cast(index[axis], tl.int64) * tensor[axis + 1]
    return pointers


@triton.jit
def load_float(tensor, index, mask):
    """Loads `tensor[index]` as float32. The result is 0 where `mask` is false, and everywhere if `tensor` is None."""
    if tensor is None:
        values = tl.full(mask.shape, 0.0, tl.float32)
    else:
        values = tl.load(get_pointers(tensor, index), mask, 0.0).to(tl.float32)
    return values


@triton.jit
def get_valid_mask(source_mask, source, positions, length):
    """Returns which `positions` are below `length` and true in `source_mask[source]`, which may be None."""
    valid = positions < length
    if source_mask is not None:
        valid = valid & (tl.load(get_pointers(source_mask, (source, positions)), valid, 0) != 0)
    return valid
