"""Flat input, `softcap` and `z_loss` of `copy_loss`."""

import math

import pytest
import torch

from summ_ops import copy_loss
from tests.support import formulas, inputs
from tests.support.accuracy import assert_identical, assert_matches_formula, run_forward_backward

OPTIONS = {
    "softcap": {"softcap": 2.5},
    "z_loss": {"z_loss": 0.05},
    "all": {"softcap": 2.5, "z_loss": 0.05, "label_smoothing": 0.2},
}
STEP_ARGUMENTS = "hidden", "copy_scores", "gate", "target_ids"


def check_against_formula(arguments, dtype=torch.float32):
    assert_matches_formula(copy_loss, formulas.copy_loss, arguments, dtype)


def flatten_steps(arguments):
    return arguments | {name: x.flatten(0, 1) for name in STEP_ARGUMENTS if (x := arguments.get(name)) is not None}


@pytest.mark.parametrize(
    ("mode", "reduction", "options"),
    [("gate", "none", "softcap"), ("shared", "sum", "z_loss"), ("gate", "mean", "all"), ("vocabulary", "none", "all")],
)
def test_options(backend, device, mode, reduction, options):
    check_against_formula(inputs.copy_loss(device, B=2, T=3, V=200, mode=mode, reduction=reduction, **OPTIONS[options]))


@pytest.mark.thorough
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("mode", ["gate", "shared", "vocabulary"])
def test_every_combination(backend, device, dtype, mode, reduction, options):
    arguments = inputs.copy_loss(device, B=2, T=3, V=200, mode=mode, reduction=reduction, **OPTIONS[options])
    check_against_formula(arguments, dtype)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "sizes", [{"T": 0}, {"E": 0}, {"V": 1}, {"V": 2200, "T": 2}, {"B": 5, "T": 90, "S": 2}], ids=str
)
def test_sizes(backend, device, sizes):
    check_against_formula(inputs.copy_loss(device, **sizes, **OPTIONS["all"]))


@pytest.mark.parametrize("softcap", [1e-3, 200.0, 1e6])
def test_saturated_and_inactive_softcap(backend, device, softcap):
    arguments = inputs.copy_loss(device, B=1, T=4, mode="vocabulary", softcap=softcap, label_smoothing=0.1)
    arguments["bias"][:2] = torch.tensor([-math.inf, 500])
    check_against_formula(arguments)


def test_large_z_loss_gradient_fits_float16(backend, device):
    arguments = inputs.copy_loss(device, B=1, T=4, mode="vocabulary", z_loss=1.0)
    arguments["bias"][0] = 100
    check_against_formula(arguments, torch.float16)


def test_z_loss_of_a_masked_vocabulary_adds_no_gradient(backend, device):
    arguments = inputs.copy_loss(device, B=1, T=4)
    arguments["bias"].fill_(-math.inf)
    actual, expected = (run_forward_backward(copy_loss, arguments | {"z_loss": z}) for z in (0.1, 0.0))
    assert actual["output"] == math.inf
    torch.testing.assert_close(actual | {"output": 0}, expected | {"output": 0})


def test_nan_in_an_ignored_row_has_no_effect(backend, device):
    arguments = inputs.copy_loss(device, B=1, T=4, **OPTIONS["all"])
    arguments["target_ids"][0, 1] = -100
    expected = run_forward_backward(copy_loss, arguments)
    arguments["hidden"][0, 1] = math.nan
    assert_identical(run_forward_backward(copy_loss, arguments), expected)


@pytest.mark.parametrize(
    ("mode", "reduction"), [("gate", "none"), ("shared", "sum"), ("pointer", "none"), ("vocabulary", "mean")]
)
def test_flat_input(backend, device, mode, reduction):
    def compute_formula(**flat):
        steps = {name: x.unflatten(0, (2, 3)) for name in STEP_ARGUMENTS if (x := flat.get(name)) is not None}
        loss = formulas.copy_loss(**flat | steps)
        return loss.flatten() if reduction == "none" else loss

    arguments = flatten_steps(inputs.copy_loss(device, B=2, T=3, mode=mode, reduction=reduction))
    assert_matches_formula(copy_loss, compute_formula, arguments, torch.float32)


@pytest.mark.parametrize(
    ("mode", "changes", "message"),
    [
        ("gate", {"softcap": 0.0}, "softcap must be positive"),
        ("gate", {"z_loss": -1.0}, "z_loss must be non-negative"),
        ("gate", {"z_loss": math.nan}, "z_loss must be non-negative"),
        ("gate", {"z_loss": True}, "z_loss must be a number"),
        ("pointer", {"softcap": 1.0}, "softcap requires a vocabulary"),
        ("pointer", {"z_loss": 1.0}, "z_loss requires a vocabulary"),
        ("gate", {"gate": torch.zeros(3, 5)}, r"gate must have shape \[N\], not \[3, 5\]"),
        ("gate", {"target_ids": torch.zeros(4, dtype=torch.long)}, r"target_ids must have shape \[N\] with N = 15"),
    ],
)
def test_invalid_argument_is_named(mode, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        copy_loss(**flatten_steps(inputs.copy_loss("cpu", mode=mode)) | changes)
