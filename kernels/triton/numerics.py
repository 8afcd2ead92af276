"""Float32 math in which -inf marks a masked element and never produces NaN, while a NaN input propagates."""

import math

import triton
import triton.language as tl

from summ_ops.kernels.triton.launch import INTERPRETED

INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(math.log2(math.e))
_HAS_ASSEMBLY = tl.constexpr(not INTERPRETED)


@triton.jit
def compute_exp(x):
    """Computes `tl.exp` in half the instructions, by flushing results below 2^-126 to 0."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def compute_tanh(x, input_dtype: tl.constexpr):
    """Uses `tanh.approx` for half-precision inputs, since its relative error of 2^-11 equals float16's."""
    if _HAS_ASSEMBLY and input_dtype != tl.float32:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:  # libdevice's tanh has a branch for each element
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        result = tl.where(tl.abs(x) < 0.3, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
    return result


@triton.jit
def create_accumulator(shape: tl.constexpr):
    """Returns zeros that the compiler cannot constant-fold, to initialize the accumulator of a `tl.dot` loop.

    The compiler would forward a constant to the path that skips the loop, and ptxas would then serialize every `wgmma`.
    """
    zeros = tl.full(shape, 0.0, tl.float32)
    if _HAS_ASSEMBLY:
        zeros = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [zeros], tl.float32, is_pure=False, pack=1)
    return zeros


@triton.jit
def gather_floats(pointers):
    """Loads float32 in the layout of its consumer. `tl.load` would use its own, and convert through shared memory."""
    if _HAS_ASSEMBLY:
        addresses = [pointers.to(tl.int64)]
        values = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", addresses, tl.float32, is_pure=True, pack=1
        )
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def get_safe_max(row_max):
    """Returns the value to subtract before `exp`: `row_max`, or 0 if every element is masked."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def get_safe_sum(row_sum):
    """Returns the softmax denominator: `row_sum`, or 1 if every element is masked."""
    return tl.where(row_sum == 0, 1.0, row_sum)


@triton.jit
def init_exp_sum():
    """Returns the initial online softmax state `(row_max, row_sum)`, which represents `exp(row_max) * row_sum`."""
    return tl.full((), -INF, tl.float32), tl.full((), 0.0, tl.float32)


@triton.jit
def update_exp_sum(row_max, row_sum, exponents, weights):
    """Adds `sum(weights * exp(exponents))` to an online softmax state."""
    new_max = tl.maximum(row_max, tl.max(exponents, 0))
    shift = get_safe_max(new_max)
    return new_max, row_sum * tl.exp(row_max - shift) + tl.sum(weights * tl.exp(exponents - shift), 0)


@triton.jit
def log_add_exp(a, b):
    """Returns `log(exp(a) + exp(b))` and the fraction of the sum that each term contributes."""
    shift = get_safe_max(tl.maximum(a, b))
    first, second = tl.exp(a - shift), tl.exp(b - shift)
    total = first + second
    divisor = get_safe_sum(total)
    return shift + tl.log(total), first / divisor, second / divisor
