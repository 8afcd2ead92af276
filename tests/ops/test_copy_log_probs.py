import math
import random

import pytest
import torch
import torch.nn.functional as F

from summ_ops import copy_log_probs, copy_loss
from tests.ops.id_errors import get_id_error_type
from tests.support import formulas, inputs
from tests.support.accuracy import (
    assert_identical,
    assert_matches_formula,
    make_leaf_tensors,
    make_output_gradient,
    run_forward_backward,
)

MODES = ["gate", "shared", "pointer", "vocabulary"]
SIZES = [
    *({size: 0} for size in "BTS"),
    {"B": 1, "T": 1, "S": 1, "V": 1},
    {"B": 2, "T": 1, "S": 700, "V": 9001},
    {"B": 1, "T": 2, "S": 2100, "V": 5},
    {"K": 3},
]


def check_against_formula(arguments, dtype):
    assert_matches_formula(copy_log_probs, formulas.copy_log_probs, arguments, dtype)


@pytest.mark.parametrize("mode", MODES)
def test_modes(backend, device, dtype, mode):
    check_against_formula(inputs.copy_log_probs(device, mode=mode), dtype)


@pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: "".join(f"{k}{v}" for k, v in sizes.items()))
@pytest.mark.parametrize("mode", ["gate", "shared"])
def test_sizes(backend, device, sizes, mode):
    check_against_formula(inputs.copy_log_probs(device, **sizes, mode=mode), torch.float32)


@pytest.mark.parametrize("seed", range(12))
def test_random_cases_sum_to_one(backend, device, seed):
    rng = random.Random(seed)
    sizes = {name: rng.randint(1, max_size) for name, max_size in {"B": 3, "K": 2, "T": 3, "S": 70, "V": 500}.items()}
    mode = rng.choice(MODES)
    arguments = inputs.copy_log_probs(device, **sizes, mode=mode, mask="ragged" if mode == "pointer" else "holes")
    arguments["extended_size"] = sizes["V"] + sizes["S"] + rng.randint(0, 40)
    check_against_formula(arguments, torch.float32)
    total = copy_log_probs(**arguments).exp().sum(-1)
    torch.testing.assert_close(total, torch.ones_like(total))


def test_float64(device):
    check_against_formula(inputs.copy_log_probs(device), torch.float64)


@pytest.mark.parametrize("mode", ["gate", "shared"])
def test_banned_tokens_and_positions(backend, device, mode):
    arguments = inputs.copy_log_probs(device, mode=mode, mask=None)
    arguments["logits"][..., ::2] = -math.inf
    arguments["copy_scores"][..., :3] = -math.inf
    arguments["copy_scores"][0, 0] = -math.inf
    check_against_formula(arguments, torch.float32)


def test_a_fully_banned_vocabulary_gets_no_weight(backend, device):
    arguments = inputs.copy_log_probs(device, mask=None)
    arguments["logits"].fill_(-math.inf)
    results = run_forward_backward(copy_log_probs, arguments)
    expected = run_forward_backward(copy_log_probs, arguments | {"logits": None, "gate": None, "extended_size": 48})
    torch.testing.assert_close({name: results[name] for name in expected}, expected)
    assert not results["grad_logits"].any()
    assert not results["grad_gate"].any()


@pytest.mark.parametrize("mode", ["gate", "shared"])
def test_large_scores_lose_no_precision(backend, device, mode):
    arguments = inputs.copy_log_probs(device, mode=mode)
    check_against_formula(
        arguments | {name: arguments[name] + 10_000 for name in ("logits", "copy_scores")}, torch.float32
    )


def test_repeated_source_token(backend, device):
    logits, scores = (torch.tensor([[p]], device=device).log() for p in ([0.3, 0.3, 0.2, 0.2], [0.3, 0.3, 0.4]))
    ids = torch.tensor([[2, 4, 2]], device=device)
    probs = copy_log_probs(logits, scores, ids, gate=logits.new_zeros(1, 1)).exp()
    assert probs.flatten().tolist() == pytest.approx([0.15, 0.15, 0.45, 0.1, 0.15, 0, 0], abs=1e-6)


def test_shared_softmax(backend, device):
    ids = torch.tensor([[1, 2, 2]], device=device)
    zeros = torch.zeros(1, 1, 3, device=device)
    probs = copy_log_probs(zeros[..., :2], zeros, ids, extended_size=3).exp()
    assert probs.flatten().tolist() == pytest.approx([0.2, 0.4, 0.4], abs=1e-6)


def test_half_precision_sums(backend, device, dtype):
    ids = torch.zeros(1, 4096, dtype=torch.long, device=device)
    log_probs = copy_log_probs(None, torch.zeros(1, 1, 4096, dtype=dtype, device=device), ids, extended_size=1)
    assert log_probs.item() == pytest.approx(0, abs=1e-5)


def test_tiny_probabilities_do_not_underflow(backend, device):
    logits, scores = (torch.tensor([[p]], device=device) for p in ([0.0, -300], [0.0, -500, -500]))
    ids = torch.tensor([[2, 3, 3]], device=device)
    log_probs = copy_log_probs(logits, scores, ids, gate=logits.new_full((1, 1), 100))
    assert log_probs.flatten().tolist() == pytest.approx([0, -300, -100, -600 + math.log(2), -math.inf], rel=1e-6)


def test_masking_comes_before_the_softmax(backend, device):
    scores = torch.tensor([[[0.0, 0.0, 200.0]]], device=device, requires_grad=True)
    ids = torch.arange(3, device=device)[None]
    log_probs = copy_log_probs(None, scores, ids, source_mask=ids < 2, extended_size=3)
    assert log_probs.exp().flatten().tolist() == pytest.approx([0.5, 0.5, 0])
    log_probs[0, 0, 0].backward()
    assert scores.grad.flatten().tolist() == pytest.approx([0.5, -0.5, 0])


def test_masked_values_do_not_affect_results(backend, device, dtype):
    clean = make_leaf_tensors(inputs.copy_log_probs(device), dtype)
    padding = ~clean["source_mask"]
    poisoned = clean | {
        "copy_scores": clean["copy_scores"].masked_fill(padding[:, None], math.nan),
        "source_ids": clean["source_ids"].masked_fill(padding, 10**12),
        "gate": clean["gate"].masked_fill(padding.all(-1, keepdim=True), math.nan),
    }

    def make_poisoned_gradient(output, index):
        return make_output_gradient(output, index).masked_fill(output == -math.inf, math.nan)

    assert_identical(
        run_forward_backward(copy_log_probs, poisoned, grad=make_poisoned_gradient),
        run_forward_backward(copy_log_probs, clean),
    )


@pytest.mark.parametrize("name", ["logits", "copy_scores", "gate"])
def test_nan_in_a_valid_row_propagates(backend, device, name):
    arguments = inputs.copy_log_probs(device, mask=None)
    arguments[name].view(-1)[1] = math.nan
    assert copy_log_probs(**arguments).isnan().any()


@pytest.mark.parametrize("mode", ["gate", "shared"])
def test_is_consistent_with_copy_loss(backend, device, mode):
    arguments = inputs.copy_loss(device, mode=mode)
    source = {name: arguments[name] for name in ("copy_scores", "source_ids", "gate", "source_mask")}
    log_probs = copy_log_probs(F.linear(arguments["hidden"], arguments["weight"], arguments["bias"]), **source)
    expected = F.nll_loss(log_probs.flatten(0, 1), arguments["target_ids"].flatten())
    torch.testing.assert_close(copy_loss(**arguments), expected)


@pytest.mark.parametrize("invalid_id", [-1, 48])
def test_an_invalid_id_raises_with_the_argument_name(backend, device, invalid_id):
    if device == "cuda":
        pytest.skip("a device-side assert would end the process")
    arguments = inputs.copy_log_probs(device, mask=None)
    arguments["source_ids"][1, 2] = invalid_id
    with pytest.raises(get_id_error_type(backend), match=r"\bsource_ids\b"):
        copy_log_probs(**arguments)
