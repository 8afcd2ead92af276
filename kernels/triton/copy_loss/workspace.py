"""The scratch buffers that the copy loss kernels share.

The N = R * T rows are packed with the valid rows (those with a target) first. Only the device knows their count, so a
program without valid rows exits early. A chunk is `size` packed rows, a slot is a row's offset in its chunk, and a tile
is TILE vocabulary entries. The logit gradient is stored in factors. For slot i and entry j of tile k, it is

    grad_scale * (exponentials[k, i, j] * factors[k, i] + offsets[i])

where `grad_scale` maps the largest possible gradient to 2^14, so that small gradients do not underflow in float16.
With a softcap, `exponentials` include the cap's slope. Label smoothing then adds a term that varies within a row, so
the row kernel stores the whole gradient in `exponentials`, with factors of 1.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.launch import launch_kernel
from summ_ops.kernels.triton.views import get_pointers, load_float, make_view

TILE = tl.constexpr(128)  # the chunk size is also a multiple of this


class Packing(NamedTuple):
    order: Any  # [N] int64: the original index of each packed row
    targets: Any  # [N] int64: the target of each packed row
    count: Any  # [] int64: the number of valid rows
    grad_scale: Any  # [] float32


class Workspace(NamedTuple):
    """The scratch buffers of one chunk, in float32 unless noted. The last four are None without gradients."""

    size: int
    tile_count: int
    maxima: Any  # [size,tile_count]: each tile's maximum logit
    exp_sums: Any  # [size,tile_count]: each tile's sum of exp(logit - maximum)
    logit_sums: Any  # [size,tile_count]: each tile's sum of logits; None without label smoothing
    target_logits: Any  # [size]
    exponentials: Any  # [tile_count,size,TILE]: exp(logit - maximum), in the input dtype
    factors: Any  # [tile_count,size]
    offsets: Any  # [size]; only with label smoothing and no softcap
    slopes: Any  # like `exponentials`: the softcap's derivative; only with label smoothing and a softcap


class Chunk(NamedTuple):
    """The leading arguments of each kernel that processes a chunk."""

    packing: Packing
    workspace: Workspace
    start: int  # the first packed row

    def count_slots(self) -> int:
        return min(self.workspace.size, len(self.packing.order) - self.start)


def pack_rows(target_ids: Tensor, grad_losses: Tensor | None, ignore_index: int, z_loss: float = 0.0) -> Packing:
    row_count = target_ids.numel()
    # The z-loss adds up to 2 * z_loss * |logsumexp| to a gradient. At float16's largest logit, the sum maps to 2^15.
    unit_scale = (1 + z_loss * 2.0**16) * 2.0**-14
    allocate = target_ids.new_empty
    packing = Packing(allocate(row_count), allocate(row_count), allocate(()), allocate((), dtype=torch.float32))
    arguments = make_view(target_ids), make_view(grad_losses), packing, ignore_index, row_count, target_ids.shape[1]
    launch_kernel(_pack_rows, 1, *arguments, unit_scale, BLOCK=2048, num_warps=16, maxnreg=128)
    return packing


@triton.jit(do_not_specialize=["ignore_index", "row_count", "steps"])
def _pack_rows(target_ids, grad_losses, packing, ignore_index, row_count, steps, unit_scale, BLOCK: tl.constexpr):
    """Packs valid rows in order from the front, and ignored rows from the back."""
    count, max_grad = tl.full((), 0, tl.int64), tl.full((), 0.0, tl.float32)
    for start in range(0, row_count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        in_bounds, row, step = index < row_count, index // steps, index % steps
        targets = tl.load(get_pointers(target_ids, (row, step)), in_bounds, 0)
        valid = in_bounds & (targets != ignore_index)
        valid_count = count + tl.cumsum(valid.to(tl.int32), 0)
        packed_indices = tl.where(valid, valid_count - 1, row_count - 1 - (index - valid_count))
        tl.store(packing.order + packed_indices, index, in_bounds)
        tl.store(packing.targets + packed_indices, targets, in_bounds)
        count += tl.sum(valid.to(tl.int32), 0)
        max_grad = tl.maximum(max_grad, tl.max(tl.abs(load_float(grad_losses, (row, step), valid)), 0))
    tl.store(packing.count, count)
    # The lower bound keeps `grad_scale` from becoming subnormal.
    tl.store(packing.grad_scale, tl.where(max_grad == 0, 1.0, tl.maximum(max_grad, 2.0**-100)) * unit_scale)


@triton.jit
def count_valid_slots(packing, workspace, chunk_start):
    """Returns the number of valid rows in the chunk that starts at packed row `chunk_start`."""
    return tl.minimum(tl.maximum(tl.load(packing.count) - chunk_start, 0), workspace.size).to(tl.int32)


@triton.jit
def compute_cap_slope(capped_logits, softcap):
    """Returns the softcap's derivative from its result, and 0 for the -inf of an entry past the vocabulary."""
    ratios = capped_logits * (1 / softcap)
    return tl.maximum(1 - ratios * ratios, 0.0)
