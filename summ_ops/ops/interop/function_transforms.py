"""Runs an operator under `torch.func`: `vmap`, and first derivatives in reverse mode."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

if TYPE_CHECKING:
    from summ_ops.ops.operators import Operator


def run_transformed(operator: "Operator", args: tuple[Any, ...]) -> Any:
    """Calls `operator` while a transform is active."""
    return _run_differentiable(operator, lambda *args: _TransformedOperator.apply(*args, operator), *args)


def register_vmap(operator: "Operator") -> None:
    """Registers the batching rule for compiled and exported graphs, which call the overload directly."""

    def run_slice(*args: Any) -> Any:
        return _run_differentiable(operator, operator.call_overload, *operator.from_schema_order(args))

    torch.library.register_vmap(operator.overload, functools.partial(_map_slices, operator.name, run_slice))


def _run_differentiable(operator: "Operator", run: Callable[..., Any], *args: Any) -> Any:
    """A transformed tensor hides whether an outer level needs its gradient, so this prepares for every gradient."""
    if not torch.is_grad_enabled():
        return run(*args)
    arguments = operator.bind_arguments(args)
    if "save_activations" in arguments:
        arguments["save_activations"] = True
    if not arguments.get("is_reduced"):
        return run(*arguments.values())
    # A reduced loss computes its gradients during forward, whereas an unreduced one computes those that backward needs.
    arguments |= {"is_reduced": False, "needs_input_grad": [False] * len(arguments["needs_input_grad"])}
    losses, *placeholders = run(*arguments.values())
    return losses.sum(), *placeholders


def _map_slices(name: str, run: Callable[..., Any], info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    """A `vmap` rule that calls `run` on each slice, so any subset of the arguments may be mapped."""
    if info.batch_size == 0:
        raise ValueError(f"summ_ops::{name} does not support vmap over a dimension of size 0")
    slices = [
        arg.unbind(dim) if isinstance(dim, int) else [arg] * info.batch_size
        for arg, dim in zip(args, in_dims, strict=True)
    ]
    results = list(map(run, *slices))
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])


class _TransformedOperator(torch.autograd.Function):
    """Takes an operator's arguments, and then the operator. torch.func applies it once for each level."""

    @staticmethod
    def forward(*args: Any) -> Any:
        return args[-1].call_overload(*args[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.operator, ctx.tensor_inputs = inputs[-1], [arg for arg in inputs if isinstance(arg, Tensor)]
        if ctx.operator.setup_context is not None:
            ctx.set_materialize_grads(False)
            ctx.operator.setup_context(ctx, inputs[:-1], output)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.operator.compute_grads is None:
            raise RuntimeError(f"summ_ops::{ctx.operator.name} has no backward pass")
        if all(grad is None for grad in output_grads):
            return (None,) * len(ctx.needs_input_grad)
        grads = ctx.operator.compute_grads(ctx, *output_grads)
        # `torch.func.grad` always creates a graph, so the error must wait until that graph is differentiated.
        dependencies = *ctx.tensor_inputs, *output_grads
        return tuple(
            _SecondDerivativeError.apply(ctx.operator.name, grads[index], *dependencies)
            if needed and grads[index] is not None
            else None
            for index, needed in enumerate(ctx.needs_input_grad)
        )

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(f"summ_ops::{ctx.operator.name} does not support forward-mode derivatives")

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        return _map_slices(args[-1].name, _TransformedOperator.apply, info, in_dims, *args)


class _SecondDerivativeError(torch.autograd.Function):
    """The identity on a gradient, whose derivative by any of its dependencies raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, grad: Tensor, *dependencies: Tensor | None) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.operator_name = inputs[0]

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        raise RuntimeError(f"summ_ops::{ctx.operator_name} does not support double backward")
