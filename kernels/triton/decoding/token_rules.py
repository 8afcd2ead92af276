"""`TokenRules` in a kernel. Each row has a table of four flag bits for each token of the extended vocabulary."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.interface import TokenRules
from summ_ops.kernels.triton.numerics import INF

TOKENS_PER_WORD = tl.constexpr(8)
_BANNED, _REPEATED, _BIASED = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)


class Rules(NamedTuple):
    """The tensors are contiguous, because Triton 3.6 cannot nest views. A rule that is None is not compiled."""

    histories: Any  # [G,K,L]
    beam_count: int
    history_length: int
    ngram_size: int
    banned_ids: Any
    banned_count: int
    encoder_ids: Any
    encoder_length: int
    encoder_ngram_size: int
    rows_per_source: int
    sequences: Any
    biases: Any
    sequence_count: int
    sequence_width: int
    rows_per_table: int
    penalty: float | None


def _make_contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def make_rules(rules: TokenRules, histories: Tensor) -> Rules:
    (group_count, beam_count, length), banned_ids, sequences = histories.shape, rules.banned_ids, rules.bias_sequences
    encoder_ids, row_count = rules.encoder_input_ids, group_count * beam_count
    source_count, encoder_length = (row_count, 0) if encoder_ids is None else encoder_ids.shape
    table_count, sequence_count, width = (row_count, 0, 0) if sequences is None else sequences.shape
    # A size that exceeds the sequences matches nothing, and is clamped so that it fits in 32 bits.
    return Rules(
        histories.contiguous(),
        beam_count,
        length,
        min(rules.no_repeat_ngram_size, length + 1),
        _make_contiguous(banned_ids),
        0 if banned_ids is None else len(banned_ids),
        _make_contiguous(encoder_ids),
        encoder_length,
        min(rules.encoder_no_repeat_ngram_size, encoder_length + 1),
        1 if encoder_ids is None else row_count // source_count,
        _make_contiguous(sequences),
        _make_contiguous(rules.biases),
        sequence_count,
        width,
        1 if sequences is None else row_count // table_count,
        None if rules.repetition_penalty == 1 else rules.repetition_penalty,
    )


@triton.jit
def get_history(rules, row):
    return rules.histories + row * rules.history_length


@triton.jit
def _load_suffix_token(rules, row, distance):
    """Returns the token at `distance` >= 1 from the end of the history, or -1 before its start."""
    index = rules.history_length - distance
    return tl.load(get_history(rules, row) + index, index >= 0, -1)


@triton.jit
def _match_sequences(rules, row, indices):
    """Returns the last token of each bias sequence in `indices` whose other tokens end the history, or else -1."""
    table, in_bounds = row // rules.rows_per_table, indices < rules.sequence_count
    last_tokens = rules.sequences + (table * rules.sequence_count + indices + 1) * rules.sequence_width - 1
    ids = tl.load(last_tokens, in_bounds, -1)
    for distance in range(1, rules.sequence_width):
        tokens = tl.load(last_tokens - distance, in_bounds, -1)
        ids = tl.where((tokens < 0) | (tokens == _load_suffix_token(rules, row, distance)), ids, -1)
    return ids


@triton.jit
def _set_flag(flags, ids, flag, first, end):
    shifts = (ids % TOKENS_PER_WORD * 4).to(tl.int32)
    bits = tl.full(ids.shape, flag, tl.int32) << shifts
    tl.atomic_or(flags + ids // TOKENS_PER_WORD, bits, (ids >= first) & (ids < end), sem="relaxed")


@triton.jit
def _ban_ngrams(rules, row, tokens, length, n, flags, first, end, BLOCK: tl.constexpr):
    """Bans each token that would complete an n-gram of `tokens` [length]."""
    for start in range(n - 1, tl.where(n > 0, length, -1), BLOCK):
        positions = start + tl.arange(0, BLOCK)
        ids = tl.load(tokens + positions, positions < length, -1)
        for distance in range(1, n):
            previous = tl.load(tokens + positions - distance, positions < length, -1)
            ids = tl.where((previous >= 0) & (previous == _load_suffix_token(rules, row, distance)), ids, -1)
        _set_flag(flags, ids, _BANNED, first, end)


@triton.jit
def write_flags(rules, row, flags, first, SLICE: tl.constexpr, BLOCK: tl.constexpr):
    """Fills the row's table `flags` for the SLICE tokens from `first`, to which the program has exclusive access."""
    end, history = first + SLICE, get_history(rules, row)
    tl.store(flags + first // TOKENS_PER_WORD + tl.arange(0, SLICE // TOKENS_PER_WORD), 0)
    tl.debug_barrier()
    _ban_ngrams(rules, row, history, rules.history_length, rules.ngram_size, flags, first, end, BLOCK)
    if rules.encoder_ids is not None:
        source = rules.encoder_ids + row // rules.rows_per_source * rules.encoder_length
        _ban_ngrams(rules, row, source, rules.encoder_length, rules.encoder_ngram_size, flags, first, end, BLOCK)
    if rules.banned_ids is not None:
        _flag_tokens(rules.banned_ids, rules.banned_count, flags, _BANNED, first, end, BLOCK)
    if rules.penalty is not None:
        _flag_tokens(history, rules.history_length, flags, _REPEATED, first, end, BLOCK)
    if rules.sequences is not None:
        for start in range(0, rules.sequence_count, BLOCK):
            _set_flag(flags, _match_sequences(rules, row, start + tl.arange(0, BLOCK)), _BIASED, first, end)
    tl.debug_barrier()


@triton.jit
def _flag_tokens(tokens, count, flags, flag, first, end, BLOCK: tl.constexpr):
    for start in range(0, count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        _set_flag(flags, tl.load(tokens + indices, indices < count, -1), flag, first, end)


@triton.jit
def load_flags(flags, ids, mask):
    words = tl.load(flags + ids // TOKENS_PER_WORD, mask, 0)
    return (words >> (ids % TOKENS_PER_WORD * 4).to(tl.int32)) & 15


@triton.jit
def write_matches(rules, row, matches, BLOCK: tl.constexpr):
    """Compacts the matching bias sequences into `matches` [N,2], as (last token, index), and returns their count."""
    count = tl.full((), 0, tl.int32)
    for start in range(0, rules.sequence_count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        ids = _match_sequences(rules, row, indices)
        is_match = (ids >= 0).to(tl.int32)
        slots = matches + 2 * (count + tl.cumsum(is_match, 0) - 1)
        tl.store(slots, ids, ids >= 0)
        tl.store(slots + 1, indices, ids >= 0)
        count += tl.sum(is_match, 0)
    return count


@triton.jit
def apply_rules(rules, log_probs, ids, token_flags, matches, match_count, offset):
    """Returns the scores of the tokens `ids`. The repetition penalty applies to `log_probs + offset`."""
    scores = log_probs
    if rules.sequences is not None:
        for match in range(match_count):
            bias = tl.load(rules.biases + tl.load(matches + 2 * match + 1))
            scores += tl.where(ids == tl.load(matches + 2 * match), bias, 0.0)
    if rules.penalty is not None:
        shifted = scores + offset
        penalized = tl.where(shifted < 0, shifted * rules.penalty, shifted / rules.penalty) - offset
        scores = tl.where((token_flags & _REPEATED) != 0, penalized, scores)
    return tl.where((token_flags & _BANNED) != 0, -INF, scores)
