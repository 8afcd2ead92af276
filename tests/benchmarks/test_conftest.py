"""The benchmarks' pytest hooks and fixtures, each in a new pytest process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow


def run_pytest(*arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments],
        cwd=Path(__file__).parents[2],
        env=environment | {"SUMM_OPS_BACKEND": "reference"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_smoke_run_beside_ordinary_tests_prints_a_table_and_writes_json(tmp_path):
    """The ordinary test has a parameter named `row`, like a benchmark."""
    (test_path := tmp_path / "test_ordinary.py").write_text(
        "import pytest\n@pytest.mark.parametrize('row', [1])\ndef test_small_row(row): pass"
    )
    json_path = tmp_path / "run.json"
    options = "--smoke", "-k", "small and not compiled", f"--benchmark-json={json_path}", "-c", "pyproject.toml"
    output = run_pytest("benchmarks/test_copy_log_probs.py", str(test_path), *options)
    assert "baseline ms" in output
    assert "3 passed" in output
    saved = json.loads(json_path.read_text())
    assert saved["machine_info"]["summ_ops"]["torch"] == torch.__version__
    assert [(row["row"], row["peer"]) for row in saved["rows"]] == [("copy_log_probs small", "eager")]
