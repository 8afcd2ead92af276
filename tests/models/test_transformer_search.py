"""Tests shared by `Bart` and `TopDown`: independence of batch rows, and generation with a KV cache."""

import pytest
import torch
from torch.testing import assert_close

from summ_ops.decoding import beam_search
from tests.support.recurrent_factories import compute_gradients
from tests.support.transformer_factories import (
    BOS,
    EOS,
    PAD,
    UNK,
    make_seq2seq_batch,
    make_sources,
    make_tiny_bart,
    make_tiny_top_down,
)


@pytest.fixture(params=["bart", "top-down"])
def model(request, device):
    model = make_tiny_bart(device) if request.param == "bart" else make_tiny_top_down(device)
    model.logits_bias[EOS] = 1.5
    model.generation_config = model.generation_config.replace(max_new_tokens=12, no_repeat_ngram_size=2)
    return model


def generate_results(model, input_ids, **options):
    output = model.generate(input_ids, return_dict_in_generate=True, **options)
    return [
        (row[:length].tolist(), pytest.approx(score.item(), abs=1e-10))
        for row, score, length in zip(*output, strict=True)
    ]


def test_rows_are_independent(model, device):
    def compute_first_logits(lengths):
        decoder_input_ids = make_sources([4] * len(lengths), device)
        return model(make_sources(lengths, device), decoder_input_ids=decoder_input_ids).logits[0]

    assert_close(compute_first_logits([9, 40]), compute_first_logits([9]))
    assert_close(compute_first_logits([9, 0, 2]), compute_first_logits([9]))


def test_empty_source_gives_finite_gradients(model, device):
    for lengths in ([0, 5], [0]):
        loss = model(**make_seq2seq_batch(lengths, device)).loss
        assert all(grad.isfinite().all() for grad in compute_gradients(model, loss).values())


@pytest.mark.slow
@pytest.mark.parametrize("num_beams", [1, 3])
def test_generation_is_invariant_to_batching(model, device, num_beams):
    lengths = [3, 17, 40, 0, 1]
    unbatched = [generate_results(model, make_sources([length], device), num_beams=num_beams)[0] for length in lengths]
    unbatched = [(tokens, score.expected) for tokens, score in unbatched]
    assert generate_results(model, make_sources(lengths, device), num_beams=num_beams) == unbatched
    assert generate_results(model, make_sources(lengths[::-1], device), num_beams=num_beams) == unbatched[::-1]


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"do_sample": True, "num_beams": 1, "temperature": 2.0}], ids=str
)
def test_sequence_scores_match_teacher_forcing(model, device, options):
    input_ids = make_sources([3, 17, 40], device)
    for row, (tokens, score) in enumerate(generate_results(model, input_ids, num_return_sequences=3, **options)):
        assert -model(input_ids[row // 3, None], labels=torch.tensor([tokens[1:]], device=device)).loss.item() == score


@pytest.mark.slow
@pytest.mark.cuda_kernel
def test_decode_steps_match_forward_on_every_backend_and_dtype(model, backend, device, dtype):
    model, input_ids = model.to(device, dtype), make_sources([5, 11], device)
    output = model.generate(input_ids, num_beams=2, min_new_tokens=3, max_new_tokens=3, return_dict_in_generate=True)
    log_probs = model(input_ids, decoder_input_ids=output.sequences[:, :-1]).log_probs
    expected = log_probs.gather(2, output.sequences[:, 1:, None]).mean((1, 2))
    assert_close(output.sequences_scores, expected, rtol=0, atol=1e-4 if dtype == torch.float32 else 0.1)


@pytest.mark.slow
def test_compiled_model_matches_eager_gradients(model, device):
    torch.compiler.reset()
    model, inputs = model.float(), make_seq2seq_batch(device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(
        compute_gradients(model, compiled(**inputs).loss),
        compute_gradients(model, model(**inputs).loss),
        rtol=1e-4,
        atol=1e-5,
    )


def test_autocast_loss_is_close_to_float32(model, device):
    model, inputs = model.float(), make_seq2seq_batch(device=device)
    with torch.autocast(device, torch.bfloat16):
        loss, sequences = model(**inputs).loss, model.generate(inputs["input_ids"], max_new_tokens=1)
    assert_close(loss, model(**inputs).loss, rtol=0.03, atol=0)
    assert sequences.shape == (3, 2)


def test_generate_uses_no_dropout_and_keeps_the_mode(device):
    model, input_ids = make_tiny_bart(device, dropout=0.5, activation_dropout=0.5), make_sources([7, 9], device)
    expected = model.generate(input_ids, return_dict_in_generate=True)
    model.train().encoder.eval()
    assert_close(model.generate(input_ids, return_dict_in_generate=True), expected)
    assert (model.training, model.decoder.layers[0].training, model.encoder.training) == (True, True, False)


def test_source_cache_size_is_independent_of_num_beams(device):
    model, input_ids = make_tiny_bart(device), make_sources([3, 17, 40], device)
    for num_beams in (1, 4):
        with torch.no_grad():
            decoder = model.start_decoding(input_ids, input_ids != PAD, 12)
        config = model.resolve_generation_config(num_beams=num_beams)
        beam_search(decoder, torch.full((3,), EOS, device=device), config, eos_token_id=EOS, pad_token_id=PAD)
        assert [tensor.numel() for tensor in decoder.source.keys_values.values()] == [60 * 2 * 16] * 2


def test_ban_unk_suppresses_unk(device):
    model, input_ids = make_tiny_bart(device), make_sources([5], device)
    model.logits_bias[UNK] = 50
    assert UNK in model.generate(input_ids)
    assert UNK not in model.generate(input_ids, ban_unk=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coverage_penalty": 1.0}, "coverage_penalty needs a model"),
        ({"forced_bos_token_id": 24}, "forced_bos_token_id must be an id below 24"),
        ({"encoder_repetition_penalty": 1.2}, "Unknown generation options"),
        ({"top_p": 0.5}, "no effect without do_sample"),
        ({"max_length": 1}, "max_length must be"),
    ],
)
def test_inapplicable_option_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        make_tiny_bart().generate(make_sources([5]), **options)


@pytest.mark.slow
@pytest.mark.parametrize("num_beams", [1, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"forced_bos_token_id": BOS, "forced_eos_token_id": EOS, "length_penalty": 2.0, "early_stopping": True},
        {"min_new_tokens": 12, "forced_eos_token_id": EOS, "no_repeat_ngram_size": 3},
        {"max_new_tokens": 1, "forced_bos_token_id": BOS, "forced_eos_token_id": EOS},
        {
            "decoder_input_ids": [[EOS, 7, 8]],
            "forced_bos_token_id": BOS,
            "no_repeat_ngram_size": 2,
            "min_new_tokens": 3,
        },
        {"decoder_input_ids": [[7]]},
        {"do_sample": True, "top_k": 1, "temperature": 0.7},
    ],
    ids=str,
)
def test_generated_tokens_match_transformers(tmp_path, device, options, num_beams):
    transformers = pytest.importorskip("transformers")
    model, input_ids = make_tiny_bart(device), make_sources(range(1, 48, 5), device)
    model.save_pretrained(tmp_path)
    hf_model = transformers.BartForConditionalGeneration.from_pretrained(tmp_path).to(device, torch.float64)
    options = options | {"attention_mask": input_ids != PAD, "num_beams": 1 if "do_sample" in options else num_beams}
    if "decoder_input_ids" in options:
        options["max_new_tokens"] = 12
        options["decoder_input_ids"] = torch.tensor(options["decoder_input_ids"] * len(input_ids), device=device)
    assert model.generate(input_ids, **options).tolist() == hf_model.generate(input_ids, **options).tolist()
