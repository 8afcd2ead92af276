"""The result checks and the memory measurement of the benchmark harness. No test asserts a time."""

import functools
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import recurrent
from benchmarks.harness.cases import DEVICE, EndToEndCase, Problem, Row, Work, create_wide_rows
from benchmarks.harness.comparisons import (
    EndToEndComparison,
    ReferenceComparison,
    assert_same_formula,
    assert_same_loss,
)
from benchmarks.harness.measurement import Call, cast_inputs, measure_peak_memory
from benchmarks.harness.runner import BenchmarkRunner
from summ_ops.models import PointerGenerator


@pytest.fixture
def runner():
    """It has no `benchmark` fixture, so an attempt to time a call raises AttributeError."""
    return BenchmarkRunner(None, Row("only", "B50"), smoke=True)


def compute_sine(x):
    return x.sin()


def compute_wrong_output(x):
    return x.sin() * 1.01


def compute_wrong_gradient(x):
    return x.sin() + (x - x.detach()) / 100


def compute_inaccurate_output(x):
    return x.sin() + 1e-4


@pytest.mark.parametrize(
    ("implementation", "function", "message"),
    [
        ("eager", compute_wrong_output, "output"),
        pytest.param("compiled", compute_wrong_gradient, "grad_x", marks=pytest.mark.slow),
        ("ours", compute_wrong_gradient, "grad_x"),
        ("ours", compute_inaccurate_output, "output"),
    ],
)
def test_a_wrong_result_is_never_timed(implementation, function, message, runner):
    def run_op(x):  # float64 is the reference
        return function(x) if implementation == "ours" and x.dtype == torch.float32 else compute_sine(x)

    baseline = compute_sine if implementation == "ours" else function
    problem = Problem({"x": torch.randn(50)}, run_op, lambda compile: compile(baseline), token_count=1, work=Work())
    with pytest.raises(AssertionError, match=message):
        ReferenceComparison(runner.row, problem, smoke=True).measure_implementation(runner, implementation)


def test_peak_memory_counts_only_simultaneous_allocations():
    def allocate_buffers():
        for _ in range(3):
            scratch = [torch.empty(2**20, dtype=torch.uint8, device=DEVICE) for _ in range(2)]
            del scratch

    _existing_allocation = torch.empty(2**20, device=DEVICE)
    assert measure_peak_memory(allocate_buffers)[0] == 2 * 2**20


@pytest.mark.parametrize("baseline", [recurrent.EagerModel, recurrent.ChunkedModel])
def test_eager_models_give_the_same_loss_without_summ_ops_kernels(baseline):
    """The key projection is large enough for `Linear`'s own GEMM, and the last chunk of steps is partial."""
    row = Row("any", f"B2 T{recurrent.CHUNK_STEPS + 2} S40 E8 H128 V50", ragged=True, options={"coverage": True})
    problem = recurrent.create_model_problem(PointerGenerator, row)
    inputs = cast_inputs(problem.inputs, torch.float32)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        actual = Call(baseline(lambda function: function), inputs, backward=True)()
    assert not {event.name for event in profiler.events() if event.name.startswith(("summ_ops", "_Linear"))}
    assert_same_formula(actual, Call(problem.function, inputs, backward=True)(), torch.float32)


def test_a_wrong_end_to_end_result_is_not_timed(runner):
    comparison = EndToEndComparison(runner.row)
    comparison.expected = 1.0
    case = EndToEndCase(lambda: 1.1, functools.partial(assert_same_loss, torch.float32))
    with pytest.raises(AssertionError):
        comparison.measure_implementation(runner, "eager", case)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU ignores short_call")
def test_after_a_short_call_the_full_call_runs_once_and_is_checked():
    events, benchmark = [], mock.Mock()
    benchmark.pedantic = lambda function, arguments, rounds, warmup_rounds: [
        function(*arguments) for _ in range(rounds + warmup_rounds)
    ]
    record = BenchmarkRunner(benchmark, Row("only", "B1")).measure_call(
        lambda: events.append("call") or "result", events.append, short_call=lambda: events.append("short call")
    )
    assert events == ["short call", "call", "result"]
    assert (record["rounds"], record["peak_bytes"]) == (1, None)


def test_wide_rows_change_the_shape_as_their_names_say():
    shapes = {row.name: row.shape for row in create_wide_rows("B4 K4 S64 E192 H4")}
    assert shapes["wide-one"] == "B1 K4 S64 E192 H4"
    assert shapes["wide-tenfold-bfloat16"] == "B40 K4 S64 E192 H4"
    assert shapes["wide-long"] == "B4 K4 S640 E192 H4"
    assert shapes["wide-odd"] == "B3 K4 S53 E159 H3"


def test_smoke_sizes_keep_the_embedding_size_divisible_by_the_head_count():
    assert Row("odd", "B3 E159 H3").clamp_for_smoke_run().shape == "B2 E9 H3"
