import math
import random

import pytest
import torch
import torch.nn.functional as F

from summ_ops import copy_log_probs, copy_loss
from tests.ops.id_errors import get_id_error_type
from tests.support import formulas, inputs
from tests.support.accuracy import assert_identical, assert_matches_formula, make_leaf_tensors, run_forward_backward

MODES = ["gate", "shared", "pointer", "vocabulary"]
SIZES = [
    *({size: 0} for size in "BTSE"),
    {"B": 1, "T": 1, "S": 1, "V": 1, "E": 1},
    {"B": 2, "T": 3, "S": 1100, "V": 5003, "E": 67},
    {"B": 5, "T": 30, "S": 7, "V": 300, "E": 256},
    {"B": 2, "T": 2, "S": 5, "V": 70, "E": 1030},
    {"K": 3},
]


def check_against_formula(arguments, dtype):
    assert_matches_formula(copy_loss, formulas.copy_loss, arguments, dtype)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("mode", MODES)
def test_modes(backend, device, dtype, mode, reduction):
    check_against_formula(inputs.copy_loss(device, mode=mode, reduction=reduction), dtype)


@pytest.mark.parametrize("mode", ["gate", "shared", "vocabulary"])
def test_smoothing(backend, device, dtype, mode):
    check_against_formula(inputs.copy_loss(device, mode=mode, label_smoothing=0.1), dtype)


@pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: "".join(f"{k}{v}" for k, v in sizes.items()))
@pytest.mark.parametrize("mode", ["gate", "shared"])
def test_sizes(backend, device, sizes, mode):
    check_against_formula(inputs.copy_loss(device, **sizes, mode=mode), torch.float32)


@pytest.mark.parametrize("seed", range(12))
def test_random_cases(backend, device, seed):
    rng = random.Random(seed)
    sizes = {
        name: rng.randint(1, max_size)
        for name, max_size in {"B": 3, "K": 2, "T": 9, "S": 70, "V": 500, "E": 80}.items()
    }
    mode = rng.choice(MODES)
    options = {
        "mask": rng.choice([None, "ragged", "holes"]),
        "bias": rng.random() < 0.5,
        "label_smoothing": 0.0 if mode == "pointer" else rng.choice([0.0, 0.3]),
        "reduction": rng.choice(["mean", "sum", "none"]),
    }
    check_against_formula(inputs.copy_loss(device, **sizes, mode=mode, **options), torch.float32)


def test_float64(device):
    check_against_formula(inputs.copy_loss(device, label_smoothing=0.1), torch.float64)


@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
def test_equals_cross_entropy_without_copying(backend, device, smoothing):
    def compute_cross_entropy(hidden, weight, bias, copy_scores, source_ids, target_ids, **options):
        return F.cross_entropy(F.linear(hidden, weight, bias).flatten(0, 1), target_ids.flatten(), **options)

    arguments = inputs.copy_loss(device, mode="vocabulary", label_smoothing=smoothing, ignore_index=3)
    arguments["target_ids"].masked_fill_(arguments["target_ids"] == -100, 3)
    assert_matches_formula(copy_loss, compute_cross_entropy, arguments, torch.float32)


@pytest.mark.parametrize("mode", ["gate", "shared"])
def test_banned_tokens_and_positions(backend, device, mode):
    arguments = inputs.copy_loss(device, V=700, mode=mode, mask=None)
    arguments["bias"][:600] = -math.inf
    arguments["copy_scores"][:, :, :3] = -math.inf
    arguments["copy_scores"][0, 0] = -math.inf
    arguments["target_ids"].fill_(699)
    check_against_formula(arguments, torch.float32)


def test_large_scores_lose_no_precision(backend, device):
    arguments = inputs.copy_loss(device)
    check_against_formula(arguments | {"copy_scores": arguments["copy_scores"] + 10_000}, torch.float32)


def test_saturated_gate(backend, device, dtype):
    gate = torch.full((1, 1), 100.0, device=device, dtype=dtype, requires_grad=True)
    ids = torch.tensor([[4]], device=device)
    loss = copy_loss(gate.new_ones(1, 1, 2), gate.new_ones(4, 2), None, gate.new_zeros(1, 1, 1), ids, ids, gate=gate)
    loss.backward()
    assert loss.item() == pytest.approx(100)
    assert gate.grad.item() == pytest.approx(1)


def test_an_unlikely_position_does_not_underflow(backend, device):
    scores = torch.tensor([[[0.0, -500.0]]], device=device, requires_grad=True)
    ids = torch.tensor([[0, 1]], device=device)
    loss = copy_loss(None, None, None, scores, ids, ids[:, 1:])
    loss.backward()
    assert loss.item() == pytest.approx(500)
    assert scores.grad.flatten().tolist() == pytest.approx([1, -1])


def test_unlikely_positions_share_their_gradient(backend, device):
    ids = torch.tensor([[0, 1, 1]], device=device)
    scores = torch.tensor([[[0.0, -1e9, -1e9]]], device=device, requires_grad=True)
    losses = (
        copy_loss(None, None, None, scores, ids, ids[:, 2:]),
        -copy_log_probs(None, scores, ids, extended_size=2)[0, 0, 1],
    )
    for loss in losses:
        assert torch.autograd.grad(loss, scores)[0].flatten().tolist() == pytest.approx([1, -0.5, -0.5])


def test_half_precision_sums(backend, device, dtype):
    ids = torch.zeros(1, 4096, dtype=torch.long, device=device)
    loss = copy_loss(None, None, None, torch.zeros(1, 1, 4096, dtype=dtype, device=device), ids, ids[:, :1])
    assert loss.item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("mode", ["gate", "shared", "pointer"])
def test_an_impossible_target_is_infinite_with_no_nan(backend, device, mode):
    arguments = inputs.copy_loss(device, mode=mode, reduction="sum")
    arguments["target_ids"][0, 0] = -100
    expected = run_forward_backward(copy_loss, arguments)
    arguments["target_ids"][0, 0] = 10**6
    results = run_forward_backward(copy_loss, arguments)
    assert results.pop("output") == math.inf
    torch.testing.assert_close(results, {name: expected[name] for name in results})


@pytest.mark.parametrize("mode", MODES)
def test_every_target_ignored(backend, device, mode):
    arguments = inputs.copy_loss(device, mode=mode)
    arguments["target_ids"].fill_(-100)
    for name, result in run_forward_backward(copy_loss, arguments).items():
        assert not result.any(), name


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_masked_values_do_not_affect_results(backend, device, dtype, reduction):
    clean = make_leaf_tensors(inputs.copy_loss(device, reduction=reduction, label_smoothing=0.1), dtype)
    padding, ignored = ~clean["source_mask"], clean["target_ids"] == -100
    poisoned = clean | {
        "hidden": clean["hidden"].masked_fill(ignored[..., None], math.nan),
        "gate": clean["gate"].masked_fill(ignored, math.nan),
        "copy_scores": clean["copy_scores"].masked_fill(padding[:, None] | ignored[..., None], math.nan),
        "source_ids": clean["source_ids"].masked_fill(padding, -100),
    }
    assert_identical(run_forward_backward(copy_loss, poisoned), run_forward_backward(copy_loss, clean))


@pytest.mark.parametrize("name", ["hidden", "weight", "copy_scores", "gate"])
def test_nan_in_a_valid_row_propagates(backend, device, name):
    arguments = inputs.copy_loss(device, mask=None)
    arguments["target_ids"].fill_(1)
    arguments["source_ids"][:, 0] = 1
    arguments[name].view(-1)[1] = math.nan
    assert copy_loss(**arguments).isnan()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_with_a_loss_scale(backend, device, reduction):
    """Without the loss scale, most of these logit gradients underflow in float16."""

    def with_loss_scale(op):
        return lambda **arguments: (op(**arguments).mean() * 2**15).float()

    arguments = inputs.copy_loss(device, B=2, T=8, V=6000, reduction=reduction)
    assert_matches_formula(with_loss_scale(copy_loss), with_loss_scale(formulas.copy_loss), arguments, torch.float16)


def test_float32_scores_with_a_float16_vocabulary(backend, device):
    arguments = inputs.copy_loss(device)
    arguments |= {name: arguments[name].half() for name in ("hidden", "weight")}
    results, exact = (
        run_forward_backward(copy_loss, arguments),
        run_forward_backward(formulas.copy_loss, arguments, torch.float64),
    )
    assert results["grad_copy_scores"].dtype == torch.float32
    torch.testing.assert_close(results, exact, check_dtype=False, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("mode", "name", "invalid_id"),
    [("gate", "target_ids", -1), ("vocabulary", "target_ids", 37), ("gate", "source_ids", -1)],
)
def test_an_invalid_id_raises_with_the_argument_name(backend, device, mode, name, invalid_id):
    if device == "cuda":
        pytest.skip("a device-side assert would end the process")
    arguments = inputs.copy_loss(device, mode=mode, mask=None)
    arguments["target_ids"].fill_(0)
    arguments[name][1, 2] = invalid_id
    with pytest.raises(get_id_error_type(backend), match=rf"\b{name}\b"):
        copy_loss(**arguments)
