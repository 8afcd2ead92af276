import contextlib
import itertools
import sys
import threading

import pytest
import torch

import summ_ops
from summ_ops.backends import find_backend_for_kernel, get_default_backend, get_requested_backend
from tests.support import inputs
from tests.support.process import run_python

TWO_CALLS = """
import torch, summ_ops, warnings
warnings.simplefilter("always")
for dtype in torch.float32, torch.bfloat16:
    print(summ_ops.copy_log_probs(torch.zeros(1, 1, 1, dtype=dtype), None, None).item())
"""


def test_defaults():
    assert get_default_backend("cpu", torch.bfloat16) == "cpu"
    assert get_default_backend("cpu", torch.float64) == get_default_backend("mps") == "reference"


@pytest.mark.parametrize("name", ["linear", "matmul", "dropout", "cell_forward", "lstm_forward", "advance_beams"])
def test_optional_kernels_follow_the_selected_backend(name):
    assert find_backend_for_kernel(name, torch.empty(1)) == "cpu"
    assert find_backend_for_kernel(name, torch.empty(1, dtype=torch.float64)) is None
    assert find_backend_for_kernel(name, torch.empty(1, device="meta")) is None
    with summ_ops.backend("reference"):
        assert find_backend_for_kernel(name, torch.empty(1)) is None


def test_a_block_restores_the_backend_after_an_exception():
    with summ_ops.backend("reference"):
        with pytest.raises(KeyError), summ_ops.backend("cpu"):
            raise KeyError
        assert get_default_backend("cpu") == "reference"
    assert get_default_backend("cpu") == "cpu"


def test_an_interrupt_at_any_line_restores_the_backend(monkeypatch):
    # Unlike a signal handler, a trace function can raise between a `with` body and the lock's release.
    monkeypatch.setattr(summ_ops.backends, "_contexts_lock", threading.RLock())

    def run_block(interrupted_line):
        line_numbers = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(line_numbers) == interrupted_line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename == summ_ops.backends.__file__ else None

        previous_trace = sys.gettrace()
        sys.settrace(trace)
        try:
            with contextlib.suppress(KeyboardInterrupt), summ_ops.backend("reference"):
                pass
        finally:
            sys.settrace(previous_trace)
        return next(line_numbers)

    line_count = run_block(None)
    assert line_count > 0
    for line in range(line_count):
        run_block(line)
        assert get_requested_backend() == "auto"
        with summ_ops.backend("cpu"):
            pass
        assert get_requested_backend() == "auto"


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_blocks_may_end_in_any_order(order):
    """Blocks in different threads do not nest."""
    names = dict(enumerate(["reference", "cpu", "reference"]))
    blocks = [summ_ops.backend(name) for name in names.values()]
    for block in blocks:
        block.__enter__()
    for index in order:
        blocks[index].__exit__(None, None, None)
        del names[index]
        assert get_requested_backend() == (names[max(names)] if names else "auto")


@pytest.mark.slow
def test_a_block_inside_a_compiled_function():
    def run_forced(logits):
        with summ_ops.backend("cpu"):
            return summ_ops.copy_log_probs(logits, None, None)

    torch._dynamo.reset()
    compiled = torch.compile(run_forced, fullgraph=True, backend="eager")
    assert compiled(torch.zeros(1, 1, 1)) == 0
    assert get_requested_backend() == "auto"
    with pytest.raises(RuntimeError, match="float64"):
        compiled(torch.zeros(1, 1, 1).double())


def test_an_unknown_name_is_rejected():
    with pytest.raises(ValueError, match="unknown summ_ops backend 'fast'"), summ_ops.backend("fast"):
        pass


def test_an_unsupported_forced_backend_raises_with_the_reason():
    arguments = inputs.copy_log_probs("cpu", mode="vocabulary")
    with summ_ops.backend("cpu"), pytest.raises(RuntimeError, match="float64"):
        summ_ops.copy_log_probs(**arguments | {"logits": arguments["logits"].double()})


@pytest.mark.slow
def test_a_compiled_function_follows_the_forced_backend():
    torch._dynamo.reset()
    compiled = torch.compile(summ_ops.copy_log_probs, fullgraph=True, backend="aot_eager")
    logits = torch.zeros(1, 1, 1, dtype=torch.float64)
    assert compiled(logits, None, None) == 0
    with summ_ops.backend("cpu"), pytest.raises(RuntimeError, match="float64"):
        compiled(logits, None, None)


@pytest.mark.slow
def test_importing_loads_no_backend_and_only_torch():
    result = run_python(
        "import sys, torch; before = set(sys.modules); import summ_ops; print(*set(sys.modules) - before)"
    )
    names = result.stdout.split()
    assert {name.split(".")[0] for name in names} == {"summ_ops"}
    assert {name for name in names if name.startswith("summ_ops.kernels.")} == {"summ_ops.kernels.interface"}


@pytest.mark.slow
def test_with_no_compiler_the_reference_runs_after_one_warning(tmp_path):
    result = run_python(TWO_CALLS, CXX="no-such-compiler", SUMM_OPS_CACHE=tmp_path)
    assert result.stdout.split() == ["0.0", "0.0"]
    assert result.stderr.count("no C++ compiler") == 1


@pytest.mark.slow
def test_the_environment_forces_a_backend(tmp_path):
    result = run_python(TWO_CALLS, CXX="no-such-compiler", SUMM_OPS_CACHE=tmp_path, SUMM_OPS_BACKEND="cpu")
    assert "RuntimeError: the cpu backend was forced, but cannot run: no C++ compiler" in result.stderr


@pytest.mark.slow
def test_a_gpu_without_a_triton_driver_uses_the_reference():
    pytest.importorskip("triton")
    code = """
import torch, triton
from summ_ops.backends import get_default_backend
torch.cuda.is_available, torch.cuda.get_device_capability = lambda: True, lambda: (9, 0)
triton.runtime.driver.set_active(object())
print(get_default_backend("cuda"))
"""
    result = run_python(code, TRITON_INTERPRET=None)
    assert result.stdout == "reference\n"
    assert "C compiler" in result.stderr
