"""Warms up, checks and measures one implementation on one row."""

from benchmarks.harness.cases import DEVICE
from benchmarks.harness.measurement import measure_peak_memory, run_synchronized

MIN_ROUNDS, MAX_ROUNDS = 3, 500
# Timing budgets for a wide row, an ordinary row and a row with a target. GPU times vary less, so they need less.
WIDE_SECONDS, DEFAULT_SECONDS, TARGET_SECONDS = (0.15, 0.4, 3.0) if DEVICE == "cpu" else (0.05, 0.1, 0.2)
SINGLE_ROUND_SECONDS = 10  # a slower call is timed once
MAX_WARM_UP_SECONDS = 0.5  # a faster call gets warm-up rounds, in which the heap stops growing


class BenchmarkRunner:
    """Measures calls with pytest-benchmark's `benchmark` fixture. If `smoke`, it times one round."""

    def __init__(self, benchmark, row, smoke=False):
        self.benchmark, self.row, self.smoke = benchmark, row, smoke

    def measure_call(self, call, check_result, *, warm_up_count=0, short_call=None):
        """Returns the median `seconds`, the number of `rounds` and the `peak_bytes` of `call`.

        Args:
            call: The function to measure. It takes no arguments.
            check_result: Takes a result of `call`, and raises if it is wrong.
            warm_up_count: The number of calls before the memory measurement, for compilation.
            short_call: On a CPU, a cheaper warm-up. Then `call` runs only in timed rounds, and `peak_bytes` is None.
        """
        results = []

        def save_result():
            results[:] = [call()]

        if short_call and DEVICE == "cpu":
            run_synchronized(short_call)
            timing = self._time_rounds(save_result, SINGLE_ROUND_SECONDS)
            check_result(results.pop())
            return timing | {"peak_bytes": None}
        for _ in range(warm_up_count):
            run_synchronized(call)
        peak_bytes, estimated_seconds = measure_peak_memory(save_result)
        check_result(results.pop())
        return self._time_rounds(call, estimated_seconds) | {"peak_bytes": peak_bytes}

    def _choose_round_count(self, estimated_seconds):
        if "rounds" in self.row.options:
            return self.row.options["rounds"]
        if self.smoke or estimated_seconds >= SINGLE_ROUND_SECONDS:
            return 1
        budget = TARGET_SECONDS if self.row.target else WIDE_SECONDS if self.row.wide else DEFAULT_SECONDS
        return min(max(round(budget / estimated_seconds), MIN_ROUNDS), MAX_ROUNDS)

    def _time_rounds(self, call, estimated_seconds):
        rounds = self._choose_round_count(estimated_seconds)
        warm_up_rounds = 0 if self.smoke or estimated_seconds >= MAX_WARM_UP_SECONDS else rounds // 5 + 2
        self.benchmark.pedantic(run_synchronized, (call,), rounds=rounds, warmup_rounds=warm_up_rounds)
        return {"seconds": self.benchmark.stats.stats.median, "rounds": rounds}
