"""Tests of the Triton backend that need a GPU: hardware approximations, device-side asserts and realistic sizes."""

import math

import pytest
import torch

import summ_ops
from tests.support import formulas, inputs
from tests.support.accuracy import assert_identical, assert_matches_formula, make_leaf_tensors, run_forward_backward
from tests.support.gpu import HAS_GPU, clamp_sizes_for_dry_run
from tests.support.process import run_python

pytest.importorskip("triton")

import triton
import triton.language as tl

from summ_ops.kernels.triton import numerics
from summ_ops.kernels.triton.launch import ceil_div, launch_kernel

pytestmark = [pytest.mark.needs_gpu, pytest.mark.slow, pytest.mark.parametrize("backend", ["triton"], indirect=True)]


@triton.jit
def _evaluate_approximations(x, tanh, exp, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < size, 0.0)
    tl.store(tanh + offsets, numerics.compute_tanh(values, tl.float16), offsets < size)
    tl.store(exp + offsets, numerics.compute_exp(values), offsets < size)


def compute_approximations(x):
    """Returns the half-precision kernels' tanh and exp of `x`, before rounding to half precision."""
    tanh, exp = torch.empty_like(x), torch.empty_like(x)
    launch_kernel(_evaluate_approximations, ceil_div(len(x), 1024), x, tanh, exp, len(x), BLOCK=1024)
    return tanh.double(), exp.double()


def test_approximate_tanh(backend, device, record_property):
    x = torch.cat([torch.logspace(-20, 2, 20_000), torch.linspace(0.001, 10, 20_000)]).to(device)
    x = torch.cat([-x, x])
    error = (compute_approximations(x)[0] / x.double().tanh() - 1).abs().max().item()
    record_property("relative_error", error)
    assert error <= 2**-11


def test_approximate_exp(backend, device, record_property):
    """`ex2.approx` is accurate to 2 ulp, and its argument has been rounded twice."""
    x = torch.linspace(-87, 88, 100_001, device=device)
    errors = (compute_approximations(x)[1] / x.double().exp() - 1).abs()
    record_property("relative_error", errors.max().item())
    assert (errors <= 2**-22 + x.abs() * 2**-23).all()


def test_approximations_at_their_limits(backend, device):
    x = torch.tensor([-math.inf, -200, 0, math.inf, math.nan], device=device)
    expected = x.double().tanh(), x.exp().double()
    torch.testing.assert_close(compute_approximations(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("copy_loss(None, None, None, scores, ids, ids[:, :1] - 1)", "target_ids"),
        ("copy_log_probs(None, scores, ids, extended_size=2)", "source_ids"),
    ],
)
def test_invalid_id_triggers_a_device_assert(backend, device, call, name):
    result = run_python(
        "import torch, summ_ops\n"
        f"scores, ids = torch.zeros(1, 1, 3, device='{device}'), torch.arange(3, device='{device}')[None]\n"
        f"summ_ops.{call}.cpu()",
        SUMM_OPS_BACKEND=backend,
    )
    assert result.returncode != 0
    assert f"{name} holds" in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("pointer_attention", {"B": 4, "T": 20, "S": 400, "A": 512, "C": 512}),
        ("pointer_attention", {"B": 2, "K": 4, "T": 1, "S": 1301, "A": 512, "C": 512}),
        ("attention_decoder", {"B": 20, "T": 6, "S": 600, "A": 512, "C": 512, "D": 128, "E": 128, "H": 256}),
        ("copy_loss", {"B": 8, "T": 50, "S": 400, "V": 50_000, "E": 256}),
        ("copy_loss", {"B": 8, "T": 300, "V": 50_265, "E": 1024, "mode": "vocabulary", "label_smoothing": 0.1}),
        ("copy_log_probs", {"B": 16, "K": 4, "T": 1, "S": 1301, "V": 50_000}),
        ("window_attention", {"B": 2, "H": 4, "N": 4099, "D": 64, "radius": 512, "mask": "ragged"}),
        ("window_attention", {"B": 2, "N": 2048, "D": 128, "radius": 300, "global_fraction": 0, "causal": True}),
        ("segment_attention", {"B": 2, "H": 4, "N": 8192, "M": 341, "D": 64, "mask": "ragged"}),
        ("segment_pool", {"B": 2, "N": 8192, "E": 1024, "kernel_size": 32, "stride": 24}),
    ],
)
def test_realistic_sizes_are_accurate_and_deterministic(backend, device, dtype, name, sizes, poisoned_outputs):
    op = getattr(summ_ops, name)
    arguments = make_leaf_tensors(getattr(inputs, name)(device, **clamp_sizes_for_dry_run(sizes)), dtype)
    assert_matches_formula(op, getattr(formulas, name), arguments, dtype)
    first = run_forward_backward(op, arguments)
    for _ in range(10 if HAS_GPU else 1):
        assert_identical(run_forward_backward(op, arguments), first)
    torch.cuda.empty_cache()  # other pytest workers share the GPU
