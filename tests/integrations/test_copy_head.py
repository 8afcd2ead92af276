import copy

import pytest
import torch
from torch.testing import assert_close

from summ_ops.integrations import add_copy_head, use_fused_loss
from tests.support.hf_factories import (
    ReferenceMixture,
    add_trained_head,
    compute_gradients,
    make_hf_model,
    record_operators,
)
from tests.support.transformer_factories import VOCAB_SIZE, make_seq2seq_batch


def make_model_and_reference(model_family, dtype=torch.float64):
    model = add_trained_head(make_hf_model(model_family, dtype))
    return model, ReferenceMixture(make_hf_model(model_family), model.copy_head).double()


def make_source_inputs():
    return {name: tensor for name, tensor in make_seq2seq_batch().items() if name != "labels"}


def test_logits_match_the_reference_mixture(model_variant):
    model, mixture = make_model_and_reference(model_variant)
    with record_operators() as operator_names:
        output = model(**make_seq2seq_batch())
    assert "copy_log_probs" in operator_names
    assert_close(output.logits, mixture(**make_seq2seq_batch())[0])
    assert_close(output.loss, mixture.compute_loss(**make_seq2seq_batch()))


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
def test_loss_and_gradients_match_the_reference_mixture(model_variant, label_smoothing):
    model, mixture = make_model_and_reference(model_variant)
    if label_smoothing:
        use_fused_loss(model, label_smoothing=label_smoothing)
    with record_operators() as operator_names:
        output = model.train()(**make_seq2seq_batch())
    expected = mixture.compute_loss(**make_seq2seq_batch(), label_smoothing=label_smoothing)
    assert operator_names == ["copy_loss"]
    assert output.logits is None
    assert_close(output.loss, expected)
    assert_close(compute_gradients(model, output.loss), compute_gradients(mixture, expected))


@pytest.mark.slow
def test_each_backend_matches_the_reference_mixture(backend, device):
    model, mixture = make_model_and_reference("bart", torch.float32)
    output = model.to(device)(**make_seq2seq_batch(device=device))
    assert_close(output.logits.cpu(), mixture(**make_seq2seq_batch())[0].float())
    assert_close(output.loss.cpu(), mixture.compute_loss(**make_seq2seq_batch()).float())


def test_disabled_copying_matches_the_base_model(model_variant):
    model, base = (
        add_trained_head(make_hf_model(model_variant, torch.float32)),
        make_hf_model(model_variant, torch.float32),
    )
    model.config.copying = False
    assert torch.equal(model(**make_seq2seq_batch()).logits, base(**make_seq2seq_batch()).logits)
    assert_close(model(**make_seq2seq_batch()).loss, base(**make_seq2seq_batch()).loss)
    inputs = {"inputs_embeds": torch.randn(2, 5, 16), "num_beams": 3, "max_new_tokens": 5}
    assert torch.equal(model.generate(**inputs), base.generate(**inputs))


def test_new_head_has_bounded_effect_and_nonzero_gradients(model_family):
    model, base = add_copy_head(make_hf_model(model_family)), make_hf_model(model_family)
    output = model(**make_seq2seq_batch())
    assert (base(**make_seq2seq_batch()).logits.log_softmax(2) - output.logits).max() < 0.019
    assert all(
        grad.any() for name, grad in compute_gradients(model, output.loss).items() if name.startswith("copy_head")
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 0, "num_return_sequences": 3},
        {"do_sample": True, "top_k": 0, "num_beams": 2},
    ],
    ids=["greedy", "uncached", "static", "beam", "sampling", "beam-sampling"],
)
def test_each_generated_token_is_scored_against_its_own_source(model_family, options):
    model, mixture = make_model_and_reference(model_family)
    with record_operators() as operator_names:
        output = model.generate(
            **make_source_inputs(),
            **options,
            min_new_tokens=5,
            max_new_tokens=5,
            output_logits=True,
            return_dict_in_generate=True,
        )
    scores = model.compute_transition_scores(output.sequences, output.logits, output.get("beam_indices"))
    rows = {
        name: tensor.repeat_interleave(options.get("num_return_sequences", 1), 0)
        for name, tensor in make_source_inputs().items()
    }
    log_probs, _ = mixture(**rows, decoder_input_ids=output.sequences[:, :-1])
    assert operator_names.count("copy_log_probs") == 5
    assert_close(scores, log_probs.gather(2, output.sequences[:, 1:, None])[..., 0].float())


def test_copy_probability_of_one_generates_only_source_tokens(model_family):
    model = add_copy_head(make_hf_model(model_family))
    model.copy_head.gate_bias.data.fill_(-50)
    input_ids = torch.tensor([[4, 5, 9], [6, 7, 8]])
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]])
    ids = model.generate(input_ids, attention_mask=mask, do_sample=True, num_return_sequences=8, max_new_tokens=6)
    assert [set(rows.flatten().tolist()) for rows in ids[:, 1:-1].chunk(2)] == [{4, 5}, {6, 7, 8}]


def test_generation_is_invariant_to_padding(model_family):
    model, options = (
        add_trained_head(make_hf_model(model_family)),
        {"num_beams": 3, "min_new_tokens": 6, "max_new_tokens": 6},
    )
    unbatched = [
        model.generate(ids[None, mask], **options) for ids, mask in zip(*make_source_inputs().values(), strict=True)
    ]
    assert torch.equal(model.generate(**make_source_inputs(), **options), torch.cat(unbatched))


def test_ids_embeddings_and_encoder_outputs_agree(model_family):
    model, (ids, mask) = add_trained_head(make_hf_model(model_family)), make_source_inputs().values()
    options = {"attention_mask": mask, "num_beams": 3, "max_new_tokens": 6}
    expected, encoder, embedded = model.generate(ids, **options), model.get_encoder(), model.get_input_embeddings()(ids)
    assert torch.equal(model.generate(ids, encoder_outputs=encoder(ids, mask), **options), expected)
    assert torch.equal(model.generate(source_ids=ids, encoder_outputs=encoder(ids, mask), **options), expected)
    assert torch.equal(model.generate(source_ids=ids, inputs_embeds=embedded, **options), expected)
    inputs = {"attention_mask": mask, "labels": make_seq2seq_batch()["labels"]}
    assert_close(model(inputs_embeds=embedded, source_ids=ids, **inputs).loss, model(ids, **inputs).loss)
    assert_close(
        model(ids, encoder_outputs=tuple(encoder(ids, mask).values()), **inputs).loss, model(ids, **inputs).loss
    )


def test_assisted_generation_matches_greedy(model_family):
    model, ids = add_trained_head(make_hf_model(model_family)), make_source_inputs()["input_ids"][:1]
    assisted = model.generate(ids, assistant_model=add_copy_head(make_hf_model(model_family)), max_new_tokens=6)
    assert torch.equal(assisted, model.generate(ids, max_new_tokens=6))
    with pytest.raises(TypeError, match="call add_copy_head on it"):
        model.generate(ids, assistant_model=make_hf_model(model_family))


def test_source_without_ids_is_rejected(model_family):
    model, embedded = add_copy_head(make_hf_model(model_family)), torch.randn(3, 4, 16, dtype=torch.float64)
    with pytest.raises(ValueError, match="pass them as source_ids"):
        model(inputs_embeds=embedded, labels=make_seq2seq_batch()["labels"])
    with pytest.raises(ValueError, match="pass them as source_ids"):
        model.generate(inputs_embeds=embedded, max_new_tokens=2)
    with pytest.raises(ValueError, match="pass them as source_ids"):
        model.generate(encoder_outputs=model.get_encoder()(inputs_embeds=embedded), max_new_tokens=2)
    with pytest.raises(ValueError, match=r"source_ids must have shape \[B, S\] with S = 4"):
        model(
            inputs_embeds=embedded, source_ids=make_seq2seq_batch()["input_ids"], labels=make_seq2seq_batch()["labels"]
        )


def test_second_head_is_rejected():
    with pytest.raises(ValueError, match="already has a copy head"):
        add_copy_head(add_copy_head(make_hf_model("t5")))


def test_new_tokens_can_be_copied(model_family):
    model, inputs = add_trained_head(make_hf_model(model_family)), make_seq2seq_batch()
    head, base = copy.deepcopy(model.copy_head), make_hf_model(model_family)
    for resized_model in model, base:
        resized_model.resize_token_embeddings(VOCAB_SIZE + 3, mean_resizing=False)
    base.load_state_dict(model.state_dict(), strict=False)
    inputs["input_ids"][:, 0] = inputs["labels"][:, 0] = VOCAB_SIZE + 2
    output, mixture = model(**inputs), ReferenceMixture(base, head)
    assert_close(output.logits, mixture(**inputs)[0])
    assert_close(output.loss, mixture.compute_loss(**inputs))


def test_resized_bfloat16_bart_loss_matches_its_logits():
    """Resizing leaves `final_logits_bias`, and so the logits, in float32."""
    model, labels = add_trained_head(make_hf_model("bart", torch.bfloat16)), make_seq2seq_batch()["labels"]
    model.resize_token_embeddings(VOCAB_SIZE + 3, mean_resizing=False)
    output = model(**make_seq2seq_batch())
    assert_close(output.loss.bfloat16(), torch.nn.functional.nll_loss(output.logits.mT, labels).bfloat16())
