"""Checkpoints of every released format load, and reproduce the results that were saved with them."""

import json
import shutil

import pytest
import torch

from summ_ops.models import ARCHITECTURES
from summ_ops.models.serialization.checkpoint import FORMAT_VERSION
from summ_ops.recipes import checkpoint
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.training import train
from tests.checkpoints.make import ROOT, predict_sample

CHECKPOINT_DIRECTORIES = sorted(path.parent for path in ROOT.glob("format-*/*/expected.json"))


def test_every_architecture_has_a_checkpoint():
    assert {
        directory.name for directory in CHECKPOINT_DIRECTORIES if directory.parent.name == f"format-{FORMAT_VERSION}"
    } == set(ARCHITECTURES)


@pytest.mark.parametrize(
    "directory", CHECKPOINT_DIRECTORIES, ids=lambda directory: f"{directory.parent.name}/{directory.name}"
)
def test_a_checkpoint_reproduces_its_result(directory):
    expected = json.loads((directory / "expected.json").read_bytes())
    assert predict_sample(directory) == expected | {"score": pytest.approx(expected["score"], abs=1e-6)}


def test_a_saved_run_resumes(tmp_path):
    directory = shutil.copytree(ROOT / "format-1" / "run", tmp_path / "run")
    pairs = [("Zork wins the race", "Zork wins")] * 3
    train("pointer-generator", pairs, directory, limits=Limits(max_steps=3), resume=True, device="cpu")
    assert {
        parameter_state["step"].item()
        for parameter_state in checkpoint.load_training_state(directory).optimizer.values()
    } == {3}


# Commit 3edb89a wrote these two runs from these rows, and SIGINT stopped each at step 2 of its last stage.
STAGED_PAIRS = [
    (f"{name} wins the race on day {day}.", f"{name} wins")
    for day, name in enumerate(["Zork", "Quux", "Blip", "Frob", "Wex", "Yarl"])
]
STAGED_VALID = [("Glim wins the race today.", "Glim wins"), ("Plov wins the race.", "Plov wins")]


@pytest.mark.parametrize(
    ("name", "architecture", "precision"),
    [("staged-run", "pointer-generator", "fp16"), ("two-pass-run", "bidirectional-lstm", "no")],
)
def test_an_interrupted_staged_run_resumes(tmp_path, name, architecture, precision):
    directory = shutil.copytree(ROOT / "format-1" / name, tmp_path / name)
    before = torch.load(directory / "training_state.pt")
    stage_weights = {path: path.read_bytes() for path in directory.glob("stages/*/model.safetensors")}
    best_before = json.loads((directory / "best" / "validation.json").read_bytes())
    plan_before = json.loads((directory / "stages" / "plan.json").read_bytes())

    train(architecture, STAGED_PAIRS, directory, valid=STAGED_VALID, resume=True, device="cpu")

    after = torch.load(directory / "training_state.pt")
    assert (before["step"], after["step"]) == (2, 5)
    assert after.keys() == before.keys()
    for key in ("data_digest", "tokenizer_digest"):
        assert after[key] == before[key] != ""
    for key in ("settings", "execution", "limits"):
        assert after[key] == before[key]
    assert after["execution"]["mixed_precision"] == precision
    if precision == "fp16":
        assert after["loss_scale"]["_growth_tracker"] == before["loss_scale"]["_growth_tracker"] + 3
    for parameter, state in before["optimizer"].items():
        assert after["optimizer"][parameter]["step"] == state["step"] + 3
    assert json.loads((directory / "stages" / "plan.json").read_bytes()) == plan_before
    assert stage_weights
    assert all(path.read_bytes() == content for path, content in stage_weights.items())
    best_after = json.loads((directory / "best" / "validation.json").read_bytes())
    assert best_after["data_digest"] == best_before["data_digest"]
    assert best_after["loss"] <= best_before["loss"]
