"""Efficient eager PyTorch implementations of the ops, which the demo and the benchmarks use as baselines.

They take the ops' arguments, but support only the gated mixture, one row per source, and non-empty sources.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops import PointerAttentionOutput


def attention_step(
    query: Tensor,
    keys: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    coverage: Tensor,
    source_mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns, for a query [B,A], the attention, the scores, the next coverage and the coverage loss."""
    features = keys + query[:, None]
    if coverage_weight is not None:
        features = torch.addcmul(features, coverage[..., None], coverage_weight)
    scores = features.tanh() @ score_weight
    if source_mask is not None:
        scores = scores.masked_fill(~source_mask, -math.inf)
    attention = scores.softmax(-1)
    return attention, scores, coverage + attention, torch.minimum(attention, coverage).sum(-1)


def pointer_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    score_weight: Tensor,
    *,
    coverage_weight: Tensor | None = None,
    coverage: Tensor | None = None,
    source_mask: Tensor | None = None,
    step: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]] = attention_step,
) -> PointerAttentionOutput:
    """Loops over `step`, which may be compiled, and computes all contexts with one batched GEMM."""
    coverage = keys.new_zeros(keys.shape[:2]) if coverage is None else coverage
    steps = []
    for row in query.unbind(1):
        attention, scores, coverage, loss = step(row, keys, score_weight, coverage_weight, coverage, source_mask)
        steps.append((attention, scores, loss))
    attention, scores, loss = (torch.stack(outputs, 1) for outputs in zip(*steps, strict=True))
    return PointerAttentionOutput(attention @ values, attention, scores, coverage, loss)


def copy_probs(
    logits: Tensor,
    copy_scores: Tensor,
    source_ids: Tensor,
    gate: Tensor,
    source_mask: Tensor | None,
    extended_size: int | None = None,
) -> Tensor:
    """Builds the distribution over the extended vocabulary with a scatter-add."""
    if source_mask is not None:
        copy_scores = copy_scores.masked_fill(~source_mask[:, None], -math.inf)
    extra_size = copy_scores.shape[2] if extended_size is None else extended_size - logits.shape[2]
    generate_prob = gate.sigmoid()[..., None]
    probs = F.pad(generate_prob * logits.softmax(-1), (0, extra_size))
    return probs.scatter_add_(
        -1, source_ids[:, None].expand_as(copy_scores), (1 - generate_prob) * copy_scores.softmax(-1)
    )


def copy_log_probs(
    logits: Tensor,
    copy_scores: Tensor,
    source_ids: Tensor,
    *,
    gate: Tensor,
    source_mask: Tensor | None = None,
    extended_size: int | None = None,
) -> Tensor:
    return copy_probs(logits, copy_scores, source_ids, gate, source_mask, extended_size).log()


def copy_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    copy_scores: Tensor,
    source_ids: Tensor,
    target_ids: Tensor,
    *,
    gate: Tensor,
    source_mask: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """Returns the mean loss. Gathering only the targets is cheaper than building the extended distribution."""
    valid_mask, vocab_size = target_ids != ignore_index, weight.shape[0]
    targets = target_ids.masked_fill(~valid_mask, 0)[..., None]
    if source_mask is not None:
        copy_scores = copy_scores.masked_fill(~source_mask[:, None], -math.inf)
    log_probs = F.linear(hidden, weight, bias).log_softmax(-1)
    generated = log_probs.gather(-1, targets.clamp(max=vocab_size - 1))
    generated = generated.to(torch.promote_types(generated.dtype, torch.float32)).exp() * (targets < vocab_size)
    copied = (copy_scores.softmax(-1) * (source_ids[:, None] == targets)).sum(-1)
    generate_prob = gate.sigmoid()
    losses = -(generate_prob * generated[..., 0] + (1 - generate_prob) * copied).log()
    return (losses * valid_mask).sum() / valid_mask.sum()
