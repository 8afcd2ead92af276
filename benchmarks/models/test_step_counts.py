"""Counts the operators and kernel launches of one pointer-generator training step."""

import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness.cases import DEVICE, Row
from benchmarks.harness.measurement import Call, cast_inputs, run_synchronized
from benchmarks.recurrent import PAPER_SHAPE, create_model_problem
from summ_ops.models import PointerGenerator

MAX_LAUNCHES = 1000


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **kwargs or {})


def create_step(shape, dtype):
    """Returns a forward and backward pass, after one call for lazy initialization."""
    problem = create_model_problem(PointerGenerator, Row("step", shape, options={"coverage": True}))
    step = Call(problem.function, cast_inputs(problem.inputs, dtype), backward=True)
    run_synchronized(step)
    return step


def count_operators(target_length):
    step = create_step(f"B4 T{target_length} S40 E32 H32 V200", torch.float32)
    with OperatorCounter() as counter:
        step()
    return counter.count


@pytest.mark.target
@pytest.mark.gpu_target
def test_operator_count(record_property):
    short_count, long_count = count_operators(7), count_operators(83)
    assert short_count > 0
    work = "operators in a training step, at 7 and 83 target tokens"
    record = {"work": work, "count": f"{short_count:,}; {long_count:,}", "target": "equal"}
    record_property("count", record | {"met": short_count == long_count})


@pytest.mark.gpu_target
@pytest.mark.profiles_gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_launch_count(record_property):
    """Counts kernels, memory copies and memsets."""
    step = create_step(PAPER_SHAPE, torch.bfloat16)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run_synchronized(step)
    count = sum(event.device_type == DeviceType.CUDA for event in profiler.events())
    assert count > 0, "the profiler recorded no GPU activity"
    work, target = f"GPU launches in a training step, {PAPER_SHAPE}", f"under {MAX_LAUNCHES:,}"
    record_property("count", {"work": work, "count": f"{count:,}", "target": target, "met": count < MAX_LAUNCHES})
