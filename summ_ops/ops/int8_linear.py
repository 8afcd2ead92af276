"""Weights that are quantized to 8 bits, and the linear layer on them, for inference on a CPU."""

import dataclasses
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.backends import find_backend_for_kernel
from summ_ops.kernels.interface import OptionalKernels
from summ_ops.ops import torch_compat
from summ_ops.ops.operators import define_operator, needs_grad

_MAX_CODE, _ZERO_POINT = 127, 128  # x86 multiplies unsigned bytes by signed ones, and the activations are signed
_ROW_ALIGNMENT = 64  # the widest vector, so that the kernel's loop has no remainder
_ELEMENTS_PER_BLOCK = 1 << 18  # bounds the temporary float copies during quantization


@dataclasses.dataclass(frozen=True, eq=False)
class Int8Weight:
    """A matrix [V,E] whose row v is `(codes[v, :E] - 128) * scales[v]`.

    Attributes:
        codes: [V,P] uint8, where P is E rounded up to a multiple of 64.
        scales: [V] float32.
        width: E.
    """

    codes: Tensor
    scales: Tensor
    width: int

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        """Rounds each row of `weight` [V,E] to 255 levels. A row with NaN or infinity gets a non-finite scale."""
        row_count, width = weight.shape
        codes = weight.new_full((row_count, width + -width % _ROW_ALIGNMENT), _ZERO_POINT, dtype=torch.uint8)
        scales = weight.new_empty(row_count, dtype=torch.float32)
        block_rows = max(_ELEMENTS_PER_BLOCK // width, 1)
        for start in range(0, row_count, block_rows):
            rows = slice(start, start + block_rows)
            values = weight[rows].detach().float()
            scales[rows] = (values.abs().amax(1) / _MAX_CODE).clamp(min=torch.finfo(torch.float32).tiny)
            codes[rows, :width] = (values / scales[rows, None]).round_().add_(_ZERO_POINT)
        return cls(codes, scales, width)

    def __getitem__(self, rows: slice) -> "Int8Weight":
        return Int8Weight(self.codes[rows], self.scales[rows], self.width)

    def dequantize(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Returns the float32 rows at the indices `rows`, by default all."""
        return self.codes[rows][..., : self.width].float().sub_(_ZERO_POINT).mul_(self.scales[rows][..., None])


def int8_linear(input: Tensor, weight: Int8Weight, bias: Tensor | None = None) -> Tensor:
    """Returns `input @ weight.dequantize().T + bias` in float32, for `input` [...,E].

    The kernel rounds each activation to 8 bits, with scales that are never shared between rows.
    A call that needs a gradient, is exported or has no kernel evaluates the formula instead.

    Raises:
        ValueError: A shape or a device does not match `weight`.
    """
    feature_count = len(weight.scales)
    if input.shape[-1:] != (weight.width,) or not input.is_cpu:
        raise ValueError(f"input must be [..., {weight.width}] on the CPU, not {list(input.shape)} on {input.device}")
    if bias is not None and (bias.shape != (feature_count,) or not bias.is_cpu):
        raise ValueError(f"bias must be [{feature_count}] on the CPU, not {list(bias.shape)} on {bias.device}")
    input, bias = input.float(), None if bias is None else bias.float()
    is_exported = torch.compiler.is_exporting() if torch.compiler.is_compiling() else torch_compat.is_jit_tracing()
    if is_exported or needs_grad(input, bias) or not (backend := find_backend_for_kernel("int8_linear", input)):
        return F.linear(input, weight.dequantize(), bias)
    rows = input if input.dim() == 2 else input.reshape(-1, weight.width)
    output = _run_int8_linear(rows, weight.codes, weight.scales, bias, backend)
    return output if input.dim() == 2 else output.view(*input.shape[:-1], feature_count)


@define_operator("int8_linear")
def _run_int8_linear(
    kernels: OptionalKernels, input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor:
    out, bias = input.new_empty(input.shape[0], codes.shape[0]), None if bias is None else bias.contiguous()
    kernels.int8_linear(input, codes.contiguous(), scales.contiguous(), bias, out)
    return out
