"""Races and out-of-bounds accesses, on small cases that together launch every kernel, most with several programs."""

import pytest
import torch

import summ_ops
from tests.support import formulas, inputs
from tests.support.accuracy import assert_accurate, make_leaf_tensors, run_forward_backward
from tests.support.decode_steps import run_search_step
from tests.support.gpu import HALF_DTYPE, HAS_GPU

pytest.importorskip("triton")

import triton
import triton.language as tl

from summ_ops.kernels.triton.attention import splits
from summ_ops.kernels.triton.plans import clear_plans
from tests.kernels.triton_races import detect_races

CASES = {
    "scan": ("pointer_attention", {"B": 2, "T": 3, "S": 70, "A": 16, "C": 16, "mask": "ragged"}),
    "beam-step": ("pointer_attention", {"B": 1, "K": 2, "T": 1, "S": 37, "A": 67}),
    "decoder": ("attention_decoder", {"B": 1, "K": 2, "T": 2, "S": 70, "A": 67, "E": 20, "H": 20, "lengths": False}),
    "copy_log_probs": ("copy_log_probs", {"B": 2, "K": 2, "T": 1, "S": 21, "mask": "ragged"}),
    "copy_loss": ("copy_loss", {"B": 2, "T": 3, "V": 150, "label_smoothing": 0.1}),
    "window": ("window_attention", {"B": 1, "H": 1, "N": 150, "D": 16, "radius": 70, "mask": "ragged"}),
    "packed": (
        "window_attention",
        {"H": 2, "Hk": 1, "D": 16, "radius": 9, "lengths": [30, 0, 41], "L": 5, "sinks": True},
    ),
    "cached": ("window_attention", {"B": 1, "H": 1, "N": 70, "Nq": 1, "D": 16, "radius": None, "global_fraction": 0}),
    "segments": ("segment_attention", {"B": 1, "H": 2, "N": 70, "M": 9}),
    "segment_pool": ("segment_pool", {"B": 1, "N": 21, "E": 260}),
    "indexed_attention": ("indexed_attention", {"B": 2, "K": 3, "bias": True}),
}
needs_interpreter = pytest.mark.skipif(HAS_GPU, reason="hooks Triton's interpreter")
with_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def _split_small_cases(monkeypatch):
    monkeypatch.setattr(splits, "_MIN_SPLIT_LENGTH", 30)
    clear_plans()
    yield
    clear_plans()


def run_case(case, device, dtype, function=None):
    name, sizes = CASES[case]
    torch.manual_seed(0)
    arguments = inputs.move_to_device(make_leaf_tensors(getattr(inputs, name)("cpu", **sizes), HALF_DTYPE), device)
    with torch.set_grad_enabled(name != "indexed_attention"):
        return inputs.move_to_device(run_forward_backward(function or getattr(summ_ops, name), arguments, dtype), "cpu")


@pytest.mark.needs_gpu
@with_triton
@pytest.mark.parametrize("case", CASES)
def test_for_the_sanitizer(backend, device, case):
    """The formula runs on the CPU, so that compute-sanitizer instruments only the kernels under test."""
    formula = getattr(formulas, CASES[case][0])
    actual, eager = run_case(case, device, HALF_DTYPE), run_case(case, "cpu", HALF_DTYPE, formula)
    for name, exact in run_case(case, "cpu", torch.float64, formula).items():
        assert_accurate(actual[name], eager[name], exact, HALF_DTYPE, name)


@needs_interpreter
@with_triton
@pytest.mark.parametrize("case", CASES)
def test_no_races_in_global_memory(backend, device, case):
    with detect_races() as races:
        run_case(case, device, HALF_DTYPE)
    assert races == set()


@needs_interpreter
@with_triton
def test_a_search_step_has_no_races_in_global_memory(backend, device):
    with detect_races() as races:
        run_search_step(HALF_DTYPE, has_rules=True, B=1, K=2, V=4_200)
    assert races == set()


@needs_interpreter
@with_triton
def test_missing_barriers_are_detected(backend, device):
    with detect_races(barriers=False) as races:
        run_case("copy_log_probs", device, HALF_DTYPE)
    assert {"load after atomic, with no barrier", "store after store, with no barrier"} <= races


@triton.jit
def _increment_counter(total):
    tl.store(total, tl.load(total) + 1)


@needs_interpreter
def test_race_between_programs_is_detected(device):
    with detect_races() as races:
        _increment_counter[(2,)](torch.zeros(1))
    assert "load after another program's store" in races
