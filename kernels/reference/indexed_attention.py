"""One decoding step of attention over an indexed KV cache."""

import math

import torch
from torch import Tensor

from summ_ops.kernels.reference.masking import apply_mask
from summ_ops.kernels.reference.mixture import check_condition


def indexed_attention(
    q: Tensor, k: Tensor, v: Tensor, index: Tensor, bias: Tensor | None, scale: float, out: Tensor
) -> None:
    check_condition(index < k.shape[0], "index holds an entry past the last key")
    if k.shape[0] == 0 or q.shape[0] == 0:
        out.zero_()
        return
    dtype, valid = torch.promote_types(q.dtype, torch.float32), index >= 0
    keys, values = (apply_mask(x[index.clamp(min=0)].to(dtype), valid[..., None, None]) for x in (k, v))
    scores = torch.einsum("bkhd,blhd->bkhl", q.to(dtype).unflatten(0, (index.shape[0], -1)), keys) * scale
    if bias is not None:
        scores = scores + bias
    weights = apply_mask(scores.masked_fill(~valid[:, None, None], -math.inf).softmax(3), valid[:, None, None])
    out.copy_(torch.einsum("bkhl,blhd->bkhd", weights, values).flatten(0, 1))
