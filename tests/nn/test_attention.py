import math

import pytest
import torch
from torch import nn

from summ_ops import segment_pool
from summ_ops.nn import BeamCache, Padding, SegmentAttention, SegmentPool, WindowAttention
from tests.support import inputs


def make_layer_pair(layer_class, device, bias, **options):
    """Returns a `layer_class`, and the randomly initialized `nn.MultiheadAttention` whose weights it has loaded."""
    torch_layer = nn.MultiheadAttention(24, 3, bias=bias, batch_first=True, device=device)
    for parameter in torch_layer.parameters():
        nn.init.normal_(parameter, std=0.2)
    layer = layer_class(24, 3, bias=bias, device=device, **options)
    layer.load_state_dict(torch_layer.state_dict())
    return layer, torch_layer


def compute_results(layer, output):
    return [output, *torch.autograd.grad(output.sin().sum(), list(layer.parameters()))]


def poison_padding(states, mask):
    return states.masked_fill(~mask[..., None], math.nan)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("causal", [False, True])
def test_window_attention_equals_torch_with_a_band_mask(device, causal, bias):
    layer, torch_layer = make_layer_pair(WindowAttention, device, bias, radius=4, causal=causal)
    tokens, mask = torch.randn(2, 30, 24, device=device), inputs.make_source_mask(2, 30, "ragged").to(device)
    positions = torch.arange(30, device=device)
    visible = ((positions[:, None] - positions).abs() <= 4) | (positions == 0) | (positions[:, None] == 0)
    blocked = ~(visible.tril() if causal else visible)
    expected = torch_layer(tokens, tokens, tokens, key_padding_mask=~mask, attn_mask=blocked)[0] * mask[..., None]
    actual = layer(poison_padding(tokens, mask), mask=mask, global_mask=(positions == 0).expand(2, 30))
    torch.testing.assert_close(
        compute_results(layer, actual), compute_results(torch_layer, expected), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("bias", [True, False])
def test_segment_attention_over_pooled_tokens_equals_torch(device, bias):
    layer, torch_layer = make_layer_pair(SegmentAttention, device, bias)
    tokens, mask = torch.randn(2, 30, 24, device=device), inputs.make_source_mask(2, 30, "ragged").to(device)
    segments, segment_mask = SegmentPool(8, 6)(tokens, importance=tokens[..., 0], mask=mask)
    torch.testing.assert_close(segments, segment_pool(tokens, 8, 6, importance=tokens[..., 0], mask=mask)[0])
    expected = torch_layer(tokens, segments, segments, key_padding_mask=~segment_mask)[0] * mask[..., None]
    actual = layer(
        poison_padding(tokens, mask), poison_padding(segments, segment_mask), mask=mask, segment_mask=segment_mask
    )
    torch.testing.assert_close(
        compute_results(layer, actual), compute_results(torch_layer, expected), rtol=1e-4, atol=1e-4
    )


def test_dropout_acts_only_in_training(device):
    layer, tokens = WindowAttention(8, 2, 0.5, radius=3, device=device), torch.randn(1, 9, 8, device=device)
    assert not torch.equal(layer(tokens), layer(tokens))
    assert torch.equal(layer.eval()(tokens), layer(tokens))


def test_invalid_arguments_raise_with_their_names():
    with pytest.raises(ValueError, match="multiple of num_heads"):
        SegmentAttention(10, 3)
    with pytest.raises(ValueError, match="segments must have shape"):
        SegmentAttention(8, 2)(torch.zeros(1, 3, 8), torch.zeros(1, 2, 7))
    with pytest.raises(TypeError, match="mask must be"):
        WindowAttention(8, 2, radius=1)(torch.zeros(1, 3, 8), mask=torch.ones(1, 3))


def test_projections_skip_padding():
    layer, mask = WindowAttention(8, 2, radius=None), torch.arange(9) < torch.tensor([[9], [2]])
    rows = []
    layer.out_proj.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    tokens, padding = torch.randn(2, 9, 8), Padding(mask)
    assert torch.equal(padding.restore(layer(padding.remove(tokens), mask=padding)), layer(tokens, mask=mask))
    assert rows == [11, 11]


@torch.no_grad()
def test_cached_steps_attend_to_each_beams_prefix(backend, device):
    layer, torch_layer = make_layer_pair(WindowAttention, device, True, radius=None, causal=True)
    cache, histories = BeamCache(2, 4, torch.device(device)), torch.zeros(2, 0, 24, device=device)
    for parents in ([0, 0, 1], [1, 2, 1], [2, 0], [1, 1]):
        cache.reorder(torch.tensor(parents, device=device))
        cache.advance()
        histories = torch.cat([histories[parents], torch.randn(len(parents), 1, 24, device=device)], 1)
        expected = torch_layer(histories[:, -1:], histories, histories)[0][:, 0]
        torch.testing.assert_close(layer.step(histories[:, -1], cache), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="parents has 4 rows, but the cache capacity is 3"):
        cache.reorder(torch.zeros(4, dtype=torch.long, device=device))


@pytest.mark.parametrize("length", [1, 3, 15, 16, 17])
@pytest.mark.parametrize("variant", ["full", "causal", "segments"])
def test_a_small_call_equals_torch_and_propagates_a_nan_weight(variant, length):
    tokens, segments = torch.randn(2, 2, length, 24)
    if variant == "segments":
        (layer, torch_layer), arguments = make_layer_pair(SegmentAttention, "cpu", True), (tokens, segments)
    else:
        (layer, torch_layer), arguments = (
            make_layer_pair(WindowAttention, "cpu", True, radius=None, causal=variant == "causal"),
            (tokens,),
        )
    blocked = torch.ones(length, length, dtype=torch.bool).triu(1) if variant == "causal" else None
    expected = torch_layer(tokens, arguments[-1], arguments[-1], attn_mask=blocked)[0]
    torch.testing.assert_close(
        compute_results(layer, layer(*arguments)), compute_results(torch_layer, expected), rtol=1e-4, atol=1e-4
    )
    layer.in_proj_weight.detach()[0, 0] = math.nan
    assert layer(*arguments).isnan().all()
