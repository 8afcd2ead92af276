import pytest
import torch
from torch.testing import assert_close

from summ_ops.models import CopyNet, CopyNetConfig
from summ_ops.models.common import selective_read
from tests.models import reference_equations
from tests.support.model_factories import VOCAB_SIZE as V
from tests.support.model_factories import make_model, train_model


def run_gru_step(from_inputs, from_hidden, hidden):
    (reset, update, candidate), (hidden_reset, hidden_update, hidden_gates) = from_inputs.chunk(3), from_hidden.chunk(3)
    update = (update + hidden_update).sigmoid()
    return (1 - update) * (candidate + (reset + hidden_reset).sigmoid() * hidden_gates).tanh() + update * hidden


def run_gru(layer, inputs):
    size = len(layer.bias) // 4
    hidden, outputs = layer.bias.new_zeros(size), []
    for vector in inputs:
        hidden_gates = layer.hidden_weight @ hidden + torch.cat([0 * layer.bias[: 2 * size], layer.bias[3 * size :]])
        outputs.append(
            hidden := run_gru_step(layer.input_weight @ vector + layer.bias[: 3 * size], hidden_gates, hidden)
        )
    return torch.stack(outputs), hidden


@pytest.mark.parametrize("gather_matches", [True, False])
def test_loss_matches_reference_equations(gather_matches, monkeypatch):
    monkeypatch.setattr(selective_read, "_can_gather_matches", lambda _: gather_matches)
    model, source, target = make_model("copynet"), [7, V, 9, V, 7, V + 1], [V, 7, 12, V + 1, 0, 3]

    def embed_word(word):
        return model.embedding.weight[word if word < V else 0]

    states, final_hidden = reference_equations.run_bidirectional(
        model.encoder, torch.stack(list(map(embed_word, source))), run_gru
    )
    hidden, selected, expected = model.initial_hidden(final_hidden).tanh(), 0 * states[0], []
    for previous, word in zip([2, *target], target, strict=False):
        inputs = torch.cat(
            [
                embed_word(previous),
                selected,
                reference_equations.compute_attention_weights(model.attention, hidden, states) @ states,
            ]
        )
        hidden = run_gru_step(model.decoder.from_inputs(inputs), model.decoder.from_hidden(hidden), hidden)
        generated = (model.head.vocabulary.weight @ hidden).exp()
        copied = ((states @ model.copy_projection.weight.T).tanh() @ hidden).exp()
        matching = copied * torch.tensor([word == other for other in source])
        expected.append(((generated[word] if word < V else 0) + matching.sum()) / (generated.sum() + copied.sum()))
        selected = matching @ states / matching.sum() if word in source else 0 * selected
    assert_close(model(torch.tensor([source]), labels=torch.tensor([target])).loss, -torch.stack(expected).log().mean())


def test_selective_read_averages_matching_positions():
    states, source = torch.tensor([[[1.0, 2], [3, 4], [7, 10]]]), torch.tensor([[1, 2, 2]])
    results = [
        selective_read.compute_selective_read(torch.zeros(1, 5), torch.ones(1, 3, 5), states, source == word)
        for word in (2, 0)
    ]
    assert [result.tolist() for result in results] == [[[5, 7]], [[0, 0]]]


@pytest.mark.slow
def test_model_learns_to_copy_consecutive_unknown_words():
    """Each word is embedded as UNK, so only the selective read identifies the last copied word."""

    def sample_batch(batch_size=32):
        source = torch.cat([torch.randint(5, 8, (batch_size, 3)), torch.arange(8, 12).expand(batch_size, 4)], 1)
        source = source.gather(1, (torch.arange(7) + torch.randint(4, (batch_size, 1))) % 7)
        return {"input_ids": source, "labels": torch.tensor([8, 9, 10, 11, 3]).expand(batch_size, -1)}

    model = train_model(CopyNet(CopyNetConfig(vocab_size=8, embedding_size=8, hidden_size=16)), sample_batch, 120, 3e-2)
    inputs = sample_batch(50)
    assert torch.equal(model.generate(inputs["input_ids"])[:, 1:], inputs["labels"])
