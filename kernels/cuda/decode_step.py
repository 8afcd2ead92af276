"""The fused decode step. A shape that does not fit falls back to Triton."""

import struct

from torch import Tensor

from summ_ops.kernels import triton
from summ_ops.kernels.cuda import library
from summ_ops.kernels.interface import TokenRules

_MAX_CLUSTER_SIZE = 8  # kMaxClusterSize in grid.cuh
_MAX_CANDIDATES = 64  # selecting each candidate costs a block barrier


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
    inputs = logits, copy_scores, source_ids, gate, source_mask, beam_scores, histories
    (group_count, beam_count), k, outputs = beam_scores.shape, scores.shape[1], (scores, ids, parents)
    if group_count and 0 < k <= _MAX_CANDIDATES:
        candidates = ids.new_empty((group_count, beam_count * _MAX_CLUSTER_SIZE * k))
        (penalty_word,) = struct.unpack("q", struct.pack("d", rules.repetition_penalty))  # arguments are int64 words
        rule_arguments = *rules[:6], penalty_word, rules.penalize_logits
        if library.try_launch("decode_step", *inputs, *rule_arguments, extended_size, candidates, *outputs):
            return
    triton.decode_step(*inputs, rules, extended_size, *outputs)
