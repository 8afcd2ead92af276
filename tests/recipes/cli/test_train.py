"""Every flag of the training commands reaches `TrainingConfig`."""

from dataclasses import asdict
from typing import get_args, get_type_hints

import pytest
import typer

from summ_ops.recipes.cli import app
from summ_ops.recipes.settings import Strategy, TrainOptions
from summ_ops.recipes.training import api

OPTION_TYPES = get_type_hints(TrainOptions) | {
    **dict.fromkeys(("max_steps", "epochs", "coverage_steps"), int),
    **{"max_minutes": float, "strategy": Strategy, "resume": bool},
}
SAMPLE_VALUES = {int: 7, float: 0.5, bool: True, str: "masking"}
INPUT_FLAGS = {
    *("--out", "--valid", "--config", "--source", "--target", "--target-file", "--valid-target-file"),
    *("--format", "--encoding", "--no-header", "--knowledge", "--level", "--device"),
}


class ConfigCaptured(Exception):
    pass


def list_option_names(command):
    flags = {parameter.opts[0] for parameter in typer.main.get_command(app).commands[command].params}
    return {flag[2:].replace("-", "_") for flag in flags - INPUT_FLAGS if flag.startswith("--")}


def test_every_option_has_a_flag():
    assert list_option_names("train") | list_option_names("pretrain") == OPTION_TYPES.keys()


@pytest.mark.parametrize("command", ["train", "pretrain"])
def test_every_flag_reaches_the_config(run_cli, monkeypatch, tmp_path, command):
    def capture_config(config, _):
        raise ConfigCaptured(config)

    monkeypatch.setattr(api, "apply_execution_defaults", capture_config)
    expected, arguments = {}, []
    for name in list_option_names(command):
        expected[name] = value = SAMPLE_VALUES.get(OPTION_TYPES[name]) or get_args(OPTION_TYPES[name])[-1]
        arguments += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    with pytest.raises(ConfigCaptured) as raised:
        run_cli(command, "bart", "rows.jsonl", "--out", tmp_path, "--device", "cpu", *arguments)
    (config,) = raised.value.args
    actual = vars(config) | asdict(config.limits) | config.overrides | config.execution
    assert {name: actual[name] for name in expected} == expected
    assert (config.model_source, config.output_directory) == ("bart", tmp_path)


def test_an_error_names_flags(run_cli_checked, run_cli, write_jsonl, tmp_path):
    arguments = "train", "seq2seq", write_jsonl([("a", "b")]), "--out", tmp_path / "model", "--max-steps", 1
    run_cli_checked(*arguments, "--hidden-size", 4)
    assert "add --resume to continue it, or choose another --out" in run_cli(*arguments).stderr
