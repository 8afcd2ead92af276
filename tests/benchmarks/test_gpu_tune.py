import json

import pytest
import torch

from benchmarks.gpu import tune

pytest.importorskip("triton")

from benchmarks.gpu.sweeps import SWEEPS, format_label
from benchmarks.gpu.tune_measure import TuningCase
from tests.kernels.triton_code import TUNED_KERNELS, list_kernel_names


def create_result(entry, block, speedups, outcome="passed"):
    trial = {"architecture": "90", "entry": entry, "configuration": {"BLOCK": block}, "speedups": speedups}
    return {"outcome": outcome, "trial": trial}


def test_only_a_significant_speedup_updates_the_table(tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    path.write_text(json.dumps({"80": {"a": {"BLOCK": 1}}, "90": {"a": {"BLOCK": 1}, "b": {"BLOCK": 1}}}))
    monkeypatch.setattr(tune, "TABLE_PATH", path)
    results = [
        create_result("a", 2, [1.2, 1.2]),
        create_result("a", 3, [1.1, 1.1]),
        create_result("a", 4, [3.0, 0.9]),  # slower on one case
        create_result("a", 5, [2.0, 2.0], "failed"),
        create_result("b", 6, [1.01, 1.01]),  # within the noise
        {"outcome": "started"},
    ]
    tune.write_table(tune.select_best_trials(results), path)
    assert json.loads(path.read_text()) == {"80": {"a": {"BLOCK": 1}}, "90": {"a": {"BLOCK": 2}, "b": {"BLOCK": 1}}}


@pytest.mark.slow
def test_a_wrong_result_is_rejected():
    case = TuningCase("segment_attention", {"B": 1, "H": 1})
    results = case.baseline_results
    with pytest.raises(AssertionError, match="grad_q"):
        case.check_result(lambda: results | {"grad_q": torch.zeros_like(results["grad_q"])})


def test_sweeps_name_existing_kernels_and_labels_are_unique():
    assert {TUNED_KERNELS[sweep.kernel] for sweep in SWEEPS} <= list_kernel_names()
    labels = [format_label(sweep, configuration) for sweep in SWEEPS for configuration in sweep.configurations]
    assert len(set(labels)) == len(labels)
