"""BART's fine-tuning variants, and the baseline language models."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from summ_ops.models import BartClassifier, BartSpans, BartTagger, BartTranslator, LanguageModel, TopDown, load_model
from tests.models import reference_equations
from tests.support.model_factories import make_model, train_model
from tests.support.transformer_factories import EOS, PAD, make_sources, make_tiny_bart, randomize_weights

transformers = pytest.importorskip("transformers")


def make_texts(lengths):
    ids = make_sources(lengths)
    ids[range(len(ids)), [length - 1 for length in lengths]] = EOS
    return ids


@pytest.mark.parametrize("model_class", [BartClassifier, BartSpans])
def test_head_matches_transformers_and_shares_its_checkpoint_format(model_class, tmp_path):
    is_spans = model_class is BartSpans
    model = randomize_weights(
        model_class.from_bart(make_tiny_bart(), **{} if is_spans else {"classes": ["no", "maybe", "yes"]})
    )
    model.logits_bias.zero_()
    model.save_pretrained(tmp_path / "native")
    auto_class = (
        transformers.AutoModelForQuestionAnswering if is_spans else transformers.AutoModelForSequenceClassification
    )
    hf_model, loading_info = auto_class.from_pretrained(tmp_path / "native", output_loading_info=True)
    assert not any(loading_info.values())

    # transformers includes the padding in the span softmax, so the span batch is unpadded.
    ids, labels = (
        (make_texts([9, 9]), torch.tensor([[1, 4], [3, 3]])) if is_spans else (make_texts([9, 4]), torch.tensor([2, 0]))
    )
    targets = {"start_positions": labels[:, 0], "end_positions": labels[:, 1]} if is_spans else {"labels": labels}
    actual, expected = model(ids, labels=labels), hf_model(ids, attention_mask=ids != PAD, **targets)
    assert_close(
        actual.logits, torch.stack([expected.start_logits, expected.end_logits], 1) if is_spans else expected.logits
    )
    assert_close(actual.loss, expected.loss)

    hf_model.save_pretrained(tmp_path / "hf")
    loaded = load_model(tmp_path / "hf")
    assert (type(loaded), loaded.config) == (model_class, model.config)
    assert_close(loaded(ids).logits, actual.logits)


@pytest.mark.download
def test_pretrained_classifier_matches_transformers():
    name = "facebook/bart-large-mnli"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        ["It rained all day.", "The shop is shut."],
        ["The day was wet.", "The shop is open today."],
        padding=True,
        return_tensors="pt",
    )
    model = load_model(name)
    logits = model(inputs.input_ids, inputs.attention_mask).logits
    assert [model.config.classes[i] for i in logits.argmax(1)] == ["entailment", "contradiction"]
    assert_close(
        logits,
        transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits,
        rtol=1e-3,
        atol=1e-3,
    )


def test_tagger_classifies_the_last_hidden_states(tmp_path):
    bart, ids = make_tiny_bart(), make_texts([9, 4])
    bart.save_pretrained(tmp_path)
    tagger, labels = BartTagger.from_bart(bart, classes=["O", "B", "I"]), (ids % 3).where(ids != PAD, -100)
    states = transformers.BartModel.from_pretrained(tmp_path)(ids, ids != PAD, decoder_input_ids=ids).last_hidden_state
    expected = F.cross_entropy(tagger.head(states).mT, labels, label_smoothing=0.2)
    assert_close(tagger(ids, labels=labels, label_smoothing=0.2).loss, expected)
    with pytest.raises(ValueError, match="does not support generate"):
        tagger.generate(ids)


@pytest.mark.parametrize(("model_class", "labels"), [(BartClassifier, [1]), (BartSpans, [[1, 2]])])
def test_loss_is_invariant_to_padding(model_class, labels):
    model, ids = model_class.from_bart(make_tiny_bart()), make_texts([5])
    losses = [
        model(x, labels=torch.tensor(labels), label_smoothing=0.1).loss for x in (ids, F.pad(ids, (0, 4), value=PAD))
    ]
    assert_close(*losses)


def test_translator_uses_source_encoder_output_as_embeddings(tmp_path):
    bart = make_tiny_bart()
    bart.save_pretrained(tmp_path)
    model = BartTranslator.from_bart(bart, source_vocab_size=40, source_layers=2)
    ids, decoder_input_ids = torch.tensor([[0, 39, 30, 2]]), torch.tensor([[2, 0, 7]])
    states = model.source_encoder.positions(model.source_embedding(ids))[0]
    for layer in model.source_encoder.layers:
        contexts = torch.stack(
            [reference_equations.compute_multihead_attention(layer.attention, state, states) for state in states]
        )
        states = reference_equations.apply_feed_forward(
            layer, layer.attention_norm(states + layer.attention.out_proj(contexts)), F.gelu
        )
    hf_model = transformers.BartForConditionalGeneration.from_pretrained(tmp_path)
    assert_close(
        model(ids, decoder_input_ids=decoder_input_ids).logits,
        hf_model(inputs_embeds=states[None], decoder_input_ids=decoder_input_ids).logits,
    )

    model.freeze_bart()
    assert {name for name, weight in model.named_parameters() if weight.requires_grad and "source_" not in name} == {
        *(f"{side}.positions.table.weight" for side in ("encoder", "decoder")),
        *(f"encoder.layers.0.attention.in_proj_{part}" for part in ("weight", "bias")),
    }


def compute_reference_logits(model, embedded, can_attend, queries=()):
    """Returns the logits of the content stream, or of `queries`: pairs of a position and its key indices."""
    positions = torch.tensor([*range(len(embedded)), *(position for position, _ in queries)])
    states = model.decoder.positions(torch.cat([embedded, *[model.mask_embedding for _ in queries]]), positions)
    key_indices = [[j for j in range(len(embedded)) if can_attend(i, j)] for i in range(len(embedded))] + [
        indices for _, indices in queries
    ]
    for layer in model.decoder.layers:
        contexts = torch.stack(
            [
                reference_equations.compute_multihead_attention(layer.attention, state, states[indices])
                for state, indices in zip(states, key_indices, strict=True)
            ]
        )
        states = reference_equations.apply_feed_forward(
            layer, layer.attention_norm(states + layer.attention.out_proj(contexts)), F.gelu
        )
    return states[len(embedded) * bool(queries) :] @ model.embedding.weight.T + model.logits_bias


ATTENTION_PATTERNS = {
    "left-to-right": ([0, 1, 2, 3, 4, 5], lambda i, j: j <= i),
    "right-to-left": ([0, -1, -2, -3, -4, -5], lambda i, j: j >= i),
    "full": ([0] * 6, lambda i, j: True),
    "prefix": ([0, 0, 0, 3, 4, 5], lambda i, j: j < 3 or j <= i),
}
IDS = torch.tensor([0, 7, 8, 9, 10, 2])


def predict_positions(model, positions, ranks=None):
    inputs = {"target_positions": torch.tensor([positions])} | ({"ranks": torch.tensor([ranks])} if ranks else {})
    return model(IDS[None], **inputs).logits[0]


def test_causal_language_model_matches_reference():
    model = make_model("language-model")
    assert_close(
        predict_positions(model, [1, 2, 3, 4, 5]),
        compute_reference_logits(model, model.embedding(IDS), lambda i, j: j <= i)[:-1],
    )
    continued = model(IDS[None, :3], decoder_input_ids=IDS[None, 3:]).logits[0]
    assert_close(continued, compute_reference_logits(model, model.embedding(IDS), lambda i, j: j <= i)[3:])


@pytest.mark.parametrize("pattern", ATTENTION_PATTERNS)
def test_masked_language_model_matches_reference(pattern):
    model, (ranks, can_attend) = make_model("two-streams", objective="multitask-masked-lm"), ATTENTION_PATTERNS[pattern]
    embedded = model.embedding(IDS).index_put((torch.tensor([4, 2]),), model.mask_embedding)
    assert_close(predict_positions(model, [4, 2], ranks), compute_reference_logits(model, embedded, can_attend)[[4, 2]])


def test_permuted_language_model_matches_reference():
    model, context_indices = make_model("two-streams"), [0, 1, 3, 5]
    content = {4: [*context_indices, 4], 2: [*context_indices, 4, 2]}
    expected = compute_reference_logits(
        model,
        model.embedding(IDS),
        lambda i, j: j in content.get(i, context_indices),
        [(4, context_indices), (2, [*context_indices, 4])],
    )
    assert_close(predict_positions(model, [4, 2], [0, 0, 2, 0, 1, 0]), expected)


def test_two_stream_attention_scores_target_causally():
    model = make_model("two-streams")
    queries = [(position + 1, list(range(position + 1))) for position in (3, 4, 5)]
    expected = compute_reference_logits(model, model.embedding(IDS), lambda i, j: j < 3 or j <= i, queries)
    assert_close(model(IDS[None, :3], decoder_input_ids=IDS[None, 3:]).logits[0], expected)


def test_language_model_from_bart_copies_the_decoder():
    bart = make_tiny_bart()
    weights = LanguageModel.from_bart(bart, objective="masked-lm").state_dict()
    assert [
        name for name, weight in weights.items() if not torch.equal(weight, bart.state_dict().get(name, -weight))
    ] == ["mask_embedding"]


@pytest.mark.parametrize(
    ("model_class", "fields"),
    [
        *((model_class, {}) for model_class in (BartClassifier, BartTagger, BartSpans, TopDown)),
        (BartTranslator, {"source_vocab_size": 40}),
        (LanguageModel, {"objective": "masked-lm"}),
        (TopDown, {"pooling": "adaptive"}),
    ],
)
def test_from_bart_initializes_only_the_new_weights(model_class, fields):
    bart = make_tiny_bart()
    torch.manual_seed(0)
    model, rng_state = model_class.from_bart(bart, **fields), torch.get_rng_state()
    initial_weights, inherited = model_class(model.config).state_dict(), bart.state_dict()
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        if name.removeprefix("tagger.") not in inherited:
            is_random = weight.dim() == 2
            expected = (
                torch.empty(weight.shape).normal_(std=bart.config.init_std) if is_random else initial_weights[name]
            )
            assert torch.equal(weight, expected.to(weight)), name
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.slow
@pytest.mark.parametrize("model_class", [BartClassifier, BartTagger, BartSpans, BartTranslator, LanguageModel])
def test_model_learns_the_position_of_a_marker_token(model_class):
    def sample_batch(batch_size=32):
        ids, position = (
            F.pad(torch.randint(6, 12, (batch_size, 4)), (0, 1), value=EOS),
            torch.randint(4, (batch_size, 1)),
        )
        labels = {
            BartClassifier: position[:, 0] // 2,
            BartTagger: (torch.arange(5) < position).long(),
            BartSpans: position.expand(-1, 2),
        }.get(model_class, F.pad(position + 6, (0, 1), value=EOS))
        return {"input_ids": ids.scatter(1, position, 5), "labels": labels}

    sizes = {"vocab_size": 12, "d_model": 32, "dropout": 0.0, "init_std": 0.1, "max_position_embeddings": 16}
    sizes |= {
        f"{stack}_{name}": value
        for stack in ("encoder", "decoder")
        for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 32}.items()
    }
    sizes |= {
        BartTranslator: {"source_vocab_size": 12, "source_layers": 1},
        LanguageModel: {"objective": "permuted-lm"},
    }.get(model_class, {})
    assert (
        train_model(model_class(model_class.config_class(**sizes)), sample_batch, 200, 5e-3)(**sample_batch(100)).loss
        < 0.05
    )


def test_out_of_range_positions_are_rejected():
    with pytest.raises(RuntimeError, match="points into the padding"):
        BartSpans.from_bart(make_tiny_bart())(torch.tensor([[0, 5, 2, PAD]]), labels=torch.tensor([[1, 3]]))
    for position in 0, 6:
        with pytest.raises(RuntimeError, match="target_positions must be from 1"):
            predict_positions(make_model("language-model"), [position])
