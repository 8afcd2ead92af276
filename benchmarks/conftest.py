import ctypes
import dataclasses
import platform
from pathlib import Path

import pytest
import torch

import summ_ops
from benchmarks.harness import report
from benchmarks.harness.cases import DEVICE, REDUCE_OVERHEAD
from benchmarks.harness.comparisons import EndToEndComparison, ReferenceComparison
from benchmarks.harness.runner import BenchmarkRunner
from summ_ops.backends import get_default_backend

BENCHMARK_DIRECTORY = Path(__file__).parent
# The implementations that compile kernels, slowest first, so that the slow ones go to different workers.
WARM_UP_ORDER = ("compiled", REDUCE_OVERHEAD, "ours", "triton", "cut-cross-entropy", "liger")


def pytest_addoption(parser):
    parser.addoption("--smoke", action="store_true", help="run every row at tiny sizes, as a correctness check")
    parser.addoption("--slow", action="store_true", help="on a CPU, add the large rows that a GPU runs by default")
    parser.addoption("--wide", action="store_true", help="run the untuned shapes instead of the default rows")
    parser.addoption("--threads", type=int, metavar="N", help="the number of torch threads")
    parser.addoption("--warm-up", action="store_true", help="fill the compiler caches without timing")
    parser.addoption(
        "--articles", metavar="FILE", help="JSON Lines with source and target, for the rows marked download"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "target: a row that has a target on a CPU")
    config.addinivalue_line("markers", "gpu_target: a row that has a target on an H100")
    config.addinivalue_line("markers", "reduce_overhead: the baseline under torch.compile's reduce-overhead mode")
    config.addinivalue_line("markers", "profiles_gpu: runs last, because the profiler slows later kernel launches")
    if not config.option.benchmark_compare:
        config.option.benchmark_quiet = True  # pytest_terminal_summary replaces pytest-benchmark's table
    if config.option.threads:
        torch.set_num_threads(config.option.threads)
    disable_heap_trimming()


def disable_heap_trimming():
    """Stops glibc from returning freed memory to the operating system.

    Otherwise a baseline's time includes page faults that depend on the preceding rows. This is its best case.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, fast_bins = -1, -4, 1
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)
        mallopt(fast_bins, 0)


def trim_heap():
    """Runs between rows, because accumulated fragmentation would exhaust the memory that a large row needs."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_deselected(item, option):
    if "row" not in item.fixturenames:
        return option.warm_up
    row, implementation = (item.callspec.params[name] for name in ("row", "implementation"))
    if row.wide != option.wide:
        return True
    if option.warm_up and implementation not in WARM_UP_ORDER:
        return True
    return DEVICE == "cpu" and not option.smoke and (row.gpu_only or (row.slow and not option.slow))


def compute_priority(item):
    """Rows with a target on this device run first, so that an interrupted run includes them."""
    if item.config.option.warm_up:
        return WARM_UP_ORDER.index(item.callspec.params["implementation"])
    if item.get_closest_marker("profiles_gpu"):
        return 2
    return 0 if item.get_closest_marker("target" if DEVICE == "cpu" else "gpu_target") else 1


def pytest_collection_modifyitems(config, items):
    """pytest passes the whole session's items. Those from other directories run first, in their original order."""
    other_items, selected, deselected = [], [], []
    for item in items:
        if item.path.is_relative_to(BENCHMARK_DIRECTORY):
            (deselected if is_deselected(item, config.option) else selected).append(item)
        else:
            other_items.append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = [*other_items, *sorted(selected, key=compute_priority)]


@pytest.fixture
def row(request):
    """The warm-up of a dry run is not timed, so it uses Triton's interpreter, which does not support bfloat16."""
    option = request.config.option
    row = request.param.clamp_for_smoke_run() if option.smoke else request.param
    if option.smoke and option.warm_up and DEVICE == "cpu":
        with summ_ops.backend("triton"):
            yield dataclasses.replace(row, dtype=torch.float16)
    else:
        yield row


@pytest.fixture(scope="session")
def comparison_cache(request):
    """The current row's comparison, by row name. It holds at most one."""
    if DEVICE == "cpu" and not request.config.option.warm_up and get_default_backend(DEVICE) == "triton":
        pytest.exit("On a CPU, Triton runs in its interpreter, whose times are not meaningful. Unset SUMM_OPS_BACKEND.")
    return {}


@pytest.fixture(autouse=True)
def _configure_torch():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # cuDNN's LSTM would otherwise use TF32 in float32 rows


@pytest.fixture
def run_comparison(request, benchmark, comparison_cache, row, implementation):
    """Returns a function that measures this test's implementation and records the result.

    The function takes a factory for the row's comparison, further arguments for the comparison's methods, and a
    predicate that tells which implementations support the row.
    """
    option = request.config.option
    if benchmark.disabled and not option.warm_up:
        pytest.skip("pytest-benchmark is disabled, as it is under xdist. To check the rows quickly, use --smoke.")
    name = f"{request.node.originalname.removeprefix('test_')} {row.name}"
    parameters = request.node.get_closest_marker("parametrize").args[1]
    implementations = dict.fromkeys(parameter.values[1] for parameter in parameters)

    def measure_and_record(create_comparison, *arguments, is_supported=lambda implementation: True):
        if not is_supported(implementation):
            pytest.skip(f"{implementation} does not support this row, or is not installed")
        if name not in comparison_cache:
            comparison_cache.clear()
            trim_heap()
            comparison_cache[name] = create_comparison()
        if option.warm_up:
            comparison_cache.pop(name).fill_compiler_caches(implementation, *arguments)
            torch.cuda.empty_cache()  # other workers share the GPU
            return
        benchmark.group, benchmark.params = name, {"row": row.name, "implementation": implementation}
        runner = BenchmarkRunner(benchmark, row, option.smoke)
        record = comparison_cache[name].measure_implementation(runner, implementation, *arguments) | {
            "row": name,
            "shape": row.shape,
            "dtype": str(row.dtype).removeprefix("torch."),
            "backward": row.backward,
            "target": row.target and dataclasses.asdict(row.target),
            "implementation": implementation,
            "implementations": list(filter(is_supported, implementations)),
        }
        benchmark.extra_info.update(record)
        request.node.user_properties.append(("measurement", record))

    return measure_and_record


@pytest.fixture
def compare_with_reference(request, run_comparison, row):
    """Returns a function that measures this test's implementation of a `Problem`."""
    return lambda problem: run_comparison(
        lambda: ReferenceComparison(row, problem, request.config.option.smoke),
        is_supported=problem.supports_implementation,
    )


@pytest.fixture
def compare_end_to_end(run_comparison, row):
    """Returns a function that measures this test's `EndToEndCase`."""
    return lambda case: run_comparison(lambda: EndToEndComparison(row), case)


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["summ_ops"] = report.get_environment()


def pytest_benchmark_update_json(config, benchmarks, output_json):
    output_json["smoke"] = config.option.smoke
    output_json["rows"] = report.summarize_records(each.extra_info for each in benchmarks if each.extra_info)


def pytest_terminal_summary(terminalreporter, config):
    properties = [pair for test in terminalreporter.stats.get("passed", []) for pair in test.user_properties]
    summaries = report.summarize_records(value for name, value in properties if name == "measurement")
    counts = [value for name, value in properties if name == "count"]
    if summaries or counts:
        terminalreporter.section("smoke run: the times are not meaningful" if config.option.smoke else "benchmarks")
        terminalreporter.line(report.format_environment(report.get_environment()))
        terminalreporter.write(report.format_results(summaries, counts))
