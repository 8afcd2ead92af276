import pytest
import torch

from tests.decoding.markov_decoder import END, PAD, START, A, B, MarkovDecoder, make_table, run_search

SAMPLE_COUNT = 4000
PROBABILITIES = {A: 0.5, B: 0.3, END: 0.15, PAD: 0.05}


def sample_first_tokens(device, **options):
    decoder = MarkovDecoder(make_table({START: PROBABILITIES})[None], device)
    options = {"do_sample": True, "num_beams": 1, "num_return_sequences": SAMPLE_COUNT, "max_new_tokens": 1} | options
    return run_search(decoder, **options).sequences[:, 1].cpu()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"top_k": 0, "temperature": 0.5}, {token: p**2 for token, p in PROBABILITIES.items()}),
        ({"top_k": 2}, {A: 0.5, B: 0.3}),
        ({"top_p": 0.85}, {A: 0.5, B: 0.3, END: 0.15}),
        ({"top_p": 0.85, "temperature": 0.5}, {A: 0.25, B: 0.09}),
        ({"top_p": 0.01}, {A: 1}),
        ({"top_k": 2, "suppress_tokens": [A]}, {B: 0.3, END: 0.15}),
        ({"min_new_tokens": 1}, {A: 0.5, B: 0.3, PAD: 0.05}),
    ],
    ids=str,
)
def test_samples_follow_the_distribution(options, weights, device):
    tokens = sample_first_tokens(device, **options)
    assert set(tokens.tolist()) == set(weights)
    for token, weight in weights.items():
        assert (tokens == token).float().mean() == pytest.approx(weight / sum(weights.values()), abs=0.03)


def test_sampling_is_reproducible_with_a_seed(device):
    samples = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        samples.append(sample_first_tokens(device, num_return_sequences=50).tolist())
    assert samples[0] == samples[1] != samples[2]


def test_samples_are_grouped_by_source(device):
    decoder = MarkovDecoder(torch.stack([make_table({START: {A: 1}}), make_table({START: {B: 1}, B: {A: 1}})]), device)
    output = run_search(decoder, do_sample=True, num_beams=1, num_return_sequences=2)
    assert output.sequences.tolist() == [[START, A, END, PAD]] * 2 + [[START, B, A, END]] * 2


def test_beams_are_sampled_without_replacement(device):
    tables = torch.full((200, 5, 5), 0.2, dtype=torch.float64)
    tables[:, :, A] = 0.21
    output = run_search(
        MarkovDecoder(tables, device), do_sample=True, num_beams=2, num_return_sequences=2, max_new_tokens=1
    )
    best, second = output.sequences[:, 1].view(-1, 2).T
    assert (best != second).all()
    assert (
        0.7 < (best == A).float().mean() < 0.9
    )  # A is among the 4 sampled candidates, of 5 tokens, about 80% of the time
