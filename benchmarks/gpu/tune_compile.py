"""The first stage of `make gpu-tune`: compiles in parallel, and skips configurations that fail the compile tests."""

import pytest
import torch
import triton

from benchmarks.gpu.sweeps import ARCHITECTURE, parametrize_configurations
from tests.kernels.triton_code import TUNED_KERNELS, find_rule_violations
from tests.kernels.triton_compiler import compile_cases, compile_launches, list_cases


def list_sweep_cases(sweep):
    """Returns the timed cases at batch size 2, and the compile tests' cases that use the sweep's table entry."""
    timed_cases, ops = [(op, sizes | {"B": 2}, torch.bfloat16) for op, sizes in sweep.cases], dict(sweep.cases)
    return timed_cases + [
        (op, sizes, dtype)
        for op, sizes, dtype in list_cases(ARCHITECTURE, include_all=True)
        if op in ops and dtype.itemsize == 2 and ("D" not in sizes or sweep.width // 2 < sizes["D"] <= sweep.width)
    ]


@parametrize_configurations
def test_compile(sweep, configuration):
    kernel_name = TUNED_KERNELS[sweep.kernel]
    with sweep.use_configuration(configuration), compile_launches(ARCHITECTURE, kernel_name=kernel_name) as launches:
        try:
            variants = compile_cases(list_sweep_cases(sweep), launches)
        except (triton.TritonError, RuntimeError) as error:
            pytest.skip(f"does not compile: {str(error)[-300:]}")
    assert variants
    if violations := {rule for variant in variants for rule in find_rule_violations(variant, ARCHITECTURE)}:
        pytest.skip(f"violates the compile tests' rules: {', '.join(sorted(violations))}")
