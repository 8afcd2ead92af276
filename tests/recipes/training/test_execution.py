"""Defaults that depend on the GPU, whose properties are mocked."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from summ_ops.models import TopDownConfig
from summ_ops.recipes import Summarizer
from summ_ops.recipes.inference import predictor
from summ_ops.recipes.tasks import word_generation
from summ_ops.recipes.training import execution
from tests.support.training_runs import (
    train_tiny_model,
)

CUDA = torch.device("cuda")


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "no"), ((8, 0), "bf16"), ((9, 0), "bf16")])
def test_bfloat16_is_the_default_where_the_gpu_has_it(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert execution.choose_precision(CUDA) == expected
    assert execution.choose_precision(torch.device("cpu")) == "no"


@pytest.mark.parametrize("stages", [{}, {"coverage_steps": 1}], ids=["one-stage", "two-stages"])
def test_a_resumed_run_keeps_its_precision(tmp_path, monkeypatch, stages):
    train_tiny_model(tmp_path / "resumed", **stages)
    monkeypatch.setattr(execution, "choose_precision", lambda _: "bf16")
    assert train_tiny_model(tmp_path / "resumed", 4, resume=True).execution["mixed_precision"] == "no"
    assert train_tiny_model(tmp_path / "default", **stages).execution["mixed_precision"] == "bf16"
    assert train_tiny_model(tmp_path / "explicit", mixed_precision="no", **stages).execution["mixed_precision"] == "no"


@pytest.mark.parametrize(
    ("gibibytes", "tokens", "expected"), [(80, 16_384, False), (24, 16_384, True), (12, 4_096, True)]
)
def test_checkpointing_depends_on_the_gpus_memory(monkeypatch, gibibytes, tokens, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gibibytes << 30))
    budget_bytes = execution.compute_activation_budget(CUDA, 460_000_000)
    assert execution.needs_gradient_checkpointing(TopDownConfig(), tokens, budget_bytes) == expected


@pytest.mark.parametrize(("gibibytes", "row_counts"), [(None, [64, 16]), (3, [16, 4]), (80, [256, 64])])
def test_inference_batches_depend_on_the_gpus_memory(monkeypatch, gibibytes, row_counts):
    monkeypatch.setattr(predictor, "get_gpu_memory", lambda _: gibibytes and gibibytes << 30)
    summarizer = Summarizer.from_pretrained(Path(__file__).parents[2] / "checkpoints/format-1/seq2seq", device="cpu")
    assert [
        len(next(summarizer._split_batches([length] * 1_000, beam_count=4))) for length in (10, 1_024)
    ] == row_counts


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 0.1), ({"optimizer": "adagrad"}, 0.0), ({"optimizer": "sgd", "weight_decay": 0.01}, 0.01)],
)
def test_the_default_weight_decay_is_for_adam_alone(tmp_path, monkeypatch, options, expected):
    gpu_settings = word_generation.get_recurrent_settings(CUDA, 50_000)
    monkeypatch.setattr(word_generation, "get_recurrent_settings", lambda *_: gpu_settings)
    assert train_tiny_model(tmp_path, 1, learning_rate=0.1, **options).settings["weight_decay"] == expected


def test_on_a_cpu_only_a_large_model_on_long_sources_uses_checkpointing():
    budget_bytes = execution.compute_activation_budget(torch.device("cpu"), 460_000_000)
    assert execution.needs_gradient_checkpointing(TopDownConfig(), 16_384, budget_bytes)
    assert not execution.needs_gradient_checkpointing(TopDownConfig(), 4_096, budget_bytes)
