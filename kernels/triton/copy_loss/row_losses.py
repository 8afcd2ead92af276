"""Computes each row's mixture, loss and gradients from per-tile statistics, without reading a full row of logits."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.copy_loss.workspace import TILE, Chunk, compute_cap_slope
from summ_ops.kernels.triton.launch import ASSERT_OPTIONS, launch_kernel
from summ_ops.kernels.triton.mixture import build_mixture, get_log_prob, get_log_softmax, get_mixture_grads, load_source
from summ_ops.kernels.triton.numerics import INF, get_safe_max, get_safe_sum, init_exp_sum, log_add_exp, update_exp_sum
from summ_ops.kernels.triton.views import get_pointers, get_program_id, make_view

_BLOCK = 512  # source positions or vocabulary tiles in one loop iteration
_STORED_TILES = tl.constexpr(16)  # vocabulary tiles in one iteration of `_store_logit_grads`


def compute_row_losses(
    chunk: Chunk,
    vocab_size: int,
    options: tuple[float | None, ...],
    inputs: tuple[Tensor | None, ...],
    losses: Tensor,
    *grads: Any,
) -> None:
    """`options`, `inputs` and `grads` are the kernel's arguments after `vocab_size`, `z_loss` and `losses`."""
    (row_count, steps), source_ids = losses.shape, inputs[1]
    source_count, length = (row_count, 0) if source_ids is None else source_ids.shape
    arguments = *chunk, vocab_size, *options, *map(make_view, inputs), losses, *grads
    sizes = row_count // max(source_count, 1), steps, length
    launch_kernel(_compute_row_losses, chunk.count_slots(), *arguments, *sizes, BLOCK=_BLOCK, **ASSERT_OPTIONS)


@triton.jit(do_not_specialize=["chunk_start", "vocab_size", "beam_count", "steps", "length"])
def _compute_row_losses(
    packing,
    workspace,
    chunk_start,
    vocab_size,
    smoothing,
    softcap,
    z_loss,
    copy_scores,
    source_ids,
    gate,
    source_mask,
    grad_losses,
    losses,
    grad_copy_scores,
    grad_gate,
    beam_count,
    steps,
    length,
    BLOCK: tl.constexpr,
):
    """Each program handles one slot of the chunk."""
    slot = get_program_id()
    index = tl.load(packing.order + chunk_start + slot)
    if chunk_start + slot >= tl.load(packing.count):
        _clear_row(losses, grad_copy_scores, grad_gate, index, length, BLOCK)
        return
    row, step, target = index // steps, index % steps, tl.load(packing.targets + chunk_start + slot)
    source = row // beam_count
    assert target >= 0, "target_ids holds a negative id that is not ignore_index"

    source_max, source_sum = init_exp_sum()
    match_max, match_sum = init_exp_sum()  # over the positions that hold the target
    if copy_scores is None:
        assert target < vocab_size, "target_ids holds an id past the vocabulary, with nothing to copy from"
    else:
        for start in range(0, length, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            scores, ids = load_source(copy_scores, source_ids, source_mask, source, row, step, positions, length)
            assert tl.min(tl.where(scores == -INF, 0, ids), 0) >= 0, "source_ids holds a negative id"
            source_max, source_sum = update_exp_sum(source_max, source_sum, scores, 1.0)
            match_max, match_sum = update_exp_sum(match_max, match_sum, tl.where(ids == target, scores, -INF), 1.0)

    row_max, row_sum = init_exp_sum()
    for start in range(0, workspace.tile_count, BLOCK):
        tiles = start + tl.arange(0, BLOCK)
        offsets, in_bounds = slot * workspace.tile_count + tiles, tiles < workspace.tile_count
        maxima = tl.load(workspace.maxima + offsets, in_bounds, -INF)
        exp_sums = tl.load(workspace.exp_sums + offsets, in_bounds, 0.0)
        row_max, row_sum = update_exp_sum(row_max, row_sum, maxima, exp_sums)
    target_logit = tl.load(workspace.target_logits + slot, (target >= 0) & (target < vocab_size), -INF)

    generated, copied = build_mixture(row_max, row_sum, source_max, source_sum, gate, row, step)
    likelihood, generated_fraction, copied_fraction = log_add_exp(
        get_log_prob(generated, target_logit), get_log_prob(copied, match_max) + tl.log(match_sum)
    )
    loss = tl.where(smoothing < 1, (smoothing - 1) * likelihood, 0.0)
    if workspace.logit_sums is not None:
        loss -= smoothing * get_log_softmax(generated, _sum_logits(workspace, slot, BLOCK) / vocab_size)
    if z_loss is not None:
        log_normalizer = row_max + generated.log_sum
        loss += z_loss * log_normalizer * log_normalizer
    tl.store(losses + index, loss)

    scale = tl.full((), 1.0, tl.float32)
    if grad_losses is not None:
        scale = tl.load(get_pointers(grad_losses, (row, step)))
    d_generated, d_copied = (smoothing - 1) * scale * generated_fraction, (smoothing - 1) * scale * copied_fraction
    vocab_scale, source_scale, d_gate = get_mixture_grads(generated, copied, d_generated, d_copied, gate)
    if grad_gate is not None:
        tl.store(grad_gate + index, d_gate)
    if grad_copy_scores is not None:
        for start in range(0, length, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            scores, ids = load_source(copy_scores, source_ids, source_mask, source, row, step, positions, length)
            fraction = tl.where(ids == target, tl.exp(scores - get_safe_max(match_max)) / get_safe_sum(match_sum), 0.0)
            grad = d_copied * fraction - source_scale * tl.exp(get_log_softmax(copied, scores))
            pointers = grad_copy_scores + index * length + positions
            tl.store(pointers, tl.where(scores == -INF, 0.0, grad), positions < length)
    if workspace.exponentials is not None:
        grad_scale = tl.load(packing.grad_scale)
        d_uniform = -smoothing * scale / grad_scale / vocab_size
        if workspace.offsets is not None:
            tl.store(workspace.offsets + slot, d_uniform)
        d_softmax = (smoothing * scale - vocab_scale) / grad_scale
        if z_loss is not None:
            d_softmax += tl.where(row_sum == 0, 0.0, 2 * z_loss * log_normalizer) * (scale / grad_scale)
        # The two terms nearly cancel for a confident target, so they are summed in float32.
        d_target = d_softmax * tl.exp(get_log_softmax(generated, target_logit)) + d_generated / grad_scale
        if softcap is not None:
            d_target *= compute_cap_slope(target_logit, softcap)
        if workspace.slopes is None:
            _scale_tiles(workspace, slot, generated, d_softmax, d_target, target, vocab_size, BLOCK)
        else:
            _store_logit_grads(workspace, slot, generated, d_softmax, d_target, d_uniform, target, vocab_size)


@triton.jit
def _clear_row(losses, grad_copy_scores, grad_gate, index, length, BLOCK: tl.constexpr):
    tl.store(losses + index, 0.0)
    if grad_gate is not None:
        tl.store(grad_gate + index, 0.0)
    if grad_copy_scores is not None:
        for start in range(0, length, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            tl.store(grad_copy_scores + index * length + positions, 0.0, positions < length)


@triton.jit
def _sum_logits(workspace, slot, BLOCK: tl.constexpr):
    sums = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, workspace.tile_count, BLOCK):
        tiles = start + tl.arange(0, BLOCK)
        sums += tl.load(workspace.logit_sums + slot * workspace.tile_count + tiles, tiles < workspace.tile_count, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _scale_tiles(workspace, slot, generated, d_softmax, d_target, target, vocab_size, BLOCK):
    """Makes `exponentials * factors` equal `d_target` at the target, and `d_softmax * softmax` elsewhere.

    In the target's tile, that is not a multiple of the exponentials, so the tile is rewritten and gets a factor of 1.
    """
    in_vocab = (target >= 0) & (target < vocab_size)
    target_tile = tl.where(in_vocab, target // TILE, -1)
    for start in range(0, workspace.tile_count, BLOCK):
        tiles = start + tl.arange(0, BLOCK)
        in_bounds = tiles < workspace.tile_count
        maxima = tl.load(workspace.maxima + slot * workspace.tile_count + tiles, in_bounds, -INF)
        factors = tl.where(tiles == target_tile, 1.0, d_softmax * tl.exp(get_log_softmax(generated, maxima)))
        tl.store(workspace.factors + tiles.to(tl.int64) * workspace.size + slot, factors, in_bounds)
    if in_vocab:
        offset, tokens = slot * workspace.tile_count + target_tile, tl.arange(0, TILE)
        factor = d_softmax * tl.exp(get_log_softmax(generated, tl.load(workspace.maxima + offset)))
        pointers = workspace.exponentials + (target_tile * workspace.size + slot) * TILE + tokens
        tl.store(pointers, tl.where(tokens == target % TILE, d_target, tl.load(pointers).to(tl.float32) * factor))


@triton.jit
def _store_logit_grads(workspace, slot, generated, d_softmax, d_target, d_uniform, target, vocab_size):
    """Like `_scale_tiles`, but adds `d_uniform * slopes`, for which it rewrites every tile."""
    tokens = tl.arange(0, TILE)[None, :]
    for start in range(0, workspace.tile_count, _STORED_TILES):
        tiles = start + tl.arange(0, _STORED_TILES)[:, None].to(tl.int64)
        in_bounds, rows = tiles < workspace.tile_count, tiles * workspace.size + slot
        maxima = tl.load(workspace.maxima + slot * workspace.tile_count + tiles, in_bounds, -INF)
        entries = rows * TILE + tokens
        exponentials = tl.load(workspace.exponentials + entries, in_bounds, 0.0).to(tl.float32)
        grads = exponentials * (d_softmax * tl.exp(get_log_softmax(generated, maxima)))
        grads = tl.where((tiles * TILE + tokens == target) & (target < vocab_size), d_target, grads)
        grads += d_uniform * tl.load(workspace.slopes + entries, in_bounds, 0.0).to(tl.float32)
        tl.store(workspace.exponentials + entries, grads, in_bounds)
        tl.store(workspace.factors + rows, 1.0, in_bounds)
