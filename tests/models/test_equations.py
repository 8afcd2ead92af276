"""Compares the models with the equations of See et al., evaluated for one example and one step at a time."""

import pytest
import torch
from torch.testing import assert_close

from summ_ops.models import PointerGenerator, PointerGeneratorConfig, Seq2Seq, Seq2SeqConfig
from tests.support.recurrent_factories import (
    START,
    UNK,
    VOCAB_SIZE,
    collate_examples,
    compute_gradients,
    make_example,
    make_recurrent_model,
    parametrize_modes,
)


def iterate_reference_steps(model, source, target):
    """Yields each step's distribution over the extended vocabulary, its vocabulary distribution and coverage loss."""
    weights, config = dict(model.named_parameters()), model.config

    def apply_affine(name, *inputs):
        return weights[f"{name}.weight"] @ torch.cat(inputs) + weights[f"{name}.bias"]

    def embed_token(token):
        return weights["embedding.weight"][token if token < VOCAB_SIZE else UNK]

    def run_lstm_step(name, x, h, c):
        if f"{name}.gates.weight" in weights:
            gates = apply_affine(f"{name}.gates", x, h)
        else:
            gates = weights[f"{name}.input_weight"] @ x + weights[f"{name}.hidden_weight"] @ h + weights[f"{name}.bias"]
        i, f, g, o = gates.view(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def run_lstm(name, tokens):
        h = c = weights["output.bias"].new_zeros(config.hidden_size)
        states = []
        for token in tokens:
            h, c = run_lstm_step(name, embed_token(token), h, c)
            states.append(h)
        return torch.stack(states), h, c

    forward, h_forward, c_forward = run_lstm("encoder.left_to_right", source)
    backward, h_backward, c_backward = run_lstm("encoder.right_to_left", source[::-1])
    encoded = torch.cat([forward, backward.flip(0)], dim=1)
    h, c = (
        apply_affine("initial_hidden", h_forward, h_backward).relu(),
        apply_affine("initial_cell", c_forward, c_backward).relu(),
    )
    keys = encoded @ weights["attention.key_projection.weight"].T
    context, coverage = torch.zeros_like(encoded[0]), encoded.new_zeros(len(source))
    one_hot = torch.eye(VOCAB_SIZE + len(source)).to(encoded)

    for previous in [START, *target[:-1]]:
        lstm_input = (
            apply_affine("feed", embed_token(previous), context) if config.input_feeding else embed_token(previous)
        )
        h, c = run_lstm_step("decoder", lstm_input, h, c)
        state = (c, h) if config.input_feeding else (h,)
        features = keys + apply_affine("attention.query_projection", *state)
        if "attention.coverage_weight" in weights:
            features = features + coverage[:, None] * weights["attention.coverage_weight"]
        attention = (features.tanh() @ weights["attention.score_weight"]).softmax(0)
        context = attention @ encoded
        probs = vocabulary_probs = apply_affine("head.vocabulary", apply_affine("output", h, context)).softmax(0)
        if model.copies:
            g = apply_affine("head.gate", context, *state, lstm_input).sigmoid()
            probs = g * vocabulary_probs @ one_hot[:VOCAB_SIZE] + (1 - g) * attention @ one_hot[source]
        yield probs, vocabulary_probs, torch.minimum(attention, coverage).sum()
        coverage = coverage + attention


@parametrize_modes
@pytest.mark.parametrize(("side", "smoothing"), [("right", 0.0), ("left", 0.1)])
def test_loss_and_gradients_match_reference(mode, side, smoothing, device):
    model = make_recurrent_model(device, **mode)
    examples = [make_example(model, 7, 3), make_example(model, 2, 6), make_example(model, 4, 2)]
    nll_terms, coverage_terms = [], []
    for source, target in examples:
        steps = iterate_reference_steps(model, source.tolist(), target.tolist())
        for token, (probs, vocabulary_probs, overlap) in zip(target, steps, strict=True):
            nll_terms.append(-(1 - smoothing) * probs[token].log() - smoothing * vocabulary_probs.log().mean())
            coverage_terms.append(overlap * mode.get("coverage", False))
    nll_loss, coverage_loss = torch.stack(nll_terms).mean(), torch.stack(coverage_terms).mean()
    loss = nll_loss + 0.7 * coverage_loss

    output = model(**collate_examples(examples, device, side), label_smoothing=smoothing)

    assert_close([output.loss, output.nll_loss, output.coverage_loss], [loss, nll_loss, coverage_loss])
    expected = compute_gradients(model, loss)
    assert all(gradient.abs().max() > 1e-5 for gradient in expected.values())
    assert_close(compute_gradients(model, output.loss), expected, atol=1e-10, rtol=1e-8)


@parametrize_modes
def test_log_probs_match_reference(mode, device):
    model = make_recurrent_model(device, **mode)
    source, target = make_example(model, 7, 5)
    expected = torch.stack(
        [probs for probs, _, _ in iterate_reference_steps(model, source.tolist(), target.tolist())]
    ).log()
    decoder_input_ids = torch.tensor([[START, *target[:-1]]], device=device)
    assert_close(model(source[None].to(device), decoder_input_ids=decoder_input_ids).log_probs[0], expected)


@pytest.mark.slow
def test_parameter_counts_match_the_paper():
    models = [
        Seq2Seq(Seq2SeqConfig()),
        PointerGenerator(PointerGeneratorConfig()),
        PointerGenerator(PointerGeneratorConfig(coverage=True)),
    ]
    counts = [sum(parameter.numel() for parameter in model.parameters()) for model in models]
    assert counts == [21_499_600, 21_499_600 + 1_153, 21_499_600 + 1_153 + 512]
