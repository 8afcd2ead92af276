"""A run's directory reveals neither its data nor a path, and a run destroys nothing that a user put there."""

import itertools
import json
import math
import shutil
import signal

import pytest
import torch

from summ_ops.models import PointerGenerator, load_model
from summ_ops.recipes import checkpoint
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.training import model_source, train
from summ_ops.recipes.training.trainer import Trainer
from tests.support.files import assert_no_leak, read_tree
from tests.support.process import ROOT
from tests.support.training_runs import (
    PAIRS,
    TINY_SUBWORD_FLAGS,
    are_tensors_equal,
    call_after_step,
    train_tiny_model,
)

CHECKPOINTS = ROOT / "tests" / "checkpoints" / "format-1"


def resume_run(source, directory, steps=3):
    train(source, PAIRS, directory, limits=Limits(max_steps=steps), resume=True, device="cpu")
    return checkpoint.load_training_state(directory)


def edit_weights(directory):
    model = load_model(directory)
    with torch.no_grad():
        next(model.parameters()).add_(1)
    model.save_pretrained(directory)


@pytest.mark.parametrize("name", ["stages", "stages/notes.txt", "stages/plan.json", "stages/a/b.txt", ".saving/a"])
@pytest.mark.parametrize("options", [{}, {"coverage_steps": 1}], ids=["one-stage", "two-stages"])
def test_a_directory_with_a_users_files_is_refused(tmp_path, name, options):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match="not an empty directory"):
        train_tiny_model(tmp_path, **options)
    assert read_tree(tmp_path) == {name: b"{}"}


def test_a_staged_run_killed_before_its_first_save_starts_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        call_after_step(patch, 2, lambda _: shutil.copytree(tmp_path / "a", tmp_path / "killed"))
        expected = train_tiny_model(tmp_path / "a", 3, coverage_steps=1)
    assert are_tensors_equal(train_tiny_model(tmp_path / "killed", 3, coverage_steps=1).weights, expected.weights)


@pytest.mark.slow
def test_a_run_killed_in_any_stage_leaks_nothing_and_resumes(run_cli_checked, write_jsonl, tmp_path, monkeypatch):
    data, source, run, step_numbers = write_jsonl(PAIRS), tmp_path / "source", tmp_path / "run", itertools.count()
    run_cli_checked("train", "bidirectional-lstm", data, "--out", source, "--max-steps", 2, *TINY_SUBWORD_FLAGS)

    def copy_run_and_step(trainer, batch, run_step=Trainer._run_step):
        shutil.copytree(run, tmp_path / f"killed-{next(step_numbers)}")  # what kill -9 would leave
        run_step(trainer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_run_step", copy_run_and_step)
        flags = "--strategy", "two-pass", "--max-steps", 5, "--save-every", 1, "--valid", write_jsonl(PAIRS[:2], "v")
        run_cli_checked("train", source, data, "--out", run, *flags)
    for directory in run, *tmp_path.glob("killed-*"):
        assert_no_leak(directory, tmp_path, PAIRS)
    moved_source = source.rename(tmp_path / "moved")
    for directory in tmp_path / "killed-1", tmp_path / "killed-4":  # in the first stage and in the last
        run_cli_checked("train", moved_source, data, "--out", directory, "--resume", *flags)
        assert are_tensors_equal(load_model(directory).state_dict(), load_model(run).state_dict())


def test_a_run_stopped_by_ctrl_c_leaks_nothing(run_cli, write_jsonl, tmp_path, monkeypatch):
    call_after_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGINT))
    result = run_cli("train", "pointer-generator", write_jsonl(PAIRS), "--out", tmp_path / "run", "--hidden-size", 8)
    assert "Add --resume" in result.stderr
    assert_no_leak(tmp_path / "run", tmp_path, PAIRS)


def test_a_diverged_run_records_no_path(run_cli, write_jsonl, tmp_path, monkeypatch):
    def forward_with_nan(*arguments, forward=PointerGenerator.forward, **batch):
        output = forward(*arguments, **batch)
        return output._replace(loss=output.loss * math.nan)

    monkeypatch.setattr(PointerGenerator, "forward", forward_with_nan)
    run_cli("train", "pointer-generator", write_jsonl(PAIRS[:1]), "--out", tmp_path / "run", "--hidden-size", 8)
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_bytes())["non_finite"] == ["rows.jsonl, line 1"]


def test_resuming_a_run_of_format_1_deletes_its_texts(tmp_path):
    directory = shutil.copytree(CHECKPOINTS / "two-pass-run", tmp_path / "run")
    names = "Zork", "Quux", "Blip", "Frob", "Wex", "Yarl"
    pairs = [(f"{name} wins the race on day {day}.", f"{name} wins") for day, name in enumerate(names)]
    for steps in 8, 9:  # the second call decodes the pseudo-references again
        train("bidirectional-lstm", pairs, directory, limits=Limits(max_steps=steps), resume=True, device="cpu")
        assert_no_leak(directory, tmp_path, pairs)
    assert checkpoint.load_training_state(directory).step == 4


def test_the_source_is_recognized_by_its_weights(tmp_path):
    source, run = shutil.copytree(CHECKPOINTS / "run", tmp_path / "source"), tmp_path / "run"
    train(source, PAIRS, run, limits=Limits(max_steps=1), device="cpu")
    state = torch.load(run / checkpoint.STATE_FILE)
    torch.save(state | {"start": str(source)}, run / checkpoint.STATE_FILE)  # as in format 1
    assert resume_run(source, run, 2).step == 2
    assert_no_leak(run, tmp_path, PAIRS)
    edit_weights(source)
    with pytest.raises(ValueError, match="started from the weights with digest"):
        resume_run(source, run)
    assert resume_run(run, run).step == 3


def test_a_hub_name_is_resolved_once_and_not_on_resuming(run_cli_checked, write_jsonl, tmp_path, monkeypatch):
    snapshot, names = tmp_path / "models--owner--name" / "snapshots" / "commit", []
    shutil.copytree(CHECKPOINTS / "run", snapshot)
    monkeypatch.setattr(model_source, "resolve_model_source", lambda name: names.append(name) or str(snapshot))
    data = write_jsonl(PAIRS)
    arguments = "train", "owner/name", data, "--valid", data, "--out", tmp_path / "run"
    run_cli_checked(*arguments, "--max-steps", 1)
    shutil.rmtree(snapshot)
    run_cli_checked(*arguments, "--max-steps", 2, "--resume")
    assert names == ["owner/name"]
    assert checkpoint.load_training_state(tmp_path / "run").start == "owner/name"


@pytest.mark.parametrize(("name", "message"), [(".", "would overwrite them"), ("best", "this run did not save")])
def test_resuming_refuses_to_overwrite_edited_weights(tmp_path, name, message):
    train_tiny_model(tmp_path, 1, valid=PAIRS[:2])
    edit_weights(tmp_path / name)
    edited = (tmp_path / name / "model.safetensors").read_bytes()
    with pytest.raises(ValueError, match=message):
        train_tiny_model(tmp_path, 2, valid=PAIRS[:2], resume=True)
    assert (tmp_path / name / "model.safetensors").read_bytes() == edited


@pytest.mark.parametrize("name", [".", "stages/no-coverage"])
def test_a_refused_extension_keeps_the_coverage_phase(tmp_path, name):
    train_tiny_model(tmp_path, 2, coverage_steps=1)
    edit_weights(tmp_path / name)
    before = read_tree(tmp_path)
    with pytest.raises(ValueError, match="would overwrite them"):
        train_tiny_model(tmp_path, 4, coverage_steps=1, resume=True)
    after = read_tree(tmp_path)
    assert [path for path in before if after.get(path) != before[path] and "plan.json" not in str(path)] == []


def test_a_second_kill_after_a_kill_between_renames_still_resumes(tmp_path):
    state = train_tiny_model(tmp_path / "run", 1)
    train_tiny_model(tmp_path / "run" / ".saving", 2)
    (tmp_path / "run" / ".saving" / "model.safetensors").replace(tmp_path / "run" / "model.safetensors")
    resume_run("pointer-generator", tmp_path / "run", 1)  # ends before any save
    assert are_tensors_equal(load_model(tmp_path / "run").state_dict(), state.weights)
