"""One beam search step, computed from the fully materialized extended-vocabulary distribution."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.kernels.interface import TokenRules
from summ_ops.kernels.reference.copy_log_probs import copy_log_probs_forward
from summ_ops.kernels.reference.masking import repeat_for_beams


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
    compute_log_probs: Callable[..., None] = copy_log_probs_forward,
) -> None:
    if scores.numel() == 0:
        return
    log_probs = beam_scores.new_empty(beam_scores.numel(), 1, extended_size)
    compute_log_probs(logits, copy_scores, source_ids, gate, source_mask, log_probs)
    offsets = compute_logit_offsets(logits, log_probs.dtype) if rules.penalize_logits and logits is not None else 0.0
    token_scores = apply_token_rules(log_probs[:, 0], histories.flatten(0, 1), rules, offsets)
    for out, values in zip(
        (scores, ids, parents), select_top_k(token_scores, beam_scores, scores.shape[1]), strict=True
    ):
        out.copy_(values)


def select_top_k(token_scores: Tensor, beam_scores: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the scores, ids and parents [G,k] of the top sums of `token_scores` [G*K,X] and `beam_scores` [G,K]."""
    size, beam_scores = token_scores.shape[1], beam_scores[..., None]
    totals = token_scores.unflatten(0, beam_scores.shape[:2]) + beam_scores
    scores, indices = totals.masked_fill_(beam_scores == -math.inf, -math.inf).flatten(1).topk(k)
    return scores, indices % size, indices // size


def compute_logit_offsets(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns [R,1], the difference between `logits` [R,1,V] and their log-probabilities, or 0 for a masked row."""
    return logits.to(dtype).logsumexp(2).nan_to_num(neginf=0.0)


def apply_token_rules(log_probs: Tensor, histories: Tensor, rules: TokenRules, offsets: Tensor | float) -> Tensor:
    """Returns `log_probs` [R,X] under `rules`. The repetition penalty applies to `log_probs + offsets`."""
    row_count, size = log_probs.shape
    scores = F.pad(log_probs, (0, 1))  # the last column absorbs ignored ids, so that no shape depends on the data

    def get_columns(ids: Tensor) -> Tensor:
        return ids.where((ids >= 0) & (ids < size), size)

    if rules.bias_sequences is not None and rules.biases is not None:
        sequences = repeat_for_beams(rules.bias_sequences, row_count)
        prefixes = sequences[..., :-1]
        is_match = ((prefixes == _get_suffixes(histories, prefixes.shape[2])) | (prefixes < 0)).all(2)
        scores.scatter_add_(1, get_columns(sequences[..., -1].where(is_match, -1)), rules.biases.expand(row_count, -1))
    if (penalty := rules.repetition_penalty) != 1:
        repeated = scores.gather(1, get_columns(histories)) + offsets
        repeated = torch.where(repeated < 0, repeated * penalty, repeated / penalty) - offsets
        scores.scatter_(1, get_columns(histories), repeated)

    banned = [_find_ngram_ends(histories, histories, rules.no_repeat_ngram_size)]
    if rules.banned_ids is not None:
        banned.append(rules.banned_ids.expand(row_count, -1))
    if rules.encoder_input_ids is not None:
        sources = repeat_for_beams(rules.encoder_input_ids, row_count)
        banned.append(_find_ngram_ends(sources, histories, rules.encoder_no_repeat_ngram_size))
    return scores.scatter_(1, get_columns(torch.cat(banned, 1)), -math.inf)[:, :size]


def _get_suffixes(histories: Tensor, length: int) -> Tensor:
    """Returns [R,1,length], the last tokens of each history, with -1 before its start."""
    return F.pad(histories, (length, 0), value=-1)[:, None, histories.shape[1] :]


def _find_ngram_ends(tokens: Tensor, histories: Tensor, n: int) -> Tensor:
    """Returns the last token of each n-gram of `tokens` [R,S] whose others end the row's history, and otherwise -1."""
    if not 0 < n <= tokens.shape[1]:
        return tokens[:, :0]
    ngrams, suffixes = tokens.unfold(1, n, 1), _get_suffixes(histories, n - 1)
    return ngrams[..., -1].where(((ngrams[..., :-1] == suffixes) & (suffixes >= 0)).all(2), -1)
