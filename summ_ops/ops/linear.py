"""A linear layer for the cases in which torch's CPU GEMM is slow: few rows, half precision, and AMD's AVX-512."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.backends import find_backend_for_kernel, get_optional_kernels
from summ_ops.kernels.interface import MIN_ROWS_TO_PACK_WEIGHT, OptionalKernels
from summ_ops.ops import torch_compat
from summ_ops.ops.arguments import are_dense_cpu_tensors, is_autocast_applicable
from summ_ops.ops.deferred_gradients import GradientTape, Record, defer_gradients
from summ_ops.ops.gpu_inference import try_project_logits
from summ_ops.ops.int8_linear import Int8Weight, int8_linear
from summ_ops.ops.operators import define_operator, reject_double_backward

# Below these float32 sizes (weights in inference, multiply-adds in training), Python's overhead exceeds the gain.
_MIN_WEIGHT_COUNT, _MIN_COMPILED_WEIGHT_COUNT, _MIN_MULTIPLY_ADDS = 1 << 16, 1 << 15, 1 << 22
# From this many rows, a GEMM is compute-bound, and torch's bfloat16 GEMM on Intel AMX is faster.
_MIN_AMX_ROWS = 8
_HAS_AMX = torch_compat.has_amx()

_DeferredLayers = dict[object, tuple[Tensor, GradientTape]]


class _StepLoopState(threading.local):
    """Inside `step_loop`, `layers` holds each called layer's token and tape, keyed by its parameters' ids."""

    layers: _DeferredLayers | None = None


_step_loop = _StepLoopState()


def linear(
    input: Tensor, weight: Tensor | Int8Weight, bias: Tensor | None = None, *, unrounded: bool = False
) -> Tensor:
    """`torch.nn.functional.linear`, which also runs every call that the kernels do not support, and reports errors.

    With `unrounded` and gradients disabled, the kernel returns its float32 accumulators. A search needs this:
    bfloat16 rounds a logit of 16 to a multiple of 1/8, which creates ties between tokens.
    """
    if isinstance(weight, Int8Weight):
        return int8_linear(input, weight, bias)
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and torch_compat.is_jit_tracing():  # first, because a trace records each size that is read
        return F.linear(input, weight, bias)
    if unrounded and (logits := try_project_logits(input, weight, bias)) is not None:
        return logits
    is_faster = (_is_faster_when_compiled if is_compiling else _is_faster_when_eager)(input, weight)
    if not (is_faster and (backend := _find_linear_backend(input, weight, bias, unrounded))):
        return F.linear(input, weight, bias)
    rows = input if input.dim() == 2 else input.reshape(-1, weight.shape[1])
    if is_compiling or not torch.is_grad_enabled():
        output = _run_linear(rows, weight, bias, unrounded and not is_compiling, backend)
    elif (layers := _get_deferred_layers()) is not None and weight.requires_grad and _are_parameters(weight, bias):
        if (key := (id(weight), id(bias))) not in layers:
            tape, reduce = GradientTape(), functools.partial(_reduce_step_records, layers, key, backend)
            layers[key] = defer_gradients(tape, reduce, weight, bias), tape
        detached = weight.detach(), None if bias is None else bias.detach()
        output = _LinearFunction.apply(rows, *detached, *layers[key], backend)
    elif _is_matmul_faster(weight, backend):
        output = _LinearFunction.apply(rows, weight, bias, None, None, backend)
    else:
        return F.linear(input, weight, bias)
    return output if input.dim() == 2 else output.view(*input.shape[:-1], weight.shape[0])


@contextlib.contextmanager
def step_loop() -> Iterator[None]:
    """A context in which each `Linear` on a CPU computes its weight gradient in one GEMM for all of its calls.

    Without it, a decoder loop allocates and accumulates a full weight gradient at every step. It has no effect under
    `torch.compile` or activation checkpointing.

    Raises:
        RuntimeError: In a backward pass with `create_graph=True`.
    """
    if torch.compiler.is_compiling():
        yield
        return
    layers: _DeferredLayers = {}
    outer_layers = _step_loop.layers
    try:
        _step_loop.layers = layers
        yield
    finally:
        _step_loop.layers = outer_layers
        layers.clear()  # breaks the reference cycle through each token


def _get_deferred_layers() -> _DeferredLayers | None:
    """None under activation checkpointing, which may recompute a call outside the loop and needs the same path."""
    return None if _step_loop.layers is None or torch_compat.has_saved_tensor_hooks() else _step_loop.layers


def _are_parameters(*tensors: Tensor | None) -> bool:
    """Any other tensor may be freed during the loop, and its id reused."""
    return all(tensor is None or isinstance(tensor, torch.nn.Parameter) for tensor in tensors)


def _is_faster_when_eager(input: Tensor, weight: Tensor) -> bool:
    """This check runs first, so that a call that falls back to torch has little overhead."""
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor) and weight.is_cpu and weight.dim() == 2):
        return False
    weight_count, is_float32 = weight.numel(), weight.dtype == torch.float32
    if not torch.is_grad_enabled():
        if weight_count >= (_MIN_WEIGHT_COUNT if is_float32 else 1):  # in half precision, torch's overhead is higher
            return True
    elif _step_loop.layers is not None and weight_count >= _MIN_WEIGHT_COUNT and _get_deferred_layers() is not None:
        return True
    is_large = is_float32 and input.numel() * weight.shape[0] >= _MIN_MULTIPLY_ADDS
    return is_large and _has_fast_matmul(find_backend_for_kernel("matmul", weight))


def _is_faster_when_compiled(input: Tensor, weight: Tensor) -> bool:
    """Ignores the row count, which would add a guard. An exported graph keeps torch's operator."""
    if torch.compiler.is_exporting() or not (weight.is_cpu and weight.dim() == 2):
        return False
    backend = find_backend_for_kernel("matmul", weight)
    return weight.numel() >= _MIN_COMPILED_WEIGHT_COUNT and _is_matmul_faster(weight, backend)


def _find_linear_backend(input: Tensor, weight: Tensor, bias: Tensor | None, unrounded: bool) -> str | None:
    prefers_amx = _HAS_AMX and input.dtype == torch.bfloat16 and not unrounded  # torch's GEMM rounds its result
    is_supported = (
        (are_dense_cpu_tensors(input, weight) if bias is None else are_dense_cpu_tensors(input, weight, bias))
        and weight.dtype == input.dtype
        and input.shape[-1:] == weight.shape[1:]
        and (bias is None or (bias.dtype == input.dtype and bias.shape == weight.shape[:1]))
        and not (prefers_amx and input.numel() >= _MIN_AMX_ROWS * weight.shape[1])
        and not is_autocast_applicable(input)
    )
    return find_backend_for_kernel("linear", input) if is_supported else None


def _is_matmul_faster(right: Tensor, backend: str | None) -> bool:
    """Whether the backend's `matmul` supports the right operand `right`, and is faster than torch's."""
    return right.dtype == torch.float32 and right.numel() > 0 and _has_fast_matmul(backend)


@torch_compat.mark_constant_result
def _has_fast_matmul(backend: str | None) -> bool:
    return backend is not None and get_optional_kernels(backend).is_matmul_faster_than_torch()


@define_operator("linear")
def _run_linear(
    kernels: OptionalKernels, input: Tensor, weight: Tensor, bias: Tensor | None, unrounded: bool
) -> Tensor:
    rows = input.shape[0]
    out = input.new_empty(rows, weight.shape[0], dtype=torch.float32 if unrounded else None)
    has_many_rows = isinstance(rows, int) and rows >= MIN_ROWS_TO_PACK_WEIGHT  # a symbolic size would add a guard
    if has_many_rows and weight.dtype == torch.float32 and weight.numel() and kernels.is_matmul_faster_than_torch():
        kernels.matmul(input, weight.T, bias, out)
    else:
        kernels.linear(input, weight, bias, out)
    return out


@define_operator("matmul")
def _run_matmul(kernels: OptionalKernels, a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(a.shape[0], b.shape[1])
    kernels.matmul(a, b, None, out)
    return out


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.backend = inputs[-1]


def _run_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Runs only in a compiled graph, which eliminates the unused gradients."""
    input, weight = ctx.saved_tensors
    return _run_matmul(grad, weight, ctx.backend), _run_matmul(grad.T, input, ctx.backend), grad.sum(0)


_run_linear.register_autograd(_setup_context, _run_backward)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, token: Tensor | None, *state: Any) -> Any:
        # The empty tensor makes checkpointing raise if the recomputation runs torch's layer.
        ctx.save_for_backward(input.new_empty(0), input, weight)
        ctx.tape, ctx.backend = state
        return _run_linear(input, weight, bias, False, ctx.backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (_, input, weight), needs_input_grad = ctx.saved_tensors, ctx.needs_input_grad
        if ctx.tape is not None:
            reject_double_backward("step_loop")
            ctx.tape.add_record(grad, input.detach())
        grad_input = _run_backward_gemm(grad, weight, ctx.backend) if needs_input_grad[0] else None
        return grad_input, *_compute_parameter_grads(grad, input, needs_input_grad[1:], ctx.backend), None, None, None


def _reduce_step_records(
    layers: _DeferredLayers, key: object, backend: str, _: object, records: list[Record], needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    layers.pop(key, None)  # any later steps of the loop start a new graph
    grad, input = map(torch.cat, zip(*records, strict=True))
    return _compute_parameter_grads(grad, input, needed, backend)


def _compute_parameter_grads(
    grad: Tensor, input: Tensor, needed: tuple[bool, ...], backend: str
) -> tuple[Tensor | None, Tensor | None]:
    return _run_backward_gemm(grad.T, input, backend) if needed[0] else None, grad.sum(0) if needed[1] else None


def _run_backward_gemm(a: Tensor, b: Tensor, backend: str) -> Tensor:
    """Falls back to torch's GEMM, which supports double backward and the batched gradients of `is_grads_batched`."""
    is_direct = not (torch.is_grad_enabled() or torch_compat.is_dispatch_intercepted())
    is_supported = is_direct and are_dense_cpu_tensors(a) and torch_compat.has_storage(a)
    return _run_matmul(a, b, backend) if is_supported and _is_matmul_faster(b, backend) else a @ b
