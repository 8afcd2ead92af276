import math

import pytest
import torch
from torch.testing import assert_close

from summ_ops.decoding import GenerationConfig, Prediction, synchronous_search
from summ_ops.models import SynchronousLSTM, SynchronousLSTMConfig, SynchronousTransformer, SynchronousTransformerConfig
from tests.models import reference_equations
from tests.support.model_factories import make_batch, make_model, train_model

FORWARD_START, PAD, EOS, REVERSE_START = 0, 1, 2, 4
parametrize_models = pytest.mark.parametrize("name", ["bidirectional-lstm", "bidirectional-transformer"])


def compute_lstm_reference(model, source, streams):
    """Returns each stream's log-probabilities. The two streams may differ in length."""
    states = model.merge(reference_equations.run_bidirectional(model.first_encoder, model.embedding.weight[source])[0])
    for layer in model.encoders:
        states = reference_equations.run_lstm(layer, states)[0]
    zeros = 0 * states[0]
    layers, hidden_history, outputs = (
        [[(zeros, zeros)] * len(model.decoders) for _ in streams],
        [[], []],
        [[zeros], [zeros]],
    )
    for step in range(max(map(len, streams))):
        for index in (index for index in (0, 1) if step < len(streams[index])):
            hidden = torch.cat([model.embedding.weight[streams[index][step]], outputs[index][-1]])
            for i, cell in enumerate(model.decoders):
                hidden, _ = layers[index][i] = reference_equations.run_lstm_step(
                    cell.gates.weight, cell.gates.bias, hidden, *layers[index][i]
                )
            partner_context, partner_history = zeros, hidden_history[1 - index][:step]
            if partner_history:
                partner_states = torch.stack(partner_history)
                partner_context = (
                    reference_equations.compute_attention_weights(model.partner_attention, hidden, partner_states)
                    @ partner_states
                )
            features = torch.cat(
                [
                    hidden,
                    reference_equations.compute_attention_weights(model.attention, hidden, states) @ states,
                    partner_context,
                ]
            )
            outputs[index].append((torch.cat([model.output.weight, model.partner_output.weight], 1) @ features).tanh())
            hidden_history[index].append(hidden)
    return [(torch.stack(stream[1:]) @ model.head.weight.T).log_softmax(1) for stream in outputs]


def compute_transformer_reference(model, source, streams):
    def embed_tokens(ids):
        angles = [[position / 10_000 ** (i / 8) for i in range(8)] for position in range(len(ids))]
        encodings = [[*map(math.sin, row), *map(math.cos, row)] for row in angles]
        return 4 * model.embedding.weight[ids] + torch.tensor(encodings, dtype=torch.float64)

    def apply_sublayers(layer, state, context):
        state = layer.attention_norm(state + layer.attention.out_proj(context))
        if hasattr(layer, "cross_attention"):
            context = reference_equations.compute_multihead_attention(layer.cross_attention, state, states)
            state = layer.cross_norm(state + layer.cross_attention.out_proj(context))
        return reference_equations.apply_feed_forward(layer, state, torch.relu)

    def decode_position(layer, stream, partner, t):
        contexts = [
            reference_equations.compute_multihead_attention(layer.attention, stream[t], keys[: t + 1])
            for keys in (stream, partner)
        ]
        return apply_sublayers(layer, stream[t], contexts[0] + 0.1 * contexts[1].tanh())

    states, hidden = embed_tokens(source), list(map(embed_tokens, streams))
    for layer in model.encoder:
        states = torch.stack(
            [
                apply_sublayers(layer, x, reference_equations.compute_multihead_attention(layer.attention, x, states))
                for x in states
            ]
        )
    for layer in model.decoder:
        hidden = [
            torch.stack([decode_position(layer, *pair, t) for t in range(len(pair[0]))])
            for pair in (hidden, hidden[::-1])
        ]
    return [(stream @ model.embedding.weight.T).log_softmax(1) for stream in hidden]


@parametrize_models
def test_losses_match_reference_equations(name):
    model, source, target = make_model(name, pseudo_loss_weight=0.5), [7, 8, 9, 7], [5, 6, 7, 8]
    forward_output, backward_output = [5, 9], [10, 6, 7, 11, 12]

    def compute_losses(forward, backward):
        texts, compute_reference = (
            (forward, backward[::-1]),
            compute_lstm_reference if "lstm" in name else compute_transformer_reference,
        )
        log_probs = compute_reference(model, source, [[FORWARD_START, *texts[0]], [REVERSE_START, *texts[1]]])
        return [-stream[range(len(stream)), [*text, EOS]] for stream, text in zip(log_probs, texts, strict=True)]

    (forward, pseudo_backward), (pseudo_forward, backward) = (
        compute_losses(target, backward_output),
        compute_losses(forward_output, target),
    )
    pseudo = torch.tensor([[[*forward_output, EOS, -100, -100, -100], [*backward_output, EOS]]])
    output = model(torch.tensor([source]), labels=torch.tensor([[*target, EOS]]), pseudo_references=pseudo)
    assert_close(output.nll_loss, torch.cat([forward, backward]).mean())
    assert_close(output.loss, output.nll_loss + 0.5 * torch.cat([pseudo_forward, pseudo_backward]).mean())


@parametrize_models
@pytest.mark.parametrize("stream_index", [0, 1])
def test_attention_is_causal_in_both_streams(name, stream_index):
    model, source, tokens = make_model(name), torch.tensor([[7, 8, 9]]), torch.randint(5, 20, (1, 2, 7))
    before = model(source, decoder_input_ids=tokens).log_probs
    tokens[0, stream_index, 4:] += 1
    after = model(source, decoder_input_ids=tokens).log_probs
    assert torch.equal(after[:, :, :4], before[:, :, :4])
    assert not torch.allclose(after[0, 1 - stream_index, 5], before[0, 1 - stream_index, 5])


@parametrize_models
def test_directions_are_independent_without_pseudo_references(name):
    models = [make_model(name, streams=streams) for streams in ("synchronous", "left-to-right", "right-to-left")]
    both, forward, backward = (model(**make_batch(models[1], (4, 8))).loss for model in models)
    assert_close(both, (forward + backward) / 2)
    with pytest.raises(ValueError, match="pseudo_references needs streams='synchronous'"):
        models[1](**make_batch(models[0], (4, 8)))


@parametrize_models
def test_two_beam_step_scores_match_teacher_forcing(name, monkeypatch):
    model, source, step_tokens, predicted = make_model(name), torch.tensor([[7, 8, 9, 12]]), [], []
    decoder = model.start_decoding(source, source > 0, 6)

    def record_step(tokens, original=decoder.step):
        step_tokens.append(tokens.clone())
        predicted.append((prediction := original(tokens)).log_probs())
        return prediction

    monkeypatch.setattr(decoder, "step", record_step)
    output = model.run_search(
        decoder, torch.zeros(1, 1).long(), model.resolve_generation_config(num_beams=2, min_length=7, max_length=7)
    )
    streams = torch.stack(step_tokens, 1)
    log_probs = model(source, decoder_input_ids=streams[None]).log_probs[0]
    assert_close(torch.cat(predicted, 1), log_probs)
    last_log_probs = log_probs[:, -1, [3, *range(5, 24)]].amax(1)  # of the tokens that are not suppressed
    totals = log_probs[:, :-1].gather(2, streams[:, 1:, None]).sum((1, 2)) + last_log_probs
    assert_close(output.sequences_scores[0], totals.max() / 6)


class ScriptedDecoder:
    """Generates 5 6 left to right and 9 8 7 right to left, with a fixed token probability per direction."""

    def __init__(self, forward, backward):
        self.logits = torch.full((10, 10), -math.inf)
        for probability, path in (forward, [FORWARD_START, 5, 6, EOS]), (backward, [REVERSE_START, 9, 8, 7, EOS]):
            self.logits[path[:-1], 3] = math.log(1 - probability)
            self.logits[path[:-1], path[1:]] = math.log(probability)
        self.logits[1:4] = 0

    def step(self, tokens):
        return Prediction(self.logits[tokens, None])

    def reorder(self, parents):
        pass

    keep_sources = reorder


@pytest.mark.parametrize("num_beams", [2, 6])
@pytest.mark.parametrize("winner", ["forward", "backward"])
def test_best_direction_is_returned_in_left_to_right_order(winner, num_beams):
    config = GenerationConfig(
        num_beams=num_beams, num_return_sequences=2, max_new_tokens=6, suppress_tokens=[0, 1, 3, 4]
    )
    decoder = ScriptedDecoder(0.9, 0.7) if winner == "forward" else ScriptedDecoder(0.7, 0.9)
    ids = {"start_token_id": FORWARD_START, "eos_token_id": EOS, "pad_token_id": PAD}
    output = synchronous_search(decoder, torch.tensor([[FORWARD_START, REVERSE_START]]), config, **ids)
    assert output.sequences.tolist() == [[0, 5, 6, EOS, PAD], [0, 7, 8, 9, EOS]][:: 1 if winner == "forward" else -1]
    assert_close(output.sequences_scores, torch.tensor([0.9, 0.7]).log())


@parametrize_models
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 3}, "even"),
        ({"num_beams": 1}, "2 is greedy"),
        ({"decoder_input_ids": torch.tensor([[7]])}, "need a model with streams=.left-to-right."),
    ],
)
def test_unsupported_search_options_are_rejected(name, options, message):
    with pytest.raises(ValueError, match=message):
        make_model(name).generate(torch.tensor([[7, 8]]), **options)


@pytest.mark.slow
@parametrize_models
@pytest.mark.thorough
def test_model_learns_to_attend_to_its_partner(name):
    """The source is constant. The target has one random word, which the partner stream generates earlier."""

    def sample_batch(batch_size=24):
        labels = torch.tensor([5, 10, 0, 11, 12, EOS]).repeat(batch_size, 1)
        labels[:, 2] = torch.randint(6, 10, (batch_size,))
        pseudo = labels[:, None, 2:3].expand(-1, 2, 5)
        return {"input_ids": torch.full((batch_size, 1), 5), "labels": labels, "pseudo_references": pseudo}

    if "lstm" in name:
        model = SynchronousLSTM(
            SynchronousLSTMConfig(vocab_size=13, embedding_size=64, hidden_size=64, layers=1, dropout=0)
        )
    else:
        stack_sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in stack_sizes.items()}
        model = SynchronousTransformer(
            SynchronousTransformerConfig(vocab_size=13, d_model=64, dropout=0, init_std=0.05, **sizes)
        )
    train_model(
        model, sample_batch, 250 if "lstm" in name else 800, 3e-3
    )  # the Transformer scales partner attention by 0.1
    streams = torch.tensor([[[FORWARD_START, 5, 10], [REVERSE_START, word, word]] for word in range(6, 10)])
    probs = model(torch.full((4, 1), 5), decoder_input_ids=streams).log_probs[:, 0, 2].exp()
    assert probs[range(4), range(6, 10)].mean() > 0.6  # chance is 0.25 without the partner


@pytest.mark.parametrize("labels", [[7, 8, EOS, PAD], [FORWARD_START, 7, 8, EOS], [7, -100, 8, EOS]])
def test_labels_that_cannot_be_reversed_are_rejected(labels):
    with pytest.raises(RuntimeError, match="must contain words, then EOS, then -100"):
        make_model("bidirectional-lstm")(torch.tensor([[7]]), labels=torch.tensor([labels]))
