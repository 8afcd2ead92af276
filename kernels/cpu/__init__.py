"""The C++ kernels of csrc/cpu. Importing this package builds them unless they are cached."""

import torch
from torch import Tensor

from summ_ops.kernels import native, reference
from summ_ops.kernels.interface import MIN_ROWS_TO_PACK_WEIGHT

_library = native.load_cpu_library()
# Exports every kernel that csrc/cpu/bindings.cpp defines.
globals().update({name: kernel for name, kernel in vars(_library).items() if not name.startswith("_")})

_IS_MATMUL_FASTER_THAN_TORCH = _library.is_matmul_faster_than_torch()


def get_unsupported_reason(device_type: str, dtype: torch.dtype) -> str | None:
    return None if device_type == "cpu" else f"it requires CPU tensors, but the device type is {device_type}"


def gemm(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """A column-major `right` is a transposed weight, which `linear` reads in place."""
    if left.shape[0] < MIN_ROWS_TO_PACK_WEIGHT and right.stride(0) == 1:
        _library.linear(left, right.T, bias, out)
    elif _IS_MATMUL_FASTER_THAN_TORCH and left.dtype == torch.float32:
        _library.matmul(left, right, bias, out)
    else:
        reference.gemm(left, right, bias, out)
