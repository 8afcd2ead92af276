import ctypes
import os
from pathlib import Path

import pytest
import torch

import summ_ops
from summ_ops.backends import BACKEND_NAMES
from tests.kernels.triton_interpreter import speed_up_interpreter
from tests.support.gpu import HAS_GPU

if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for subprocesses
    torch.set_num_threads(1)

BACKENDS_WITHOUT_GPU = "reference", "cpu", pytest.param("triton", marks=pytest.mark.slow)  # Triton is interpreted


def pytest_runtest_setup(item):
    """Skips a test marked `needs_gpu` unless there is a GPU, or this is a dry run and the marker allows one."""
    is_dry_run = "SUMM_OPS_DRY_RUN" in os.environ
    for marker in item.iter_markers("needs_gpu"):
        if not HAS_GPU and not (is_dry_run and marker.kwargs.get("dry_run", True)):
            pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed_generators():
    torch.manual_seed(0)


@pytest.fixture(params=BACKEND_NAMES if HAS_GPU else BACKENDS_WITHOUT_GPU)
def backend(request):
    """Forces each backend in turn. An unavailable backend fails the test, unless Triton or nvcc is not installed."""
    if request.param == "triton":
        pytest.importorskip("triton")
        if not HAS_GPU:
            speed_up_interpreter()
    if request.param == "cuda":
        if not request.node.get_closest_marker("cuda_kernel"):
            pytest.skip("not marked cuda_kernel: the cuda backend would run the Triton kernels")
        if not pytest.importorskip("summ_ops.kernels.cuda.library").find_nvcc():
            pytest.skip("needs nvcc")
    with summ_ops.backend(request.param):
        yield request.param


def _get_forced_backend(request):
    return request.getfixturevalue("backend") if "backend" in request.fixturenames else None


@pytest.fixture
def device(request):
    """The GPU if there is one, unless the test runs on the C++ backend."""
    return "cuda" if _get_forced_backend(request) != "cpu" and HAS_GPU else "cpu"


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["float32", "bfloat16", "float16"])
def dtype(request, device):
    if _get_forced_backend(request) == "triton" and device == "cpu" and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    return request.param


def _set_memory_poisoning(enabled):
    torch.use_deterministic_algorithms(enabled, warn_only=True)
    for library in Path(torch.__file__).with_name("lib").glob("libc10.*"):  # this flag has no Python binding
        ctypes.c_bool.in_dll(ctypes.CDLL(library), "FLAGS_caffe2_cpu_allocator_do_junk_fill").value = enabled


@pytest.fixture
def poisoned_outputs():
    """Fills new allocations with NaN, to expose an element that a kernel leaves unwritten or reads before writing.

    Deterministic mode fills `torch.empty`, and the CPU allocator fills the C++ kernels' scratch memory. The fixture's
    value is a function that enables or disables the filling.
    """
    _set_memory_poisoning(True)
    yield _set_memory_poisoning
    _set_memory_poisoning(False)
