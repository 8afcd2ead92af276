"""Every use of a private torch API in the ops, the layers and the models, so that a torch upgrade changes one file.

A function on the hot path is bound directly to torch's builtin, because a Python wrapper would add a call.
"""

import functools
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

DENSE_TENSOR_TYPES = (Tensor, nn.Parameter)
_DENSE_KEYS = "CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"

# The symbols of the dispatcher bypass. If one is missing, every call goes through the dispatcher.
try:
    any_requires_grad = torch._C._any_requires_grad
    _count_dispatch_modes = torch._C._len_torch_dispatch_stack
    _are_transforms_active = torch._C._are_functorch_transforms_active
    _is_profiler_enabled = torch._C._autograd._profiler_enabled
    _is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph
    _get_key_set, _get_key_bits = torch._C._dispatch_keys, torch._C.DispatchKeySet.raw_repr
    _dense_key_sets = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in _DENSE_KEYS]
    _SPECIAL_KEY_BITS = ~functools.reduce(int.__or__, map(_get_key_bits, _dense_key_sets))
    HAS_BYPASS = True
except AttributeError:
    HAS_BYPASS = False

disable_autocast = torch._C._DisableAutocast  # a context manager for all device types
# The public equivalents make two or more calls each. A CPU-only build of torch has no `_cuda_getDevice`.
is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
get_current_cuda_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def can_bypass_dispatcher(args: tuple[Any, ...]) -> bool:
    """Whether the dispatcher would only forward an eager call with `args` to its kernel.

    That requires no dispatch mode, tracer, functorch transform or profiler, and that each tensor stores its own
    values: it is not a subclass, a batched tensor, a lazy zero or a negated view.
    """
    if not HAS_BYPASS or _count_dispatch_modes() or is_jit_tracing() or _are_transforms_active():
        return False
    if _is_profiler_enabled() or (tensor_mask := _get_tensor_mask(*map(type, args))) is None:
        return False
    key_bits = map(_get_key_bits, map(_get_key_set, compress(args, tensor_mask)))
    return not functools.reduce(int.__or__, key_bits, 0) & _SPECIAL_KEY_BITS


@functools.lru_cache(1024)
def _get_tensor_mask(*types: type) -> list[bool] | None:
    """Which arguments are tensors, or None if any is a tensor subclass."""
    tensor_mask = [issubclass(argument_type, Tensor) for argument_type in types]
    return tensor_mask if set(compress(types, tensor_mask)).issubset(DENSE_TENSOR_TYPES) else None


def is_dispatch_intercepted() -> bool:
    """Whether a compiler, tracer or mode may record each operator, and so would miss a direct kernel call."""
    if torch.compiler.is_compiling() or not HAS_BYPASS:
        return True
    return _count_dispatch_modes() > 0 or is_jit_tracing() or _are_transforms_active()


def can_overwrite_saved(grad: Tensor) -> bool:
    """Whether the backward pass that received `grad` is the last reader of the tensors that only it saved."""
    if is_dispatch_intercepted() or _get_tensor_mask(type(grad)) is None:
        return False
    return not (_get_key_bits(_get_key_set(grad)) & _SPECIAL_KEY_BITS or _is_graph_retained())


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_transform_active() -> bool:
    """Whether forward-mode AD or a `torch.func` transform may be active."""
    return not HAS_BYPASS or forward_ad._current_level >= 0 or _are_transforms_active()


def is_vmap_or_grad_active() -> bool:
    """Whether a `torch.func` transform is active, and none is `functionalize`, which rejects autograd functions."""
    functorch = torch._C._functorch
    kinds = [interpreter.key() for interpreter in functorch.get_interpreter_stack() or ()]
    return bool(kinds) and functorch.TransformType.Functionalize not in kinds


def is_counting_flops() -> bool:
    """Whether an eager call is inside `FlopCounterMode`. This does not import its module, which is slow to load."""
    modes = () if torch.compiler.is_compiling() else _python_dispatch._get_current_dispatch_mode_stack()
    return "torch.utils.flop_counter" in [type(mode).__module__ for mode in modes]


def has_amx() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("amx_tile"))
    return torch.cpu._is_amx_tile_supported()


def get_backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def has_saved_tensor_hooks() -> bool:
    """True under activation checkpointing or offloading."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def get_tensor_version(tensor: Tensor) -> int:
    """The counter that each in-place write increments."""
    return tensor._version


def assert_on_device(condition: Tensor, message: str) -> None:
    """Asserts a scalar `condition` without a host sync: a RuntimeError on a CPU, a device-side assert on a GPU."""
    if torch.compiler.is_compiling() or not is_vmap_or_grad_active():
        torch._assert_async(condition, message)
        return
    with torch._C._DisableFuncTorch():  # the assertion has no batching rule, so it checks all slices at once
        torch._assert_async(torch.func.debug_unwrap(condition).all(), message)


def mark_constant_result[F: Callable[..., Any]](function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its slow import of dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def register_output_type[T: type](named_tuple: T) -> T:
    """Lets `torch.export` save a program that returns `named_tuple`. The saved name is independent of its module."""
    pytree._register_namedtuple(named_tuple, serialized_type_name=f"summ_ops.{named_tuple.__name__}")
    return named_tuple


def register_dataclass[T: type](dataclass: T) -> T:
    """Makes `dataclass` a pytree node, which is rebuilt by passing its fields to its constructor."""
    pytree.register_dataclass(dataclass, serialized_type_name=f"summ_ops.{dataclass.__name__}")
    return dataclass


def has_any_hooks(*modules: nn.Module) -> bool:
    """Whether calling one of `modules` would run a forward or backward hook, including a global one."""
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
    forward_hooks = module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks
    return len(forward_hooks or module_globals._global_backward_hooks or module_globals._global_backward_pre_hooks) > 0


def get_registered_parameters(module: nn.Module) -> Iterable[Tensor | None]:
    """The direct parameters of `module`, including those that are None. It evaluates no parametrization."""
    return module._parameters.values()


def get_checkpoint_offset(tensor: torch.Tensor) -> int | None:
    """Returns the offset in its file of the storage of a tensor that `torch.load` mapped to the meta device."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
