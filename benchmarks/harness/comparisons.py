"""The state that a row's implementations share, and the two ways to check their results."""

import dataclasses
import functools

import pytest
import torch
from torch import nn

import summ_ops
from benchmarks.harness import roofline
from benchmarks.harness.cases import DEVICE, GRAPH, REDUCE_OVERHEAD
from benchmarks.harness.measurement import Call, capture_cuda_graph, cast_inputs, collect_tensors, run_synchronized
from tests.support.accuracy import assert_accurate

# The maximum relative error in L2 norm. It separates rounding error from a different formula.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25, torch.float16: 0.05}
# Inductor's default CPU tanh is slow, and would weaken the attention baselines.
INDUCTOR_OPTIONS = {"cpp.use_decompose_tanh": True} if DEVICE == "cpu" else {}


def create_compiler(smoke, mode=None):
    torch.compiler.reset()  # otherwise the rows together exceed the recompilation limit
    options = {"backend": "aot_eager"} if smoke else {"mode": mode} if mode else {"options": INDUCTOR_OPTIONS}
    return functools.partial(torch.compile, fullgraph=True, dynamic=False, **options)


def prepare_model(row, model):
    """Moves `model` to the device and the row's dtype, and compiles it if `row.compiled`."""
    if row.compiled:
        model.compile(dynamic=False, options=INDUCTOR_OPTIONS)
    return model.to(DEVICE, row.dtype)


def concatenate_gradients(results):
    gradients = [tensor.flatten() for name, tensor in results.items() if name.startswith("grad_")]
    outputs = {name: tensor for name, tensor in results.items() if not name.startswith("grad_")}
    return outputs | ({"gradients": torch.cat(gradients)} if gradients else {})


def assert_same_formula(results, reference, dtype, eager_results=None):
    """Each result's error must be within `TOLERANCE`, or within that of `eager_results`, for sums that cancel."""
    assert results.keys() == reference.keys()
    for name, expected in reference.items():
        actual, finite = results[name].double(), expected.isfinite()
        assert actual.shape == expected.shape, f"{name}: shape is {actual.shape}, expected {expected.shape}"
        assert torch.equal(actual[~finite], expected[~finite]), f"{name}: non-finite values differ"
        error, norm = (actual - expected).where(finite, 0).norm(), expected.where(finite, 0).norm()
        eager_error = (eager_results[name] - expected).where(finite, 0).norm() if eager_results else 0
        assert error <= max(TOLERANCE[dtype] * norm, eager_error), f"{name}: relative error is {error / norm:.3g}"


def assert_same_loss(dtype, actual, expected):
    assert actual == pytest.approx(expected, rel=1e-5 if dtype == torch.float32 else 2**-6)


class ReferenceComparison:
    """Checks each implementation of a `Problem` against the reference backend in float64."""

    def __init__(self, row, problem, smoke=False):
        self.row, self.problem, self.smoke = row, problem, smoke
        self.inputs = cast_inputs(problem.inputs, row.dtype)
        self.bind_inputs = functools.partial(Call, backward=row.backward, gradient_cache={})
        self.eager_call = self.bind_inputs(problem.create_baseline(lambda function: function), self.inputs)

    @functools.cached_property
    def reference_results(self):
        with summ_ops.backend("reference"):
            return Call(self.problem.function, cast_inputs(self.inputs, torch.float64), self.row.backward)()

    @functools.cached_property
    def eager_results(self):
        return self.eager_call()

    @functools.cached_property
    def compiled_baseline(self):
        specialized = None if self.smoke else self.problem.create_compiled_baseline
        return (specialized or self.problem.create_baseline)(create_compiler(self.smoke))

    def create_function(self, name):
        if name == "ours":
            return create_compiler(self.smoke)(self.problem.function) if self.row.compiled else self.problem.function
        if name == "eager":
            return self.eager_call.function
        if name == REDUCE_OVERHEAD:
            return self.problem.create_reduce_overhead_baseline(create_compiler(self.smoke, mode=REDUCE_OVERHEAD))
        return self.compiled_baseline if name == "compiled" else self.problem.extra_baselines[name]

    def create_call(self, implementation):
        function = self.create_function(implementation.removesuffix(GRAPH))
        if not _uses_cuda_graphs(implementation):
            return self.bind_inputs(function, self.inputs)
        # Autograd binds a leaf to the stream of its first use, and a capture runs on a new stream: copy the leaves.
        call = self.bind_inputs(function, cast_inputs(self.inputs, self.row.dtype))
        return capture_cuda_graph(call) if implementation.endswith(GRAPH) else call

    def check_result(self, implementation, results):
        reference, dtype, is_baseline = self.reference_results, self.row.dtype, not implementation.startswith("ours")
        if is_baseline:
            if dtype != torch.float32:  # it accumulates in half precision, and can lose a gradient that cancels
                results, reference = concatenate_gradients(results), concatenate_gradients(reference)
            assert_same_formula(results, reference, dtype)
            return
        assert_same_formula(results, reference, dtype, None if dtype == torch.float32 else self.eager_results)
        if not any(isinstance(value, nn.Module) for value in self.inputs.values()):
            for name, expected in reference.items():
                assert_accurate(results[name], self.eager_results[name], expected, dtype, name)

    def estimate_roofline_times(self):
        """The minimum memory traffic reads each input once, and writes each output and gradient once."""
        traffic = sum(tensor.nbytes for tensor in collect_tensors(self.inputs).values())
        traffic += sum(tensor.numel() for tensor in self.reference_results.values()) * self.row.dtype.itemsize
        remeasure = bool(self.row.target) and DEVICE == "cpu"
        return roofline.estimate_roofline_times(self.problem.work, traffic, self.row.dtype, remeasure=remeasure)

    def fill_compiler_caches(self, implementation):
        """Only a smoke run checks the result: several workers' full-size float64 references do not fit one GPU."""
        call = self.create_call(implementation)
        if self.smoke:
            self.check_result(implementation, call())
            return
        run_synchronized(call)
        if implementation == "ours" and DEVICE == "cuda":
            roofline.measure_transcendental_rate()  # compiles the roofline's kernel

    def measure_implementation(self, runner, implementation):
        record = runner.measure_call(
            self.create_call(implementation),
            functools.partial(self.check_result, implementation),
            warm_up_count=3 if implementation == REDUCE_OVERHEAD else 1,  # it compiles, records, and then replays
        )
        return record | {
            "token_count": self.problem.token_count,
            "peak_bytes": None if _uses_cuda_graphs(implementation) else record["peak_bytes"],  # a replay allocates 0
            "work": dataclasses.asdict(self.problem.work),
            "roofline_seconds": self.estimate_roofline_times(),
        }


def _uses_cuda_graphs(implementation):
    return implementation.endswith(GRAPH) or implementation == REDUCE_OVERHEAD


class EndToEndComparison:
    """Checks each baseline's `EndToEndCase` against the result of summ_ops, which is measured first.

    It is for models and other libraries, which are too slow or too different for a float64 reference.
    """

    def __init__(self, row):
        self.row, self.expected, self.roofline_seconds = row, None, 0.0
        if row.compiled:
            torch.compiler.reset()

    def fill_compiler_caches(self, implementation, case):
        run_synchronized(case.call)

    def measure_implementation(self, runner, implementation, case):
        def check_result(result):
            if implementation == "ours":
                self.expected = result
            elif self.expected is not None:
                case.assert_same_result(result, self.expected)

        compiles = implementation == "compiled" or self.row.compiled
        record = runner.measure_call(case.call, check_result, warm_up_count=int(compiles), short_call=case.short_call)
        if implementation == "ours":
            phases, remeasure = case.list_phases(self.expected), not (self.row.wide or runner.smoke)
            self.roofline_seconds = roofline.estimate_phase_seconds(phases, self.row.dtype, remeasure=remeasure)
        return record | {"token_count": case.token_count, "roofline_seconds": {"phases": self.roofline_seconds}}
