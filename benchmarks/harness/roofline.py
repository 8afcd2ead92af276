"""Roofline estimates: lower bounds on a row's time, from its work and the throughput measured on this machine."""

import functools

import torch
import torch.nn.functional as F

from benchmarks.harness.cases import DEVICE, Work
from benchmarks.harness.measurement import measure_seconds
from summ_ops.ops.int8_linear import Int8Weight
from summ_ops.ops.linear import linear

# A CPU has no exp or tanh instruction: float32 accuracy takes a range reduction and a polynomial of degree 5.
MULTIPLY_ADDS_PER_TRANSCENDENTAL = 8
_max_rates = {}


def count_additive_attention_work(pair_count, attention_size, value_size, backward):
    """`pair_count` counts (target step, valid source position) pairs. The backward pass recomputes tanh."""
    flops = 2 * pair_count * value_size * (3 if backward else 1)
    return Work(flops, pair_count * attention_size * (2 if backward else 1))


def count_dot_attention_work(pair_count, head_size, backward):
    """`pair_count` counts unmasked (query, key) pairs. Forward takes two GEMMs, and backward five."""
    return Work(2 * pair_count * head_size * (7 if backward else 2), pair_count * (2 if backward else 1))


def count_window_pairs(length, radius):
    return length * length - max(length - radius, 0) * max(length - radius - 1, 0)


def count_linear_work(token_count, weight_count, backward):
    """Forward takes one GEMM, and backward two."""
    return Work(2 * token_count * weight_count * (3 if backward else 1))


def count_loss_work(token_count, hidden_size, vocab_size, backward):
    softmax_work = Work(transcendentals=token_count * vocab_size)
    return count_linear_work(token_count, hidden_size * vocab_size, backward) + softmax_work


def count_matrix_weights(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters() if weight.dim() == 2)


def estimate_roofline_times(work, traffic, dtype, *, remeasure=False):
    """Returns the seconds that each resource needs for `work` and `traffic` bytes. The roofline is their maximum.

    Other load on the machine lowers a measured rate and loosens the bound, so each rate is the maximum in the run.
    """

    def get_rate(measure_rate, *arguments):
        key = measure_rate, *arguments
        if remeasure or key not in _max_rates:
            _max_rates[key] = max(_max_rates.get(key, 0), measure_rate(*arguments))
        return _max_rates[key]

    gemm_rate = get_rate(measure_gemm_rate, torch.float32)  # half precision can be converted to float32
    if dtype == torch.int8:
        gemm_rate = max(gemm_rate, get_rate(measure_int8_gemm_rate))
    elif dtype != torch.float32 and (DEVICE == "cuda" or has_onednn_gemm(dtype)):
        gemm_rate = max(gemm_rate, get_rate(measure_gemm_rate, dtype))
    if DEVICE == "cuda":  # tensor cores and special function units run concurrently
        times = {"gemm": work.flops / gemm_rate, "exp": work.transcendentals / get_rate(measure_transcendental_rate)}
    else:
        polynomial_flops = 2 * MULTIPLY_ADDS_PER_TRANSCENDENTAL * work.transcendentals
        times = {"arithmetic": work.flops / gemm_rate + polynomial_flops / get_rate(measure_gemm_rate, torch.float32)}
    return times | {"memory": measure_copy_seconds(traffic) if traffic else 0}


def estimate_phase_seconds(phases, dtype, *, remeasure):
    """Returns the roofline time of sequential `phases`, each a pair of its work and the bytes that it reads."""
    bandwidth = measure_read_bandwidth(min(max(byte_count for _, byte_count in phases), 2**29))
    estimate_roofline_times(Work(), 0, dtype, remeasure=remeasure)
    return sum(
        max(*estimate_roofline_times(work, 0, dtype).values(), byte_count / bandwidth) for work, byte_count in phases
    )


def measure_min_seconds(call, rounds=10):
    return min(measure_seconds(call) for _ in range(rounds))


def measure_read_bandwidth(byte_count):
    """Returns bytes per second for a working set of about `byte_count`, which may fit in a cache."""
    matrix = torch.ones(max(byte_count // 4096, 256), 1024, device=DEVICE)
    with torch.no_grad():
        calls = matrix.sum, lambda: F.linear(matrix[:1], matrix), lambda: linear(matrix[:1], matrix)
        return matrix.nbytes / min(map(measure_min_seconds, calls))


def measure_gemm_rate(dtype):
    """Returns the FLOP/s of torch's fastest GEMM."""
    size = 8192 if DEVICE == "cuda" else 1536
    left, right, output = torch.randn(3, size, size, device=DEVICE, dtype=dtype)
    calls = [lambda: torch.mm(left, right, out=output), lambda: torch.mm(left, right.T, out=output)]
    if DEVICE == "cpu" and torch.backends.mkldnn.is_available():
        calls.append(functools.partial(F.linear, left.to_mkldnn(), right.to_mkldnn()))
    return 2 * size**3 / min(measure_min_seconds(call, rounds=5) for call in calls)


def measure_int8_gemm_rate():
    """Returns the operations per second of the faster CPU GEMM: oneDNN's, whose sums may saturate, or ours."""
    size, onednn = 1536, torch.ops.onednn
    values, scales, zero_points = torch.randn(size, size), torch.ones(size), torch.zeros(size, dtype=torch.int64)
    weight = Int8Weight.quantize(values)
    calls = [lambda: linear(values, weight)]
    if torch.backends.mkldnn.is_available():
        operands = weight.codes, 1.0, 0, onednn.qlinear_prepack(values.to(torch.int8), None), scales, zero_points
        calls.append(lambda: onednn.qlinear_pointwise(*operands, None, 1.0, 0, torch.float32, "none", [], ""))
    return 2 * size**3 / min(measure_min_seconds(call, rounds=5) for call in calls)


def has_onednn_gemm(dtype):
    if not torch.backends.mkldnn.is_available():
        return False
    onednn = torch.ops.mkldnn
    return onednn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else onednn._is_mkldnn_fp16_supported()


def measure_transcendental_rate():
    """Returns exp2 evaluations per second on a GPU, in a compute-bound kernel."""
    values, depth = torch.rand(2**24, device=DEVICE), 64

    @torch.compile
    def apply_exp2_chain(values):
        for _ in range(depth):
            values = (-values).exp2()
        return values

    return depth * len(values) / measure_min_seconds(lambda: apply_exp2_chain(values))


def measure_copy_seconds(traffic):
    """Times a copy that reads and writes `traffic` bytes in total, so that its working set equals the row's."""
    source, destination = torch.ones(2, traffic // 8, device=DEVICE)
    return measure_min_seconds(lambda: destination.copy_(source))
