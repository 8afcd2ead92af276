"""Builds and loads csrc/cuda with nvcc. No test here needs a GPU."""

import ctypes
import re

import pytest
import torch

import summ_ops
from tests.support.process import run_python

pytest.importorskip("triton")
from summ_ops.kernels.cuda import library

needs_nvcc = pytest.mark.skipif(not library.find_nvcc(), reason="needs nvcc")


@pytest.mark.slow
@needs_nvcc
def test_every_kernel_compiles_for_sm_80_and_sm_90_without_spills():
    report = library.build_library([80, 90]).with_name("build.log").read_text()
    assert "warning" not in report
    for architecture in (80, 90):
        assert len(re.findall(f"Compiling entry function .* for 'sm_{architecture}'", report)) >= 8 * 3 + 1
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert set(frames) == {("0", "0", "0")}


@pytest.mark.slow
@needs_nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="a launch would succeed")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("pointer_forward", [None] * 12),
        ("pointer_steps_backward", [None] * 10),
        ("pointer_scores_backward", [None] * 9),
        ("lstm_forward", [None] * 11 + [0]),
        ("lstm_backward", [None] * 10 + [0]),
        ("decoder_forward", [None] * 24),
        ("decoder_backward", [None] * 27),
        ("decode_step", [None] * 7 + [0, None, 0, None, None, 0, 0, 1] + [None] * 4),
    ],
)
def test_the_library_loads_and_a_failed_launch_raises(monkeypatch, name, arguments):
    monkeypatch.setattr(library, "load_library", lambda: ctypes.CDLL(str(library.build_library([80, 90]))))
    monkeypatch.setattr(library, "_get_launch_context", lambda device: (0, 0))
    with pytest.raises(RuntimeError, match=f"{name} could not be launched: .*(driver|device)"):
        library.try_launch(name, torch.zeros(1), *arguments)
    with pytest.raises(RuntimeError, match="does not match"):
        library.try_launch(name, torch.zeros(1))


def test_a_missing_nvcc_is_reported(monkeypatch, tmp_path):
    monkeypatch.setenv("SUMM_OPS_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "find_nvcc", lambda: None)
    with pytest.raises(ImportError, match="nvcc was not found"):
        library.build_library([90])


@pytest.mark.slow
@pytest.mark.parametrize(("failure", "expected"), [(None, "cuda"), ("ImportError('no nvcc')", "triton")])
def test_the_default_is_cuda_if_it_builds_and_otherwise_triton(failure, expected):
    code = f"""
from unittest.mock import Mock
from summ_ops import backends
from summ_ops.kernels.cuda import library
library.load_library = Mock(side_effect={failure})
print(backends.get_default_backend("cuda"))
"""
    process = run_python(code)
    assert (process.stdout, process.stderr) == (f"{expected}\n", "")


def test_cpu_tensors_are_rejected():
    with summ_ops.backend("cuda"), pytest.raises(RuntimeError, match="the cuda backend was forced, but cannot run"):
        summ_ops.copy_log_probs(torch.zeros(1, 1, 1), None, None)
