"""CUDA graph replay of the decode step. Without a GPU, a recording of its operators simulates the graph."""

import pytest
import torch
from torch.testing import assert_close

from summ_ops.decoding import search
from summ_ops.models.common import selective_read
from tests.support import model_factories
from tests.support.graph_replay import GraphReplay
from tests.support.model_factories import make_early_stopping_model
from tests.support.transformer_factories import EOS, make_sources, make_tiny_bart, make_tiny_top_down


def make_model_and_inputs(name, device):
    if name in ("bart", "top-down"):
        model = make_tiny_bart(device) if name == "bart" else make_tiny_top_down(device)
        model.logits_bias[EOS] = 2
        return model.float(), make_sources(range(1, 48, 4), device)
    model = make_early_stopping_model(device, coverage=True, input_feeding=name == "feeding")
    return model.float(), make_sources(range(1, 48, 4), device).clamp(max=12)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 1}, {"num_return_sequences": 2, "length_penalty": 0.5}],
    ids=["greedy", "beams"],
)
@pytest.mark.parametrize("name", ["bart", "top-down", "feeding", "scan"])
def test_replay_matches_eager(name, options, device, monkeypatch):
    model, input_ids = make_model_and_inputs(name, device)
    options = options | {"min_new_tokens": 5, "max_new_tokens": 30, "no_repeat_ngram_size": 3}
    if name in ("bart", "feeding"):
        options |= {"repetition_penalty": 1.01, "encoder_no_repeat_ngram_size": 5, "bad_words_ids": [[5, 6]]}
    options["forced_eos_token_id"] = model.config.eos_token_id
    options |= {"coverage_penalty": 0.2} if model.copies else {}
    expected = assert_replay_matches_eager(
        lambda: model.generate(input_ids, return_dict_in_generate=True, **options), monkeypatch
    )
    assert len(expected.lengths.unique()) > 1


@pytest.mark.parametrize(
    "name", [name for name in model_factories.MODELS if name != "bidirectional-lstm"] + ["t5", "led"]
)
def test_replay_matches_eager_for_every_fixed_size_state(name, device, monkeypatch):
    model = model_factories.make_model(name, device, torch.float32)
    inputs = model_factories.make_batch(model, (9, 20, 12), labels=False)
    # Selects CopyNet's GPU code path, which makes no host sync.
    monkeypatch.setattr(selective_read, "_can_gather_matches", lambda _: False)
    assert_replay_matches_eager(
        lambda: model.generate(**inputs, return_dict_in_generate=True, min_new_tokens=8), monkeypatch
    )


def assert_replay_matches_eager(generate, monkeypatch):
    """Also asserts that a second search captures nothing."""
    monkeypatch.setattr(search, "_BUFFER_INCREMENT", 16)
    monkeypatch.setattr(search, "_MIN_GRAPH_ROWS", 0)
    graphs = GraphReplay(monkeypatch)
    expected = graphs.run_eagerly(generate)
    assert_close(generate(), expected)
    assert graphs.counts["replays"] >= 3
    assert_close(graphs.count_captures(generate), (expected, 0))
    return expected


@pytest.mark.needs_gpu(dry_run=False)
def test_repeated_captures_do_not_leak_memory():
    model, input_ids = make_model_and_inputs("bart", "cuda")
    reserved = []
    for _ in range(12):
        model.generate(input_ids, min_new_tokens=5)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[3]
