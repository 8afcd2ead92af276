import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from benchmarks.harness.measurement import measure_peak_memory
from summ_ops.models import BartConfig, TopDown, TopDownConfig, load_model
from summ_ops.nn import Padding
from tests.support.recurrent_factories import compute_gradients
from tests.support.transformer_factories import (
    BART_FIELDS,
    PAD,
    TOP_DOWN_SIZES,
    make_seq2seq_batch,
    make_sources,
    make_tiny_bart,
    make_tiny_top_down,
)


def run_reference_encoder(encoder, config, embedded, importance=None):
    """Encodes one document [N,E] by the paper's equations, with `nn.MultiheadAttention`."""

    def apply_attention(layer, queries, keys, radius=None):
        torch_attention = nn.MultiheadAttention(config.d_model, layer.num_heads).to(queries)
        torch_attention.load_state_dict(layer.state_dict())
        positions = torch.arange(len(queries), device=queries.device)
        return torch_attention(
            queries, keys, keys, attn_mask=radius and (positions[:, None] - positions).abs() > radius
        )[0]

    def apply_layer(layer, states, radius=None, segments=None):
        states = layer.attention_norm(states + apply_attention(layer.attention, states, states, radius))
        if segments is not None:
            states = states + layer.cross_norm(apply_attention(layer.cross_attention, states, segments))
        return layer.feed_forward_norm(states + layer.contract(F.gelu(layer.expand(states))))

    tokens = encoder.positions.norm(embedded + encoder.positions.table.weight[2 : 2 + len(embedded)])
    bottom_up = config.encoder_layers - config.top_down_layers
    for layer in encoder.layers[:bottom_up]:
        tokens = apply_layer(layer, tokens, config.radius)
    importance = torch.zeros_like(tokens[:, 0]) if importance is None else importance
    starts = range(0, max(len(tokens) - config.kernel_size, 0) + config.stride, config.stride)
    spans = [slice(start, start + config.kernel_size) for start in starts]
    segments = torch.stack([importance[span].softmax(0) @ tokens[span] for span in spans])
    for layer in encoder.segment_layers:
        segments = apply_layer(layer, segments)
    for layer in encoder.layers[bottom_up:]:
        tokens = apply_layer(layer, tokens, config.radius, segments)
    return tokens


@pytest.mark.parametrize("pooling", ["average", "adaptive"])
def test_encoder_matches_reference_equations(device, pooling):
    model, lengths = make_tiny_top_down(device, pooling=pooling), (21, 3, 9)
    input_ids = make_sources(lengths, device)
    padding = Padding(input_ids != PAD)
    states = padding.restore(model.encode_source(input_ids, input_ids != PAD, padding, None))
    for ids, actual, length in zip(input_ids, states, lengths, strict=True):
        importance = None
        if tagger := model.tagger:
            importance = tagger.head(
                run_reference_encoder(tagger.encoder, model.config, tagger.embedding(ids[:length]))
            )
            importance = importance.squeeze(1).sigmoid()
        assert_close(
            actual[:length],
            run_reference_encoder(model.encoder, model.config, model.embedding(ids[:length]), importance),
        )


def test_parameter_count_matches_the_paper():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in TopDown(TopDownConfig()).parameters()) == 464_014_336
    assert TopDownConfig.get_layer_counts(12) == {"top_down_layers": 4, "segment_layers": 2}
    assert TopDownConfig.get_layer_counts(6) == {"top_down_layers": 2, "segment_layers": 1}


@pytest.mark.parametrize("pooling", ["average", "adaptive"])
def test_from_bart_preserves_logits_within_the_window(tmp_path, device, pooling):
    bart = make_tiny_bart(device, torch.float32, max_position_embeddings=256)
    TopDown.from_bart(bart, radius=256, pooling=pooling).save_pretrained(tmp_path)
    model = load_model(tmp_path).to(device)
    inputs = {"input_ids": make_sources([200, 31], device), "decoder_input_ids": make_sources([5, 5], device)}
    assert model.max_source_tokens == 16_384
    assert_close(model(**inputs).logits, bart(**inputs).logits)
    assert model.generate(inputs["input_ids"]).tolist() == bart.generate(inputs["input_ids"]).tolist()
    for encoder in [model.encoder, *([model.tagger.encoder] if model.tagger else [])]:
        assert torch.equal(encoder.positions.table.weight[2:], bart.encoder.positions.table.weight[2:].repeat(64, 1))


def test_new_layers_get_gradients_despite_zero_initial_gain(device):
    bart, inputs = make_tiny_bart(device), make_seq2seq_batch(device=device)
    model = TopDown.from_bart(bart, **TOP_DOWN_SIZES)
    new_names = [name for name, _ in model.named_parameters() if name not in bart.state_dict()]
    first_gradients = compute_gradients(model, model(**inputs).loss)
    assert all(first_gradients[name].any() for name in new_names if "cross_norm" in name)
    for name, parameter in model.named_parameters():
        parameter.detach().sub_(0.01 * first_gradients[name])
    second_gradients = compute_gradients(model, model(**inputs).loss)
    assert any("segment_layers" in name for name in new_names)
    assert all(second_gradients[name].any() for name in new_names)


def test_segments_propagate_information_beyond_the_window(device):
    model, input_ids = make_tiny_top_down(device), make_sources([90], device).repeat(2, 1)
    input_ids[1, -1] = 3

    def encode_first_tokens():
        return model.encoder(model.embedding(input_ids), Padding(None))[:, 0]

    assert not torch.allclose(*encode_first_tokens())
    for layer in model.encoder.layers[1:]:
        layer.cross_norm.weight.detach().zero_()
    assert_close(*encode_first_tokens())


def test_importance_weights_the_pooling_and_trains_the_tagger(device):
    model, inputs = make_tiny_top_down(device, pooling="adaptive"), make_seq2seq_batch(device=device)
    mask, importance = inputs["attention_mask"], inputs["input_ids"] % 2 == 0
    logits, output = model.tagger(inputs["input_ids"], mask), model(**inputs, importance=importance)
    assert_close(output.tagger_loss, F.binary_cross_entropy(logits[mask].sigmoid(), importance[mask].double()))
    assert_close(output.loss, output.nll_loss + output.tagger_loss)
    # The summarization loss must not reach the tagger's weights.
    for name, grad in compute_gradients(model, output.nll_loss).items():
        assert grad.any() != name.startswith("tagger.")

    predicted = model(**inputs)
    assert predicted.tagger_loss is None
    assert predicted.loss != output.nll_loss
    assert_close(predicted.loss, model(**inputs, importance=logits.sigmoid()).nll_loss)
    scores = [
        model.generate(inputs["input_ids"], max_new_tokens=3, return_dict_in_generate=True, **oracle).sequences_scores
        for oracle in ({}, {"importance": importance})
    ]
    assert not torch.equal(*scores)


def test_invalid_arguments_are_rejected():
    inputs = make_seq2seq_batch()
    with pytest.raises(ValueError, match="needs importance"):
        make_tiny_top_down(pooling="adaptive").train()(**inputs)
    with pytest.raises(ValueError, match="pooling='adaptive'"):
        make_tiny_top_down()(**inputs, importance=inputs["attention_mask"])
    with pytest.raises(ValueError, match="importance must have shape"):
        make_tiny_top_down(pooling="adaptive")(**inputs, importance=inputs["labels"])
    with pytest.raises(ValueError, match="input_ids has 100 tokens"):
        make_tiny_top_down().generate(make_sources([100]), max_new_tokens=1)
    with pytest.raises(TypeError, match="takes a TopDownConfig"):
        TopDown(BartConfig(**BART_FIELDS))
    with pytest.raises(ValueError, match="decoder_layers is inherited"):
        TopDown.from_bart(make_tiny_bart(), decoder_layers=1)
    with pytest.raises(ValueError, match="every row of decoder_input_ids"):
        make_tiny_top_down().generate(make_sources([3, 4]), decoder_input_ids=torch.tensor([[2, 7], [8, 7]]))
    for name, value in {"top_down_layers": 4, "stride": 6, "pooling": "max", "radius": -1}.items():
        with pytest.raises(ValueError, match=name):
            make_tiny_top_down(**{name: value})


def test_checkpointing_preserves_gradients_under_dropout_and_saves_memory(device):
    fields = {"dropout": 0.2, "attention_dropout": 0.2, "activation_dropout": 0.2, "max_source_positions": 2000}
    model, inputs = (
        make_tiny_top_down(device, torch.float32, encoder_layers=8, **fields).train(),
        make_seq2seq_batch((2000, 700), device),
    )
    results, peaks = [], []
    for _ in range(2):
        torch.manual_seed(0)
        peaks.append(measure_peak_memory(lambda: results.append(compute_gradients(model, model(**inputs).loss)))[0])
        model.gradient_checkpointing_enable()
    assert_close(*results)
    assert peaks[1] < peaks[0] / 3
