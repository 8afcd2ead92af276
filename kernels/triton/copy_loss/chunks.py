"""Runs the copy loss one chunk of rows at a time."""

import torch
from torch import Tensor

from summ_ops.kernels.triton.copy_loss import gemms
from summ_ops.kernels.triton.copy_loss.row_losses import compute_row_losses
from summ_ops.kernels.triton.copy_loss.workspace import TILE, Chunk, Workspace, pack_rows
from summ_ops.kernels.triton.launch import ceil_div, check_width
from summ_ops.kernels.triton.plans import cache_launch_plan

# Each additional chunk reads and writes the entire weight gradient, so chunks are large.
WORKSPACE_BYTES = 192 * 2**20


@cache_launch_plan
def copy_loss(
    hidden: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    copy_scores: Tensor | None,
    source_ids: Tensor | None,
    target_ids: Tensor,
    gate: Tensor | None,
    source_mask: Tensor | None,
    grad_losses: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    softcap: float,
    z_loss: float,
    losses: Tensor,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    grad_copy_scores: Tensor | None,
    grad_gate: Tensor | None,
) -> None:
    if hidden is not None:
        check_width("hidden", hidden.shape[2], 2**31 // TILE.value)  # offsets within a tile are 32-bit
    row_count, vocab_size = target_ids.numel(), 0 if weight is None else len(weight)
    needs_weight_grads = grad_weight is not None or grad_bias is not None
    needs_grads = needs_weight_grads or grad_hidden is not None
    like = losses if weight is None else weight
    workspace = _allocate_workspace(like, row_count, vocab_size, label_smoothing > 0, softcap > 0, needs_grads)
    packing = pack_rows(target_ids, grad_losses, ignore_index, z_loss)
    if hidden is not None and weight is not None:
        hidden, weight = gemms.gather_rows(packing, hidden), gemms.align_matrix(weight)
    partials = None if weight is None or grad_hidden is None else gemms.allocate_hidden_partials(workspace, weight)
    padded_grad = grad_weight
    if weight is not None and grad_weight is not None and weight.shape != grad_weight.shape:
        padded_grad = grad_weight.new_empty(weight.shape)
    copy_inputs = copy_scores, source_ids, gate, source_mask, grad_losses
    options = label_smoothing, softcap or None, z_loss or None  # None removes an option's code from the kernels

    for start in range(0, max(row_count, 1), workspace.size):  # with no rows, one empty chunk zeroes the gradients
        chunk = Chunk(packing, workspace, start)
        if hidden is not None and weight is not None:
            gemms.compute_logit_tiles(chunk, hidden, weight, bias, softcap or None)
        compute_row_losses(chunk, vocab_size, options, copy_inputs, losses, grad_copy_scores, grad_gate)
        if weight is not None and partials is not None and grad_hidden is not None:
            gemms.compute_hidden_grad(chunk, weight, partials, grad_hidden)
        if hidden is not None and needs_weight_grads:
            gemms.compute_weight_grad(chunk, hidden, vocab_size, padded_grad, grad_bias)
    if grad_weight is not None and padded_grad is not None and padded_grad is not grad_weight:
        grad_weight.copy_(padded_grad[:, : grad_weight.shape[1]])


def _allocate_workspace(
    like: Tensor, row_count: int, vocab_size: int, smoothing: bool, is_capped: bool, needs_grads: bool
) -> Workspace:
    """Allocates for the fewest equal chunks that fit in WORKSPACE_BYTES. A chunk has at least TILE rows."""
    tile = TILE.value
    tile_count, row_blocks = ceil_div(vocab_size, tile), max(ceil_div(row_count, tile), 1)
    needs_slopes = needs_grads and smoothing and is_capped
    row_bytes = max(tile_count, 1) * (16 + (needs_grads + needs_slopes) * tile * like.itemsize)
    chunk_count = ceil_div(row_blocks, max(WORKSPACE_BYTES // (tile * row_bytes), 1))
    size = ceil_div(row_blocks, chunk_count) * tile

    def allocate_floats(*shape: int) -> Tensor:
        return like.new_empty(shape, dtype=torch.float32)

    return Workspace(
        size,
        tile_count,
        maxima=allocate_floats(size, tile_count),
        exp_sums=allocate_floats(size, tile_count),
        logit_sums=allocate_floats(size, tile_count) if smoothing else None,
        target_logits=allocate_floats(size),
        exponentials=like.new_empty((tile_count, size, tile)) if needs_grads else None,
        factors=allocate_floats(tile_count, size) if needs_grads else None,
        offsets=allocate_floats(size) if needs_grads and smoothing and not is_capped else None,
        slopes=like.new_empty((tile_count, size, tile)) if needs_slopes else None,
    )
