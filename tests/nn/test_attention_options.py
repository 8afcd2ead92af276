"""Grouped heads, score options and caches of the multi-head layers, against dense attention in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from summ_ops.nn import BeamCache, SegmentAttention, SourceCache, WindowAttention, WindowCache

WIDTH, HEAD_COUNT, HEAD_DIM = 10, 4, 3
CPU = torch.device("cpu")


def make_layer(layer_class=WindowAttention, dtype=torch.float64, **options):
    layer = layer_class(WIDTH, HEAD_COUNT, **{"num_kv_heads": 2, "head_dim": HEAD_DIM} | options, dtype=dtype)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.4)
    return layer


def make_tokens(*shape):
    return torch.randn(*shape, WIDTH, dtype=torch.float64)


def make_relative_bias():
    return torch.randn(HEAD_COUNT, 5, dtype=torch.float64)


def compute_dense_attention(layer, tokens, segments=None, relative_bias=None):
    """The formula for one unpadded sequence `tokens` [N,E]."""
    sizes = [HEAD_COUNT * HEAD_DIM, *[layer.num_kv_heads * HEAD_DIM] * 2]
    inputs = tokens, *[tokens if segments is None else segments] * 2
    q, k, v = (
        F.linear(states, weight, bias).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
        for states, weight, bias in zip(
            inputs, layer.in_proj_weight.split(sizes), layer.in_proj_bias.split(sizes), strict=True
        )
    )
    k, v = (heads.repeat_interleave(HEAD_COUNT // layer.num_kv_heads, 0) for heads in (k, v))
    scores = q @ k.mT * (layer.scale or HEAD_DIM**-0.5)
    if segments is None:
        distance = torch.arange(len(tokens)) - torch.arange(len(tokens))[:, None]
        left, right = (math.inf if side is None else side for side in layer.radius or (None, None))
        if layer.softcap:
            scores = layer.softcap * (scores / layer.softcap).tanh()
        if relative_bias is not None:
            scores = scores + relative_bias[:, distance.clamp(-2, 2) + 2]
        scores = scores.masked_fill((distance < -left) | (distance > (0 if layer.causal else right)), -math.inf)
    denominator = scores.exp().sum(2, keepdim=True)
    if getattr(layer, "sinks", None) is not None:
        denominator = denominator + layer.sinks.exp()[:, None, None]
    return layer.out_proj((scores.exp() / denominator @ v).transpose(0, 1).flatten(1))


@pytest.mark.parametrize("radius", [(3, 1), (None, 2), None])
def test_packed_sequences_with_every_option_equal_the_formula(radius):
    layer = make_layer(radius=radius, scale=0.7, softcap=2.0, sinks=True)
    tokens, relative_bias = make_tokens(12), make_relative_bias().requires_grad_()
    actual = layer(tokens[None], cu_seqlens=torch.tensor([0, 7, 7, 12]), relative_bias=relative_bias)[0]
    expected = torch.cat([compute_dense_attention(layer, part, None, relative_bias) for part in tokens.split(7)])
    actual_grads, expected_grads = (
        torch.autograd.grad(output.sin().sum(), [relative_bias, *layer.parameters()]) for output in (actual, expected)
    )
    assert_close(actual, expected)
    assert_close(actual_grads, expected_grads)


@pytest.mark.parametrize("num_kv_heads", [2, 4])
@torch.no_grad()
def test_small_float32_calls_apply_the_scale(num_kv_heads):
    tokens, segments = make_tokens(5).float(), make_tokens(3).float()
    options = {"dtype": torch.float32, "num_kv_heads": num_kv_heads, "scale": 1.0}
    local, cross = make_layer(radius=None, **options), make_layer(SegmentAttention, **options)
    assert_close(local(tokens[None])[0], compute_dense_attention(local, tokens))
    assert_close(cross(tokens[None], segments[None])[0], compute_dense_attention(cross, tokens, segments))


@pytest.mark.parametrize("valid", [slice(0, 6), slice(3, 9)], ids=["right-padded", "left-padded"])
def test_integer_masks_on_either_side_give_the_unpadded_result(valid):
    tokens, mask = make_tokens(1, 9), torch.zeros(1, 9, dtype=torch.long)
    mask[:, valid] = 1
    local, cross, unpadded = make_layer(radius=(2, 2)), make_layer(SegmentAttention), tokens[0, valid]
    assert_close(local(tokens, mask=mask)[0, valid], compute_dense_attention(local, unpadded))
    assert_close(cross(tokens, tokens, segment_mask=mask)[0], compute_dense_attention(cross, tokens[0], unpadded))


@pytest.mark.parametrize("left_radius", [0, 3, None])
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_window_cache_equals_the_formula_on_each_rows_valid_tokens(left_radius, padded):
    layer = make_layer(radius=(left_radius, 0), causal=True, softcap=2.0, sinks=True)
    rows = "111111 1 111 1 11", "000011 1 011 1 11", "110000 1 100 1 10", "000000 0 101 1 11"
    mask = torch.tensor([[digit == "1" or not padded for digit in row.replace(" ", "")] for row in rows])
    tokens, relative_bias, cache = make_tokens(4, 13), make_relative_bias(), WindowCache()
    tokens[~mask] = math.nan
    outputs, chunk_sizes = [], [6, 1, 3, 1, 2]
    for chunk, chunk_mask in zip(tokens.split(chunk_sizes, 1), mask.split(chunk_sizes, 1), strict=True):
        outputs.append(layer(chunk, mask=chunk_mask, relative_bias=relative_bias, cache=cache))
    assert cache.get_length(layer) == (13 if left_radius is None else left_radius)
    for output, row, valid in zip(torch.cat(outputs, 1), tokens, mask, strict=True):
        assert_close(output[valid], compute_dense_attention(layer, row[valid], None, relative_bias))
        assert not output[~valid].any()


@torch.no_grad()
def test_window_cache_follows_reordered_rows():
    layer, cache, prompts = make_layer(radius=(3, 0), causal=True), WindowCache(), make_tokens(2, 5)
    mask, parents, tokens = torch.arange(5) < torch.tensor([[5], [2]]), torch.tensor([1, 1, 0]), make_tokens(3, 1)
    layer(prompts, mask=mask, cache=cache)
    with pytest.raises(ValueError, match="tokens has 3 rows, but cache has 2"):
        layer(tokens, cache=cache)
    cache.reorder(parents)
    for output, token, parent in zip(layer(tokens, cache=cache), tokens, parents, strict=True):
        assert_close(output, compute_dense_attention(layer, torch.cat([prompts[parent, mask[parent]], token]))[-1:])


@pytest.mark.parametrize("num_kv_heads", [1, 2, 4])
@pytest.mark.parametrize("biased", [False, True])
@torch.no_grad()
def test_beam_steps_apply_grouped_heads_scale_and_bias(num_kv_heads, biased):
    local = make_layer(radius=None, causal=True, num_kv_heads=num_kv_heads, scale=1.0)
    cross = make_layer(SegmentAttention, num_kv_heads=num_kv_heads, scale=1.0)
    tokens, source, relative_bias = make_tokens(2, 5), make_tokens(3), make_relative_bias() if biased else None
    cache, outputs = BeamCache(2, 5, CPU), []
    for step_tokens in tokens.unbind(1):
        cache.advance()
        outputs.append(local.step(step_tokens, cache, relative_bias))
    expected = [compute_dense_attention(local, row, None, relative_bias) for row in tokens]
    assert_close(torch.stack(outputs, 1), torch.stack(expected))
    source_cache = SourceCache(source, torch.ones(1, 3, dtype=torch.bool))
    assert_close(cross.step(tokens[:, 0], source_cache), compute_dense_attention(cross, tokens[:, 0], source))


@pytest.mark.parametrize("layer_class", [WindowAttention, SegmentAttention])
@torch.no_grad()
def test_step_applies_pruning_and_hooks(layer_class):
    tokens = make_tokens(1)
    if layer_class is WindowAttention:
        layer, cache = make_layer(radius=None, causal=True), BeamCache(1, 1, CPU)
        cache.advance()
    else:
        layer, cache = make_layer(SegmentAttention), SourceCache(tokens, torch.ones(1, 1, dtype=torch.bool))
    prune.l1_unstructured(layer, "in_proj_weight", 0.5)
    layer.in_proj_weight_orig.normal_()  # only the pruning hook carries this update to in_proj_weight
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    actual = layer.step(tokens, cache)
    prune.remove(layer, "in_proj_weight")
    assert_close(actual, 2 * compute_dense_attention(layer, tokens, tokens))  # one key needs no causal mask


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("layer_class", "options"), [(WindowAttention, {"radius": 1, "sinks": True}), (SegmentAttention, {})]
)
def test_reset_parameters_initializes_a_meta_layer_as_the_constructor_does(layer_class, options, order):
    layer = layer_class(64, 2, **options, device="meta", dtype=torch.float64).to_empty(device="cpu")
    for parameter in layer.parameters():
        nn.init.constant_(parameter, math.nan)
    for module in order(list(layer.modules())):
        module.reset_parameters()
    for name, expected in layer_class(64, 2, **options, dtype=torch.float64).named_parameters():
        assert_close(layer.get_parameter(name).abs().max(), expected.abs().max(), rtol=0.02, atol=0)


def test_invalid_options_raise_with_their_names():
    for options, message in [
        ({"num_kv_heads": 3}, r"multiple of num_kv_heads \(3\)"),
        ({"head_dim": 0}, "head_dim must be at least 1"),
        ({"radius": (1, -1)}, "radius must be at least 0"),
        ({"radius": (1, 2, 3)}, "radius must be an integer, a pair"),
        ({"softcap": 0.0}, "softcap must be positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_layer(**{"radius": 1} | options)
    tokens = make_tokens(1, 2)
    with pytest.raises(ValueError, match="cache requires causal=True"):
        make_layer(radius=1)(tokens, cache=WindowCache())
    with pytest.raises(ValueError, match="cache cannot be combined with global_mask or cu_seqlens"):
        make_layer(radius=1, causal=True)(tokens, cu_seqlens=torch.tensor([0, 2]), cache=WindowCache())
    with pytest.raises(ValueError, match="call the layer with a WindowCache"):
        make_layer(radius=1, causal=True).step(tokens[0], BeamCache(2, 1, CPU))


def test_a_beam_cache_with_a_prefix_rejects_a_relative_bias():
    layer, prefix = (
        WindowAttention(4, 2, radius=None, causal=True),
        SourceCache(torch.zeros(3, 4), torch.ones(1, 3) > 0),
    )
    prefix.keys_values[layer] = torch.zeros(3, 2, 2, 2)
    cache = BeamCache(1, 2, CPU, prefix)
    cache.advance()
    with torch.no_grad(), pytest.raises(ValueError, match="relative_bias cannot be combined with a BeamCache"):
        layer.step(torch.zeros(1, 4), cache, torch.zeros(2, 3))
