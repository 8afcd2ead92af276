"""Compares each op with eager PyTorch, by time and by error against the same formula in float64."""

import logging
import math
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

import summ_ops
from summ_ops.recipes import eager

B, T, S, A, E, V = 8, 32, 400, 256, 256, 20_000
BEAM_ROWS = 64
_SECONDS_PER_TIMING = 1.0

Inputs = dict[str, Tensor]


def _run_attention(ops: ModuleType, inputs: Inputs) -> Tensor:
    output = ops.pointer_attention(**inputs)
    torch.autograd.grad(output.context.sum() + output.coverage_loss.sum(), list(inputs.values()))
    return output.context


def _run_loss(ops: ModuleType, inputs: Inputs) -> Tensor:
    loss = ops.copy_loss(**inputs)
    torch.autograd.grad(loss, [tensor for tensor in inputs.values() if tensor.requires_grad])
    return loss


@torch.no_grad()
def _run_log_probs(ops: ModuleType, inputs: Inputs) -> Tensor:
    return ops.copy_log_probs(**inputs)


def _build_cases() -> list[tuple[str, str, Callable[[ModuleType, Inputs], Tensor], Inputs]]:
    generator = torch.Generator().manual_seed(0)
    normal = partial(torch.randn, generator=generator)
    ids = partial(torch.randint, V + S // 20, generator=generator)
    source_ids = ids((B, S))
    attention = {
        "query": normal(B, T, A),
        "keys": normal(B, S, A),
        "values": normal(B, S, A),
        "score_weight": normal(A) / math.sqrt(A),
        "coverage_weight": normal(A),
    }
    loss = {
        "hidden": normal(B, T, E),
        "weight": normal(V, E) / math.sqrt(E),
        "bias": normal(V),
        "copy_scores": normal(B, T, S),
        "source_ids": source_ids,
        "target_ids": source_ids[:, :T],
        "gate": normal(B, T),
    }
    log_probs = {
        "logits": normal(BEAM_ROWS, 1, V),
        "copy_scores": normal(BEAM_ROWS, 1, S),
        "source_ids": ids((BEAM_ROWS, S)),
        "gate": normal(BEAM_ROWS, 1),
    }
    return [
        ("pointer_attention", "forward and backward", _run_attention, attention),
        ("copy_loss", "forward and backward", _run_loss, loss),
        ("copy_log_probs", f"{BEAM_ROWS} beams, one step", _run_log_probs, log_probs),
    ]


def _convert_inputs(inputs: Inputs, device: torch.device, dtype: torch.dtype) -> Inputs:
    return {
        name: tensor.to(device, dtype, copy=True).requires_grad_() if tensor.is_floating_point() else tensor.to(device)
        for name, tensor in inputs.items()
    }


def _measure_milliseconds(function: Callable[[], Tensor]) -> float:
    # Timer imports cpp_extension, which warns on a machine that has nvcc but no GPU. Before Python 3.15, a
    # module-level import would print that warning for every command.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    from torch.utils.benchmark import Timer

    timer = Timer("function()", globals={"function": function}, num_threads=torch.get_num_threads())
    return 1e3 * timer.blocked_autorange(min_run_time=_SECONDS_PER_TIMING).median


def _compute_max_error(result: Tensor, expected: Tensor) -> float:
    # Equal infinities, the log-probabilities of unused ids, are no error.
    return torch.where(result == expected, 0, result - expected).abs().max().item()


def show_timings(device: torch.device) -> None:
    print(f"float32, batch {B}, {T} steps, source length {S}, width {A}, vocabulary {V:,}")
    print(f"{'':40}{'time, ms':>17}{'':10}{'error vs float64':>19}")
    print(f"{'':40}{'fused':>8}{'eager':>9}{'speedup':>10}{'fused':>10}{'eager':>9}", flush=True)
    for name, description, run_case, inputs in _build_cases():
        expected = run_case(eager, _convert_inputs(inputs, device, torch.float64))
        functions = [
            partial(run_case, ops, _convert_inputs(inputs, device, torch.float32)) for ops in (summ_ops, eager)
        ]
        fused_error, eager_error = (
            _compute_max_error(function(), expected) for function in functions
        )  # also the warm-up
        fused_time, eager_time = map(_measure_milliseconds, functions)
        times = f"{fused_time:8.2f}{eager_time:9.2f}{eager_time / fused_time:9.1f}x"
        print(f"{name:19}{description:21}{times}{fused_error:10.0e}{eager_error:9.0e}", flush=True)
