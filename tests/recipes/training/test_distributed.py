"""Training in subprocesses: two ranks on gloo against a single process, and a process that is killed."""

import json
import os
import re
import subprocess
import sys
import time

import pytest
from torch.testing import assert_close

from summ_ops.models import load_model
from summ_ops.recipes import checkpoint
from summ_ops.recipes.demo.copying import generate_pairs
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.training import train
from tests.recipes.training.distributed_worker import MODEL_OPTIONS, train_all_architectures
from tests.support.process import ROOT
from tests.support.training_runs import read_metrics

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
TORCHRUN = "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"
pytestmark = pytest.mark.slow


def start_module(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)


def test_two_ranks_match_a_single_process(tmp_path):
    pytest.importorskip("accelerate")
    launched = start_module(*TORCHRUN, "-m", "tests.recipes.training.distributed_worker", tmp_path)
    errors = launched.communicate(timeout=400)[1]
    assert launched.returncode == 0, errors
    train_all_architectures(tmp_path / "single")
    for mode in ("replicated", "sharded"):
        for name in (*MODEL_OPTIONS, "coverage"):
            expected, actual = (
                checkpoint.load_training_state(tmp_path / directory / name) for directory in ("single", mode)
            )
            assert_close(actual.weights, expected.weights, msg=lambda text, case=f"{mode} {name}": f"{case}: {text}")
            assert_close(actual.optimizer, expected.optimizer)
            assert_close(load_model(tmp_path / mode / name).state_dict(), expected.weights)
            assert read_validation_losses(tmp_path / mode / name) == pytest.approx(
                read_validation_losses(tmp_path / "single" / name)
            )
    assert errors.count("PointerNetwork: ") == errors.count("CopyNet: ") == 2  # only rank 0 logs
    for rank in (0, 1):
        report = json.loads((tmp_path / f"rank-{rank}.json").read_bytes())
        assert report["sharded"] == [False, True]
        assert report["errors"][0] == "OSError: disk full"
        assert re.match("ConfigError: .* already holds a run; add resume", report["errors"][1])


def read_validation_losses(directory):
    return [record["validation_loss"] for record in read_metrics(directory) if "validation_loss" in record]


def test_resuming_after_a_kill_equals_an_uninterrupted_run(write_jsonl, tmp_path):
    pairs, killed = generate_pairs(40), tmp_path / "killed"
    options = "--max-steps", 40, "--hidden-size", 8, "--batch-size", 4, "--save-every", 1, "--device", "cpu"
    process = start_module("summ_ops", "train", "pointer-generator", write_jsonl(pairs), "--out", killed, *options)
    while process.poll() is None and not ((killed / checkpoint.STATE_FILE).exists() and (killed / ".saving").exists()):
        time.sleep(0.001)
    process.kill()
    errors = process.communicate()[1]
    assert load_model(killed).config.hidden_size == 8, errors
    assert checkpoint.load_training_state(killed).step < 40

    train("pointer-generator", pairs, killed, resume=True, device="cpu", save_every=99)
    settings = {"hidden_size": 8, "batch_size": 4, "device": "cpu"}
    train("pointer-generator", pairs, tmp_path / "uninterrupted", limits=Limits(max_steps=40), **settings)
    assert_close(load_model(killed).state_dict(), load_model(tmp_path / "uninterrupted").state_dict(), rtol=0, atol=0)
