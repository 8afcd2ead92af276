"""The host time of `window_attention` on Triton, forward and backward, against `scaled_dot_product_attention`.

Without a GPU, the kernel launches are stubbed out in a subprocess, and the baseline runs on the CPU.
"""

import json
import statistics
import timeit

import pytest
import torch
import torch.nn.functional as F

import summ_ops
from benchmarks.harness.cases import DEVICE
from tests.support.host_cost import MAX_CALL_COUNT, count_calls, create_pass, create_window_pass
from tests.support.process import run_python

MAX_TIME_RATIO = 1.5
ROUND_COUNT, CALLS_PER_ROUND = 50, 20


def measure_host_cost():
    """Rounds alternate between the implementations to equalize the load. The calls are host-bound."""
    passes = create_window_pass(DEVICE), create_pass(F.scaled_dot_product_attention, DEVICE)
    rounds = [[timeit.timeit(run_pass, number=CALLS_PER_ROUND) for run_pass in passes] for _ in range(ROUND_COUNT)]
    microseconds = [statistics.median(times) / CALLS_PER_ROUND * 1e6 for times in zip(*rounds, strict=True)]
    return {"microseconds": microseconds, "call_counts": list(map(count_calls, passes))}


def print_stubbed_host_cost():
    from tests.kernels.triton_stub import stub_launches

    torch.set_num_threads(1)
    with stub_launches():
        print(json.dumps(measure_host_cost()))


@pytest.fixture(scope="module")
def host_cost():
    pytest.importorskip("triton")
    if DEVICE == "cuda":
        with summ_ops.backend("triton"):
            return measure_host_cost()
    result = run_python(
        "import benchmarks.test_host_cost as module; module.print_stubbed_host_cost()", TRITON_INTERPRET=None
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.target
@pytest.mark.gpu_target
def test_call_count(host_cost, record_property):
    count, baseline_count = host_cost["call_counts"]
    assert count > 0
    work = "Python calls in `window_attention`, forward and backward"
    record = {"work": work, "count": f"{count} (SDPA: {baseline_count})", "target": f"under {MAX_CALL_COUNT}"}
    record_property("count", record | {"met": count < MAX_CALL_COUNT})


@pytest.mark.target
@pytest.mark.gpu_target
def test_host_time(host_cost, record_property):
    time, baseline_time = host_cost["microseconds"]
    work = f"host time of `window_attention`{'' if DEVICE == 'cuda' else ', with stubbed launches'}"
    record = {
        "work": work,
        "count": f"{time:.0f} µs (SDPA: {baseline_time:.0f} µs)",
        "target": f"{MAX_TIME_RATIO}x SDPA's",
    }
    record_property("count", record | {"met": time <= MAX_TIME_RATIO * baseline_time})
