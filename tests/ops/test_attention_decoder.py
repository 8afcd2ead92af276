import math

import pytest
import torch
from torch.testing import assert_close

import summ_ops
from tests.support import formulas, inputs
from tests.support.accuracy import (
    assert_identical,
    assert_matches_formula,
    is_float,
    make_leaf_tensors,
    make_output_gradient,
    run_forward_backward,
)

pytestmark = pytest.mark.cuda_kernel

decoder = summ_ops.attention_decoder


def check_against_formula(device, dtype=torch.float32, **options):
    assert_matches_formula(decoder, formulas.attention_decoder, inputs.attention_decoder(device, **options), dtype)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"K": 3, "B": 2, "mask": "ragged"},
        {"coverage_weight": False, "state": False, "lengths": False, "mask": None},
        {"B": 2, "T": 3, "S": 70, "A": 64, "C": 32, "D": 16, "E": 32, "H": 32, "mask": "left"},
    ],
    ids=["default", "beams", "no-options", "aligned"],
)
def test_matches_the_formula(backend, device, dtype, options):
    check_against_formula(device, dtype, **options)


@pytest.mark.parametrize("name", "BTSACDEH")
@pytest.mark.parametrize("size", [0, 1])
def test_sizes_of_zero_and_one(backend, device, name, size):
    check_against_formula(device, **{"B": 2, "T": 2} | {name: size})


@pytest.mark.parametrize(
    "sizes",
    [{"B": 19, "T": 2, "S": 5}, {"B": 1, "T": 2, "S": 530}, {"B": 2, "T": 2, "A": 131, "C": 70, "E": 133, "H": 67}],
    ids=["rows", "positions", "widths"],
)
def test_sizes_larger_than_one_tile(backend, device, sizes):
    check_against_formula(device, **sizes)


@pytest.mark.slow
def test_gradcheck():
    arguments = make_leaf_tensors(
        inputs.attention_decoder("cpu", B=2, T=3, S=4, A=3, C=2, D=2, E=2, H=2), torch.float64
    )
    names = [name for name, value in arguments.items() if is_float(value)]

    def call_decoder(*tensors):
        output = decoder(**arguments | dict(zip(names, tensors, strict=True)))
        return output._replace(scores=output.scores.exp())

    assert torch.autograd.gradcheck(call_decoder, [arguments[name] for name in names])


@pytest.mark.parametrize("name", summ_ops.AttentionDecoderOutput._fields)
def test_the_gradient_of_one_output(backend, device, name):
    def select_output(function):
        return lambda **arguments: getattr(function(**arguments), name)

    arguments = inputs.attention_decoder(device, B=2, T=3)
    assert_matches_formula(select_output(decoder), select_output(formulas.attention_decoder), arguments, torch.float32)


def test_nan_at_padding_does_not_affect_results(backend, device):
    arguments = inputs.attention_decoder(device)
    arguments["target_lengths"] = torch.tensor([4, 2, 0], device=device)
    expected = run_forward_backward(decoder, arguments)
    padded_steps = torch.arange(4, device=device) >= arguments["target_lengths"][:, None]
    arguments["embedded"][padded_steps] = math.nan
    for name in ("hidden", "cell", "context"):
        arguments[name][2] = math.nan  # a row of length 0 has only padded steps
    for name in ("keys", "values", "coverage"):
        arguments[name][~arguments["source_mask"]] = math.nan

    def make_gradient(output, index):
        grad = make_output_gradient(output, index)
        grad[~arguments["source_mask"] if index == 5 else padded_steps] = math.nan
        return grad.masked_fill(output == -math.inf, math.nan)

    assert_identical(run_forward_backward(decoder, arguments, grad=make_gradient), expected)


def test_target_lengths_are_clamped(backend, device):
    arguments = inputs.attention_decoder(device, B=2, T=2)
    results = [
        run_forward_backward(decoder, arguments | {"target_lengths": torch.tensor(lengths, device=device)})
        for lengths in ([2**40, -(2**40) + 1], [2, 0])
    ]
    assert_identical(*results)


@torch.no_grad()
def test_single_steps_equal_one_call(backend, device):
    arguments = inputs.attention_decoder(device, K=2, lengths=False)
    expected, steps = decoder(**arguments), []
    for token in arguments["embedded"].split(1, 1):
        step = decoder(**arguments | {"embedded": token})
        arguments["cell"], arguments["hidden"] = step.states[:, 0].chunk(2, 1)
        arguments |= {"context": step.contexts[:, 0], "coverage": step.coverage}
        steps.append(step[:5])
    assert_close([*(torch.cat(field, 1) for field in zip(*steps, strict=True)), step.coverage], list(expected))
