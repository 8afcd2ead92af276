"""One decoding step of attention, over a KV cache that is read through an index and never reordered."""

import torch
from torch import Tensor

from summ_ops.backends import get_requested_backend
from summ_ops.kernels.interface import Kernels
from summ_ops.ops.arguments import FLOAT_DTYPES, ArgumentValidator, apply_autocast
from summ_ops.ops.operators import allocate_like, define_operator, needs_grad
from summ_ops.ops.validation_cache import cache_validation


def indexed_attention(
    q: Tensor, k: Tensor, v: Tensor, index: Tensor, *, scale: float | None = None, bias: Tensor | None = None
) -> Tensor:
    """Attends from one query per row to the stored keys that `index` selects. It has no backward pass.

    Args:
        q: Queries [B*K,H,D], for H heads of width D.
        k: Keys [P,H,D], in any order. A key that `index` does not select is never read.
        v: Values [P,H,D], in the order of `k`.
        index: [B,L]. Row r attends to the keys `index[r // K]`. Negative entries are masked.
        scale: The factor applied to the scores. Defaults to `D ** -0.5`.
        bias: [H,L], in the dtype of `q` or float32. `bias[h, l]` is added to the scaled score of column l of `index`.

    Returns:
        The attention output [B*K,H,D], which is zero for a row with no key.

    Raises:
        TypeError, ValueError: If an argument has the wrong type, dtype, shape, device or value.
        RuntimeError: If an input requires a gradient, or an index is at least P (on a GPU, a device-side assert).
    """
    q, k, v, index, bias = _check_arguments(q, k, v, index, bias)
    if needs_grad(q, k, v, bias):
        raise RuntimeError("indexed_attention has no backward pass: call it under torch.no_grad()")
    return _run_forward(q, k, v, index, scale, bias, get_requested_backend())


@cache_validation
def _check_arguments(
    q: Tensor, k: Tensor, v: Tensor, index: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    q, k, v, validator = apply_autocast(q), apply_autocast(k), apply_autocast(v), ArgumentValidator()
    validator.check_tensor("q", q, "RHD", FLOAT_DTYPES)
    validator.check_tensor("k", k, "PHD", (q.dtype,))
    validator.check_tensor("v", v, "PHD", (q.dtype,))
    index = validator.check_ids("index", index, "BL")
    if bias is not None:
        bias = validator.check_and_upcast("bias", bias, "HL", q.dtype)
    validator.check_beams()
    return q, k, v, index, bias


@define_operator("indexed_attention")
def _run_forward(
    kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, index: Tensor, scale: float | None, bias: Tensor | None = None
) -> Tensor:
    out = allocate_like(q)
    k, v = [x if x.stride(2) == 1 else x.clone(memory_format=torch.contiguous_format) for x in (k, v)]
    kernels.indexed_attention(q, k, v, index, bias, max(q.shape[2], 1) ** -0.5 if scale is None else scale, out)
    return out
