import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from tests.decoding.markov_decoder import END, PAD, START, A, B, MarkovDecoder, make_table, run_search


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
def test_results_beyond_the_legal_sequences_are_empty(early_stopping, device):
    decoder = MarkovDecoder(make_table({START: {A: 0.75, B: 0.25}, B: {A: 1}})[None], device)
    output = run_search(decoder, num_beams=5, num_return_sequences=5, early_stopping=early_stopping)
    assert output.sequences.tolist() == [[START, A, END, PAD], [START, B, A, END], *[[PAD] * 4] * 3]
    assert output.lengths.tolist() == [3, 4, 0, 0, 0]
    assert output.sequences_scores.tolist() == pytest.approx([math.log(0.75) / 2, math.log(0.25) / 3, *[-math.inf] * 3])
    assert len(decoder.row_counts) == 3


@pytest.mark.parametrize("num_beams", [1, 3])
def test_a_source_with_no_legal_sequence_gets_an_empty_row(num_beams, device):
    decoder = MarkovDecoder(torch.stack([make_table({}), make_table({START: {A: 1}})]), device)
    output = run_search(decoder, num_beams=num_beams, min_new_tokens=1)
    assert output.sequences.tolist() == [[PAD] * 3, [START, A, END]]
    assert output.lengths.tolist() == [0, 3]


@pytest.mark.parametrize("num_beams", [1, 5])
def test_eos_can_be_the_first_token(num_beams, device):
    decoder = MarkovDecoder(make_table({START: {END: 0.9, A: 0.1}})[None], device)
    assert run_search(decoder, num_beams=num_beams).sequences.tolist() == [[START, END]]


def test_a_sequence_truncated_at_max_new_tokens_has_no_eos(device):
    decoder = MarkovDecoder(make_table({START: {A: 1}, A: {A: 1}})[None], device)
    assert run_search(decoder, max_new_tokens=3).sequences.tolist() == [[START, A, A, A]]


def test_a_finished_source_is_removed_from_the_batch(device):
    tables = [make_table({START: {A: 1}}), make_table({START: {B: 1}, B: {A: 1}}), make_table({})]
    decoder = MarkovDecoder(torch.stack(tables), device)
    output = run_search(decoder, num_beams=2)
    assert output.sequences.tolist() == [[START, A, END, PAD], [START, B, A, END], [START, END, PAD, PAD]]
    assert decoder.row_counts == [6, 4, 2]


@pytest.mark.parametrize("length_penalty", [0.0, 1.5])
def test_exhaustive_search_matches_brute_force(length_penalty, device):
    probabilities = torch.rand(5, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).softmax(1)
    sequences = [[START, *tokens, END] for n in range(3) for tokens in itertools.product([A, B], repeat=n)]
    sequences += [[START, *tokens] for tokens in itertools.product([A, B], repeat=3)]

    def compute_score(sequence):
        return probabilities[sequence[:-1], sequence[1:]].log().sum() / (len(sequence) - 1) ** length_penalty

    sequences.sort(key=compute_score, reverse=True)
    output = run_search(
        MarkovDecoder(probabilities[None], device),
        num_beams=15,
        num_return_sequences=15,
        max_new_tokens=3,
        length_penalty=length_penalty,
        suppress_tokens=[PAD, START],
    )
    assert [row[:length].tolist() for row, length in zip(output.sequences, output.lengths, strict=True)] == sequences
    assert_close(output.sequences_scores.cpu(), torch.stack([compute_score(sequence) for sequence in sequences]))


def test_an_empty_batch_has_no_results(device):
    assert run_search(MarkovDecoder(torch.ones(0, 5, 5), device)).sequences.shape == (0, 1)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_a_nan_prediction_raises(num_beams, device):
    with pytest.raises(FloatingPointError, match="NaN"):
        run_search(MarkovDecoder(make_table({START: {A: 1}, A: {B: math.nan}})[None], device), num_beams=num_beams)


def test_suppress_tokens_outside_the_vocabulary_raises(device):
    with pytest.raises(ValueError, match="suppress_tokens must be ids below 5"):
        run_search(MarkovDecoder(make_table({})[None], device), suppress_tokens=[5])


def test_token_buffers_grow_on_demand(device):
    decoder = MarkovDecoder(make_table({START: {A: 1}, A: {B: 1}, B: {A: 1}})[None], device)
    assert run_search(decoder, max_new_tokens=300).sequences.tolist() == [[START] + [A, B] * 150]
    assert run_search(MarkovDecoder(make_table({})[None], device), max_new_tokens=10**12).sequences.tolist() == [
        [START, END]
    ]
