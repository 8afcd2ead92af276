"""Properties that hold for every architecture."""

import copy

import pytest
import torch
from torch.testing import assert_close

import summ_ops
from summ_ops.models import load_model
from tests.support.model_factories import MODELS, make_batch, make_model, parametrize_models
from tests.support.recurrent_factories import compute_gradients

RECURRENT_MODELS = ("copynet", "ms-pointer", "hull", "tour", "bidirectional-lstm")


def generate_results(model, inputs, **options):
    output = model.generate(**inputs, return_dict_in_generate=True, **options)
    return [
        (ids[:length], pytest.approx(score)) for ids, score, length in zip(*(x.tolist() for x in output), strict=True)
    ]


def compute_summed_loss(model, lengths):
    inputs = make_batch(model, lengths)
    labels = inputs["labels"]
    if model.architecture == "ms-pointer":
        source_ids = torch.cat([inputs["input_ids"], inputs["knowledge_ids"]], 1)
        labels = labels.where((labels[..., None] == source_ids[:, None]).any(2) | (labels == 3), -100)
    return model(**inputs).loss * (labels != -100).sum()


@parametrize_models
def test_rows_are_independent(name, device):
    model, lengths = make_model(name, device), (3, 17, 8, 0)
    batched, unbatched = (
        compute_summed_loss(model, lengths),
        sum(compute_summed_loss(model, [length]) for length in lengths),
    )
    assert batched.isfinite()
    assert_close(batched, unbatched)
    assert_close(compute_gradients(model, batched), compute_gradients(model, unbatched))


@pytest.mark.slow
@parametrize_models
@pytest.mark.parametrize("num_beams", [2, 4])
def test_generation_is_invariant_to_batching(name, num_beams, device):
    model, lengths = make_model(name, device), (3, 17, 40, 0)
    unbatched = [generate_results(model, make_batch(model, [n], labels=False), num_beams=num_beams)[0] for n in lengths]
    for order in slice(None), slice(None, None, -1):
        output = generate_results(model, make_batch(model, lengths[order], labels=False), num_beams=num_beams)
        assert [(ids, score.expected) for ids, score in output] == unbatched[order]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *(
            (name, {})
            for name in ("copynet", "ms-pointer", "hull", "tour", "language-model", "two-streams", "translator")
        ),
        *((f"bidirectional-{suffix}", {"streams": "left-to-right"}) for suffix in ("lstm", "transformer")),
    ],
)
def test_beam_scores_match_teacher_forcing(name, fields, device):
    model = make_model(name, device, **fields)
    inputs = make_batch(model, (5, 11, 4), labels=False)
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    sequences, scores, lengths = model.generate(**inputs, return_dict_in_generate=True, **options)
    repeated = {key: tensor.repeat_interleave(3, 0) for key, tensor in inputs.items()}
    token_log_probs = model(**repeated, decoder_input_ids=sequences[:, :-1]).log_probs.gather(
        2, sequences[:, 1:, None]
    )[..., 0]
    assert_close(
        token_log_probs.where(torch.arange(1, sequences.shape[1], device=device) < lengths[:, None], 0).sum(1), scores
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.cuda_kernel) if name in RECURRENT_MODELS else name for name in MODELS]
)
def test_each_backend_matches_float64(name, backend, device):
    with summ_ops.backend("reference"):
        reference = make_model(name, device)
        inputs, sources = make_batch(reference, (3, 6)), make_batch(reference, (3, 6), labels=False)
        loss = reference(**inputs).loss
        expected = (
            loss,
            compute_gradients(reference, loss),
            reference.generate(**sources, num_beams=2, max_new_tokens=3),
        )
    model = copy.deepcopy(reference).float()
    loss = model(**inputs).loss
    actual = loss, compute_gradients(model, loss), model.generate(**sources, num_beams=2, max_new_tokens=3)
    assert_close(actual, expected, check_dtype=False, rtol=1e-3, atol=1e-4)


@parametrize_models
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_bfloat16_loss_is_close_to_float32(name, autocast, device):
    model = make_model(name, device, torch.float32)
    inputs = make_batch(model, (3, 9, 0))
    expected = model(**inputs).loss
    model = model if autocast else model.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        loss = model(**inputs).loss
        assert len(model.generate(**make_batch(model, (3, 9, 0), labels=False))) == 3
    assert_close(loss, expected, rtol=0.03, atol=0)
    assert all(gradient.isfinite().all() for gradient in compute_gradients(model, loss).values())


@parametrize_models
def test_every_weight_gets_a_gradient(name):
    model = make_model(name)
    assert [
        key for key, grad in compute_gradients(model, model(**make_batch(model, (7, 5))).loss).items() if not grad.any()
    ] == []


@parametrize_models
def test_ignored_labels_and_empty_batch_are_supported(name):
    model = make_model(name, dtype=torch.float32)
    inputs = make_batch(model, (3, 5))
    assert model(**inputs | {"labels": torch.full_like(inputs["labels"], -100)}).loss == 0
    assert len(model.generate(**{key: x[:0] for key, x in make_batch(model, (3,), labels=False).items()})) == 0


@parametrize_models
def test_checkpoint_round_trips(name, tmp_path):
    model = make_model(name)
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path)
    assert (type(loaded), loaded.config, loaded.generation_config) == (
        type(model),
        model.config,
        model.generation_config,
    )
    assert torch.equal(loaded(**make_batch(model, (4, 9))).loss, model(**make_batch(model, (4, 9))).loss)


@parametrize_models
def test_invalid_label_error_names_labels(name):
    model = make_model(name)
    inputs = make_batch(model, (4, 9))
    inputs["labels"][1, 1] = -7
    with pytest.raises(RuntimeError, match=r"labels.* has an id outside"):
        model(**inputs)
