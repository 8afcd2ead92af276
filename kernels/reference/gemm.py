"""torch's GEMM, which is cuBLAS on a GPU."""

import torch
from torch import Tensor


def gemm(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias, left, right, out=out)
