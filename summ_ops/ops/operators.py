"""Registers backend calls as `torch.library` operators, for autograd, torch.compile and torch.export."""

import functools
import inspect
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from summ_ops.backends import get_kernels
from summ_ops.ops import torch_compat
from summ_ops.ops.interop.flop_counts import register_flop_formula
from summ_ops.ops.interop.function_transforms import register_vmap, run_transformed
from summ_ops.ops.interop.import_hooks import call_after_import
from summ_ops.ops.interop.onnx_export import register_onnx_decomposition

Outputs = Tensor | tuple[Tensor | None, ...]
# `x.new_empty(x.shape)`, in half the time.
allocate_like = functools.partial(torch.empty_like, memory_format=torch.contiguous_format)


def _compute_revision(directory: Path) -> str:
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sorted(directory.rglob('*.py')))):08x}"


# Inductor's cache key covers a graph's calls, but not the output shapes and backward formulas that this package
# defines. In a compiled graph, this checksum is appended to the `backend` argument to invalidate stale entries.
_REVISION = _compute_revision(Path(__file__).parent)


@functools.cache
def _strip_revision(backend: str) -> str:
    return backend.partition(" ")[0]


class _NoOpKernels:
    """A backend that launches nothing, so that a function only allocates its outputs, as fake tensors require."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: None


class Operator:
    """Registers `function(kernels, *args)`, which allocates outputs and calls kernels to fill them, as an operator.

    The operator takes `(*args, backend)`, and its first tensor determines the device and dtype. It can return only
    tensors, so an empty tensor represents None. An eager call bypasses the dispatcher if it can, which halves its
    fixed cost. `torch.library.custom_op` is not used, because its first call imports dynamo, which takes over a second.

    A saved exported program refers to arguments by name and by position. So `schema_names` maps each renamed parameter
    of `function` to its name in the schema, and a new parameter has a default, which puts it after `backend` there.
    """

    def __init__(self, name: str, function: Callable[..., Outputs], schema_names: dict[str, str]) -> None:
        self.name, self._function = name, function
        self._apply_with_autograd: Callable[..., Any] | None = None
        signature = inspect.signature(function)
        self._parameter_names = [*list(signature.parameters)[1:], "backend"]
        self._defaults = tuple(item.default for item in signature.parameters.values() if item.default is not item.empty)
        self._backend_index = len(signature.parameters) - 1 - len(self._defaults)  # in the schema
        schema = _infer_schema(signature, schema_names, self._backend_index)
        torch.library.define(f"summ_ops::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(
            f"summ_ops::{name}", "default", lambda *args: self._run_kernels(*self.from_schema_order(args))
        )
        torch.library.register_fake(f"summ_ops::{name}", self._run_fake)
        self.overload = getattr(torch.ops.summ_ops, name).default
        # As passed to `register_autograd`.
        self.setup_context: Callable[..., None] | None = None
        self.compute_grads: Callable[..., Any] | None = None
        register_vmap(self)
        call_after_import("torch.onnx", functools.partial(register_onnx_decomposition, self))
        call_after_import("torch.utils.flop_counter", functools.partial(register_flop_formula, self))

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._dispatch((*args[:-1], f"{args[-1]} {_REVISION}"))
        if not torch_compat.can_bypass_dispatcher(args):
            return self._dispatch(args)
        if torch.is_grad_enabled() and torch_compat.any_requires_grad(*args):
            return (self._apply_with_autograd or self.call_overload)(*args)
        return self._run_kernels(*args)

    def call_overload(self, *args: Any) -> Any:
        return self.overload(*args[: self._backend_index], args[-1], *args[self._backend_index : -1])

    def from_schema_order(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Moves `backend` to the end, and restores the trailing defaults that the dispatcher omits."""
        required, backend, optional = (
            args[: self._backend_index],
            args[self._backend_index],
            args[self._backend_index + 1 :],
        )
        return *required, *optional, *self._defaults[len(optional) :], backend

    def bind_arguments(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """Maps the parameter names of `function`, and `backend`, to the values in `args`."""
        return dict(zip(self._parameter_names, args, strict=True))

    def run_with(self, kernels: object, *args: Any) -> Outputs:
        """Calls `function` with `kernels`, whatever backend `args` names."""
        return _replace_none_with_empty(self._function(kernels, *args[:-1]), _find_first_tensor(args))

    def register_autograd(
        self, setup_context: Callable[..., None], compute_grads: Callable[..., Any], *, double_backward: bool = False
    ) -> None:
        """Like `torch.library.register_autograd`, but double backward raises unless `double_backward` is True.

        `compute_grads(ctx, *grads)` gets None for each output with no gradient, and is skipped if all are None. It
        returns the gradients of the leading inputs, of which those that autograd does not need are dropped.
        """
        self.setup_context, self.compute_grads = setup_context, compute_grads

        def save_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
            ctx.set_materialize_grads(False)
            setup_context(ctx, inputs, output)

        def forward(ctx: Any, *args: Any) -> Outputs:
            outputs = self._run_kernels(*args)
            save_context(ctx, args, outputs)
            return outputs

        def save_dispatched_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
            save_context(ctx, self.from_schema_order(inputs), output)

        def backward(ctx: Any, *grads: Tensor | None, is_dispatched: bool = False) -> tuple[Tensor | None, ...]:
            if torch.is_grad_enabled() and not double_backward:
                reject_double_backward(f"summ_ops::{self.name}")
            if True not in [grad is not None for grad in grads]:
                return (None,) * len(ctx.needs_input_grad)
            input_grads = compute_grads(ctx, *grads)
            if is_dispatched:
                input_grads = *input_grads[: self._backend_index], None, *input_grads[self._backend_index :]
            return tuple([input_grads[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad)])

        dispatched_backward = functools.partial(backward, is_dispatched=True)
        torch.library.register_autograd(self.overload, dispatched_backward, setup_context=save_dispatched_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self.name.title().replace("_", ""), (torch.autograd.Function,), methods)
        # The C++ `apply`. torch 2.11 wraps it in Python for functorch, whose tensors never bypass the dispatcher.
        self._apply_with_autograd = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def _dispatch(self, args: tuple[Any, ...]) -> Any:
        if any(type(arg).__name__ == "DTensor" for arg in args):  # by name, because importing the class is slow
            from summ_ops.ops.interop.dtensor import run_sharded

            return run_sharded(self, args)
        if not torch.compiler.is_compiling() and torch_compat.is_vmap_or_grad_active():
            return run_transformed(self, args)
        return self.call_overload(*args)

    def _run_kernels(self, *args: Any) -> Outputs:
        first = args[0] if args[0] is not None else _find_first_tensor(args)
        device = first.device
        kernels = get_kernels(_strip_revision(args[-1]), device, first.dtype)
        if first.is_cuda and device.index != torch_compat.get_current_cuda_device():
            with torch.cuda.device(device):
                return self._run_kernels(*args)
        _check_storage(self.name, args)
        with torch_compat.disable_autocast():
            return _replace_none_with_empty(self._function(kernels, *args[:-1]), first)

    def _run_fake(self, *args: Any) -> Outputs:
        return self.run_with(_NoOpKernels(), *self.from_schema_order(args))


def define_operator(name: str, **schema_names: str) -> Callable[[Callable[..., Outputs]], Operator]:
    return functools.partial(Operator, name, schema_names=schema_names)


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether backward may run. An operator cannot read the grad mode, so callers pass this as an argument."""
    return torch.is_grad_enabled() and True in [tensor is not None and tensor.requires_grad for tensor in tensors]


def reject_double_backward(name: str) -> None:
    """Raises in a backward pass with `create_graph=True`, whose graph would silently lack the second derivative."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name} does not support double backward (create_graph=True)")


def require_saved_activations(name: str, saved_activations: Tensor) -> None:
    """Raises for a graph that was captured with gradients disabled, and so never saves activations."""
    if saved_activations.dim() == 1:  # the empty tensor that represents None
        raise RuntimeError(f"{name} was captured with gradients disabled: capture it with them enabled to run backward")


def select_input_grads(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """One result for each input: its entry in `grads` if autograd needs it, and otherwise None."""
    return tuple([grads[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad)])


def _infer_schema(signature: inspect.Signature, schema_names: dict[str, str], backend_index: int) -> str:
    def schema_prototype() -> None: ...

    output_count = len(get_args(signature.return_annotation))
    parameters = [item.replace(name=schema_names.get(name, name)) for name, item in signature.parameters.items()]
    parameters.insert(
        1 + backend_index, inspect.Parameter("backend", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=str)
    )
    schema_prototype.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        parameters[1:],
        return_annotation=tuple[(Tensor,) * output_count] if output_count else Tensor,  # type: ignore[misc]
    )
    return torch.library.infer_schema(schema_prototype, mutates_args=())


def _check_storage(name: str, args: tuple[Any, ...]) -> None:
    """Raises for a tensor whose storage was resized to 0 bytes. Its address is then its offset from a null pointer."""
    tensors = [arg for arg in args if type(arg) in torch_compat.DENSE_TENSOR_TYPES]
    for arg, address, offset in zip(
        tensors, map(Tensor.data_ptr, tensors), map(Tensor.storage_offset, tensors), strict=True
    ):
        if address == offset * arg.itemsize and arg.numel() and not arg.is_meta:
            raise RuntimeError(
                f"summ_ops::{name} received a tensor of shape {list(arg.shape)} whose storage has been freed. FSDP "
                "frees a parameter outside the forward of the module that owns it: use it only there, or copy it."
            )


def _find_first_tensor(args: tuple[Any, ...]) -> Tensor:
    return next(arg for arg in args if arg is not None)


def _replace_none_with_empty(outputs: Outputs, like: Tensor) -> Outputs:
    if type(outputs) is not tuple:
        return outputs
    return tuple([like.new_empty(0) if tensor is None else tensor for tensor in outputs])
