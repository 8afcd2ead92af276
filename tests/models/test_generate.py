import pytest
import torch
from torch.testing import assert_close

from tests.support.model_factories import make_early_stopping_model
from tests.support.recurrent_factories import (
    EOS,
    PAD,
    START,
    UNK,
    VOCAB_SIZE,
    collate_examples,
    make_example,
    make_recurrent_model,
    parametrize_modes,
)


def generate_results(model, examples, device, side="right", **options):
    """Returns (tokens, score) for each row of the output."""
    output = model.generate(
        collate_examples(examples, device, side)["input_ids"], return_dict_in_generate=True, **options
    )
    return [(row[:length].tolist(), score.item()) for row, score, length in zip(*output, strict=True)]


@pytest.mark.slow
@parametrize_modes
@pytest.mark.parametrize("num_beams", [1, 3])
def test_generation_is_invariant_to_batching(mode, num_beams, device):
    model = make_early_stopping_model(device, **mode)
    examples = [make_example(model, length, 1) for length in (3, 17, 40, 0, 1, 2)]
    unbatched = [
        generate_results(model, [single_example], device, num_beams=num_beams)[0] for single_example in examples
    ]
    assert num_beams == 1 or len({len(tokens) for tokens, _ in unbatched}) > 1
    expected = [(tokens, pytest.approx(score, abs=1e-10)) for tokens, score in unbatched]
    assert generate_results(model, examples, device, num_beams=num_beams) == expected
    assert generate_results(model, examples[::-1], device, "left", num_beams=num_beams) == expected[::-1]


@parametrize_modes
def test_beam_scores_match_teacher_forcing(mode, device):
    model = make_early_stopping_model(device, **mode)
    examples = [make_example(model, length, 1) for length in (3, 17, 40)]
    for row, (tokens, score) in enumerate(
        generate_results(model, examples, device, num_beams=3, num_return_sequences=3)
    ):
        inputs = collate_examples([(examples[row // 3][0], torch.tensor(tokens[1:]))], device)
        assert tokens[0] == START
        assert -model(**inputs).nll_loss.item() == pytest.approx(score, abs=1e-10)


def test_copy_model_suppresses_unk_by_default(device):
    model = make_recurrent_model(device)
    model.head.vocabulary.bias.detach()[UNK] = 50
    model.head.gate.weight.detach().zero_()
    model.head.gate.bias.detach().fill_(0.7)
    source = torch.tensor([[VOCAB_SIZE]], device=device)
    assert model.generate(source, max_new_tokens=1).tolist() == [[START, VOCAB_SIZE]]
    assert model.generate(source, max_new_tokens=1, suppress_tokens=[]).tolist() == [[START, UNK]]


def test_seq2seq_may_emit_unk_but_not_padding_or_the_start_token(device):
    model = make_recurrent_model(device, architecture="seq2seq")
    model.head.vocabulary.bias.detach()[:EOS] = torch.tensor([50, 60, 60])
    assert model.generate(torch.tensor([[4, PAD]], device=device), max_new_tokens=1).tolist() == [[START, UNK]]


@parametrize_modes
def test_num_beams_changes_the_output(mode, device):
    model = make_early_stopping_model(device, **mode)
    input_ids = collate_examples([make_example(model, length, 1) for length in (3, 17, 40, 0, 1, 2)], device)[
        "input_ids"
    ]
    assert model.generate(input_ids, num_beams=1).tolist() != model.generate(input_ids, num_beams=4).tolist()


def test_generate_uses_no_dropout_even_in_training_mode(device):
    model = make_early_stopping_model(device, dropout=0.5)
    source = make_example(model, 6, 1)[0][None].to(device)
    in_training = model.train().generate(source, return_dict_in_generate=True)
    assert_close(in_training, model.eval().generate(source, return_dict_in_generate=True))


def test_empty_batch_returns_no_sequences(device):
    assert make_recurrent_model(device).generate(torch.zeros(0, 3, dtype=torch.long, device=device)).shape == (0, 1)


def test_unknown_option_is_rejected():
    with pytest.raises(ValueError, match=r"Unknown generation options \['max_time'\]"):
        make_recurrent_model().generate(torch.tensor([[4]]), max_time=5)


@parametrize_modes
def test_coverage_penalty_sums_attention_above_one(mode, device):
    model = make_early_stopping_model(device, **mode)
    examples = [make_example(model, length, 1) for length in (2, 3, 5)]
    results = generate_results(model, examples, device, coverage_penalty=0.5)
    for (source, _), (tokens, score) in zip(examples, results, strict=True):
        inputs = collate_examples([(source, torch.tensor(tokens[1:]))], device)
        memory, state = model.encode_source(inputs["input_ids"], inputs["attention_mask"].bool())
        steps, _ = model.decode_target(
            model.embed_tokens(torch.tensor([tokens[:-1]], device=device), ""), memory, state
        )
        excess = (steps.scores.softmax(2).sum(1) - 1).relu().sum()
        assert score == pytest.approx((-model(**inputs).nll_loss - 0.5 * excess / (len(tokens) - 1)).item())
    assert results != generate_results(model, examples, device)
