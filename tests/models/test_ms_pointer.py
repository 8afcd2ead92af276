import pytest
import torch
from torch.testing import assert_close

from summ_ops.models import MSPointer, MSPointerConfig
from tests.models import reference_equations
from tests.support.model_factories import VOCAB_SIZE as V
from tests.support.model_factories import make_model, train_model

TITLE, KNOWLEDGE = [7, V, 9, 7], [V, 11, V + 1]  # the brand, V, is in both


def compute_reference_probs(model, decoder_ids):
    """Returns each step's distribution over the extended vocabulary."""

    def embed_words(words):
        return model.embedding.weight[[word if word < V else 0 for word in words]]

    title, title_hidden = reference_equations.run_bidirectional(model.title_encoder, embed_words([*TITLE, 3]))
    knowledge, knowledge_hidden = reference_equations.run_bidirectional(model.knowledge_encoder, embed_words(KNOWLEDGE))
    hidden = model.initial_hidden(torch.cat([title_hidden, knowledge_hidden])).relu()
    cell, contexts, rows = 0 * hidden, torch.zeros(4 * len(hidden), dtype=hidden.dtype), []
    for token in embed_words(decoder_ids):
        gates = model.decoder.gates
        hidden, cell = reference_equations.run_lstm_step(
            gates.weight, gates.bias, torch.cat([token, contexts]), hidden, cell
        )
        title_weights = reference_equations.compute_attention_weights(model.title_attention, hidden, title)
        knowledge_weights = reference_equations.compute_attention_weights(model.knowledge_attention, hidden, knowledge)
        contexts = torch.cat([title_weights @ title, knowledge_weights @ knowledge])
        gate = (model.gate.weight[0] @ torch.cat([hidden, token, contexts])).sigmoid()
        rows.append(torch.zeros(V + 8, dtype=title_weights.dtype))
        for word, mass in zip(
            [*TITLE, 3, *KNOWLEDGE], [*(gate * title_weights), *((1 - gate) * knowledge_weights)], strict=True
        ):
            rows[-1][word] += mass
    return torch.stack(rows)


def test_log_probs_and_loss_match_reference_equations():
    model = make_model("ms-pointer")
    sources = {"input_ids": torch.tensor([TITLE]), "knowledge_ids": torch.tensor([KNOWLEDGE])}
    expected = compute_reference_probs(model, [2, V, 15, 11])
    assert_close(model(**sources, decoder_input_ids=torch.tensor([[2, V, 15, 11]])).log_probs[0].exp(), expected)
    # Word 15 is in neither source, so the loss ignores it.
    loss = model(**sources, labels=torch.tensor([[V, 15, 11, 3]])).loss
    assert_close(loss, -expected[[0, 2, 3], [V, 11, 3]].log().mean())


def test_empty_knowledge_gives_the_title_all_probability():
    model = make_model("ms-pointer")
    inputs = {"input_ids": torch.tensor([TITLE]), "decoder_input_ids": torch.tensor([[2, 7]])}
    probs = model(**inputs).log_probs.exp()
    assert_close(probs[0, :, [3, 7, 9, V]].sum(1), torch.ones(2, dtype=probs.dtype))
    assert_close(model(**inputs, knowledge_ids=torch.tensor([[1, 1]])).log_probs.exp()[..., :-2], probs)


@pytest.mark.slow
def test_model_learns_to_copy_from_both_sources():
    def sample_batch(batch_size=32):
        title, brand = torch.randint(4, 10, (batch_size, 5)), torch.full((batch_size, 1), 10)
        knowledge = torch.cat([brand, torch.randint(4, 10, (batch_size, 2))], 1)
        knowledge = knowledge.gather(1, torch.rand(batch_size, 3).argsort(1))
        return {
            "input_ids": title,
            "knowledge_ids": knowledge,
            "labels": torch.cat([brand, title[:, -1:], 0 * brand + 3], 1),
        }

    model = train_model(
        MSPointer(MSPointerConfig(vocab_size=10, embedding_size=8, hidden_size=16)), sample_batch, 120, 3e-2
    )
    inputs = sample_batch(50)
    assert torch.equal(
        model.generate(inputs["input_ids"], knowledge_ids=inputs["knowledge_ids"])[:, 1:], inputs["labels"]
    )
