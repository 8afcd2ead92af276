"""The extended-vocabulary distribution. Each program streams a row of logits, then overwrites the source's tokens.

Positions that hold the same token are summed with an atomic maximum and an atomic fixed-point addition. Neither depends
on the order of its operands, so the result is deterministic, and the work is linear in S.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.launch import ASSERT_OPTIONS, ceil_div, launch_kernel
from summ_ops.kernels.triton.mixture import build_mixture, get_log_prob, get_log_softmax, get_mixture_grads, load_source
from summ_ops.kernels.triton.numerics import INF, get_safe_max, get_safe_sum, init_exp_sum, log_add_exp, update_exp_sum
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.views import get_pointers, get_program_id, get_valid_mask, load_float, make_view

_ROW_CONFIG = {"BLOCK_V": 8192, "BLOCK_S": 512, "num_warps": 16, "maxnreg": 128, **ASSERT_OPTIONS}
_OCCURRENCE_CONFIG = {"BLOCK_X": 8192, "BLOCK_S": 512, "num_warps": 8}
_FIXED_POINT_ONE = tl.constexpr(2.0**32)


class TokenSums(NamedTuple):
    """Scratch buffers that hold each source token's sum of exponentials at the token's last valid position."""

    last_positions: Any  # [B,X] int32; -1 for a token that is not in the source
    maxima: Any  # [R,T,S] float32
    totals: Any  # [R,T,S] int64, in fixed point


class Sizes(NamedTuple):
    beam_count: int
    steps: int
    length: int
    vocab_size: int
    extended_size: int


@cache_launch_plan
def copy_log_probs_forward(
    logits: Tensor | None,
    copy_scores: Tensor | None,
    source_ids: Tensor | None,
    gate: Tensor | None,
    source_mask: Tensor | None,
    log_probs: Tensor,
) -> None:
    _launch_rows(_compute_log_probs, log_probs.shape, (logits, copy_scores, source_ids, gate, source_mask), log_probs)


@cache_launch_plan
def copy_log_probs_backward(
    grad_log_probs: Tensor,
    logits: Tensor | None,
    copy_scores: Tensor | None,
    source_ids: Tensor | None,
    gate: Tensor | None,
    source_mask: Tensor | None,
    grad_logits: Tensor | None,
    grad_copy_scores: Tensor | None,
    grad_gate: Tensor | None,
) -> None:
    grads = make_view(grad_log_probs), grad_logits, grad_copy_scores, grad_gate
    inputs = logits, copy_scores, source_ids, gate, source_mask
    _launch_rows(_compute_log_probs_grads, grad_log_probs.shape, inputs, *grads)


def _launch_rows(kernel: Any, shape: torch.Size, inputs: tuple[Tensor | None, ...], *extra_arguments: Any) -> None:
    (row_count, steps, size), (logits, _, source_ids, _, source_mask) = shape, inputs
    if row_count * steps == 0:
        return
    sums, sizes = prepare_rows(logits, source_ids, source_mask, row_count, steps, size)
    launch_kernel(kernel, row_count * steps, *map(make_view, inputs), sums, sizes, *extra_arguments, **_ROW_CONFIG)


def prepare_rows(
    logits: Tensor | None, source_ids: Tensor | None, source_mask: Tensor | None, row_count: int, steps: int, size: int
) -> tuple[TokenSums | None, Sizes]:
    """Returns the scratch buffers, with `last_positions` filled, and the sizes for a kernel with a program per row."""
    sums = None
    source_count, length = (row_count, 0) if source_ids is None else source_ids.shape
    if source_ids is not None:
        sums = TokenSums(
            source_ids.new_empty((source_count, size), dtype=torch.int32),
            source_ids.new_empty((row_count, steps, length), dtype=torch.float32),
            source_ids.new_empty((row_count, steps, length)),
        )
        program_count = source_count * ceil_div(size, _OCCURRENCE_CONFIG["BLOCK_X"])
        arguments = make_view(source_ids), make_view(source_mask), sums.last_positions, length, size
        launch_kernel(_find_last_occurrences, program_count, *arguments, **_OCCURRENCE_CONFIG)
    return sums, Sizes(row_count // source_count, steps, length, 0 if logits is None else logits.shape[2], size)


@triton.jit(do_not_specialize=["length"])
def _find_last_occurrences(
    source_ids, source_mask, last_positions, length, size, BLOCK_X: tl.constexpr, BLOCK_S: tl.constexpr
):
    """Each program has exclusive access to BLOCK_X entries of one source's row of `last_positions`."""
    tile, tile_count = get_program_id(), tl.cdiv(size, BLOCK_X)
    source, first = tile // tile_count, tile % tile_count * BLOCK_X
    table, token_ids = last_positions + source * size, first + tl.arange(0, BLOCK_X)
    tl.store(table + token_ids, -1, token_ids < size)
    tl.debug_barrier()
    for start in range(0, length, BLOCK_S):
        positions = start + tl.arange(0, BLOCK_S)
        pointers = get_pointers(source_ids, (source, positions))
        ids = tl.load(pointers, get_valid_mask(source_mask, source, positions, length), -1)
        in_block = (ids >= first) & (ids < tl.minimum(first + BLOCK_X, size))
        tl.atomic_max(table + ids, positions.to(tl.int32), in_block, sem="relaxed")


@triton.jit
def _locate_row(sizes):
    """Returns this program's source, row and step."""
    index = get_program_id()
    row = index // sizes.steps
    return row // sizes.beam_count, row, index % sizes.steps


@triton.jit
def _load_positions(copy_scores, source_ids, source_mask, sums, sizes, positions):
    """Returns the scores, the ids, a mask of unmasked positions with an id in range, and the offsets into `sums`."""
    source, row, step = _locate_row(sizes)
    scores, ids = load_source(copy_scores, source_ids, source_mask, source, row, step, positions, sizes.length)
    valid = (ids >= 0) & (ids < sizes.extended_size)
    last_positions = tl.load(sums.last_positions + source * sizes.extended_size + ids, valid, 0)
    return scores, ids, valid, get_program_id() * sizes.length + last_positions


@triton.jit
def sum_source_tokens(copy_scores, source_ids, source_mask, sums, sizes, BLOCK_S: tl.constexpr):
    """Fills this row of `sums`, and returns the softmax statistics of the entire source."""
    row_offset = get_program_id() * sizes.length
    for start in range(0, sizes.length, BLOCK_S):
        positions = start + tl.arange(0, BLOCK_S)
        tl.store(sums.maxima + row_offset + positions, -INF, positions < sizes.length)
        tl.store(sums.totals + row_offset + positions, 0, positions < sizes.length)
    tl.debug_barrier()

    row_max, row_sum = init_exp_sum()
    for start in range(0, sizes.length, BLOCK_S):
        positions = start + tl.arange(0, BLOCK_S)
        scores, _, valid, slots = _load_positions(copy_scores, source_ids, source_mask, sums, sizes, positions)
        invalid_count = tl.sum(((scores != -INF) & ~valid).to(tl.int32), 0)
        assert invalid_count == 0, "source_ids holds an id that is negative or past extended_size"
        row_max, row_sum = update_exp_sum(row_max, row_sum, scores, 1.0)
        tl.atomic_max(sums.maxima + slots, scores, valid, sem="relaxed")
    tl.debug_barrier()

    # Each token is summed relative to its own maximum score, so that no token's sum underflows.
    for start in range(0, sizes.length, BLOCK_S):
        positions = start + tl.arange(0, BLOCK_S)
        scores, _, valid, slots = _load_positions(copy_scores, source_ids, source_mask, sums, sizes, positions)
        terms = tl.exp(scores - get_safe_max(tl.load(sums.maxima + slots, valid, 0.0)))
        tl.atomic_add(sums.totals + slots, (terms * _FIXED_POINT_ONE + 0.5).to(tl.int64), valid, sem="relaxed")
    tl.debug_barrier()
    return row_max, row_sum


@triton.jit
def load_logits(logits, sizes, ids, mask):
    """Loads the logits of `ids`, with -inf for an id outside the vocabulary."""
    if logits is None:
        values = tl.full(ids.shape, -INF, tl.float32)
    else:
        _, row, step = _locate_row(sizes)
        values = tl.load(get_pointers(logits, (row, step, ids)), mask & (ids < sizes.vocab_size), -INF).to(tl.float32)
    return values


@triton.jit
def _mix_row(logits, copy_scores, source_ids, gate, source_mask, sums, sizes, BLOCK_V, BLOCK_S):
    source_max, source_sum = init_exp_sum()
    if copy_scores is not None:
        source_max, source_sum = sum_source_tokens(copy_scores, source_ids, source_mask, sums, sizes, BLOCK_S)
    row_max, row_sum = init_exp_sum()
    for start in range(0, sizes.vocab_size, BLOCK_V):
        block_logits = load_logits(logits, sizes, start + tl.arange(0, BLOCK_V), True)
        row_max, row_sum = update_exp_sum(row_max, row_sum, block_logits, 1.0)
    _, row, step = _locate_row(sizes)
    return build_mixture(row_max, row_sum, source_max, source_sum, gate, row, step)


@triton.jit
def mix_tokens(token_logits, scores, sums, slots, valid, generated, copied):
    """Returns each position's token log-probability, and the fractions of it from generation and from this position."""
    maxima = tl.load(sums.maxima + slots, valid, -INF)
    totals = tl.load(sums.totals + slots, valid, 0).to(tl.float32) * (1 / _FIXED_POINT_ONE)
    terms = get_log_prob(generated, token_logits), get_log_prob(copied, maxima) + tl.log(totals)
    log_probs, generated_fraction, copied_fraction = log_add_exp(*terms)
    copied_fraction *= tl.exp(scores - get_safe_max(maxima)) / get_safe_sum(totals)
    return log_probs, generated_fraction, copied_fraction


@triton.jit
def _compute_log_probs(
    logits,
    copy_scores,
    source_ids,
    gate,
    source_mask,
    sums,
    sizes,
    log_probs,
    BLOCK_V: tl.constexpr,
    BLOCK_S: tl.constexpr,
):
    generated, copied = _mix_row(logits, copy_scores, source_ids, gate, source_mask, sums, sizes, BLOCK_V, BLOCK_S)
    out = log_probs + get_program_id() * sizes.extended_size
    for start in range(0, sizes.extended_size, BLOCK_V):
        block = start + tl.arange(0, BLOCK_V)
        pointers, values = out + block, get_log_prob(generated, load_logits(logits, sizes, block, True))
        tl.store(pointers, values, block < sizes.extended_size)

    if copy_scores is not None:
        tl.debug_barrier()  # the following stores overwrite those of other threads
        for start in range(0, sizes.length, BLOCK_S):
            positions = start + tl.arange(0, BLOCK_S)
            scores, ids, valid, slots = _load_positions(copy_scores, source_ids, source_mask, sums, sizes, positions)
            mixed = mix_tokens(load_logits(logits, sizes, ids, valid), scores, sums, slots, valid, generated, copied)
            tl.store(out + ids, mixed[0], valid & (slots == get_program_id() * sizes.length + positions))


@triton.jit
def _get_vocab_grads(grad_log_probs, logits, sums, sizes, ids, generated):
    """Returns the logits of `ids` and the gradients of their log-probabilities, which are 0 for source tokens."""
    source, row, step = _locate_row(sizes)
    in_bounds = ids < sizes.vocab_size
    token_logits = load_logits(logits, sizes, ids, True)
    contributes = get_log_prob(generated, token_logits) != -INF
    if sums is not None:
        contributes &= tl.load(sums.last_positions + source * sizes.extended_size + ids, in_bounds, 0) < 0
    return token_logits, tl.where(contributes, load_float(grad_log_probs, (row, step, ids), in_bounds), 0.0)


@triton.jit
def _get_source_grads(grad_log_probs, logits, sums, sizes, positions, source_block, generated, copied):
    """Returns each position's token logit, whether it is the last occurrence, and its generate and copy gradients."""
    _, row, step = _locate_row(sizes)
    scores, ids, valid, slots = source_block
    token_logits = load_logits(logits, sizes, ids, valid)
    log_probs, generate_ratio, copy_ratio = mix_tokens(token_logits, scores, sums, slots, valid, generated, copied)
    grad = load_float(grad_log_probs, (row, step, ids), valid & (log_probs != -INF))
    is_last = valid & (slots == get_program_id() * sizes.length + positions)
    d_token = tl.where(is_last, grad * generate_ratio, 0.0)
    return token_logits, is_last, d_token, tl.where(scores == -INF, 0.0, grad * copy_ratio)


@triton.jit
def _compute_log_probs_grads(
    logits,
    copy_scores,
    source_ids,
    gate,
    source_mask,
    sums,
    sizes,
    grad_log_probs,
    grad_logits,
    grad_copy_scores,
    grad_gate,
    BLOCK_V: tl.constexpr,
    BLOCK_S: tl.constexpr,
):
    generated, copied = _mix_row(logits, copy_scores, source_ids, gate, source_mask, sums, sizes, BLOCK_V, BLOCK_S)
    grad_sums = tl.full((BLOCK_V,), 0.0, tl.float32)
    for start in range(0, sizes.vocab_size, BLOCK_V):
        grad_sums += _get_vocab_grads(grad_log_probs, logits, sums, sizes, start + tl.arange(0, BLOCK_V), generated)[1]
    d_generated, d_copied = tl.sum(grad_sums, 0), tl.full((), 0.0, tl.float32)
    if copy_scores is not None:
        for start in range(0, sizes.length, BLOCK_S):
            positions = start + tl.arange(0, BLOCK_S)
            block = _load_positions(copy_scores, source_ids, source_mask, sums, sizes, positions)
            grads = _get_source_grads(grad_log_probs, logits, sums, sizes, positions, block, generated, copied)
            d_generated += tl.sum(grads[2], 0)
            d_copied += tl.sum(grads[3], 0)
    vocab_scale, source_scale, d_gate = get_mixture_grads(generated, copied, d_generated, d_copied, gate)

    if grad_gate is not None:
        tl.store(grad_gate + get_program_id(), d_gate)
    if grad_logits is not None:
        out = grad_logits + get_program_id() * sizes.vocab_size
        for start in range(0, sizes.vocab_size, BLOCK_V):
            token_ids = start + tl.arange(0, BLOCK_V)
            block_logits, grad = _get_vocab_grads(grad_log_probs, logits, sums, sizes, token_ids, generated)
            grad -= vocab_scale * tl.exp(get_log_softmax(generated, block_logits))
            tl.store(out + token_ids, grad, token_ids < sizes.vocab_size)
    if copy_scores is not None:
        tl.debug_barrier()  # the following stores to `out` overwrite those of other threads
        for start in range(0, sizes.length, BLOCK_S):
            positions = start + tl.arange(0, BLOCK_S)
            block = _load_positions(copy_scores, source_ids, source_mask, sums, sizes, positions)
            scores, ids = block[0], block[1]
            token_logits, is_last, d_token, d_position = _get_source_grads(
                grad_log_probs, logits, sums, sizes, positions, block, generated, copied
            )
            d_position -= tl.where(scores == -INF, 0.0, source_scale * tl.exp(get_log_softmax(copied, scores)))
            pointers = grad_copy_scores + get_program_id() * sizes.length + positions
            tl.store(pointers, d_position, positions < sizes.length)
            if grad_logits is not None:
                d_token -= vocab_scale * tl.exp(get_log_softmax(generated, token_logits))
                tl.store(out + ids, d_token, is_last & (ids < sizes.vocab_size))
