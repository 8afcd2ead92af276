"""Checks the compiled code of the Triton kernels. No GPU is needed."""

import functools
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from summ_ops.kernels.triton.tuning import TABLE
from tests.kernels import triton_code
from tests.kernels.triton_code import find_rule_violations, list_kernel_names

ROOT = Path(__file__).parents[2]
ARCHITECTURES = [
    pytest.param(architecture, marks=() if architecture == 90 else pytest.mark.thorough)
    for architecture in sorted({80, 86, 90, 100, *map(int, TABLE)})
]


@functools.cache
def run_compiler(task):
    """Uses a subprocess, because Triton reads TRITON_INTERPRET once, on import."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # compiles faster, to the same instructions
    command = [sys.executable, "-m", "tests.kernels.triton_compiler", str(task)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_every_kernel_named_by_a_rule_exists():
    """A renamed kernel would otherwise lose its rules without an error."""
    names = set(re.findall(r'"(_[a-z]\w+)"', inspect.getsource(triton_code)))
    assert names >= triton_code.STREAMING_KERNELS | set(triton_code.TUNED_KERNELS.values())
    assert names - list_kernel_names() == set()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_satisfies_the_code_rules(architecture):
    report = run_compiler(architecture)
    launched = {variant["kernel"] for variant in report["variants"]}
    assert list_kernel_names() - launched <= (set() if architecture == 90 else triton_code.SM_90_ONLY_KERNELS)
    assert [
        (violations, variant)
        for variant in report["variants"]
        if (violations := find_rule_violations(variant, architecture))
    ] == []
    assert TABLE.get(str(architecture), {}).keys() <= set(report["entries"]), "a tuned entry was not compiled"
    assert {entry.split()[0] for entry in report["entries"]} <= triton_code.TUNED_KERNELS.keys()


@pytest.mark.slow
@pytest.mark.thorough
def test_every_case_satisfies_the_code_rules_on_sm_90():
    variants = run_compiler("all")["variants"]
    assert [(violations, variant) for variant in variants if (violations := find_rule_violations(variant, 90))] == []


@pytest.mark.slow
def test_new_lengths_add_no_variants():
    first_count, *later_counts = run_compiler("lengths")
    assert 0 < first_count < 200
    assert later_counts == [first_count, first_count]
