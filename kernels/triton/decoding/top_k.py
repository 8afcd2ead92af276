"""Top-k selection on int64 keys, which hold a float32 score above the complement of an index.

Keys order by score, with NaN first, and then by lowest index. Equal keys are one candidate, and are selected once.
"""

import triton
import triton.language as tl

from summ_ops.kernels.triton.numerics import INF

NO_KEY = tl.constexpr(1 - 2**63)  # below the key of -inf
_MAX_INT32 = tl.constexpr(2**31 - 1)


@triton.jit
def make_keys(scores, indices):
    """Packs float32 `scores` and `indices` in [0, 2^31)."""
    bits = scores.to(tl.int32, bitcast=True)
    ordered_bits = tl.where(scores != scores, _MAX_INT32, bits ^ ((bits >> 31) & _MAX_INT32))
    return (ordered_bits.to(tl.int64) << 32) | (indices ^ _MAX_INT32).to(tl.int64)


@triton.jit
def get_key_scores(keys):
    """Returns -inf for `NO_KEY`."""
    ordered_bits = (keys >> 32).to(tl.int32)
    scores = (ordered_bits ^ ((ordered_bits >> 31) & _MAX_INT32)).to(tl.float32, bitcast=True)
    return tl.where(keys == NO_KEY, -INF, scores)


@triton.jit
def get_key_indices(keys):
    """Returns 0 for `NO_KEY`."""
    return tl.where(keys == NO_KEY, 0, (keys & _MAX_INT32) ^ _MAX_INT32).to(tl.int32)


@triton.jit
def merge_top_k(best, keys, k, BLOCK: tl.constexpr):
    """Returns the k largest of `best` and `keys`, both [BLOCK], in descending order and followed by `NO_KEY`."""
    merged = tl.full((BLOCK,), NO_KEY, tl.int64)
    for rank in range(k):
        top = tl.max(tl.maximum(best, keys), 0)
        merged = tl.where(tl.arange(0, BLOCK) == rank, top, merged)
        best, keys = tl.where(best == top, NO_KEY, best), tl.where(keys == top, NO_KEY, keys)
    return merged
