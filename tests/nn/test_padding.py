"""Padding removal and torch's attention, as they run on a GPU."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from summ_ops.nn import Padding, WindowAttention
from summ_ops.nn.padding import declare_valid_count
from tests.support.fake_cuda import DEVICE, use_fake_cuda


class NonCpuMask(torch.Tensor):
    """Selects the GPU code path on a CPU."""

    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl


def make_mask(lengths, device):
    mask = torch.arange(10, device=device) < torch.tensor(lengths, device=device)[:, None]
    return mask if mask.is_cuda else mask.as_subclass(NonCpuMask)


@pytest.mark.parametrize(("lengths", "shape"), [((10, 0, 4), (14, 8)), ((10, 9, 10), (3, 10, 8))])
def test_a_declared_count_removes_padding_above_the_minimum_fraction(device, lengths, shape):
    layer, tokens = WindowAttention(8, 2, radius=2, device=device), torch.randn(3, 10, 8, device=device)
    mask = make_mask(lengths, device)
    assert Padding(mask).remove(tokens) is tokens
    expected = layer(tokens, mask=mask)
    declare_valid_count(mask, sum(lengths))
    assert Padding(mask).remove(tokens).shape == shape
    assert_close(layer(tokens, mask=mask), expected)


def test_a_write_to_the_mask_invalidates_its_declared_count(device):
    mask = make_mask((10, 10), device)
    declare_valid_count(mask, 20)
    assert Padding(mask).mask is None
    mask[0, 5:] = False
    assert Padding(mask).mask is mask


@pytest.mark.parametrize("only_cudnn", [False, True])
def test_cudnn_attention_runs_only_on_request(monkeypatch, only_cudnn):
    seen_flags = []

    def record_flag(q, *_):
        seen_flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return q

    monkeypatch.setattr(F, "scaled_dot_product_attention", record_flag)
    request = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION)
    with use_fake_cuda(), request if only_cudnn else contextlib.nullcontext():
        WindowAttention(8, 2, radius=None, device=DEVICE)(torch.empty(2, 5, 8, device=DEVICE))
    assert seen_flags == [only_cudnn]
    assert torch.backends.cuda.cudnn_sdp_enabled()
