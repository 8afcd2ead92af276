"""Decides whether a fused op may read a module's weights instead of calling the module."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from summ_ops.nn.linear import Linear
from summ_ops.ops import torch_compat
from summ_ops.ops.gpu_inference import try_add_layer_norm


def is_plain_module(module: nn.Module, *forwards: Callable[..., Any]) -> bool:
    """Whether calling `module` would run one of `forwards` and nothing else: no hook, override or wrapper."""
    is_overridden = type(module).forward not in forwards or "forward" in module.__dict__
    return not (is_overridden or torch_compat.has_any_hooks(module))


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether calling `layer` would compute only `linear(input, layer.weight, layer.bias)`, on dense tensors."""
    if not is_plain_module(layer, Linear.forward, nn.Linear.forward):
        return False
    # Reading a parametrized weight would compute it, and update the parametrization's state. A quantized or sharded
    # weight is a tensor subclass, which has its own implementation of `linear`.
    parameters = torch_compat.get_registered_parameters(layer)
    return True not in [hasattr(parameter, "__tensor_flatten__") for parameter in parameters]


def add_and_normalize(norm: nn.Module, input: Tensor, residual: Tensor) -> Tensor:
    """Returns `norm(input + residual)`, which is one kernel for a plain LayerNorm in inference on a GPU."""
    output = None
    if input.is_cuda and isinstance(norm, nn.LayerNorm) and is_plain_module(norm, nn.LayerNorm.forward):
        output = try_add_layer_norm(input, residual, norm.weight, norm.bias, norm.eps)
    return norm(input + residual) if output is None else output
