import itertools
import json
import time
import tracemalloc
from dataclasses import replace

import pytest

from summ_ops.recipes import Summarizer, checkpoint
from summ_ops.recipes.demo.copying import SETTINGS, generate_pairs
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.tasks import base
from summ_ops.recipes.tasks.word_generation import SMALL_SETTINGS
from summ_ops.recipes.training import train
from summ_ops.recipes.training.optimization import compute_schedule_factor
from summ_ops.recipes.training.train_step import TrainStep
from summ_ops.recipes.training.trainer import Trainer
from tests.support.training_runs import (
    PAIRS,
    TINY_OPTIONS,
    are_tensors_equal,
    call_after_step,
    read_metrics,
    train_tiny_model,
)


@pytest.mark.slow
def test_only_the_pointer_generator_learns_to_copy_unseen_names(copying_model, unseen_pairs, tmp_path):
    train("seq2seq", generate_pairs(1_000), tmp_path, limits=Limits(max_steps=300), device="cpu", **SETTINGS)
    sources, targets = zip(*unseen_pairs, strict=True)
    copied, generated = (
        Summarizer.from_pretrained(directory).summarize(sources) for directory in (copying_model, tmp_path)
    )
    assert sum(summary.text == target for summary, target in zip(copied, targets, strict=True)) >= 45
    assert not any(target.split()[0] in summary.text for summary, target in zip(generated, targets, strict=True))
    # The baseline did learn the part that needs no copying.
    assert sum(summary.text.split()[3:4] == ["in"] for summary in generated) >= 45


@pytest.fixture(scope="module")
def baseline_weights(tmp_path_factory):
    return train_tiny_model(tmp_path_factory.mktemp("baseline")).weights


def test_a_seed_fixes_the_run(baseline_weights, tmp_path):
    assert are_tensors_equal(baseline_weights, train_tiny_model(tmp_path, valid=PAIRS[:3]).weights)


@pytest.mark.parametrize(
    "option",
    [
        {"vocab_size": 10},
        {"embedding_size": 6},
        {"hidden_size": 6},
        {"dropout": 0.5},
        {"coverage": False},
        {"input_feeding": False},
        {"batch_size": 4},
        {"learning_rate": 0.1},
        {"label_smoothing": 0.1},
        {"max_source_tokens": 5},
        {"max_target_tokens": 2},
        {"seed": 1},
        {"batch_tokens": 50},
        {"optimizer": "sgd", "learning_rate": 2e-3},
        {"optimizer": "adagrad", "learning_rate": 2e-3},
        {"adam_beta2": 0.5},
        {"weight_decay": 0.1},
        {"max_gradient_norm": 1e-4},
        {"schedule": "linear"},
        {"warmup_steps": 1},
        {"mixed_precision": "bf16"},
        {"mixed_precision": "fp16"},
    ],
    ids=str,
)
def test_every_setting_takes_effect(baseline_weights, tmp_path, option):
    assert not are_tensors_equal(baseline_weights, train_tiny_model(tmp_path, **option).weights)


@pytest.mark.parametrize(
    ("limits", "steps"), [(Limits(epochs=2, max_steps=99), 6), (Limits(epochs=2, max_steps=4, max_minutes=9), 4)]
)
def test_the_first_limit_ends_the_run(tmp_path, limits, steps):
    train("seq2seq", PAIRS, tmp_path, limits=limits, **TINY_OPTIONS)
    assert checkpoint.load_training_state(tmp_path).step == steps


def test_minutes_count_from_the_start_of_the_command(tmp_path, monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    rates = []

    def advance_clock(trainer, batch, run_step=Trainer._run_step):
        run_step(trainer, batch)
        rates.append(trainer.train_step.optimizer.param_groups[0]["lr"])
        clock[0] += 1

    monkeypatch.setattr(Trainer, "_run_step", advance_clock)
    train("seq2seq", PAIRS, tmp_path / "a", limits=Limits(max_minutes=1), start_time=70.0, **TINY_OPTIONS)
    assert 125 <= clock[0] < 130
    assert max(rates[0], rates[-1]) < max(rates) / 10
    with pytest.raises(ValueError, match="max_minutes ran out"):
        train("seq2seq", PAIRS, tmp_path / "b", limits=Limits(max_minutes=1), start_time=0.0, **TINY_OPTIONS)


@pytest.mark.parametrize("stages", [{}, {"coverage_steps": 5}], ids=["one-stage", "two-stages"])
def test_a_run_whose_start_up_uses_the_time_limit_trains_one_step_and_saves(tmp_path, monkeypatch, capsys, stages):
    clock = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def capture_slowly(_):
        clock[0] += 90

    monkeypatch.setattr(TrainStep, "capture_graphs", capture_slowly)
    train("pointer-generator", PAIRS, tmp_path, valid=PAIRS, limits=Limits(max_minutes=1), **TINY_OPTIONS | stages)
    assert "trains for only one step" in capsys.readouterr().err
    assert checkpoint.load_training_state(tmp_path).step == 1
    assert any(record.get("learning_rate") for record in read_metrics(tmp_path))


def test_enabling_coverage_keeps_the_weights_and_optimizer_state(tmp_path, monkeypatch):
    before = train_tiny_model(tmp_path / "a", 3, coverage=False)
    recorded_weights = {}

    def record_weights(trainer, run_training=Trainer.run_training):
        recorded_weights.update({name: weight.clone() for name, weight in trainer.model.state_dict().items()})
        run_training(trainer)

    monkeypatch.setattr(Trainer, "run_training", record_weights)
    after = train_tiny_model(tmp_path / "b", 2, model_source=tmp_path / "a", coverage=True)
    assert not recorded_weights.pop("attention.coverage_weight").any()
    assert are_tensors_equal(recorded_weights, before.weights)
    assert after.weights["attention.coverage_weight"].any()
    assert after.optimizer.pop("attention.coverage_weight")["step"] == 2
    assert {parameter_state["step"].item() for parameter_state in after.optimizer.values()} == {5}


@pytest.mark.slow
def test_a_pretrained_model_keeps_its_sizes(copying_model, tmp_path):
    with pytest.raises(ValueError, match="embedding_size cannot change"):
        train_tiny_model(tmp_path, model_source=copying_model)


@pytest.mark.slow
def test_generation_defaults_are_derived_from_the_targets(copying_model):
    saved = json.loads((copying_model / "generation_config.json").read_text())
    assert [saved[name] for name in ("num_beams", "min_new_tokens", "no_repeat_ngram_size")] == [4, 5, 2]
    assert 5 < saved["max_new_tokens"] < 10
    assert base.derive_generation_options([list("abcxabc")])["no_repeat_ngram_size"] == 4


@pytest.mark.parametrize(
    ("schedule", "expected_factors"),
    [
        ("constant", [0.25, 1, 1]),
        ("linear", [0.25, 0.97, 0.37]),
        ("inverse-sqrt", [0.25, 1, 0.25]),
        ("plateau", [0.25, 1, 0.74]),
    ],
)
def test_learning_rate_schedules(schedule, expected_factors):
    settings = replace(SMALL_SETTINGS, schedule=schedule, warmup_steps=4)
    assert [compute_schedule_factor(settings, step, step / 100) for step in (0, 3, 63)] == pytest.approx(
        expected_factors
    )


def test_the_best_model_is_kept_beside_the_last(tmp_path, monkeypatch, capsys):
    validation_pairs, recorded_weights = generate_pairs(30)[20:], {}

    def record_weights(trainer):
        recorded_weights.update({name: weight.clone() for name, weight in trainer.model.state_dict().items()})

    def corrupt_weights(trainer):
        trainer.model.output.weight.data.mul_(-50)

    call_after_step(monkeypatch, 4, record_weights)
    call_after_step(monkeypatch, 5, corrupt_weights)
    train_tiny_model(tmp_path, 6, valid=validation_pairs, valid_every=2)
    assert "Step 4 had the lowest validation loss" in capsys.readouterr().err
    train_tiny_model(tmp_path, 8, valid=validation_pairs, resume=True)
    assert are_tensors_equal(
        recorded_weights, Summarizer.from_pretrained(tmp_path / "best", device="cpu").model.state_dict()
    )
    losses = {
        record["step"]: record["validation_loss"] for record in read_metrics(tmp_path) if "validation_loss" in record
    }
    assert (list(losses), min(losses, key=losses.get)) == ([2, 4, 6, 8], 4)
    with pytest.raises(ValueError, match="other validation data"):
        train_tiny_model(tmp_path, 9, valid=PAIRS, resume=True)


def test_an_overflow_in_float16_skips_its_update(tmp_path, monkeypatch):
    weights = []

    def raise_loss_scale(trainer):
        trainer.train_step.scaler.update(new_scale=2.0**100)
        weights.append({name: weight.clone() for name, weight in trainer.model.state_dict().items()})

    call_after_step(monkeypatch, 1, raise_loss_scale)
    state = train_tiny_model(tmp_path, mixed_precision="fp16")
    assert are_tensors_equal(weights[0], state.weights)
    assert state.loss_scale["scale"] == 2.0**99


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["pointer-generator", "bart"])
def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(base, "MAX_SAMPLED_TARGETS", 50)
    peaks = []
    for count in (10, 1_200, 3_600):
        rows = ((f"{source} " * 4, target) for source, target in itertools.islice(itertools.cycle(PAIRS), count))
        tracemalloc.start()
        train(
            architecture,
            rows,
            tmp_path / str(count),
            limits=Limits(max_steps=1),
            hidden_size=8,
            batch_size=2,
            device="cpu",
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[2] - peaks[1]) / 2_400 < 100  # bytes per row, where a row has over 300 characters
