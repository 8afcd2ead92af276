"""Describes everything that a captured decode step depends on, so that a graph is reused only where it is valid.

A graph records addresses and the result of all Python code. So the signature has the address of each weight, the shape
of each state tensor, and every other value that is reachable from the state. Code from outside torch and this package
could read anything, so it has no signature.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from summ_ops.backends import get_requested_backend
from summ_ops.ops.torch_compat import DENSE_TENSOR_TYPES, has_any_hooks

_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers"}


class NoSignatureError(Exception):
    """The step depends on something whose changes cannot be detected."""


class StateTraversal:
    """Replaces each tensor that is reachable from `roots` with `replace(index, tensor)`, and describes the rest.

    Attributes:
        signature: The structure of the state, with its scalars and the shapes of its tensors.
        modules: The modules that the state refers to, which are not traversed.
        byte_count: The total size of the tensors.
    """

    def __init__(self, roots: Iterable[object], replace: Callable[[int, Tensor], Tensor]) -> None:
        self._replace, self._parts = replace, list[Any]()
        self._visited: dict[int, tuple[int, object]] = {}  # holds each object, so that its id is not reused
        self.modules: list[nn.Module] = []
        self.byte_count = 0
        for root in roots:
            self._visit(root)
        self.signature = tuple(self._parts)

    def _visit(self, value: Any) -> Any:
        """Returns the replacement of `value`. A mutable container is updated in place, which frees its old tensors."""
        parts = self._parts
        if type(value) in DENSE_TENSOR_TYPES:
            parts.append((value.shape, value.dtype, value.device))
            self.byte_count += value.numel() * value.itemsize
            return self._replace(len(parts), value)
        parts.append(type(value))
        if isinstance(value, tuple):
            parts.append(len(value))
            return getattr(value, "_make", type(value))([self._visit(item) for item in value])
        if isinstance(value, functools.partial):
            function, args, keywords = self._visit((value.func, value.args, value.keywords))
            return functools.partial(function, *args, **keywords)
        if isinstance(value, nn.Module):
            self.modules.append(value)
            parts.append(id(value))
        elif isinstance(value, types.MethodType):
            parts.append(_describe_constant(value.__func__, self.modules))
            self._visit(value.__self__)
        elif isinstance(value, list | dict) or _is_state_object(value):
            self._visit_container(value)
        else:
            parts.append(_describe_constant(value, self.modules))
        return value

    def _visit_container(self, value: Any) -> None:
        if id(value) in self._visited:
            self._parts.append(self._visited[id(value)][0])
            return
        self._visited[id(value)] = len(self._visited), value
        items = value if isinstance(value, list | dict) else vars(value)
        keys = range(len(items)) if isinstance(items, list) else list(items)
        self._parts.append(tuple([_describe_constant(key, self.modules) for key in keys]))
        for key in keys:
            items[key] = self._visit(items[key])


def describe_modules(modules: Iterable[nn.Module]) -> Hashable:
    """Describes the classes, attributes and weights' addresses of `modules` and of every module that they refer to."""
    pending, descriptions = list(modules), dict[int, Any]()
    while pending:
        if id(module := pending.pop()) in descriptions:
            continue
        if has_any_hooks(module) or not _is_library_module(type(module).__module__):
            raise NoSignatureError
        attributes = {name: value for name, value in vars(module).items() if name not in _MODULE_BOOKKEEPING}
        children = _describe_constant(vars(module)["_modules"], pending)
        descriptions[id(module)] = type(module), type(module).forward, children, _describe_constant(attributes, pending)
    return tuple(descriptions.items())


def describe_settings() -> Hashable:
    """Describes the global settings that select kernels."""
    if torch.is_autocast_enabled("cuda"):  # a graph would read cached casts of the weights, which autocast then frees
        raise NoSignatureError
    matmul = torch.backends.cuda.matmul
    return (
        get_requested_backend(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
    )


def _describe_constant(value: Any, modules: list[nn.Module]) -> Hashable:
    """Describes a tensor by its address. A module is appended to `modules`, so that no description keeps it alive."""
    if type(value) in _SCALAR_TYPES:
        return value
    if type(value) in DENSE_TENSOR_TYPES and value.layout == torch.strided:
        return value.data_ptr(), value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, nn.Module):
        modules.append(value)
        return id(value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    elif isinstance(value, functools.partial):
        value = value.func, value.args, value.keywords
    elif dataclasses.is_dataclass(value) and _is_library_module(type(value).__module__):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return tuple([_describe_constant(item, modules) for item in value])
    if isinstance(value, types.BuiltinFunctionType) and _is_library_module(value.__module__):
        return value
    # `functools.wraps` copies `__module__`, but not `__globals__`.
    if isinstance(value, types.FunctionType) and _is_library_module(value.__globals__.get("__name__")):
        if hasattr(value, "__wrapped__"):
            return value.__code__, _describe_constant(value.__wrapped__, modules)
        if value.__code__.co_freevars in ((), ("__class__",)):
            return value
    raise NoSignatureError


def _is_state_object(value: object) -> bool:
    return hasattr(value, "__dict__") and type(value).__module__.startswith("summ_ops.")


def _is_library_module(name: str | None) -> bool:
    return str(name).partition(".")[0] in ("torch", "summ_ops")
