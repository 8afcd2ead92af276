"""Offsets that overflow int32. Each test uses tens of GiB of GPU memory, so they run serially."""

import math

import pytest
import torch

import summ_ops
from tests.support import inputs
from tests.support.accuracy import (
    assert_accurate,
    is_float,
    make_leaf_tensors,
    make_output_gradient,
    run_forward_backward,
)
from tests.support.gpu import HALF_DTYPE, HAS_GPU, clamp_sizes_for_dry_run

pytestmark = [pytest.mark.needs_gpu, pytest.mark.slow, pytest.mark.parametrize("backend", ["triton"], indirect=True)]
MIN_ELEMENT_COUNT = 2**31 if HAS_GPU else 2**12  # the size that the largest tensor must exceed
PARAMETER_NAMES = {"score_weight", "coverage_weight", "weight", "bias"}


@pytest.fixture(autouse=True)
def _require_free_memory():
    torch.cuda.empty_cache()
    if HAS_GPU and torch.cuda.mem_get_info()[0] < 60 * 2**30:
        pytest.skip("needs 60 GiB of free GPU memory")


def assert_results_close(actual, expected):
    assert expected
    for name, tensor in expected.items():
        assert_accurate(actual[name], tensor, tensor, HALF_DTYPE, name)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("pointer_attention", {"T": 2, "S": 1024, "A": 512, "C": 512, "mask": "ragged"}),
        ("copy_log_probs", {"T": 1, "V": 2**16}),
        ("copy_loss", {"T": 64, "S": 2**14, "V": 50, "reduction": "none"}),
        ("window_attention", {"H": 16, "N": 1024, "D": 64, "radius": 64}),
        ("segment_attention", {"H": 16, "N": 1024, "M": 43, "D": 64}),
        ("segment_pool", {"N": 1024, "E": 1024}),
    ],
)
def test_large_batch(backend, device, name, sizes):
    """The batch repeats one example, and its last copy lies entirely past element 2^31."""
    op = getattr(summ_ops, name)
    example = make_leaf_tensors(getattr(inputs, name)(device, B=1, **clamp_sizes_for_dry_run(sizes)), HALF_DTYPE)
    batched_inputs = {
        key: value.detach() for key, value in example.items() if torch.is_tensor(value) and key not in PARAMETER_NAMES
    }
    copy_count = MIN_ELEMENT_COUNT // max(value.numel() for value in batched_inputs.values()) + 2
    batch = example | {
        key: value.expand(copy_count, *value.shape[1:]).contiguous() for key, value in batched_inputs.items()
    }

    def make_gradient(output, index):
        return make_output_gradient(output[:1].detach(), index).expand_as(output)

    last_results = {key: value[-1:] for key, value in run_forward_backward(op, batch, grad=make_gradient).items()}
    assert_results_close(
        last_results,
        {
            k: v
            for k, v in run_forward_backward(op, example, grad=make_gradient).items()
            if k.removeprefix("grad_") not in PARAMETER_NAMES
        },
    )


def test_large_vocabulary(backend, device):
    """Every token has a bias of -inf except the last 200, whose weights lie past element 2^31."""
    small = make_leaf_tensors(inputs.copy_loss(device, V=200, E=1024, mode="vocabulary"), HALF_DTYPE)
    banned_count, targets = MIN_ELEMENT_COUNT // 1024, small["target_ids"]
    weight, bias = small["weight"].detach(), small["bias"].detach()
    large = small | {
        "weight": torch.cat([weight.new_zeros(banned_count, 1024), weight]),
        "bias": torch.cat([bias.new_full((banned_count,), -math.inf), bias]),
        "target_ids": targets.where(targets < 0, targets + banned_count),
    }
    actual = run_forward_backward(summ_ops.copy_loss, large)
    assert_results_close(
        actual | {k: actual[k][banned_count:] for k in ("grad_weight", "grad_bias")},
        run_forward_backward(summ_ops.copy_loss, small),
    )


def make_long_strides(tensor):
    """Returns a copy of `tensor` whose row stride is so large that the last row starts past element 2^31.

    On a CPU only the written pages are mapped, so a dry run also uses the real offsets.
    """
    rows = tensor.shape[-2]
    stride, by_row = (2**31 // (rows - 1) // 16 + 1) * 16, tensor.movedim(-2, 0).contiguous()
    strides = (*by_row.stride()[1:-1], stride, 1)
    storage = tensor.new_empty(stride * (rows - 1) + by_row[0].numel())
    return storage.as_strided(tensor.shape, strides).copy_(tensor)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("pointer_attention", {}),
        ("attention_decoder", {}),
        ("copy_log_probs", {"T": 3}),
        ("copy_loss", {}),
        ("window_attention", {"D": 16}),
        ("segment_attention", {"D": 16}),
        ("segment_pool", {}),
        ("indexed_attention", {"H": 3}),
    ],
)
def test_long_strides(backend, device, name, sizes):
    op, dense = getattr(summ_ops, name), make_leaf_tensors(getattr(inputs, name)(device, **sizes), HALF_DTYPE)
    strided = dense | {
        key: make_long_strides(value.detach()) for key, value in dense.items() if is_float(value) and value.dim() > 2
    }
    with torch.set_grad_enabled(name != "indexed_attention"):
        assert_results_close(run_forward_backward(op, strided), run_forward_backward(op, dense))
