"""The fused decode step, which reads the logits once and never stores the extended distribution.

A token that is not in the source and that no rule affects ranks by its logit. So a row's top k are among the source's
tokens, the tokens that the rules affect, and the k chunks of the vocabulary whose maximum unaffected logit is largest.

1. `_scan_vocabulary` is split over rows and vocabulary slices. It computes softmax statistics and chunk maxima.
2. `_select_row_candidates` scores only those tokens, and keeps each row's top k.
3. `_merge_row_candidates` keeps each group's top k.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels import reference
from summ_ops.kernels.interface import TokenRules
from summ_ops.kernels.triton.copy_log_probs import (
    copy_log_probs_forward,
    load_logits,
    mix_tokens,
    prepare_rows,
    sum_source_tokens,
)
from summ_ops.kernels.triton.decoding.token_rules import (
    TOKENS_PER_WORD,
    apply_rules,
    get_history,
    load_flags,
    make_rules,
    write_flags,
    write_matches,
)
from summ_ops.kernels.triton.decoding.top_k import NO_KEY, get_key_indices, get_key_scores, make_keys, merge_top_k
from summ_ops.kernels.triton.launch import ASSERT_OPTIONS, ceil_div, launch_kernel
from summ_ops.kernels.triton.mixture import build_mixture, get_log_prob
from summ_ops.kernels.triton.numerics import INF, get_safe_max, init_exp_sum, update_exp_sum
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.views import get_pointers, get_program_id, get_valid_mask, make_view

_MAX_CANDIDATES = 64  # selecting each candidate costs a reduction across the program
_SLICE_SIZE, _CHUNK_SIZE = tl.constexpr(4096), tl.constexpr(64)
_CHUNKS_PER_SLICE = tl.constexpr(_SLICE_SIZE.value // _CHUNK_SIZE.value)
_SCAN_CONFIG = {"BLOCK": 256, "num_warps": 8}
_SELECT_CONFIG = {"BLOCK": 1024, "num_warps": 8, "maxnreg": 255, **ASSERT_OPTIONS}
_MERGE_CONFIG = {"BLOCK": _MAX_CANDIDATES, "num_warps": 1}


class Scratch(NamedTuple):
    """Contiguous buffers, for R rows and a vocabulary of P slices."""

    flags: Any  # [R,P * slice size / 8] int32, as in token_rules.py
    statistics: Any  # [R,P,2]: each slice's maximum logit and its sum of exponentials
    chunk_maxima: Any  # [R,P * chunks per slice]
    top_chunks: Any  # [R,k] keys
    matches: Any  # [R,N,2], as in `write_matches`
    candidates: Any  # [R,k] keys, whose index is `beam * X + id`


@cache_launch_plan
def decode_step(
    logits: Tensor | None,
    copy_scores: Tensor | None,
    source_ids: Tensor | None,
    gate: Tensor | None,
    source_mask: Tensor | None,
    beam_scores: Tensor,
    histories: Tensor,
    rules: TokenRules,
    extended_size: int,
    scores: Tensor,
    ids: Tensor,
    parents: Tensor,
) -> None:
    mixture, outputs = (logits, copy_scores, source_ids, gate, source_mask), (scores, ids, parents)
    (group_count, beam_count), k, row_count = beam_scores.shape, scores.shape[1], beam_scores.numel()
    if scores.numel() == 0:
        return
    if k > _MAX_CANDIDATES or beam_count * extended_size >= 2**31:
        reference.decode_step(*mixture, beam_scores, histories, rules, extended_size, *outputs, copy_log_probs_forward)
        return
    slice_count, kernel_rules = ceil_div(extended_size, _SLICE_SIZE.value), make_rules(rules, histories)
    scratch = Scratch(
        ids.new_empty((row_count, slice_count * _SLICE_SIZE.value // TOKENS_PER_WORD.value), dtype=torch.int32),
        scores.new_empty((row_count, slice_count, 2)),
        scores.new_empty((row_count, slice_count * _CHUNKS_PER_SLICE.value)),
        ids.new_empty((row_count, k)),
        ids.new_empty((row_count, max(kernel_rules.sequence_count, 1), 2)),
        ids.new_empty((row_count, k)),
    )
    sums, sizes = prepare_rows(logits, source_ids, source_mask, row_count, 1, extended_size)
    shared = make_view(beam_scores), kernel_rules, scratch, sizes, slice_count
    launch_kernel(_scan_vocabulary, row_count * slice_count, make_view(logits), *shared, **_SCAN_CONFIG)
    arguments = *map(make_view, mixture), sums, *shared, k
    launch_kernel(_select_row_candidates, row_count, *arguments, ON_LOGITS=rules.penalize_logits, **_SELECT_CONFIG)
    merge_arguments = scratch.candidates, *outputs, beam_count * k, k, extended_size
    launch_kernel(_merge_row_candidates, group_count, *merge_arguments, **_MERGE_CONFIG)


@triton.jit
def _load_beam_score(beam_scores, rules, row):
    return tl.load(get_pointers(beam_scores, (row // rules.beam_count, row % rules.beam_count)))


@triton.jit
def _get_row_flags(scratch, row, slice_count):
    return scratch.flags + row * slice_count * (_SLICE_SIZE // TOKENS_PER_WORD)


@triton.jit(do_not_specialize=["slice_count"])
def _scan_vocabulary(logits, beam_scores, rules, scratch, sizes, slice_count, BLOCK: tl.constexpr):
    index = get_program_id()
    row, first = index // slice_count, (index % slice_count * _SLICE_SIZE).to(tl.int32)
    if _load_beam_score(beam_scores, rules, row) != -INF:
        chunks, flags = tl.arange(0, _CHUNKS_PER_SLICE), _get_row_flags(scratch, row, slice_count)
        ids = first + chunks[:, None] * _CHUNK_SIZE + tl.arange(0, _CHUNK_SIZE)[None, :]
        if logits is None:
            values = tl.full(ids.shape, -INF, tl.float32)
        else:
            values = tl.load(get_pointers(logits, (row, 0, ids)), ids < sizes.vocab_size, -INF).to(tl.float32)
        write_flags(rules, row, flags, first, _SLICE_SIZE, BLOCK)
        maximum = tl.max(tl.max(values, 1), 0)
        tl.store(scratch.statistics + 2 * index, maximum)
        tl.store(scratch.statistics + 2 * index + 1, tl.sum(tl.sum(tl.exp(values - get_safe_max(maximum)), 1), 0))
        unaffected = tl.where(load_flags(flags, ids, ids < sizes.extended_size) == 0, values, -INF)
        tl.store(scratch.chunk_maxima + index * _CHUNKS_PER_SLICE + chunks, tl.max(unaffected, 1))


@triton.jit
def _reduce_statistics(scratch, slice_count, BLOCK: tl.constexpr):
    """Returns the softmax statistics of the row's vocabulary."""
    row_max, row_sum = init_exp_sum()
    for start in range(0, slice_count, BLOCK):
        slices = start + tl.arange(0, BLOCK)
        pointers, in_bounds = scratch.statistics + 2 * (get_program_id() * slice_count + slices), slices < slice_count
        maxima, sums = tl.load(pointers, in_bounds, -INF), tl.load(pointers + 1, in_bounds, 0.0)
        row_max, row_sum = update_exp_sum(row_max, row_sum, maxima, sums)
    return row_max, row_sum


@triton.jit
def _write_top_chunks(scratch, slice_count, k, BLOCK: tl.constexpr):
    row, chunk_count, ranks = get_program_id(), slice_count * _CHUNKS_PER_SLICE, tl.arange(0, BLOCK)
    best = tl.full((BLOCK,), NO_KEY, tl.int64)
    for start in range(0, chunk_count, BLOCK):
        chunks = start + ranks
        maxima = tl.load(scratch.chunk_maxima + row * chunk_count + chunks, chunks < chunk_count, -INF)
        best = merge_top_k(best, tl.where(chunks < chunk_count, make_keys(maxima, chunks), NO_KEY), k, BLOCK)
    tl.store(scratch.top_chunks + row * k + ranks, best, ranks < k)


@triton.jit
def _load_candidate_ids(indices, source_ids, source_mask, rules, scratch, sizes, matches, match_count, k):
    """Returns the entries `indices` of the row's top chunks, source, history and biased tokens, concatenated."""
    row, end = get_program_id(), k * _CHUNK_SIZE
    chunks = get_key_indices(tl.load(scratch.top_chunks + row * k + indices // _CHUNK_SIZE, indices < end, NO_KEY))
    ids = tl.where(indices < end, chunks * _CHUNK_SIZE + indices % _CHUNK_SIZE, -1).to(tl.int64)
    if source_ids is not None:
        source, positions = row // sizes.beam_count, tl.where(indices < end, sizes.length, indices - end)
        is_valid = get_valid_mask(source_mask, source, positions, sizes.length)
        ids = tl.load(get_pointers(source_ids, (source, positions)), is_valid, ids)
        end += sizes.length
    if rules.penalty is not None:
        is_valid = (indices >= end) & (indices < end + rules.history_length)
        ids = tl.load(get_history(rules, row) + indices - end, is_valid, ids)
        end += rules.history_length
    if rules.sequences is not None:
        ids = tl.load(matches + 2 * (indices - end), (indices >= end) & (indices < end + match_count), ids)
    return ids


@triton.jit(do_not_specialize=["slice_count", "k"])
def _select_row_candidates(
    logits,
    copy_scores,
    source_ids,
    gate,
    source_mask,
    sums,
    beam_scores,
    rules,
    scratch,
    sizes,
    slice_count,
    k,
    ON_LOGITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, ranks = get_program_id(), tl.arange(0, BLOCK)
    beam_score, best = _load_beam_score(beam_scores, rules, row), tl.full((BLOCK,), NO_KEY, tl.int64)
    if beam_score != -INF:
        source_max, source_sum = init_exp_sum()
        if copy_scores is not None:
            source_max, source_sum = sum_source_tokens(copy_scores, source_ids, source_mask, sums, sizes, BLOCK)
        vocab_max, vocab_sum = _reduce_statistics(scratch, slice_count, 32)
        generated, copied = build_mixture(vocab_max, vocab_sum, source_max, source_sum, gate, row, 0)
        offset = generated.shift + generated.log_sum if ON_LOGITS else 0.0

        matches, match_count = scratch.matches + 2 * row * rules.sequence_count, 0
        if rules.sequences is not None:
            match_count = write_matches(rules, row, matches, BLOCK)
        _write_top_chunks(scratch, slice_count, k, BLOCK)
        tl.debug_barrier()

        # A token may be listed several times. It gets the same key each time, and so is selected once.
        count = k * _CHUNK_SIZE + sizes.length + match_count
        if rules.penalty is not None:
            count += rules.history_length
        for start in range(0, count, BLOCK):
            indices = start + ranks
            ids = _load_candidate_ids(indices, source_ids, source_mask, rules, scratch, sizes, matches, match_count, k)
            is_valid = (ids >= 0) & (ids < sizes.extended_size)
            token_logits = load_logits(logits, sizes, ids, is_valid)
            if copy_scores is None:
                log_probs = get_log_prob(generated, token_logits)
            else:
                table = sums.last_positions + row // sizes.beam_count * sizes.extended_size
                positions = tl.load(table + ids, is_valid, -1)
                slots = row * sizes.length + positions
                log_probs = mix_tokens(token_logits, token_logits, sums, slots, positions >= 0, generated, copied)[0]
            token_flags = load_flags(_get_row_flags(scratch, row, slice_count), ids, is_valid)
            scores = beam_score + apply_rules(rules, log_probs, ids, token_flags, matches, match_count, offset)
            keys = make_keys(scores, row % rules.beam_count * sizes.extended_size + ids)
            best = merge_top_k(best, tl.where(is_valid, keys, NO_KEY), k, BLOCK)
    tl.store(scratch.candidates + row * k + ranks, best, ranks < k)


@triton.jit(do_not_specialize=["count", "k", "extended_size"])
def _merge_row_candidates(candidates, scores, ids, parents, count, k, extended_size, BLOCK: tl.constexpr):
    group, ranks, best = get_program_id(), tl.arange(0, BLOCK), tl.full((BLOCK,), NO_KEY, tl.int64)
    for start in range(0, count, BLOCK):
        best = merge_top_k(
            best, tl.load(candidates + group * count + start + ranks, start + ranks < count, NO_KEY), k, BLOCK
        )
    offsets, indices = group * k + ranks, get_key_indices(best)
    tl.store(scores + offsets, get_key_scores(best), ranks < k)
    tl.store(ids + offsets, indices % extended_size, ranks < k)
    tl.store(parents + offsets, indices // extended_size, ranks < k)
