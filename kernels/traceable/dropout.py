"""Dropout with the mask of the C++ kernel."""

import torch
from torch import Tensor

from summ_ops.kernels.reference.dropout import compute_dropout_factors


def dropout(input: Tensor, seed: Tensor, dropout_p: float, out: Tensor) -> None:
    rows, columns = (torch.arange(size, device=input.device) for size in input.shape)
    out.copy_(input * compute_dropout_factors(seed, dropout_p, input[None, None], rows, columns)[0, 0])
