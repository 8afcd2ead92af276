import math
import random

import pytest
import torch

from summ_ops import pointer_attention
from tests.support import formulas, inputs
from tests.support.accuracy import (
    assert_identical,
    assert_matches_formula,
    make_leaf_tensors,
    make_output_gradient,
    run_forward_backward,
)

pytestmark = pytest.mark.cuda_kernel

MODES = {
    "all-options": {},
    "no-options": {"coverage_weight": False, "coverage": False, "mask": None},
    "coverage-tracked-only": {"coverage_weight": False},
    "coverage-from-zero": {"coverage": False, "mask": "ragged"},
    "no-values": {"values": False},
    "beams": {"K": 3, "T": 2},
    "one-step-beams": {"K": 4, "T": 1},
}
SIZES = [
    *({size: 0} for size in "BTSAC"),
    {"B": 1, "T": 1, "S": 1, "A": 1, "C": 1},
    {"B": 1, "T": 3, "S": 301, "A": 67, "C": 35},
    {"B": 2, "T": 2, "S": 40, "A": 512, "C": 256},
    {"B": 2, "T": 35, "S": 9, "A": 16, "C": 48},
    {"B": 1, "T": 2, "S": 2100, "A": 8, "C": 8},
]


def check_against_formula(arguments, dtype):
    assert_matches_formula(pointer_attention, formulas.pointer_attention, arguments, dtype)


@pytest.mark.parametrize("mode", MODES)
def test_modes(backend, device, dtype, mode):
    check_against_formula(inputs.pointer_attention(device, **MODES[mode]), dtype)


@pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: "".join(f"{k}{v}" for k, v in sizes.items()))
@pytest.mark.parametrize("coverage_weight", [True, False])
def test_sizes(backend, device, sizes, coverage_weight):
    check_against_formula(inputs.pointer_attention(device, **sizes, coverage_weight=coverage_weight), torch.float32)


@pytest.mark.parametrize("seed", range(12))
def test_random_cases(backend, device, seed):
    rng = random.Random(seed)
    sizes = {
        name: rng.randint(1, max_size) for name, max_size in {"B": 3, "K": 2, "T": 7, "S": 70, "A": 80, "C": 70}.items()
    }
    flags = {name: rng.random() < 0.7 for name in ("coverage_weight", "coverage", "values")}
    mask = rng.choice([None, "ragged", "holes"])
    check_against_formula(inputs.pointer_attention(device, **sizes, **flags, mask=mask), torch.float32)


def test_float64(device):
    check_against_formula(inputs.pointer_attention(device, K=2), torch.float64)


@pytest.mark.parametrize("scale", [1e-3, 30, 1e30])
def test_tiny_and_saturating_inputs(backend, device, scale):
    arguments = inputs.pointer_attention(device, coverage_weight=False)
    check_against_formula(arguments | {name: arguments[name] * scale for name in ("query", "keys")}, torch.float32)


@pytest.mark.parametrize("output", range(5))
def test_each_output_is_differentiable_alone(backend, device, output):
    def select_output(op):
        return lambda **arguments: op(**arguments)[output]

    arguments = inputs.pointer_attention(device)
    assert_matches_formula(
        select_output(pointer_attention), select_output(formulas.pointer_attention), arguments, torch.float32
    )


def test_single_steps_equal_one_call(backend, device, dtype):
    arguments = make_leaf_tensors(inputs.pointer_attention(device, coverage=False), dtype)
    expected, coverage = pointer_attention(**arguments), None
    for t, query in enumerate(arguments["query"].split(1, dim=1)):
        step = pointer_attention(**arguments | {"query": query, "coverage": coverage})
        coverage = step.coverage
        for name in ("context", "attention", "scores", "coverage_loss"):
            torch.testing.assert_close(getattr(step, name)[:, 0], getattr(expected, name)[:, t])
    torch.testing.assert_close(coverage, expected.coverage)


def test_masked_values_do_not_affect_results(backend, device, dtype):
    clean = make_leaf_tensors(inputs.pointer_attention(device), dtype)
    padding = ~clean["source_mask"]
    poisoned = clean | {name: clean[name].masked_fill(padding[..., None], math.nan) for name in ("keys", "values")}
    poisoned["coverage"] = clean["coverage"].masked_fill(padding, math.nan)
    poisoned["query"] = clean["query"].masked_fill(padding.all(-1)[:, None, None], math.nan)

    def make_poisoned_gradient(output, index):
        grad = make_output_gradient(output, index)
        mask = {1: padding[:, None], 2: padding[:, None], 3: padding}.get(index)
        return grad if mask is None else grad.masked_fill(mask, math.nan)

    assert_identical(
        run_forward_backward(pointer_attention, poisoned, grad=make_poisoned_gradient),
        run_forward_backward(pointer_attention, clean),
    )


def test_an_empty_source_gives_zeros(backend, device):
    results = run_forward_backward(pointer_attention, inputs.pointer_attention(device))
    assert (results.pop("scores")[-1] == -math.inf).all()
    for name in results.keys() - {"grad_score_weight", "grad_coverage_weight"}:
        assert not results[name][-1].any(), name


def test_nan_at_a_valid_position_propagates(backend, device):
    arguments = inputs.pointer_attention(device, mask=None)
    arguments["keys"][0, 3, 5] = math.nan
    attention = pointer_attention(**arguments).attention
    assert attention[0].isnan().all()
    assert attention[1:].isfinite().all()


def test_padding_is_masked_before_the_softmax(backend, device):
    keys = torch.tensor([[[0.0], [0.0], [50.0]]], device=device, requires_grad=True)
    mask = torch.tensor([[True, True, False]], device=device)
    out = pointer_attention(keys.new_zeros(1, 1, 1), keys, None, keys.new_full((1,), 200), source_mask=mask)
    assert out.attention.tolist() == [[[0.5, 0.5, 0.0]]]
    out.attention[0, 0, 0].backward()
    assert keys.grad.flatten().tolist() == pytest.approx([50, -50, 0])


def test_coverage_loss_excludes_the_current_step(backend, device):
    # Saturated tanh gives the attention rows [1, 0, 0], [0, 1, 0] and [0.5, 0.5, 0].
    keys = 40 * torch.eye(3, device=device)[None] - 60
    query = 40 * torch.tensor([[[1.0, 0, 0], [0, 1, 0], [1, 1, 0]]], device=device)
    out = pointer_attention(query, keys, None, keys.new_full((3,), 100))
    torch.testing.assert_close(out.attention[0].cpu(), torch.tensor([[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0]]))
    assert out.coverage_loss[0].tolist() == pytest.approx([0, 0, 1])


def test_a_tie_splits_the_gradient(backend, device):
    coverage = torch.tensor([[0.25, 0.25, 0.5, 0.125]], device=device, requires_grad=True)
    zeros = coverage.new_zeros
    pointer_attention(zeros(1, 1, 2), zeros(1, 4, 2), None, zeros(2), coverage=coverage).coverage_loss.backward()
    assert coverage.grad.tolist() == [[0.5, 0.5, 0.0, 1.0]]


def test_coverage_accumulates_in_float32(backend, device, dtype):
    arguments = make_leaf_tensors(
        inputs.pointer_attention(device, B=1, T=60, S=3, A=4, coverage=False, mask=None), dtype
    )
    assert pointer_attention(**arguments).coverage.sum().item() == pytest.approx(60, rel=1e-5)  # each step adds 1


@pytest.mark.parametrize("beams", [4, 50])
def test_cpu_kernel_that_batches_the_beams_of_a_source(dtype, beams):
    check_against_formula(inputs.pointer_attention("cpu", B=2 * torch.get_num_threads(), K=beams, T=1), dtype)
