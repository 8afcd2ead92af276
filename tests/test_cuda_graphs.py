"""Graph capture, with torch's CUDA classes replaced by mocks."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from summ_ops.cuda_graphs import GraphPool


@pytest.fixture
def graphs(monkeypatch):
    created = []
    for name in ("Stream", "current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock(**{"return_value.__exit__.return_value": False}))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: created.append(mock.Mock()) or created[-1])
    return created


def test_threads_capture_one_at_a_time(graphs):
    barrier, events = threading.Barrier(3), []

    def run_step():
        events.append("begin")
        time.sleep(0.01)
        events.append("end")

    def capture_in_new_pool(_):
        pool = GraphPool(torch.device("cuda"))
        barrier.wait()
        pool.capture_graph(run_step)

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(capture_in_new_pool, range(3)))
    assert events == ["begin", "end"] * 3


def test_graphs_share_a_pool_even_after_a_failed_capture(graphs):
    pool = GraphPool(torch.device("cuda"))
    pool.capture_graph(lambda: None)
    with pytest.raises(ZeroDivisionError):
        pool.capture_graph(lambda: 1 / gc.isenabled())  # raises because the collector is disabled
    assert gc.isenabled()
    pool.capture_graph(lambda: None)
    assert [graph.capture_begin.call_args.kwargs["pool"] for graph in graphs] == [None, *[graphs[0].pool()] * 2]
    assert all(graph.capture_end.called for graph in graphs)
