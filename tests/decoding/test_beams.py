"""Compares the `advance_beams` kernels with the torch implementation."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from summ_ops.decoding import GenerationConfig, Prediction, beam_search, beams
from tests.decoding.markov_decoder import MarkovDecoder
from tests.support.accuracy import assert_identical


class HashDecoder:
    """A decoder whose logits depend on the source and on a rolling hash of the beam's tokens."""

    def __init__(self, tables):
        self.tables, self.hashes = tables, torch.zeros(len(tables), dtype=torch.long, device=tables.device)

    def step(self, tokens):
        sources = torch.arange(len(self.tables), device=tokens.device).repeat_interleave(
            len(tokens) // len(self.tables)
        )
        self.hashes = (3 * self.hashes + tokens) % self.tables.shape[1]
        return Prediction(self.tables[sources, self.hashes][:, None])

    def reorder(self, parents):
        self.hashes = self.hashes[parents]

    def keep_sources(self, sources):
        self.tables = self.tables[sources]


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 999),
    source_count=st.integers(1, 4),
    group_count=st.integers(1, 2),
    group_size=st.integers(1, 4),
    vocab_size=st.integers(3, 9),
    options=st.fixed_dictionaries(
        {
            "max_new_tokens": st.integers(2, 9),
            "min_new_tokens": st.integers(0, 2),
            "length_penalty": st.sampled_from([-1.0, 0.0, 1.0, 2.0]),
            "early_stopping": st.sampled_from([False, True, "never"]),
            "forced_eos_token_id": st.sampled_from([None, 2]),
            "no_repeat_ngram_size": st.sampled_from([0, 2]),
        }
    ),
)
def test_cpp_and_torch_beam_updates_are_identical(seed, source_count, group_count, group_size, vocab_size, options):
    tables = 2 * torch.randn(source_count, 10_007, vocab_size, generator=torch.Generator().manual_seed(seed))
    config = GenerationConfig(
        num_beams=group_count * group_size, num_return_sequences=group_count * group_size, **options
    )
    starts = torch.arange(group_count).expand(source_count, -1)[..., None]

    def run_search():
        return beam_search(HashDecoder(tables), starts + 5, config, eos_token_id=2, pad_token_id=1)

    actual = run_search()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(beams, "find_backend_for_kernel", lambda *_: None)
        assert_identical(actual, run_search())


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize(
    ("group_count", "options"),
    [
        (1, {"num_beams": 3, "eos_token_ids": [2, 3], "forced_eos_token_id": 2}),
        (2, {"num_beams": 4, "early_stopping": "never", "length_penalty": 2.0}),
        (1, {"num_beams": 1}),
    ],
)
def test_triton_and_torch_beam_updates_agree(backend, device, group_count, options, monkeypatch):
    monkeypatch.setattr("summ_ops.kernels.triton.decoding.advance_beams._TILE_SIZE", 16)
    tables = 2 * torch.randn(2, 10_007, 6, device=device)
    config = GenerationConfig(num_return_sequences=options["num_beams"], max_new_tokens=6, **options)
    starts = torch.arange(group_count, device=device).expand(2, -1)[..., None] + 4

    def run_search():
        return beam_search(HashDecoder(tables), starts, config, eos_token_id=2, pad_token_id=1)

    monkeypatch.setattr("summ_ops.decoding.step.get_requested_backend", lambda: "reference")
    actual = run_search()
    monkeypatch.setattr(beams, "find_backend_for_kernel", lambda *_: None)
    torch.testing.assert_close(actual, run_search())


def test_the_torch_beam_update_accepts_an_empty_batch_with_groups(monkeypatch):
    monkeypatch.setattr(beams, "find_backend_for_kernel", lambda *_: None)
    decoder, starts = MarkovDecoder(torch.ones(0, 5, 5), "cpu"), torch.zeros(0, 2, 1)
    assert beam_search(decoder, starts, GenerationConfig(), eos_token_id=2, pad_token_id=1).sequences.shape == (0, 1)
