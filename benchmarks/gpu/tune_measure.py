"""The second stage of `make gpu-tune`: checks each compiled configuration, and times it against the current one."""

import functools

import pytest
import torch

import summ_ops
from benchmarks.gpu.stage_runner import read_results
from benchmarks.gpu.sweeps import ARCHITECTURE, format_label, parametrize_configurations
from benchmarks.harness.comparisons import assert_same_formula
from benchmarks.harness.measurement import Call, capture_cuda_graph, cast_inputs, measure_seconds
from tests.support import inputs
from tests.support.accuracy import assert_accurate
from tests.support.gpu import HALF_DTYPE, HAS_GPU, clamp_sizes_for_dry_run

ROUND_COUNT, REPLAYS_PER_ROUND = 5, 4


class TuningCase:
    """Times a whole op, because a kernel's tile sizes also determine the cost of the reductions that follow it."""

    def __init__(self, name, sizes):
        op, backward = getattr(summ_ops, name), name != "indexed_attention"
        arguments = cast_inputs(getattr(inputs, name)("cpu", **clamp_sizes_for_dry_run(sizes)), HALF_DTYPE)
        with summ_ops.backend("reference"):
            self.reference_results = Call(op, cast_inputs(arguments, torch.float64), backward)()
        self.call = Call(summ_ops.backend("triton")(op), arguments, backward)
        self.baseline = self.capture_graph()
        self.baseline_results = self.baseline()
        assert_same_formula(self.baseline_results, self.reference_results, HALF_DTYPE)

    def capture_graph(self):
        """A graph retains the configuration that was active during its capture."""
        return capture_cuda_graph(self.call) if HAS_GPU else self.call

    def check_result(self, replay):
        """The error may be twice that of the current configuration, plus one rounding step."""
        for name, actual in replay().items():
            assert_accurate(actual, self.baseline_results[name], self.reference_results[name], HALF_DTYPE, name)

    def measure_speedup(self, replay):
        def time_round(call):
            return measure_seconds(lambda: [call() for _ in range(REPLAYS_PER_ROUND)])

        rounds = [(time_round(self.baseline), time_round(replay)) for _ in range(ROUND_COUNT)]
        baseline_seconds, candidate_seconds = map(min, zip(*rounds, strict=True))
        return baseline_seconds / candidate_seconds


@functools.lru_cache(1)
def create_cases(sweep):
    return [TuningCase(*case) for case in sweep.cases]


@pytest.fixture(scope="session")
def compiled_labels(pytestconfig):
    results = read_results(pytestconfig.option.result_log, ["compile"])
    return {result["test"].partition("[")[2][:-1] for result in results if result["outcome"] == "passed"}


@parametrize_configurations
def test_measure(sweep, configuration, compiled_labels, record_property):
    if format_label(sweep, configuration) not in compiled_labels:
        pytest.skip("did not pass the compile stage")
    speedups = []
    for case in create_cases(sweep):
        with sweep.use_configuration(configuration):
            replay = case.capture_graph()
            case.check_result(replay)
        speedups.append(case.measure_speedup(replay) if HAS_GPU else 1.0)  # the interpreter is not timed
    trial = {"entry": sweep.entry_name, "configuration": configuration, "speedups": speedups}
    record_property("trial", trial | {"architecture": str(ARCHITECTURE)})
