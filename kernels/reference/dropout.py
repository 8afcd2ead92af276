"""The attention dropout mask: a hash of the seed and the weight's indices, so the backward pass stores no mask.

All arithmetic is on unsigned 32-bit integers. For head `b * H + h`, query i and key j:

    row_hash = hash(hash(seed[0] + head) ^ (seed[1] + i * GOLDEN_RATIO))
    retained = (hash(row_hash + j * GOLDEN_RATIO) >> 8) >= round(dropout_p * 2^24)
"""

import torch
from torch import Tensor

_GOLDEN_RATIO, _UINT32_MASK = 0x9E3779B9, 0xFFFFFFFF


def compute_dropout_factors(seed: Tensor, dropout_p: float, like: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Returns [B,H,queries,keys] in the dtype of `like` [B,H,...]: 0 if dropped, otherwise 1 / (1 - dropout_p)."""
    heads = torch.arange(like.shape[0] * like.shape[1], device=seed.device).view(*like.shape[:2], 1, 1)
    row_hashes = _hash_uint32(_hash_uint32(seed[0] + heads) ^ (seed[1] + queries[:, None] * _GOLDEN_RATIO))
    retained = (_hash_uint32(row_hashes + keys * _GOLDEN_RATIO) >> 8) >= round(dropout_p * 2**24)
    return retained.to(like.dtype) * (1 / (1 - dropout_p) if dropout_p < 1 else 0.0)


def _hash_uint32(x: Tensor) -> Tensor:
    """Computes Wellons's lowbias32, a bijective hash in which each input bit flips about half of the output bits."""
    x = x & _UINT32_MASK
    x = (x ^ (x >> 16)) * 0x7FEB352D & _UINT32_MASK
    x = (x ^ (x >> 15)) * 0x846CA68B & _UINT32_MASK
    return x ^ (x >> 16)
