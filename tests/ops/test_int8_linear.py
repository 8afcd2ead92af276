"""The int8 kernel against the float64 formula on dequantized weights."""

import math

import pytest
import torch
import torch.nn.functional as F

import summ_ops
from summ_ops.ops import int8_linear as int8_ops
from summ_ops.ops.int8_linear import Int8Weight, int8_linear

EPSILON = torch.finfo(torch.float32).eps


@pytest.fixture(autouse=True)
def _force_cpu_backend():
    with summ_ops.backend("cpu"):
        yield


def compute_formula(input, weight, bias=None):
    return F.linear(input.double(), weight.dequantize().double(), None if bias is None else bias.double())


def assert_within_error_bound(input, weight, bias):
    """An activation is off by at most half a step, and 127 steps span at most twice the row's maximum.

    Integer sums are exact. The scales and the float32 sums over lanes and chunks add fewer than 16 roundings.
    """
    magnitudes = input.double().abs().amax(-1, keepdim=True) * weight.dequantize().double().abs().sum(1)
    bound = magnitudes * (1 / 127 + 16 * EPSILON)
    expected, actual = compute_formula(input, weight, bias), int8_linear(input, weight, bias)
    assert (actual.shape, actual.dtype) == (expected.shape, torch.float32)
    assert ((actual - expected).abs() <= bound + EPSILON * expected.abs()).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_a_weight_is_rounded_by_at_most_half_a_step(dtype):
    weight = (torch.randn(300, 1000) * torch.logspace(-3, 3, 300)[:, None]).to(dtype)
    weight[7] = 0
    original, restored = weight.clone(), Int8Weight.quantize(weight).dequantize().double()
    bound = weight.double().abs().amax(1, keepdim=True) * (0.5 / 127 + 4 * EPSILON)
    assert ((restored - weight).abs() <= bound).all()
    assert torch.equal(weight, original)


@pytest.mark.parametrize(
    ("row_count", "feature_count", "width"),
    [(0, 5, 8), (1, 1, 1), (3, 17, 63), (4, 32, 64), (33, 51, 1025), (261, 35, 130), (9, 7, 4200), (9000, 19, 24)],
)
def test_matches_the_formula(row_count, feature_count, width, poisoned_outputs):
    weight, input = Int8Weight.quantize(torch.randn(feature_count, width)), torch.randn(row_count, width)
    assert_within_error_bound(input, weight, None)
    assert_within_error_bound(input.T.contiguous().T[None], weight, torch.randn(feature_count, 2)[:, 0])
    assert_within_error_bound(input, weight[feature_count // 2 :], None)


@pytest.mark.parametrize("pair", [(127, 0), (64, 63), (127, -127), (-1, -126)])
def test_the_largest_codes_are_exact(pair):
    """The activations' scale is 1, so only a saturated sum could differ from the formula."""
    signs = torch.stack([torch.ones(20_000), -torch.ones(20_000), torch.randn(20_000).sign()])
    input = torch.tensor(pair).float().repeat(10_000)
    actual = int8_linear(input, Int8Weight.quantize(127 * signs))
    torch.testing.assert_close(actual, 127 * (signs @ input), rtol=16 * EPSILON, atol=0)


@pytest.mark.parametrize("value", [1, -1])
def test_a_constant_row_never_saturates(value):
    """Each value is 63.5 steps, which rounds to 64, so the pairs have the largest possible sum."""
    output = int8_linear(torch.full((4096,), 63.5 * value), Int8Weight.quantize(torch.full((1, 4096), 127.0)))
    assert output.item() == 4096 * 64 * value * 127


def test_a_row_does_not_depend_on_its_batch():
    weight, input = Int8Weight.quantize(torch.randn(37, 200)), torch.randn(300, 200)
    input[1], input[2], input[3], input[5, 7], input[6, 199] = 1e30, 0, 1e-40, math.nan, math.inf
    output = int8_linear(input, weight)
    for row in 0, 1, 2, 3, 4, 7, 130, 299:
        assert torch.equal(output[row], int8_linear(input[row], weight))
    assert not output[2].any()
    assert output[5].isnan().all()
    assert not output[6].isfinite().any()


@pytest.mark.parametrize("width", [70, 2100])
def test_representable_activations_give_the_formula(width):
    """Each lane holds 127, so its scale is 1. This detects a misplaced channel, which the error bound may not."""
    weight, input = Int8Weight.quantize(torch.randn(21, width)), torch.randint(-63, 64, (7, width)).float()
    input[:, ::4], input[:, 1::4] = 127, 0
    bound = 16 * EPSILON * F.linear(input.abs(), weight.dequantize().abs())
    assert ((int8_linear(input, weight) - compute_formula(input, weight)).abs() <= bound).all()


def test_an_outlier_coarsens_only_part_of_its_row():
    """The outlier's lane holds at most a quarter of one of the 4 chunks, so at worst 1/16 of the channels are lost."""
    matrix, input = torch.randn(64, 4096), torch.randn(8, 4096)
    matrix[:, 5], input[:, 5] = 0, 1e7
    weight = Int8Weight.quantize(matrix)
    expected = compute_formula(input, weight)
    assert (int8_linear(input, weight) - expected).norm() < 0.3 * expected.norm()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_corrupt_weight_reaches_the_result(value):
    matrix = torch.randn(3, 8)
    matrix[1, 2] = value
    assert int8_linear(torch.randn(8), Int8Weight.quantize(matrix)).isfinite().tolist() == [True, False, True]


def test_the_reference_backend_and_gradients_use_the_formula():
    weight, input, bias = Int8Weight.quantize(torch.randn(5, 9)), torch.randn(3, 9), torch.randn(5)
    with summ_ops.backend("reference"):
        torch.testing.assert_close(int8_linear(input, weight, bias), compute_formula(input, weight, bias).float())
    int8_linear(input.requires_grad_(), weight, bias).sum().backward()
    torch.testing.assert_close(input.grad, weight.dequantize().sum(0).expand(3, -1))


def test_a_wrong_shape_is_named():
    weight = Int8Weight.quantize(torch.randn(5, 9))
    with pytest.raises(ValueError, match=r"input must be \[\.\.\., 9\]"):
        int8_linear(torch.randn(3, 10), weight)
    with pytest.raises(ValueError, match=r"bias must be \[5\]"):
        int8_linear(torch.randn(3, 9), weight, torch.randn(4))


@pytest.mark.slow
def test_the_operator_passes_opcheck_and_compiles():
    weight, input = Int8Weight.quantize(torch.randn(5, 9)), torch.randn(3, 9)
    torch.library.opcheck(int8_ops._run_int8_linear.overload, (input, weight.codes, weight.scales, None, "cpu"))
    compiled = torch.compile(int8_linear, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(input, weight), int8_linear(input, weight))
