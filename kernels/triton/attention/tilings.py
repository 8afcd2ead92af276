"""Tile sizes and grids of the attention kernels.

A program writes the results for one outer tile of queries or keys, and loops over inner tiles of the other sequence.
"""

from typing import Any, NamedTuple

from torch import Tensor

from summ_ops.kernels.interface import AttentionOptions
from summ_ops.kernels.triton.attention.problem import SequenceIndices
from summ_ops.kernels.triton.launch import MAX_HEAD_WIDTH, ceil_div, check_width, is_hopper
from summ_ops.kernels.triton.tuning import get_tuned_config


class Tiling(NamedTuple):
    block_outer: int
    block_inner: int
    warps: int
    stages: int
    registers: int = 255  # for each thread; a lower limit raises occupancy

    def count_programs(self, tensor: Tensor, indices: SequenceIndices) -> int:
        """Counts one program for each tile of `tensor` [B,H,L,D], or two if any position could be global."""
        row_count, head_count, length, _ = tensor.shape
        return row_count * head_count * ceil_div(length, self.block_outer) * (1 if indices.global_tokens is None else 2)

    def get_launch_options(self) -> dict[str, Any]:
        return {
            "BLOCK_OUTER": self.block_outer,
            "BLOCK_INNER": self.block_inner,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.registers,
        }


class Tilings(NamedTuple):
    attend: Tiling
    grad_q: Tiling
    grad_kv: Tiling


# Keyed by element size in bytes and maximum head width. Registers limit the tile sizes, and `wgmma` needs fewer.
_TILINGS = {
    (2, 64): Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3), Tiling(32, 32, 4, 3)),
    (2, 128): Tilings(Tiling(64, 16, 4, 3), Tiling(64, 32, 4, 3), Tiling(32, 32, 8, 2)),
    (2, 256): Tilings(Tiling(32, 32, 8, 2), Tiling(32, 32, 8, 2), Tiling(16, 32, 8, 2)),
    (4, 64): Tilings(Tiling(32, 32, 4, 2), Tiling(16, 32, 4, 2), Tiling(16, 32, 4, 2)),
    (4, 256): Tilings(Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1)),
}
_HOPPER_TILINGS = _TILINGS | {
    (2, 64): Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3)),
    (2, 128): Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3), Tiling(128, 16, 8, 2)),
    (4, 32): Tilings(Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)),
    (4, 64): Tilings(Tiling(64, 16, 4, 2), Tiling(64, 16, 4, 2), Tiling(16, 32, 4, 2)),
}
# Without global tokens, a bias, a softcap or dropout, the registers allow larger tiles or more programs on each SM.
_PLAIN_HOPPER_TILINGS = _HOPPER_TILINGS | {
    (2, 64): Tilings(Tiling(64, 64, 4, 3, 168), Tiling(64, 32, 4, 3, 128), Tiling(64, 32, 4, 3, 168)),
    (2, 128): Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3)),
}


def get_tiling(kernel_name: str, q: Tensor, options: AttentionOptions) -> Tiling:
    """Returns the tiling for `q`'s dtype and head width. `kernel_name` is a field of `Tilings`."""
    check_width("q", q.shape[3], MAX_HEAD_WIDTH)
    is_plain = options.global_mask is options.relative_bias is options.seed is None and not options.softcap
    table = _TILINGS if not is_hopper() else _PLAIN_HOPPER_TILINGS if is_plain else _HOPPER_TILINGS
    max_width = min(width for itemsize, width in table if itemsize == q.itemsize and width >= q.shape[3])
    tuned = get_tuned_config(kernel_name, q.dtype, max_width) if is_plain else {}
    return getattr(table[q.itemsize, max_width], kernel_name)._replace(**tuned)


def get_window_length(options: AttentionOptions, inner_length: int) -> int:
    """Returns the most inner positions that one outer position can see, apart from global tokens."""
    return min(options.window_left + (0 if options.causal else options.window_right) + 1, inner_length)
