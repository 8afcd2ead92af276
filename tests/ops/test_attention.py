import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F

import summ_ops
from summ_ops import segment_attention, window_attention
from tests.support import formulas, inputs
from tests.support.accuracy import (
    assert_identical,
    assert_matches_formula,
    make_leaf_tensors,
    make_output_gradient,
    run_forward_backward,
    with_fixed_seed,
)

NO_MASKS = {"mask": None, "global_fraction": 0}
MODES = {
    "window": ("window_attention", NO_MASKS),
    "causal": ("window_attention", NO_MASKS | {"causal": True}),
    "padded": ("window_attention", {"mask": "ragged", "global_fraction": 0, "scale": 0.7}),
    "global": ("window_attention", {"mask": None}),
    "all-options": ("window_attention", {"causal": True}),
    "segments": ("segment_attention", {"mask": None}),
    "padded-segments": ("segment_attention", {"scale": -0.3}),
}
SIZES = [
    *(("window_attention", {size: 0}) for size in "BHND"),
    *(("segment_attention", {size: 0}) for size in "BNM"),
    ("window_attention", {"B": 1, "H": 1, "N": 1, "D": 1}),
    ("window_attention", {"radius": 0}),
    ("window_attention", {"radius": 10**12, "causal": True}),
    ("window_attention", {"global_fraction": 1.0, "B": 1, "N": 150}),
    ("window_attention", {"B": 1, "H": 1, "N": 531, "D": 64, "radius": 200} | NO_MASKS),
    ("window_attention", {"B": 1, "H": 1, "N": 400, "D": 33, "radius": 64, "global_fraction": 0.02}),
    ("window_attention", {"B": 1, "H": 1, "N": 70, "D": 256, "radius": 17}),
    ("segment_attention", {"B": 1, "H": 1, "N": 300, "M": 341, "D": 64}),
    ("segment_attention", {"B": 2, "H": 1, "N": 1, "M": 200, "D": 80}),
]


def check_against_formula(name, arguments, dtype):
    assert_matches_formula(getattr(summ_ops, name), getattr(formulas, name), arguments, dtype)


@pytest.mark.parametrize("mode", MODES)
def test_modes(backend, device, dtype, mode):
    name, options = MODES[mode]
    check_against_formula(name, getattr(inputs, name)(device, **options), dtype)


@pytest.mark.parametrize(
    ("name", "sizes"), SIZES, ids=lambda x: x if isinstance(x, str) else "".join(f"{k}{v}" for k, v in x.items())
)
def test_sizes(backend, device, name, sizes):
    check_against_formula(name, getattr(inputs, name)(device, **sizes), torch.float32)


@pytest.mark.parametrize("seed", range(12))
def test_random_windows(backend, device, seed):
    rng = random.Random(seed)
    sizes = {name: rng.randint(1, max_size) for name, max_size in {"B": 2, "H": 2, "N": 200, "D": 40}.items()}
    options = {
        "radius": rng.randint(0, 80),
        "causal": rng.random() < 0.5,
        "mask": rng.choice([None, "ragged", "holes"]),
        "global_fraction": rng.choice([0, 0.03, 0.5]),
    }
    check_against_formula("window_attention", inputs.window_attention(device, **sizes, **options), torch.float32)


@pytest.mark.parametrize("name", ["window_attention", "segment_attention"])
def test_float64(device, name):
    check_against_formula(name, getattr(inputs, name)(device), torch.float64)


@pytest.mark.parametrize("causal", [False, True])
def test_a_full_window_equals_torch_attention(backend, device, causal):
    def run_torch_attention(q, k, v, radius, key_mask, global_mask, causal):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    arguments = inputs.window_attention(device, radius=20, causal=causal, **NO_MASKS)
    assert_matches_formula(window_attention, run_torch_attention, arguments, torch.float32)


def test_large_scores(backend, device):
    arguments = inputs.window_attention(device, B=1, N=300, radius=140)
    check_against_formula("window_attention", arguments | {"q": arguments["q"] * 30}, torch.float32)


@pytest.mark.parametrize("size", [100, 8192])
def test_large_equal_scores_are_normalized_exactly(backend, device, size):
    """These scores are exact in any order of summation, so any error is the softmax's."""
    q = torch.full((1, 1, 40, 16), float(size), device=device)
    v = torch.randn(q.shape, device=device, requires_grad=True)
    window_attention(q, q, v, 40).sum().backward()
    torch.testing.assert_close(v.grad, torch.ones_like(v))


@pytest.mark.parametrize(
    ("causal", "expected"), [(False, [1, 1.5, 2, 3, 4, 5, 5.5, 6]), (True, [0, 0.5, 1, 2, 3, 4, 5, 6])]
)
def test_the_window_ends_at_the_radius(backend, device, causal, expected):
    v = torch.arange(8.0, device=device).view(1, 1, 8, 1)
    assert window_attention(0 * v, 0 * v, v, 2, causal=causal).flatten().tolist() == pytest.approx(expected)


def test_a_mostly_padded_row_has_finite_results(backend, device):
    arguments = inputs.window_attention(device, B=2, H=1, N=600, radius=2, **NO_MASKS)
    arguments["key_mask"] = torch.arange(600, device=device) < torch.tensor([[3], [600]], device=device)
    for name, result in run_forward_backward(window_attention, arguments).items():
        assert result.isfinite().all(), name
        assert not result[0, :, 3:].any(), name


def test_a_global_token_attends_outside_the_window(backend, device):
    arguments = inputs.window_attention(device, B=1, N=64, radius=2, **NO_MASKS)
    arguments["global_mask"] = torch.arange(64, device=device)[None] == 0
    before = window_attention(**arguments)
    for name in "qkv":
        arguments[name][:, :, 63] += 1
    after = window_attention(**arguments)
    assert not torch.allclose(after[:, :, 0], before[:, :, 0])
    assert torch.equal(after[:, :, 30], before[:, :, 30])


@pytest.mark.parametrize("name", ["window_attention", "segment_attention"])
def test_masked_values_do_not_affect_results(backend, device, dtype, name):
    clean = make_leaf_tensors(getattr(inputs, name)(device), dtype)
    no_key = ~clean["key_mask"][:, None, :, None]
    no_query = ~clean.get("query_mask", clean["key_mask"])[:, None, :, None] | no_key.all(2, keepdim=True)
    poisoned = clean | {x: clean[x].masked_fill(no_query if x == "q" else no_key, math.nan) for x in "qkv"}

    def make_poisoned_gradient(output, index):
        return make_output_gradient(output, index).masked_fill(no_query, math.nan)

    op = getattr(summ_ops, name)
    assert_identical(run_forward_backward(op, poisoned, grad=make_poisoned_gradient), run_forward_backward(op, clean))


@pytest.mark.parametrize("name", "qkv")
def test_nan_at_a_valid_position_propagates(backend, device, name):
    arguments = inputs.window_attention(device, **NO_MASKS)
    arguments[name][0, 0, 5, 1] = math.nan
    out = window_attention(**arguments)
    assert out[0, 0, 5].isnan().any()
    assert out[1:].isfinite().all()


def measure_dropout_factors(device, B, H, N, M, dropout_p):
    """Recovers the dropout factors under `with_fixed_seed`, by using uniform attention and one-hot values."""
    q, k = torch.zeros(B, H, N, M, device=device), torch.zeros(B, H, M, M, device=device)
    return M * with_fixed_seed(segment_attention, dropout_p=dropout_p)(q=q, k=k, v=k + torch.eye(M, device=device))


@pytest.mark.parametrize(("name", "keys"), [("window_attention", 70), ("segment_attention", 5)])
def test_dropout_is_the_same_on_every_backend_and_in_backward(backend, device, name, keys):
    with summ_ops.backend("reference"):
        factors = (measure_dropout_factors(device, 3, 2, 70, keys, 0.25) > 0).double() / 0.75

    def run_formula(**arguments):
        return getattr(formulas, name)(**arguments, dropout_factors=factors.to(arguments["q"].dtype))

    op = with_fixed_seed(getattr(summ_ops, name), dropout_p=0.25)
    assert_matches_formula(op, run_formula, getattr(inputs, name)(device, N=70), torch.float32)


@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
def test_a_query_with_one_key_has_no_gradient(backend, device, dtype):
    arguments = inputs.window_attention(device, radius=0, dropout_p=0.25, **NO_MASKS)
    results = run_forward_backward(window_attention, arguments, dtype)
    assert results["grad_v"].any()
    assert not results["grad_q"].any()
    assert not results["grad_k"].any()


def test_dropout_is_independent_and_has_the_requested_rate(device):
    keep_mask = (measure_dropout_factors(device, 2, 4, 256, 128, 0.3) > 0).double()
    error = 4 * (0.3 * 0.7 / keep_mask.numel()) ** 0.5
    assert keep_mask.mean().item() == pytest.approx(0.7, abs=error)
    for dims in (0,), (1,), (2,), (3,), (2, 3):
        adjacent_products = keep_mask * keep_mask.roll([1] * len(dims), dims)
        assert adjacent_products.mean().item() == pytest.approx(0.49, abs=2 * error)


def test_dropout_differs_between_calls_and_may_drop_everything(backend, device):
    attend = functools.partial(window_attention, **inputs.window_attention(device))
    assert not torch.equal(attend(dropout_p=0.5), attend(dropout_p=0.5))
    assert not attend(dropout_p=1.0).any()
