"""Tiny training runs, and helpers that inspect them."""

import json

import torch

from summ_ops.recipes import checkpoint
from summ_ops.recipes.demo.copying import generate_pairs
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.training import train
from summ_ops.recipes.training.trainer import Trainer

PAIRS = generate_pairs(20)
TINY_OPTIONS = {"embedding_size": 8, "hidden_size": 8, "batch_size": 8, "device": "cpu"}
TINY_SUBWORD_FLAGS = ["--hidden-size", 16, "--layers", 1, "--vocab-size", 300, "--batch-size", 8]
ANIMALS, FILLER_WORDS = ["cat", "dog", "owl"], ["the", "old", "big", "red", "sat", "ran"]


def train_tiny_model(directory, steps=2, model_source="pointer-generator", pairs=PAIRS, **options):
    """Returns the saved training state."""
    train(model_source, pairs, directory, limits=Limits(max_steps=steps), **TINY_OPTIONS | options)
    return checkpoint.load_training_state(directory)


def are_tensors_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def read_metrics(directory):
    return list(map(json.loads, (directory / "metrics.jsonl").read_text().splitlines()))


def parse_output_rows(cli_result):
    assert cli_result.exit_code == 0, cli_result.stderr
    return list(map(json.loads, cli_result.stdout.splitlines()))


def call_after_step(monkeypatch, step, callback):
    run_step = Trainer._run_step

    def run_step_and_callback(trainer, batch):
        run_step(trainer, batch)
        if trainer.step == step:
            callback(trainer)

    monkeypatch.setattr(Trainer, "_run_step", run_step_and_callback)
