"""Support for kernels that launch at every step. Each takes `step` as its first argument, and `DEPENDENT_LAUNCH`."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from summ_ops.kernels.triton import launch
from summ_ops.kernels.triton.launch import INTERPRETED
from summ_ops.kernels.triton.views import get_pointers, get_program_id, get_valid_mask, load_float, make_view


def bind_launch(kernel: Any, program_count: int, *args: Any, **options: Any) -> Callable[[int], None]:
    """Calls `launch.bind_launch`, with programmatic dependent launch if the device supports it."""
    options["DEPENDENT_LAUNCH"] = options["launch_pdl"] = not INTERPRETED and launch.get_compute_capability() >= 90
    return launch.bind_launch(kernel, program_count, *args, **options)


def copy_coverage(coverage: Tensor | None, source_mask: Tensor | None, out: Tensor) -> None:
    """Copies a coverage tensor [R,S] or its gradient to `out`, with zeros at padding. None is treated as zeros."""
    row_count, length = out.shape
    beam_count = 1 if source_mask is None else row_count // len(source_mask)
    inputs = make_view(coverage), make_view(source_mask)
    launch.launch_kernel(_copy_coverage, row_count, *inputs, out, beam_count, length, BLOCK=512)


@triton.jit(do_not_specialize=["beam_count", "length"])
def _copy_coverage(coverage, source_mask, out, beam_count, length, BLOCK: tl.constexpr):
    row = get_program_id()
    for start in range(0, length, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        valid = get_valid_mask(source_mask, row // beam_count, positions, length)
        values = load_float(coverage, (row, positions), valid)
        tl.store(out + row * length + positions, values, positions < length)


@triton.jit
def wait_for_previous_kernel(DEPENDENT_LAUNCH: tl.constexpr):
    """Must precede every global memory access. It lets the next kernel start and run up to this same call."""
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def is_valid_step(target_lengths, rows, step, row_count):
    """Returns which `rows` are in range and have a target at `step`."""
    is_valid = rows < row_count
    if target_lengths is not None:
        is_valid = is_valid & (step < tl.load(get_pointers(target_lengths, (rows,)), is_valid, 0))
    return is_valid


@triton.jit
def get_valid_length(target_lengths, row, step, length):
    """Returns `length` if `row` has a target at `step`, and otherwise 0."""
    return tl.where(is_valid_step(target_lengths, row, step, row + 1), length, 0)
