"""A stand-in for a language model's logits, which turns the model's own `cross_entropy` call into `copy_loss`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.ops.arguments import get_accumulation_dtype
from summ_ops.ops.copy_loss import Reduction, copy_loss

_UNSUPPORTED_OPERATORS = (
    "add radd sub rsub rtruediv floordiv mod pow rpow matmul rmatmul imul itruediv neg abs "
    "lt le gt ge eq ne bool setitem"
)


def create_unsupported_error(model_name: str, reason: str) -> ValueError:
    return ValueError(f"use_fused_loss cannot reproduce the loss of {model_name}: {reason}. Use the unpatched model.")


@dataclasses.dataclass
class LossRequest:
    """The state that all `DeferredLogits` of one forward pass share."""

    model_name: str
    label_smoothing: float
    is_computed: bool = False


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DeferredLogits:
    """Represents `scale * x`, or `outer_scale * tanh(scale * x)`, for `x = linear(hidden, weight, bias)`.

    Each method is the exact equivalent of the tensor's, and any other operation raises `ValueError`. A model therefore
    gets either its own loss or an error.
    """

    request: LossRequest
    hidden: Tensor  # [...,E]
    weight: Tensor  # [V,E]
    bias: Tensor | None  # [V]
    dtype: torch.dtype
    scale: float = 1.0
    outer_scale: float | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.weight.shape[0]])

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Self:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        converted = self.hidden.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        if not converted.is_floating_point() or converted.device != self.device:
            self._reject(f"a conversion to {converted.dtype} on {converted.device}")
        return dataclasses.replace(self, dtype=converted.dtype)

    def reshape(self, *shape: Any) -> Self:
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
        vocab_size, width = self.weight.shape
        if sizes[-1] != vocab_size and (sizes[-1] != -1 or math.prod(sizes[:-1]) != math.prod(self.shape[:-1])):
            self._reject(f"a reshape from {list(self.shape)} to {list(sizes)}")
        return dataclasses.replace(self, hidden=self.hidden.reshape(*sizes[:-1], width))

    view = reshape

    def __getitem__(self, index: Any) -> Self:
        # Indexing `hidden` is equivalent only if it leaves the last dimension whole.
        items = index if isinstance(index, tuple) else (index,)
        indexed_count = sum(item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1 for item in items)
        reaches_vocabulary = indexed_count >= self.ndim or any(item is Ellipsis for item in items)
        if reaches_vocabulary and not (isinstance(items[-1], slice) and items[-1] == slice(None)):
            self._reject("an index into the vocabulary")
        return dataclasses.replace(self, hidden=self.hidden[index])

    def __mul__(self, factor: Any) -> Self:
        if not isinstance(factor, (int, float)) or factor <= 0:
            self._reject("a factor that is not a positive number")
        if self.outer_scale is None:
            return dataclasses.replace(self, scale=self.scale * factor)
        return dataclasses.replace(self, outer_scale=self.outer_scale * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Self:
        return self * (1 / divisor)

    def tanh(self) -> Self:
        if self.outer_scale is not None:
            self._reject("a second tanh")
        return dataclasses.replace(self, outer_scale=1.0)

    def compute_cross_entropy(
        self,
        target: Tensor,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        **other_options: Any,
    ) -> Tensor:
        """The equivalent of `F.cross_entropy(self, target, ...)`, with the request's label smoothing if it has any."""
        for name, value in other_options.items():
            if value is not None:
                self._reject(f"cross_entropy with {name}")
        if self.ndim != 2 or target.is_floating_point():
            self._reject(f"cross_entropy with {target.dtype} targets of shape {list(target.shape)}")
        # outer_scale * tanh(scale * x) is the softcap `outer_scale` of `outer_scale * scale * x`.
        hidden, bias, scale = self.hidden, self.bias, self.scale * (self.outer_scale or 1.0)
        if abs(scale - 1) > 1e-15:  # (1 / c) * c can differ from 1 by a rounding error
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        self.request.is_computed = True
        loss = copy_loss(
            *(hidden, self.weight, bias, None, None, target),
            ignore_index=ignore_index,
            label_smoothing=self.request.label_smoothing or label_smoothing,
            reduction=reduction,
            softcap=self.outer_scale,
        )
        return loss.to(get_accumulation_dtype(self.dtype))

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.cross_entropy and isinstance(args[0], cls):
            return args[0].compute_cross_entropy(*args[1:], **kwargs)
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        values = [*args, *kwargs.values()]
        values += [item for value in values if isinstance(value, (tuple, list)) for item in value]
        return next(value for value in values if isinstance(value, cls))._reject(function.__name__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Python and torch probe for their protocols
            raise AttributeError(name)
        self._reject(name)

    def _reject(self, operation: str) -> NoReturn:
        raise create_unsupported_error(self.request.model_name, f"it applies {operation} to the logits")

    def float(self) -> Self:  # defined last, because it shadows the type in annotations
        return self.to(torch.float32)


for _name in _UNSUPPORTED_OPERATORS.split():
    setattr(DeferredLogits, f"__{_name}__", lambda self, *_, name=_name: self._reject(name))
