"""The decode step, which selects each source's top candidates from a model's prediction."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from summ_ops.backends import get_requested_backend
from summ_ops.decoding.decoder import Prediction
from summ_ops.kernels.interface import Kernels, TokenRules
from summ_ops.ops.arguments import FLOAT_DTYPES, ArgumentValidator, check_count, get_accumulation_dtype
from summ_ops.ops.copy_log_probs import check_mixture
from summ_ops.ops.operators import define_operator


class Candidates(NamedTuple):
    """The k selected continuations of each of B sources, in descending order of score.

    Attributes:
        scores: [B,k] cumulative log-probabilities. At -inf, the candidate is illegal and its other fields arbitrary.
        ids: [B,k] the next token's id in the extended vocabulary.
        parents: [B,k] the index of the continued beam, from 0 to K - 1.
    """

    scores: Tensor
    ids: Tensor
    parents: Tensor


@torch.no_grad()
def decode_step(
    prediction: Prediction,
    beam_scores: Tensor,
    histories: Tensor,
    k: int,
    *,
    banned_ids: Tensor | None = None,
    no_repeat_ngram_size: int = 0,
    encoder_input_ids: Tensor | None = None,
    encoder_no_repeat_ngram_size: int = 0,
    bias_sequences: Tensor | None = None,
    biases: Tensor | None = None,
    repetition_penalty: float = 1.0,
    penalize_logits: bool = False,
) -> Candidates:
    """Selects the top `k` continuations among the K beams of each of B sources.

    A candidate's score is its beam's score plus its token's log-probability, in at least float32. The biases, the
    repetition penalty and the bans apply in that order, and the distribution is not renormalized after them.

    Args:
        prediction: The prediction for B*K rows, with T = 1.
        beam_scores: [B,K] cumulative log-probabilities, with -inf for an inactive beam.
        histories: [B,K,L] each beam's tokens, including the start token, with copied words as their extended ids.
            They may be left-padded with -1.
        k: The number of candidates per source. It is clamped to `K * extended_size`.
        banned_ids: [N] ids that no beam may select. Negative entries are ignored.
        no_repeat_ngram_size: Bans each token that would repeat an n-gram of its beam's history. 0 disables this.
        encoder_input_ids: [B,S] each source's tokens, with -1 at padding.
        encoder_no_repeat_ngram_size: Bans each token that would complete an n-gram of `encoder_input_ids`.
        bias_sequences: [B,N,W] or [1,N,W], N distinct token sequences, left-padded with -1.
        biases: [N]. Each is added to the last token of its sequence if the beam's history ends with the other tokens.
        repetition_penalty: For each token in a beam's history, multiplies a negative score and divides a positive one.
        penalize_logits: Whether that score is the logit instead of the log-probability. It needs no `copy_scores`.

    Returns:
        The candidates' scores, token ids and parent beams, each [B,k].

    Raises:
        ValueError: An argument has the wrong shape or device, or a count is negative.
        TypeError: An argument has the wrong type or dtype.
    """
    check_count("k", k, 0)
    check_count("encoder_no_repeat_ngram_size", encoder_no_repeat_ngram_size, 0)
    check_count("no_repeat_ngram_size", no_repeat_ngram_size, 0)
    validator = ArgumentValidator()
    logits, copy_scores, *source, size = check_mixture(validator, *prediction[:6])
    scores = copy_scores if logits is None else logits
    assert scores is not None
    validator.check_tensor("beam_scores", beam_scores, "GK", FLOAT_DTYPES)
    if scores.shape[:2] != (beam_scores.numel(), 1):
        raise ValueError(
            f"prediction must be one step for the {beam_scores.numel()} rows of beam_scores, not {list(scores.shape)}"
        )
    histories = validator.check_ids("histories", histories, "GKL")
    banned_ids = None if banned_ids is None else validator.check_ids("banned_ids", banned_ids, "N")
    dtype = get_accumulation_dtype(scores.dtype)
    if encoder_no_repeat_ngram_size == 0:
        encoder_input_ids = None
    elif encoder_input_ids is None:
        raise ValueError("encoder_no_repeat_ngram_size requires encoder_input_ids")
    else:
        encoder_input_ids = _check_source_table(validator, "encoder_input_ids", encoder_input_ids, "CM", scores)
    if bias_sequences is not None or biases is not None:
        if bias_sequences is None or biases is None:
            raise ValueError("bias_sequences and biases must be passed together")
        bias_sequences = _check_source_table(validator, "bias_sequences", bias_sequences, "DQW", scores)
        validator.check_tensor("biases", biases, "Q", FLOAT_DTYPES)
        bias_sequences, biases = (bias_sequences, biases.to(dtype)) if bias_sequences.numel() else (None, None)
    if not 0 < repetition_penalty < math.inf:
        raise ValueError(f"repetition_penalty must be a finite number above 0, not {repetition_penalty}")
    if penalize_logits and copy_scores is not None:
        raise ValueError("penalize_logits requires a prediction without copy_scores: a mixture has no logits")

    beams = beam_scores.to(dtype), histories, banned_ids
    sizes = size, no_repeat_ngram_size, min(k, beam_scores.shape[1] * size)
    rules = encoder_input_ids, encoder_no_repeat_ngram_size, bias_sequences, biases, float(repetition_penalty)
    arguments = logits, copy_scores, *source, *beams, *sizes, *rules, bool(penalize_logits)
    return Candidates(*_select_candidates(*arguments, get_requested_backend()))


def _check_source_table(validator: ArgumentValidator, name: str, ids: Tensor, shape: str, scores: Tensor) -> Tensor:
    """Validates ids with one entry for each equal share of the rows of `scores`."""
    ids, row_count = validator.check_ids(name, ids, shape), scores.shape[0]
    if row_count and (ids.shape[0] == 0 or row_count % ids.shape[0]):
        raise ValueError(f"prediction has {row_count} rows, which is not a multiple of the {ids.shape[0]} in {name}")
    return ids


@define_operator("decode_step")
def _select_candidates(
    kernels: Kernels,
    logits: Tensor | None,
    copy_scores: Tensor | None,
    gate: Tensor | None,
    source_ids: Tensor | None,
    source_mask: Tensor | None,
    beam_scores: Tensor,
    histories: Tensor,
    banned_ids: Tensor | None,
    extended_size: int,
    ngram_size: int,
    k: int,
    encoder_input_ids: Tensor | None = None,
    encoder_ngram_size: int = 0,
    bias_sequences: Tensor | None = None,
    biases: Tensor | None = None,
    repetition_penalty: float = 1.0,
    penalize_logits: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = beam_scores.shape[0], k
    outputs = beam_scores.new_empty(shape), histories.new_empty(shape), histories.new_empty(shape)
    mixture = logits, copy_scores, source_ids, gate, source_mask
    bans = banned_ids, ngram_size, encoder_input_ids, encoder_ngram_size
    rules = TokenRules(*bans, bias_sequences, biases, repetition_penalty, penalize_logits)
    kernels.decode_step(*mixture, beam_scores, histories, rules, extended_size, *outputs)
    return outputs
