"""Length buckets: the few padded batch shapes for which a run captures CUDA graphs."""

import math
from collections.abc import Sequence

import numpy as np

from summ_ops.recipes.data.batching import BatchShape

_SOURCE_ALIGNMENT = 16
_MIN_SAVED_FRACTION = 0.005  # of the total cost, for one more bucket to be worth its capture


def round_shape(shape: BatchShape) -> BatchShape:
    """Pads the lengths so that all batches share one compiled variant of each Triton kernel.

    Triton specializes a kernel on which sizes and strides are 1 or multiples of 16. Source lengths are therefore
    always padded to a multiple of 16. That would waste too much on short targets, so their lengths never are one.
    """
    row_count, source_length, target_length, *extra_lengths = shape
    source_length, *extra_lengths = (
        max(math.ceil(length / _SOURCE_ALIGNMENT), 1) * _SOURCE_ALIGNMENT for length in (source_length, *extra_lengths)
    )
    return row_count, source_length, max(target_length + (target_length % 16 == 0), 2), *extra_lengths


def choose_buckets(shapes: Sequence[BatchShape], max_count: int) -> list[BatchShape]:
    """At most `max_count` rounded shapes, such that each of `shapes` fits in one. The largest comes first.

    It starts from one bucket, and repeatedly makes the split that removes the most padding. The cost of a step is
    taken to be the product of its shape.
    """
    groups = [np.array([round_shape(shape) for shape in shapes], np.float64)]
    while len(groups) < max_count:
        splits = [_find_best_split(group) for group in groups]
        index = max(range(len(groups)), key=lambda index: splits[index][0])
        saved_cost, halves = splits[index]
        if saved_cost < _MIN_SAVED_FRACTION * sum(len(group) * group.max(0).prod() for group in groups):
            break
        groups[index : index + 1] = halves
    buckets = {tuple(map(int, group.max(0))) for group in groups}
    return sorted(buckets, key=lambda bucket: (math.prod(bucket), bucket), reverse=True)


def find_bucket(buckets: Sequence[BatchShape], shape: BatchShape) -> BatchShape | None:
    """The smallest bucket in which `shape` fits, if any. `buckets` are in descending order of cost."""
    return next((bucket for bucket in reversed(buckets) if all(map(int.__le__, shape, bucket))), None)


def _find_best_split(shapes: np.ndarray) -> tuple[float, list[np.ndarray]]:
    """Splits `shapes` [N,D] at a threshold on one dimension. Returns the cost that this saves, and the two groups."""
    count = len(shapes)
    best_saved_cost, best_halves = 0.0, [shapes]
    lower_counts = np.arange(1, count)
    for dimension in range(shapes.shape[1] if count > 1 else 0):
        ordered = shapes[shapes[:, dimension].argsort(kind="stable")]
        lower_costs = np.maximum.accumulate(ordered).prod(1)
        upper_costs = np.maximum.accumulate(ordered[::-1]).prod(1)[::-1]
        costs = lower_counts * lower_costs[:-1] + (count - lower_counts) * upper_costs[1:]
        if (saved_cost := count * lower_costs[-1] - costs.min()) > best_saved_cost:
            best_saved_cost, best_halves = saved_cost, np.split(ordered, [costs.argmin() + 1])
    return best_saved_cost, best_halves
