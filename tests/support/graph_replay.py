"""Runs searches from CUDA graphs and counts them. Without a GPU, a recording of operators simulates a graph."""

import collections

from summ_ops.cuda_graphs import GraphPool
from summ_ops.decoding import clear_graph_cache, cuda_graph, graph_cache, search
from summ_ops.models import base, stepping
from tests.support.gpu import HAS_GPU
from tests.support.recording import Recording


class WarmUpRecordingPool:
    """A `GraphPool` that records the warm-up, because running the last step again would overflow a KV cache."""

    def warm_up(self, step):
        with Recording() as self._recording:
            step()

    def capture_graph(self, step):
        replay, self._recording = self._recording.replay, None
        return replay


class GraphReplay:
    """`counts` has the number of captures and replays. Graphs are used while `is_enabled` is True."""

    def __init__(self, monkeypatch):
        self.counts, self.is_enabled = collections.Counter(), True
        clear_graph_cache()
        for module in (search, base, stepping):
            monkeypatch.setattr(module, "can_capture_graph", lambda *_: self.is_enabled)
        pool_class = GraphPool if HAS_GPU else WarmUpRecordingPool
        capture_graph = pool_class.capture_graph

        def capture_and_count(pool, step):
            replay = capture_graph(pool, step)
            self.counts["captures"] += 1
            return lambda: self.counts.update(["replays"]) or replay()

        monkeypatch.setattr(pool_class, "capture_graph", capture_and_count)
        if not HAS_GPU:
            pool = WarmUpRecordingPool()
            monkeypatch.setattr(cuda_graph, "get_graph_pool", lambda _: pool)
            monkeypatch.setattr(graph_cache, "get_byte_limit", lambda _: 2**30)

    def run_eagerly(self, function):
        self.is_enabled = False
        try:
            return function()
        finally:
            self.is_enabled = True

    def count_captures(self, function):
        """Returns the result of `function`, and the number of graphs that it captured."""
        previous_count = self.counts["captures"]
        return function(), self.counts["captures"] - previous_count
