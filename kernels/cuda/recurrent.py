"""Scratch allocation for the persistent recurrent kernels."""

from torch import Tensor

from summ_ops.kernels.triton.launch import ceil_div

_TILE_ROWS, _CHUNK_BYTES = 16, 64  # as in recurrent/gemm.cuh


def allocate_packed_weights(like: Tensor, *weights: Tensor) -> Tensor:
    """Allocates scratch in `like`'s dtype for the packed copies of `weights`, each padded to complete tiles."""
    chunk = _CHUNK_BYTES // like.itemsize
    tile_count = sum(ceil_div(weight.shape[0], _TILE_ROWS) * ceil_div(weight.shape[1], chunk) for weight in weights)
    return like.new_empty(tile_count * _TILE_ROWS * chunk)
