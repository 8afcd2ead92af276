"""The training strategies of the bidirectional models."""

import json
import signal

import pytest
from torch.testing import assert_close

from summ_ops.models import load_model
from summ_ops.recipes.checkpoint import load_training_state
from summ_ops.recipes.demo.copying import generate_pairs
from summ_ops.recipes.training import stages
from summ_ops.recipes.training.trainer import Trainer
from tests.support.training_runs import TINY_SUBWORD_FLAGS, parse_output_rows

PAIRS = generate_pairs(30)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["lstm", "transformer"])
@pytest.mark.parametrize(
    ("strategy", "stage_names", "decoded_count"),
    [("two-pass", ["left-to-right", "right-to-left"], 30), ("fine-tuning", ["independent"], 3)],
)
def test_a_strategy_is_one_command_that_resumes_in_any_stage(
    model_type, strategy, stage_names, decoded_count, run_cli_checked, run_cli, write_jsonl, tmp_path, monkeypatch
):
    data, uninterrupted, interrupted = write_jsonl(PAIRS), tmp_path / "uninterrupted", tmp_path / "interrupted"
    arguments = "train", f"bidirectional-{model_type}", data
    flags = "--strategy", strategy, "--max-steps", 14, *TINY_SUBWORD_FLAGS
    run_cli_checked(*arguments, "--out", uninterrupted, *flags)
    directories = [*(uninterrupted / "stages" / name for name in stage_names), uninterrupted]
    assert [load_model(directory).config.streams for directory in directories] == [*stage_names, "synchronous"]
    (record_path,) = (uninterrupted / "stages").glob("decoded-rows-*.json")
    assert json.loads(record_path.read_bytes())["row_count"] == decoded_count
    result = run_cli_checked("evaluate", data, "--model", uninterrupted, "--metric", "bleu", "--json")
    assert json.loads(result.stdout).keys() == {"bleu", "first4", "last4", "rows"}
    has_pseudo_references = []

    def interrupt_step(trainer, batch, run_step=Trainer._run_step):
        has_pseudo_references.append("pseudo_references" in trainer.stage.examples[0].extras)
        if len(has_pseudo_references) in (2, 13):
            signal.raise_signal(signal.SIGINT)
        return run_step(trainer, batch)

    monkeypatch.setattr(Trainer, "_run_step", interrupt_step)
    assert run_cli(*arguments, "--out", interrupted, *flags).exit_code != 0
    assert "add --resume" in run_cli(*arguments, "--out", interrupted).stderr
    assert "cannot change" in run_cli(*arguments, "--out", interrupted, "--resume", "--seed", 5).stderr
    assert run_cli(*arguments, "--out", interrupted, "--resume").exit_code != 0
    run_cli_checked(*arguments, "--out", interrupted, "--resume")
    assert has_pseudo_references == sorted(has_pseudo_references) != [False] * 14
    assert_close(load_model(interrupted).state_dict(), load_model(uninterrupted).state_dict(), rtol=0, atol=0)


def test_a_left_to_right_model_keeps_its_direction(run_cli_checked, run_cli, write_jsonl, tmp_path):
    data, model = write_jsonl(PAIRS), tmp_path / "model"
    arguments = "train", "bidirectional-lstm", data, "--out", model
    run_cli_checked(*arguments, "--strategy", "left-to-right", "--max-steps", 2, *TINY_SUBWORD_FLAGS)
    assert load_model(model).config.streams == "left-to-right"
    assert len(parse_output_rows(run_cli("summarize", model, "--text", "Hello", "--num-beams", 1))) == 1
    run_cli_checked("train", model, data, "--out", tmp_path / "continued", "--max-steps", 1)
    assert load_model(tmp_path / "continued").config.streams == "left-to-right"
    assert "cannot change" in run_cli(*arguments, "--resume", "--strategy", "two-pass").stderr
    assert "does not apply" in run_cli("train", "bart", data, "--out", tmp_path / "n", "--strategy", "two-pass").stderr


@pytest.mark.slow
def test_a_staged_run_can_be_corrected_lengthened_and_continued(run_cli_checked, run_cli, write_jsonl, tmp_path):
    arguments, model = ("train", "bidirectional-lstm", write_jsonl(PAIRS), "--out", tmp_path / "m"), tmp_path / "m"
    assert "at least 261" in run_cli(*arguments, "--vocab-size", 100).stderr
    run_cli_checked(*arguments, "--max-steps", 4, *TINY_SUBWORD_FLAGS)
    result = run_cli_checked(*arguments, "--resume", "--max-steps", 8)
    assert "Trained for 5 steps" in result.stderr  # after the first stage's 3
    run_cli_checked("train", model, write_jsonl(PAIRS), "--out", tmp_path / "n", "--max-steps", 2)
    first, second = (
        load_training_state(directory / "stages" / "independent").settings for directory in (model, tmp_path / "n")
    )
    assert first == second


@pytest.mark.slow
def test_decoding_stops_at_its_fraction_of_the_time(run_cli_checked, write_jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "DECODING_TIME_FRACTIONS", (0, 0))
    options = "--strategy", "two-pass", "--max-steps", 3, "--max-minutes", 5, *TINY_SUBWORD_FLAGS
    result = run_cli_checked(
        "train", "bidirectional-lstm", write_jsonl(generate_pairs(70)), "--out", tmp_path / "m", *options
    )
    assert "for 64 rows of 70, as time allowed" in result.stderr
