"""A step that is replayed from one CUDA graph for each length bucket."""

import functools
import itertools
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from summ_ops.cuda_graphs import GraphPool, StepFunction
from summ_ops.recipes.data.batching import BatchShape, RowIndices
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.training.buckets import choose_buckets, find_bucket, round_shape
from summ_ops.recipes.training.transfers import Inputs, copy_to_buffers, copy_to_device

_MAX_SAMPLED_BATCHES = 4_096
_NO_ROWS = np.empty(0, np.int64)

type BatchStep = Callable[[Inputs], Tensor]  # from a batch on the device to a vector of its metrics


class BucketedStep:
    """Pads each batch to a bucket and replays that bucket's graph. The rare batch that fits in none runs eagerly.

    A batch's bucket depends on the data alone, so a resumed run pads it as an uninterrupted run does.

    Args:
        step: Must make no host sync.
        warm_up_step: Launches the kernels of `step`, but changes no state.
        collate_batch: Builds the step's inputs on the host, from row indices and a padded shape.
        batches: One epoch of `examples`, from which the buckets are chosen.
    """

    def __init__(
        self,
        step: BatchStep,
        warm_up_step: BatchStep,
        collate_batch: Callable[[RowIndices, BatchShape], Inputs],
        examples: ExampleCache,
        batches: Iterable[RowIndices],
        max_bucket_count: int,
        device: torch.device,
    ) -> None:
        self._step, self._warm_up_step, self._collate_batch = step, warm_up_step, collate_batch
        self._examples, self._device = examples, device
        shapes = [examples.get_batch_shape(rows) for rows in itertools.islice(batches, _MAX_SAMPLED_BATCHES)]
        self.buckets = choose_buckets(shapes, max_bucket_count)
        self._input_buffers = {
            bucket: copy_to_device(collate_batch(_NO_ROWS, bucket), device) for bucket in self.buckets
        }
        self._replays: dict[BatchShape, StepFunction] = {}

    def warm_up(self, pool: GraphPool) -> None:
        for inputs in self._input_buffers.values():
            metrics = pool.warm_up(functools.partial(self._warm_up_step, inputs))
        self._metrics_buffer = torch.empty_like(metrics)

    def capture_graphs(self, pool: GraphPool) -> None:
        """The largest bucket comes first, so that the others reuse its blocks of the pool."""
        for bucket, inputs in self._input_buffers.items():
            self._replays[bucket] = pool.capture_graph(functools.partial(self._run_into_buffer, inputs))

    def __call__(self, rows: RowIndices) -> Tensor:
        """Queues the step. The next call overwrites the metrics that it returns."""
        shape = self._examples.get_batch_shape(rows)
        if (bucket := find_bucket(self.buckets, shape)) is None:
            return self._step(copy_to_device(self._collate_batch(rows, round_shape(shape)), self._device))
        copy_to_buffers(self._collate_batch(rows, bucket), self._input_buffers[bucket])
        self._replays[bucket]()
        return self._metrics_buffer

    def _run_into_buffer(self, inputs: Inputs) -> None:
        self._metrics_buffer.copy_(self._step(inputs))
