import math
import random

import pytest
import torch
import torch.nn.functional as F

from summ_ops import segment_pool
from tests.support import formulas, inputs
from tests.support.accuracy import (
    assert_identical,
    assert_matches_formula,
    make_leaf_tensors,
    make_output_gradient,
    run_forward_backward,
)

SIZES = [
    *({size: 0} for size in "BNE"),
    {"B": 1, "N": 1, "E": 1, "kernel_size": 1, "stride": 1},
    {"N": 5, "kernel_size": 10**9, "stride": 24},
    {"N": 5, "kernel_size": 10**12, "stride": 10**12},
    {"B": 2, "N": 105, "E": 1030, "kernel_size": 32, "stride": 24},
    {"B": 1, "N": 700, "E": 3, "kernel_size": 300, "stride": 300},
    {"B": 1, "N": 40, "kernel_size": 17, "stride": 1},
]


def check_against_formula(arguments, dtype):
    assert_matches_formula(segment_pool, formulas.segment_pool, arguments, dtype)


@pytest.mark.parametrize("mask", [None, "ragged", "holes"])
@pytest.mark.parametrize("importance", [False, True])
def test_modes(backend, device, dtype, importance, mask):
    check_against_formula(inputs.segment_pool(device, importance=importance, mask=mask), dtype)


@pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: "".join(f"{k}{v}" for k, v in sizes.items()))
def test_sizes(backend, device, sizes):
    check_against_formula(inputs.segment_pool(device, **sizes), torch.float32)


@pytest.mark.parametrize("seed", range(10))
def test_random_cases(backend, device, seed):
    rng = random.Random(seed)
    sizes = {name: rng.randint(1, max_size) for name, max_size in {"B": 3, "N": 60, "E": 70, "kernel_size": 20}.items()}
    options = {"importance": rng.random() < 0.5, "mask": rng.choice([None, "ragged", "holes"])}
    check_against_formula(
        inputs.segment_pool(device, **sizes, stride=rng.randint(1, sizes["kernel_size"]), **options), torch.float32
    )


def test_float64(device):
    check_against_formula(inputs.segment_pool(device), torch.float64)


def test_equals_average_pooling_without_a_mask(backend, device):
    tokens = torch.randn(2, 100, 5, device=device)
    torch.testing.assert_close(segment_pool(tokens, 32, 24)[0], F.avg_pool1d(tokens.mT, 32, 24, ceil_mode=True).mT)


def test_the_last_partial_window_is_independent_of_padding(backend, device):
    tokens = torch.arange(100.0, device=device).view(1, 100, 1)
    segments, mask = segment_pool(tokens[:, :33], 32, 24)
    assert (segments.flatten().tolist(), mask.tolist()) == (pytest.approx([15.5, 28]), [[True, True]])
    segments, mask = segment_pool(tokens, 32, 24, mask=tokens[..., 0] < 33)
    assert (segments.flatten().tolist(), mask.tolist()) == (
        pytest.approx([15.5, 28, 0, 0]),
        [[True, True, False, False]],
    )
    assert segment_pool(tokens, 32, 24, mask=tokens[..., 0] < 32)[1].tolist() == [[True, False, False, False]]


@pytest.mark.parametrize("kernel_size", [4, 30])
def test_left_padding_gives_the_right_padded_result(backend, device, kernel_size):
    lengths = [19, 14, 5, 1, 0]
    mask = torch.arange(19, device=device) < torch.tensor(lengths, device=device)[:, None]
    arguments = {"tokens": torch.randn(5, 19, 3, device=device), "importance": torch.randn(5, 19, device=device)}

    def pool_left_padded(**arguments):
        arguments = {
            name: torch.stack([row.roll(-length, 0) for row, length in zip(tensor, lengths, strict=True)])
            for name, tensor in arguments.items()
        }
        return segment_pool(**arguments, kernel_size=kernel_size, stride=3)

    def pool_right_padded(**arguments):
        return segment_pool(**arguments, kernel_size=kernel_size, stride=3)

    torch.testing.assert_close(
        *(run_forward_backward(pool, arguments | {"mask": mask}) for pool in (pool_left_padded, pool_right_padded))
    )


def test_a_long_segment_keeps_its_precision(backend, device):
    segments, _ = segment_pool(torch.ones(1, 10_000, 3, device=device), 10_000, 10_000)
    assert segments.flatten().tolist() == pytest.approx([1, 1, 1], abs=1e-5)


def test_infinite_and_large_importance(backend, device):
    arguments = inputs.segment_pool(device, mask=None)
    arguments["importance"] += 10_000
    arguments["importance"][0, :7] = -math.inf
    check_against_formula(arguments, torch.float32)


def test_masked_values_do_not_affect_results(backend, device, dtype):
    clean = make_leaf_tensors(inputs.segment_pool(device), dtype)
    padding, invalid_segments = ~clean["mask"], ~segment_pool(**clean)[1]
    poisoned = clean | {
        "tokens": clean["tokens"].masked_fill(padding[..., None], math.nan),
        "importance": clean["importance"].masked_fill(padding, math.nan),
    }

    def make_poisoned_gradient(output, index):
        return make_output_gradient(output, index).masked_fill(invalid_segments[..., None], math.nan)

    assert_identical(
        run_forward_backward(segment_pool, poisoned, grad=make_poisoned_gradient),
        run_forward_backward(segment_pool, clean),
    )


@pytest.mark.parametrize("name", ["tokens", "importance"])
def test_nan_at_a_valid_position_propagates(backend, device, name):
    arguments = inputs.segment_pool(device, mask=None)
    arguments[name][0, 1] = math.nan
    assert segment_pool(**arguments)[0][0, 0].isnan().all()
