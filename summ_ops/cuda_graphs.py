"""CUDA graph capture for decoding and training."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

import torch

from summ_ops.backends import get_default_backend

StepFunction = Callable[[], object]

# torch allows one capture at a time in a process: the capture state of a device's random generator is not per thread.
capture_lock = threading.Lock()


def can_capture_graph(device: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    """Whether to capture steps on `device`. The reference backend is never captured: it exists for verification."""
    return device.type == "cuda" and get_default_backend(device, dtype) != "reference"


def round_up_to_bucket(size: int) -> int:
    """Rounds up to a multiple of 32 with three significant bits, so that similar sizes share a graph."""
    step = max(1 << size.bit_length() >> 3, 32)
    return -(-size // step) * step


class GraphPool:
    """Captures graphs on one side stream and into one memory pool. It is not thread-safe.

    The graphs may be replayed in any order, one at a time, if each step writes its results to tensors that were
    allocated outside the capture.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._latest_graph: torch.cuda.CUDAGraph | None = None  # a pool is freed with its last graph

    def warm_up[Result](self, step: Callable[[], Result]) -> Result:
        """Runs `step` eagerly, which compiles its kernels and allocates cuBLAS's workspace for the capture stream."""
        with self._use_side_stream():
            return step()

    def capture_graph(self, step: StepFunction) -> StepFunction:
        """Captures `step` without executing it, and returns its replay function. `step` must make no host sync."""
        with capture_lock, _pause_garbage_collection(), self._use_side_stream():
            # Not `torch.cuda.graph`, which synchronizes and empties the allocator's cache each time.
            graph, pool = torch.cuda.CUDAGraph(), self._latest_graph.pool() if self._latest_graph else None
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
            self._latest_graph = graph
        return graph.replay

    @contextlib.contextmanager
    def _use_side_stream(self) -> Iterator[None]:
        current_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current_stream)
        with torch.cuda.stream(self._stream):
            yield
        current_stream.wait_stream(self._stream)


class InferenceGraphPool(GraphPool):
    """A pool for graphs that outlive each other, and whose steps have no backward pass."""

    def warm_up[Result](self, step: Callable[[], Result]) -> Result:
        """Runs `step` on the current stream, so that the capture allocates its cuBLAS workspace from the pool.

        torch frees a stream's workspace when a graph of that stream is destroyed, or when `torch.compile` captures one.
        The pool's memory stays valid for the remaining graphs, whereas other memory could be released.
        """
        return step()


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disables the collector: destroying an unreachable graph would invalidate the capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
