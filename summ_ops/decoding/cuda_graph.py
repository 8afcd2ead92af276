"""Replays a decode step from a CUDA graph, because kernel launch overhead otherwise dominates a step on a GPU."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import nn

from summ_ops.cuda_graphs import GraphPool, InferenceGraphPool, StepFunction
from summ_ops.decoding import graph_cache
from summ_ops.decoding.graph_signature import NoSignatureError, StateTraversal, describe_modules, describe_settings
from summ_ops.ops.torch_compat import has_any_hooks

type Step = Callable[[int | None, bool], None]  # of the forced token, and whether the step is the last

_pools: dict[Hashable, GraphPool] = {}


class StepRunner:
    """Runs the steps of one search eagerly."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def run_step(self, forced_id: int | None, is_last_step: bool) -> None:
        self._step(forced_id, is_last_step)

    def invalidate_graph(self) -> None:
        """Must be called whenever a tensor that the step uses is reallocated."""

    def finish(self) -> None:
        """Is called after a search that did not raise, once its results have been copied from the state."""


class _TransientGraphRunner(StepRunner):
    """Captures graphs that last for one search. The first step is eager, because it may change the state's shapes."""

    def __init__(self, step: Step, pool: GraphPool) -> None:
        super().__init__(step)
        self._pool = pool
        self.invalidate_graph()

    def invalidate_graph(self) -> None:
        self._has_static_shapes = False
        self._replay: StepFunction | None = None

    def run_step(self, forced_id: int | None, is_last_step: bool) -> None:
        if is_last_step or not self._has_static_shapes:
            self._step(forced_id, is_last_step)
            self._has_static_shapes = True
        elif self._replay:
            self._replay()
        else:
            step = functools.partial(self._step, None, False)
            self._pool.warm_up(step)
            self._replay = _try_capture_graph(self._pool, step) or step


class _CachedGraphRunner(StepRunner):
    """Moves the state into the buffers of a cached workspace, whose graphs earlier searches may have captured."""

    def __init__(
        self,
        step: Step,
        pool: GraphPool,
        state: Sequence[object],
        key: Hashable,
        model: nn.Module,
        device: torch.device,
    ) -> None:
        super().__init__(step)
        self._pool, self._state, self._key, self._model = pool, state, key, model
        self._workspace = graph_cache.take_workspace(key, device)
        self._graphs: dict[Hashable, StepFunction] | None = None  # those of the state's current signature
        self._has_capture_failed = False

    def invalidate_graph(self) -> None:
        self._graphs = None

    def run_step(self, forced_id: int | None, is_last_step: bool) -> None:
        if self._has_capture_failed:
            self._step(forced_id, is_last_step)
            return
        graphs = self._bind_state() if self._graphs is None else self._graphs
        if replay := graphs.get((forced_id, is_last_step)):
            replay()
            return
        step = functools.partial(self._step, forced_id, is_last_step)
        self._pool.warm_up(step)
        if self._bind_state() is not graphs:  # the step changed a shape, which a replay would not
            return
        if replay := _try_capture_graph(self._pool, step):
            graphs[forced_id, is_last_step] = replay
        else:
            self._has_capture_failed = True

    def finish(self) -> None:
        graph_cache.store_workspace(self._key, self._workspace, self._model)

    def _bind_state(self) -> dict[Hashable, StepFunction]:
        signature = StateTraversal(self._state, self._workspace.copy_to_buffer).signature
        self._graphs = self._workspace.graphs.setdefault(signature, {})
        return self._graphs


def create_graph_runner(step: Step, state: Sequence[object], device: torch.device) -> StepRunner:
    """Returns a runner for `step`, which must depend only on the objects in `state`, and update them in place."""
    pool, modules = get_graph_pool(device), []
    try:
        traversal = StateTraversal(state, lambda _, tensor: tensor)
        modules = traversal.modules
        key = pool, describe_settings(), traversal.signature, describe_modules(modules)
    except NoSignatureError:
        # A replay would skip the Python code of a hook or a wrapper, and a host sync in it would abort the capture.
        return StepRunner(step) if _has_hook_or_wrapper(modules) else _TransientGraphRunner(step, pool)
    if not modules or traversal.byte_count > graph_cache.get_byte_limit(device):
        return _TransientGraphRunner(step, pool)
    return _CachedGraphRunner(step, pool, state, key, modules[0], device)


def _has_hook_or_wrapper(roots: Sequence[nn.Module]) -> bool:
    return any(has_any_hooks(module) or "forward" in vars(module) for root in roots for module in root.modules())


def _try_capture_graph(pool: GraphPool, step: StepFunction) -> StepFunction | None:
    """Warns and returns None if the capture fails. It executes nothing, so the search can continue eagerly."""
    try:
        return pool.capture_graph(step)
    except RuntimeError as error:
        warnings.warn(f"summ_ops could not capture a CUDA graph, and continues without one: {error}", stacklevel=2)
        return None


def get_graph_pool(device: torch.device) -> GraphPool:
    """Returns the calling thread's pool for its current stream.

    A graph uses its pool's memory and the workspace of a cuBLAS handle, so the pool belongs to the handle. torch gives
    each live thread its own handle, and reuses that of a thread that has exited, which thereby passes on its graphs.
    """
    with torch.cuda.device(device):
        key = device, torch.cuda.current_blas_handle(), torch.cuda.current_stream().cuda_stream
    if key not in _pools:
        _pools[key] = InferenceGraphPool(device)
    return _pools[key]
