"""A run resumes correctly after signals, crashes and failed saves."""

import itertools
import json
import math
import shutil
import signal

import filelock
import pytest

from summ_ops.io import atomic
from summ_ops.models import PointerGenerator, load_model
from summ_ops.recipes import checkpoint
from summ_ops.recipes.training import train, trainer
from tests.support.training_runs import (
    PAIRS,
    are_tensors_equal,
    call_after_step,
    read_metrics,
    train_tiny_model,
)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_tokens": 99, "pass_tokens": 40, "mixed_precision": "fp16"},
        {"optimizer": "adagrad", "learning_rate": 0.1},
    ],
    ids=["default", "fp16", "adagrad"],
)
def test_resuming_after_a_signal_equals_an_uninterrupted_run(tmp_path, monkeypatch, signal_number, options):
    uninterrupted = train_tiny_model(tmp_path / "a", 8, dropout=0.3, **options)
    call_after_step(monkeypatch, 4, lambda _: signal.raise_signal(signal_number))
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(tmp_path / "b", 8, dropout=0.3, **options)
    assert checkpoint.load_training_state(tmp_path / "b").step == 4
    for _ in range(2):  # the second time there is nothing left to do
        train("pointer-generator", PAIRS, tmp_path / "b", resume=True, device="cpu")
        assert are_tensors_equal(uninterrupted.weights, load_model(tmp_path / "b").state_dict())
    assert train_tiny_model(tmp_path / "b", 9, resume=True).step == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "already holds a run"),
        ({"resume": True, "learning_rate": 0.5}, "learning_rate cannot change"),
        ({"resume": True, "pairs": PAIRS[1:]}, "used other data"),
        ({"resume": True, "model_source": "seq2seq"}, "started from pointer-generator"),
    ],
)
def test_an_existing_run_is_not_modified(tmp_path, options, message):
    before = train_tiny_model(tmp_path)
    with pytest.raises(ValueError, match=message):
        train_tiny_model(tmp_path, 5, **options)
    assert are_tensors_equal(before.weights, load_model(tmp_path).state_dict())


def test_a_locked_or_non_empty_directory_is_rejected(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="another run"):
        train_tiny_model(tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="not an empty directory"):
        train_tiny_model(tmp_path)


def test_a_non_finite_loss_is_never_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)
    calls = itertools.count(1)

    def forward_with_nan(*arguments, forward=PointerGenerator.forward, **batch):
        output = forward(*arguments, **batch)
        return output._replace(loss=output.loss * math.nan) if next(calls) == 3 else output

    monkeypatch.setattr(PointerGenerator, "forward", forward_with_nan)
    with pytest.raises(FloatingPointError, match=r"at step 3, on the batch of row \d+, \d+.* keeps step 2"):
        train_tiny_model(tmp_path, 9)
    assert read_metrics(tmp_path)[-1]["non_finite"]
    assert all(weight.isfinite().all() for weight in load_model(tmp_path).parameters())


def test_a_failed_save_leaves_the_last_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    before = train_tiny_model(tmp_path, hidden_size=64)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Simulates a full disk, with space for the weights but only half of the state.
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / checkpoint.STATE_FILE).stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not save step 4 to .*: File too large"):
            train_tiny_model(tmp_path, 4, resume=True, hidden_size=64)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert are_tensors_equal(before.weights, load_model(tmp_path).state_dict())
    assert checkpoint.load_training_state(tmp_path).step == 2


def test_a_run_killed_while_saving_resumes_from_its_state(tmp_path):
    uninterrupted, directory = train_tiny_model(tmp_path / "a", 4), tmp_path / "b"
    train_tiny_model(directory, 2)
    shutil.copytree(directory, tmp_path / "c")
    # Simulates a kill between two renames: the weights are from a later step, and the state is still staged.
    shutil.copy(tmp_path / "a" / "model.safetensors", directory)
    shutil.copytree(tmp_path / "a", directory / ".saving")
    resumed = train_tiny_model(directory, 4, resume=True)
    assert are_tensors_equal(resumed.weights, train_tiny_model(tmp_path / "c", 4, resume=True).weights)
    assert resumed.step == uninterrupted.step
    assert not (directory / ".saving").exists()


def test_resuming_keeps_an_edited_generation_config(tmp_path):
    train_tiny_model(tmp_path, 1)
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_new_tokens": 77}))
    train_tiny_model(tmp_path, 2, resume=True)
    assert json.loads(path.read_text())["max_new_tokens"] == 77


def test_metrics_reach_tensorboard_and_a_resumed_run_has_each_step_once(tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def raise_memory_error(_):
        monkeypatch.undo()
        raise MemoryError

    call_after_step(monkeypatch, 27, raise_memory_error)
    with pytest.raises(MemoryError):
        train_tiny_model(tmp_path, 30, save_every=15)
    with (tmp_path / "metrics.jsonl").open("a") as stream:
        stream.write('{"step": 2')
    train_tiny_model(tmp_path, 30, resume=True)
    records = read_metrics(tmp_path)
    assert [record["step"] for record in records] == [10, 15, 20, 30]
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "coverage_loss", "learning_rate", "gradient_norm"):
        assert [(point.step, point.value) for point in scalars.Scalars(name)] == [
            (record["step"], pytest.approx(record[name])) for record in records
        ]


@pytest.mark.slow
def test_the_coverage_phase_resumes_and_each_command_tokenizes_once(tmp_path, monkeypatch, capsys):
    options = {"coverage_steps": 3, "optimizer": "adagrad", "learning_rate": 0.15, "schedule": "constant"}
    uninterrupted = train_tiny_model(tmp_path / "a", 8, **options)
    first = checkpoint.load_training_state(tmp_path / "a" / "stages" / "no-coverage")
    assert (first.step, uninterrupted.step) == (5, 3)
    assert "attention.coverage_weight" not in first.weights
    assert uninterrupted.weights["attention.coverage_weight"].any()
    assert uninterrupted.optimizer["output.weight"]["step"] == 8

    capsys.readouterr()
    call_after_step(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGINT))
    for stage_options in (options, {"resume": True}):  # once in each stage
        with pytest.raises(KeyboardInterrupt):
            train_tiny_model(tmp_path / "b", 8, **stage_options)
    monkeypatch.undo()
    train("pointer-generator", PAIRS, tmp_path / "b", resume=True, device="cpu")
    assert are_tensors_equal(uninterrupted.weights, load_model(tmp_path / "b").state_dict())
    assert capsys.readouterr().err.count("Training data: 20 rows") == 3
    assert train_tiny_model(tmp_path / "b", 9, resume=True, coverage_steps=4).step == 4
    assert are_tensors_equal(
        train_tiny_model(tmp_path / "b", 12, resume=True, coverage_steps=3).weights,
        train_tiny_model(tmp_path / "c", 12, **options).weights,
    )
    (archive,) = tmp_path.glob("b/stages/coverage-after-5-*")
    assert checkpoint.load_training_state(archive).step == 4


@pytest.mark.slow
def test_lower_limits_end_an_interrupted_first_stage(tmp_path, monkeypatch):
    call_after_step(monkeypatch, 4, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(tmp_path, 20, coverage_steps=2)
    assert train_tiny_model(tmp_path, 5, resume=True).step == 2
    train("pointer-generator", PAIRS, tmp_path, resume=True, device="cpu")
    assert checkpoint.load_training_state(tmp_path / "stages" / "no-coverage").step == 4


def test_a_command_that_failed_does_not_block_its_directory(tmp_path):
    with pytest.raises(ValueError, match="dropout"):
        train_tiny_model(tmp_path, 5, coverage_steps=2, dropout=2)
    assert train_tiny_model(tmp_path).step == 2


def test_a_second_sigterm_still_waits_for_the_save(tmp_path, monkeypatch):
    call_after_step(monkeypatch, 1, lambda _: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(tmp_path)
    assert checkpoint.load_training_state(tmp_path).step == 1


def test_an_interrupted_final_validation_runs_on_resuming(tmp_path, monkeypatch):
    def fail_saving_best(directory, *arguments, save=checkpoint.save_checkpoint):
        if directory.name == "best":
            raise OSError("disk full")
        save(directory, *arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):  # noqa: PT012
        patch.setattr(checkpoint, "save_checkpoint", fail_saving_best)
        train_tiny_model(tmp_path, valid=PAIRS)
    train("pointer-generator", PAIRS, tmp_path, valid=PAIRS, resume=True, device="cpu")
    assert are_tensors_equal(load_model(tmp_path / "best").state_dict(), load_model(tmp_path).state_dict())


def test_a_run_killed_in_its_first_save_can_start_again(tmp_path, monkeypatch):
    def stop_between_renames(staging, directory, commit_file, move_files=atomic._move_files):
        if commit_file != checkpoint.STATE_FILE:  # the nested update of `save_pretrained`
            return move_files(staging, directory, commit_file)
        (staging / "model.safetensors").replace(directory / "model.safetensors")
        shutil.copytree(directory, tmp_path / "killed")
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):  # noqa: PT012
        patch.setattr(atomic, "_move_files", stop_between_renames)
        train_tiny_model(tmp_path / "a")
    assert train_tiny_model(tmp_path / "killed").step == train_tiny_model(tmp_path / "a").step == 2


def test_a_model_without_its_state_is_not_overwritten(tmp_path):
    train_tiny_model(tmp_path)
    (tmp_path / checkpoint.STATE_FILE).unlink()
    (tmp_path / ".saving").mkdir()
    (tmp_path / ".saving" / "config.json").touch()
    with pytest.raises(ValueError, match="not an empty directory"):
        train_tiny_model(tmp_path)
