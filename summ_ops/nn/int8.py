"""Inference-only layers with int8 weights, and the replacement of a model's float layers with them."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from summ_ops.ops.int8_linear import Int8Weight, int8_linear


def is_int8(dtype: object) -> bool:
    """Whether the `dtype` argument of a loader requests int8 weights."""
    return dtype in ("int8", torch.int8)


def reject_for_int8(action: str) -> NoReturn:
    raise ValueError(f'A model loaded with dtype="int8" cannot {action}. Load its checkpoint with a float dtype.')


class Int8Module(nn.Module):
    """A layer whose weight is not a parameter. It refuses each operation that would silently skip the weight."""

    def __init__(self, weight: Int8Weight) -> None:
        super().__init__()
        self.weight, self.training = weight, False

    def extra_repr(self) -> str:
        return f"weight=[{len(self.weight.scales)}, {self.weight.width}]"

    def train(self, mode: bool = True) -> Self:
        if mode:
            reject_for_int8("be trained")
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        converted = fn(self.weight.scales)
        if not converted.is_cpu:
            reject_for_int8(f"move to {converted.device}, because it runs only on a CPU")
        if converted.dtype != torch.float32:
            reject_for_int8(f"be converted to {converted.dtype}")
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, *args: Any) -> None:
        reject_for_int8("be saved, because its weights are rounded")


class Int8Linear(Int8Module):
    def __init__(self, weight: Int8Weight, bias: nn.Parameter | None) -> None:
        super().__init__(weight)
        self.bias = bias

    def forward(self, input: Tensor) -> Tensor:
        return int8_linear(input, self.weight, self.bias)


class Int8Embedding(Int8Module):
    @property
    def num_embeddings(self) -> int:
        return len(self.weight.scales)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.dequantize(ids)


def install_int8_weight(model: nn.Module, name: str, weight: Int8Weight) -> None:
    """Replaces the parameter `name`. A module that is not a standard layer must pass the weight to `linear`."""
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    if isinstance(module, nn.Linear):
        model.set_submodule(module_name, Int8Linear(weight, module.bias))
    elif isinstance(module, nn.Embedding):
        model.set_submodule(module_name, Int8Embedding(weight))
    else:
        delattr(module, attribute)
        setattr(module, attribute, weight)
