import math

import pytest
import torch

from summ_ops.decoding import Prediction
from summ_ops.recipes.explanation.explainer import Explainer, compute_copy_fractions
from summ_ops.recipes.tokenization.word_tokenizer import END_ID
from tests.support.copy_model_factories import ARCHITECTURE_NAMES, ROW, make_untrained_model


@pytest.mark.parametrize(
    ("logits", "scores", "ids", "gate", "token", "probability", "fractions"),
    [
        ([0.4, 0.2, 0.2, 0.2], [0.3, 0.3, 0.4], [2, 4, 2], 0, 2, 0.45, [1 / 3, 0, 4 / 9]),
        ([0.4, 0.2, 0.2, 0.2], [0.3, 0.3, 0.4], [2, 4, 2], 0, 4, 0.15, [0, 1, 0]),
        ([0.4, 0.2, 0.2, 0.2], [0.3, 0.3, 0.4], [2, 4, 2], 0, 0, 0.2, [0, 0, 0]),
        ([1, 1], [1, 1, 1], [1, 2, 2], None, 1, 0.4, [0.5, 0, 0]),
        ([1, 1], [1, 1, 1], [1, 2, 2], None, 2, 0.4, [0, 0.5, 0.5]),
        ([1, 1], [1], [2], 200, 2, math.exp(-200), [1]),
        (None, [0.2, 0.3, 0.5], [7, 3, 7], None, 7, 0.7, [2 / 7, 0, 5 / 7]),
    ],
)
def test_copy_fractions_of_known_mixtures(logits, scores, ids, gate, token, probability, fractions):
    prediction = Prediction(
        logits and torch.tensor([[logits]]).log(),
        torch.tensor([[scores]]).log(),
        torch.tensor([ids]),
        None if gate is None else torch.tensor([[float(gate)]]),
    )
    actual, copied = compute_copy_fractions(prediction, token)
    assert actual == pytest.approx(probability, rel=1e-4, abs=0)
    assert copied.tolist() == pytest.approx(fractions, abs=1e-6)


def compute_reference_terms(model, ids, knowledge, tokens):
    """Under teacher forcing: P(generate each word) [T,V], P(copy each position) [T,S], and the attention [T,S]."""
    mask = torch.ones_like(ids, dtype=torch.bool)
    if model.architecture == "ms-pointer":
        scores = model.decode_target(tokens, *model.encode_source(ids, mask, knowledge, None))[0].copy_scores[0].exp()
        copied = torch.cat([scores[:, : ids.shape[1]], scores[:, ids.shape[1] + 1 :]], 1)
        return copied[:, :0], copied, copied
    if model.architecture == "copynet":
        sources, hidden = model.encode_source(ids, mask)
        states = model.decode_target(tokens, sources, hidden)[0]
        generated, copied = (states @ model.head.vocabulary.weight.T).exp(), (states @ sources.copy_keys[0].T).exp()
        total = generated.sum(1, True) + copied.sum(1, True)
        return generated / total, copied / total, copied / copied.sum(1, True)
    ids = ids.where(ids < model.config.vocab_size, 0)
    steps, _ = model.decode_target(model.embed_tokens(tokens, "tokens"), *model.encode_source(ids, mask))
    vocabulary, attention = (
        model.head.vocabulary(model.output(model.concatenate_features(steps)))[0],
        steps.scores[0].softmax(1),
    )
    gate = model.head.gate(torch.cat([steps.context, steps.query, steps.inputs], 2))[0].sigmoid() if model.copies else 1
    return gate * vocabulary.softmax(1), (1 - gate) * attention, attention


@torch.no_grad()
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("name", ARCHITECTURE_NAMES)
def test_attributions_match_reference_equations(name, dtype, tolerance):
    model, tokenizer = make_untrained_model(name)
    explainer = Explainer(model.to(dtype), tokenizer)
    (summary,) = explainer.summarize(
        ROW, min_new_tokens=8, max_new_tokens=8, no_repeat_ngram_size=1 + (not model.copies)
    )
    explanation = explainer.explain_summary(summary)
    ids, tokens = torch.tensor([explanation.source.ids]), torch.tensor([summary.ids])
    generated, copied, attention = compute_reference_terms(
        model.double(), *ids.tensor_split([explanation.source_length], 1), tokens[:, :-1]
    )
    assert len(explanation.steps) == 8
    for t, (step, token) in enumerate(zip(explanation.steps, summary.ids[1:], strict=True)):
        token_terms = copied[t] * (ids[0] == token)
        total = token_terms.sum() + generated[t, token : token + 1].sum()
        assert step.probability == pytest.approx(float(total), abs=tolerance)
        torch.testing.assert_close(step.copied, token_terms / total, atol=tolerance, rtol=0)
        torch.testing.assert_close(step.attention, attention[t], atol=tolerance, rtol=0)
    torch.testing.assert_close(explanation.coverage, attention.sum(0), atol=8 * tolerance, rtol=0)


def test_end_token_is_not_explained(copying_model, unseen_pairs):
    explainer = Explainer.from_pretrained(copying_model, device="cpu")
    explanation = explainer.explain_summary(explainer.summarize(unseen_pairs[0][0])[0])
    assert explanation.summary.ids[-1] == END_ID
    assert "".join(map("".join, explanation.words)) == unseen_pairs[0][1]
    assert float(explanation.coverage.sum()) == pytest.approx(len(explanation.words))
