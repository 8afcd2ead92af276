"""The copy loss and its gradients, computed from fully materialized logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.kernels.reference.masking import apply_mask, masked_log_softmax, store_optional
from summ_ops.kernels.reference.mixture import Mixture, check_condition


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
    valid_rows = (target_ids != ignore_index)[..., None]
    targets = torch.where(valid_rows, target_ids[..., None], 0)
    logits = None
    if hidden is not None and weight is not None:
        hidden, weight = apply_mask(hidden.to(losses.dtype), valid_rows), weight.to(losses.dtype)
        logits = F.linear(hidden, weight, bias)
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
    mixture = Mixture(logits, copy_scores, source_ids, gate, source_mask, losses, valid_rows)
    vocab_size = mixture.generated.shape[2]
    check_condition(targets >= 0, "target_ids holds a negative id that is not ignore_index")
    check_condition(mixture.ids >= 0, "source_ids holds a negative id")
    if copy_scores is None:
        is_allowed = ~valid_rows | (targets < vocab_size)
        check_condition(is_allowed, "target_ids holds an id past the vocabulary, with nothing to copy from")

    # The target's probability sums its vocabulary entry, if it has one, and the source positions that hold it.
    vocab_ids = targets.clamp(0, max(vocab_size - 1, 0))[..., : min(vocab_size, 1)]
    generated = apply_mask(mixture.generated.gather(-1, vocab_ids), vocab_ids == targets, -math.inf)
    copied = apply_mask(mixture.copied, mixture.ids == targets, -math.inf)
    target_terms = torch.cat([generated, copied], -1)
    log_prob = target_terms.logsumexp(-1, keepdim=True)
    loss = -(1 - label_smoothing) * log_prob if label_smoothing < 1 else torch.zeros_like(log_prob)
    if label_smoothing > 0:
        loss -= label_smoothing * mixture.vocabulary.mean(-1, keepdim=True)
    if z_loss > 0 and logits is not None:
        log_normalizer = logits.logsumexp(-1, keepdim=True)
        loss += z_loss * log_normalizer.square()
    losses.copy_(apply_mask(loss, valid_rows)[..., 0])
    if all(grad is None for grad in (grad_hidden, grad_weight, grad_bias, grad_copy_scores, grad_gate)):
        return

    scale = apply_mask(torch.ones_like(loss) if grad_losses is None else grad_losses[..., None], valid_rows)
    grad_terms = -(1 - label_smoothing) * scale * masked_log_softmax(target_terms).exp()
    grad_target, grad_copied = grad_terms.split([generated.shape[2], copied.shape[2]], -1)
    grad_generated = torch.zeros_like(mixture.generated).scatter_(-1, vocab_ids, grad_target)
    grad_logits = mixture.compute_grads(grad_generated, grad_copied, grad_copy_scores, grad_gate)
    if label_smoothing > 0:
        grad_logits += label_smoothing * scale * (mixture.vocabulary.exp() - 1 / vocab_size)
    if z_loss > 0:
        grad_normalizer = apply_mask(2 * z_loss * scale * log_normalizer, log_normalizer != -math.inf)
        grad_logits += grad_normalizer * mixture.vocabulary.exp()
    if softcap and logits is not None:
        grad_logits *= 1 - (logits / softcap).square()
    if hidden is not None and weight is not None:
        store_optional(grad_hidden, grad_logits @ weight)
        store_optional(grad_weight, grad_logits.flatten(0, 1).T @ hidden.flatten(0, 1))
        store_optional(grad_bias, grad_logits.sum((0, 1)))
