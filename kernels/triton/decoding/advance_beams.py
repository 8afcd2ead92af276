"""The beam search update after a decode step, in one launch instead of about thirty. A program updates one source."""

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.decoding.top_k import NO_KEY, make_keys
from summ_ops.kernels.triton.launch import launch_kernel
from summ_ops.kernels.triton.numerics import INF
from summ_ops.kernels.triton.views import get_program_id

_TILE_SIZE = 1024  # tokens, across a source's beams


def advance_beams(
    candidate_scores: Tensor,
    candidate_ids: Tensor,
    candidate_parents: Tensor,
    eos_token_ids: Tensor,
    is_last_step: bool,
    stops_early: bool,
    divisors: Tensor,
    histories: Tensor,
    scores: Tensor,
    parents: Tensor,
    finished: Tensor,
    finished_scores: Tensor,
    saw_nan: Tensor,
) -> None:
    (source_count, beam_count, length), (group_count, k) = histories.shape, candidate_scores.shape
    if source_count == 0:
        return
    candidates = [tensor.contiguous() for tensor in (candidate_scores, candidate_ids, candidate_parents)]
    state = histories, scores, parents, finished, finished_scores, saw_nan
    sizes = len(eos_token_ids), beam_count, group_count // source_count, k, length
    block_k, block_c = (max(1 << (size - 1).bit_length(), 2) for size in (beam_count, group_count // source_count * k))
    arguments = *candidates, eos_token_ids, divisors, *state, *sizes, int(is_last_step), int(stops_early)
    config = {"BLOCK_K": block_k, "BLOCK_C": block_c, "BLOCK_L": _TILE_SIZE // block_k, "maxnreg": 255}
    launch_kernel(_advance_source_beams, source_count, *arguments, **config)


@triton.jit
def _count_greater(keys, other_keys):
    return tl.sum((other_keys[None, :] > keys[:, None]).to(tl.int32), 1)


@triton.jit
def _select_by_beam(is_selected, values):
    """Returns, for each row of `is_selected` [K,N], the entry of `values` [N] at its True column, or 0."""
    return tl.sum(tl.where(is_selected, values[None, :], 0), 1)


@triton.jit
def _load_extended(histories, rows, ids, positions, length, mask):
    """Returns [K,L]: the histories in `rows`, shifted left by one token, with `ids` appended."""
    is_last = positions == length - 1
    tokens = tl.load(histories + rows[:, None] * length + positions + 1, mask & ~is_last, 0)
    return tl.where(is_last, ids[:, None], tokens)


@triton.jit(do_not_specialize=["eos_count", "beam_count", "group_count", "k", "length", "is_last_step", "stops_early"])
def _advance_source_beams(
    candidate_scores,
    candidate_ids,
    candidate_parents,
    eos_token_ids,
    divisors,
    histories,
    scores,
    parents,
    finished,
    finished_scores,
    saw_nan,
    eos_count,
    beam_count,
    group_count,
    k,
    length,
    is_last_step,
    stops_early,
    BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_L: tl.constexpr,
):
    source, beams, candidates = get_program_id(), tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_C)
    is_beam, is_candidate, group_size = beams < beam_count, candidates < group_count * k, beam_count // group_count
    first_row, groups, offsets = source * beam_count, candidates // k, source * group_count * k + candidates
    totals = tl.load(candidate_scores + offsets, is_candidate, -INF)
    ids = tl.load(candidate_ids + offsets, is_candidate, 0)
    rows = first_row + groups * group_size + tl.load(candidate_parents + offsets, is_candidate, 0)
    tl.store(saw_nan, 1, tl.max((totals != totals).to(tl.int32), 0) != 0)
    is_ending = is_candidate & (is_last_step != 0)
    for index in range(eos_count):
        is_ending |= ids == tl.load(eos_token_ids + index)

    # The top candidates of each group that do not end become its beams.
    active_totals = tl.where(is_ending, -INF, totals)
    keys = make_keys(active_totals, candidates)
    is_outranked = (keys[None, :] > keys[:, None]) & (groups[None, :] == groups[:, None])
    ranks = tl.sum(is_outranked.to(tl.int32), 1)
    is_active = (
        tl.where(is_candidate & (ranks < group_size), groups * group_size + ranks, -1)[None, :] == beams[:, None]
    )
    active_scores = tl.where(is_beam, _select_by_beam(is_active, active_totals), -INF)
    active_rows, active_ids = _select_by_beam(is_active, rows), _select_by_beam(is_active, ids)

    # Those that end, among the first `group_size`, are merged with the finished hypotheses, which win a tie.
    old_scores = tl.load(finished_scores + first_row + beams, is_beam, -INF)
    new_scores = tl.where(is_ending & (candidates % k < group_size), tl.div_rn(totals, tl.load(divisors)), -INF)
    old_keys = tl.where(is_beam, make_keys(old_scores, beams), NO_KEY)
    new_keys = tl.where(is_candidate, make_keys(new_scores, candidates + BLOCK_K), NO_KEY)
    is_old = (beams + _count_greater(old_keys, new_keys))[None, :] == beams[:, None]
    is_new = (_count_greater(new_keys, old_keys) + _count_greater(new_keys, new_keys))[None, :] == beams[:, None]
    final_scores = _select_by_beam(is_old, old_scores) + _select_by_beam(is_new, new_scores)
    has_new = tl.max(is_new.to(tl.int32), 1) != 0
    old_rows = first_row + _select_by_beam(is_old, beams)
    new_rows, new_ids = _select_by_beam(is_new, rows), _select_by_beam(is_new, ids)

    worst = tl.min(tl.where(is_beam, final_scores, INF), 0)
    best = tl.div_rn(tl.max(active_scores, 0), tl.load(divisors + 1))
    can_improve = tl.where(stops_early != 0, worst == -INF, best > worst)
    tl.debug_barrier()  # `finished_scores` is overwritten in another order
    tl.store(scores + first_row + beams, tl.where(can_improve, active_scores, -INF), is_beam)
    tl.store(parents + first_row + beams, active_rows, is_beam)
    tl.store(finished_scores + first_row + beams, final_scores, is_beam)

    # A tile reads no column before its own, so the rows are permuted in place, one tile at a time.
    for start in range(0, length, BLOCK_L):
        positions = start + tl.arange(0, BLOCK_L)[None, :]
        mask = is_beam[:, None] & (positions < length)
        active_tokens = _load_extended(histories, active_rows, active_ids, positions, length, mask)
        new_tokens = _load_extended(histories, new_rows, new_ids, positions, length, mask & has_new[:, None])
        old_tokens = tl.load(finished + old_rows[:, None] * length + positions, mask & ~has_new[:, None], 0)
        tl.debug_barrier()
        targets = (first_row + beams)[:, None] * length + positions
        tl.store(histories + targets, active_tokens, mask)
        tl.store(finished + targets, tl.where(has_new[:, None], new_tokens, old_tokens), mask)
