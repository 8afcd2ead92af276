"""Options are validated before any pair is read or any file is written."""

import re
from dataclasses import fields

import numpy as np
import pytest

from summ_ops.recipes.settings import ConfigError, Execution, ExecutionOverrides, Limits, Settings, SettingsOverrides
from summ_ops.recipes.training import train


class UnreadablePairs:
    def __iter__(self):
        pytest.fail("the pairs were read")


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("seq2seq", {"hiden_size": 8}, "hiden_size is not a training option; did you mean hidden_size?"),
        ("seq2seq", {"learning_rate_scale": 0.5}, "learning_rate_scale is not a training option"),
        ("seq2seq", {"rate_share": 0.5}, "rate_share is not a training option"),
        ("seq2seq", {"hidden_size": "8"}, "hidden_size must be of type int, not '8'"),
        ("seq2seq", {"learning_rate": np.float64(0.1)}, "learning_rate must be of type float"),
        ("seq2seq", {"dropout": 1}, "dropout must be at least 0 and below 1, not 1"),
        ("seq2seq", {"save_every": 0}, "save_every must be at least 1, not 0"),
        ("seq2seq", {"hidden_size": 10**6}, "hidden_size can be at most 16,384"),
        ("seq2seq", {"schedule": "cosine"}, "schedule must be one of plateau"),
        ("seq2seq", {"layers": 2}, "layers does not apply to seq2seq"),
        ("seq2seq", {"strategy": "two-pass"}, "strategy does not apply to seq2seq"),
        ("seq2seq", {"gradient_checkpointing": True}, "gradient_checkpointing does not apply to seq2seq"),
        ("seq2seq", {"optimizer": "sgd"}, "optimizer sgd needs a learning_rate"),
        ("seq2seq", {"shard": True}, "shard needs several processes"),
        ("seq2seq", {"valid_every": 5}, "valid_every needs valid"),
        ("ms-pointer", {"label_smoothing": 0.1}, "label_smoothing does not apply to ms-pointer"),
        ("pointer-generator", {"coverage_steps": 1, "coverage": False}, "coverage_steps must be 0 when coverage"),
        ("pointer-generator", {"coverage_steps": 5, "limits": Limits(max_steps=5)}, "coverage_steps (5) must be fewer"),
        ("bart", {"noise_ratio": 0.1, "objective": "masked-lm"}, "noise_ratio does not apply to the masked-lm"),
    ],
)
def test_an_invalid_option_is_rejected_before_any_io(tmp_path, architecture, options, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as raised:
        train(architecture, UnreadablePairs(), tmp_path / "model", device="cpu", **options)
    assert raised.value.field == message.split()[0]
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("max_minutes", [0, float("nan"), np.float64(1)])
def test_an_invalid_limit_is_named_as_a_field(max_minutes):
    with pytest.raises(ConfigError, match=r"^max_minutes must be"):
        Limits(max_minutes=max_minutes)


def test_the_options_match_the_fields():
    stage_fields = {"streams", "learning_rate_scale", "frozen"}
    assert SettingsOverrides.__annotations__.keys() == {field.name for field in fields(Settings)} - stage_fields
    assert ExecutionOverrides.__annotations__.keys() == {field.name for field in fields(Execution)}
