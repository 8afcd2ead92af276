"""Hypothesis strategies for an op's sizes, and for a tensor's memory layout."""

import math
from typing import NamedTuple

import torch
from hypothesis import strategies as st

MASKS = st.sampled_from([None, "ragged", "holes", "left", "sparse"])
_BOUNDARY_SIZES = [boundary + step for boundary in (8, 16, 32, 48, 64, 128, 192, 256, 384) for step in (-1, 0, 1)]


def make_size_strategy(max_size, min_size=0):
    """Favors tiny sizes, and sizes next to a vector or tile boundary. 0 is rare, because it empties the whole case."""
    tiny = [n for n in (*(1, 2, 3) * 3, 0) if min_size <= n <= max_size]
    boundaries = [n for n in _BOUNDARY_SIZES if n <= max_size]
    return (
        st.sampled_from(tiny) | st.integers(1, max_size) | (st.sampled_from(boundaries) if boundaries else st.nothing())
    )


def make_kwargs_strategy(**strategies):
    """Draws keyword arguments. An integer value represents a size up to that maximum."""
    return st.fixed_dictionaries({k: make_size_strategy(v) if isinstance(v, int) else v for k, v in strategies.items()})


class Layout(NamedTuple):
    order: tuple = (3, 2, 1, 0)  # of the dimensions, from the innermost
    step: int = 1  # between adjacent elements
    gap: int = 0  # added to the stride of each outer dimension
    offset: int = 0
    expanded: int | None = None  # a dimension of stride 0, which repeats its first slice

    def __call__(self, tensor):
        """Returns a copy whose storage ends at its last element. The gaps hold values that would corrupt a result."""
        shape, strides, stride = list(tensor.shape), [0] * tensor.dim(), self.step
        if self.expanded is not None and tensor.dim():
            shape[self.expanded % len(shape)] = min(shape[self.expanded % len(shape)], 1)
        for dim in (dim for dim in self.order if dim < len(shape)):
            strides[dim], stride = stride, stride * shape[dim] + self.gap
        extent = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if all(shape) else 0
        poison = math.nan if tensor.is_floating_point() else True if tensor.dtype == torch.bool else 2**31 - 1
        copy = tensor.new_full((self.offset + extent,), poison).as_strided(shape, strides, self.offset)
        return copy.copy_(tensor[tuple(map(slice, shape))]).expand(tensor.shape)


LAYOUTS = st.just(Layout()) | st.builds(
    Layout,
    order=st.just(Layout().order) | st.permutations(Layout().order).map(tuple),
    step=st.sampled_from([1, 1, 2]),
    gap=st.sampled_from([0, 1, 16]),
    offset=st.sampled_from([0, 1, 16]),
    expanded=st.sampled_from([None] * 8 + [0, 1, 2, 3]),
)
