"""The extended-vocabulary distribution, computed as a scatter-add in log space."""

import math

import torch.nn.functional as F
from torch import Tensor

from summ_ops.kernels.reference.masking import apply_mask, compute_ratio, store_optional
from summ_ops.kernels.reference.mixture import Mixture, check_condition


def copy_log_probs_forward(
    logits: Tensor | None,
    copy_scores: Tensor | None,
    source_ids: Tensor | None,
    gate: Tensor | None,
    source_mask: Tensor | None,
    log_probs: Tensor,
) -> None:
    mixture = Mixture(logits, copy_scores, source_ids, gate, source_mask, log_probs)
    token_max, token_sum = _sum_token_terms(mixture, log_probs.shape[2])
    log_probs.copy_((token_max + token_sum.log())[..., :-1])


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
    mixture = Mixture(logits, copy_scores, source_ids, gate, source_mask, grad_log_probs)
    token_max, token_sum = _sum_token_terms(mixture, grad_log_probs.shape[2])
    grad = apply_mask(F.pad(grad_log_probs, (0, 1)) / token_sum, token_sum != 0)
    vocab_size = mixture.generated.shape[2]
    grad_generated = grad[..., :vocab_size] * compute_ratio(mixture.generated, token_max[..., :vocab_size])
    grad_copied = grad.gather(-1, mixture.ids) * compute_ratio(mixture.copied, token_max.gather(-1, mixture.ids))
    grad_copied = apply_mask(grad_copied, mixture.valid_positions)
    store_optional(grad_logits, mixture.compute_grads(grad_generated, grad_copied, grad_copy_scores, grad_gate))


def _sum_token_terms(mixture: Mixture, size: int) -> tuple[Tensor, Tensor]:
    """Returns each token's maximum log term and its sum of terms relative to that maximum, which avoids underflow.

    Both are [R,T,size + 1]. The extra entry keeps id 0, which masked positions use, in range when `size` is 0.
    """
    ids = mixture.ids
    is_allowed = ~mixture.valid_positions | (ids >= 0) & (ids < size)
    check_condition(is_allowed, "source_ids holds an id that is negative or past extended_size")
    generated = F.pad(mixture.generated, (0, size + 1 - mixture.generated.shape[2]), value=-math.inf)
    token_max = generated.scatter_reduce(-1, ids, mixture.copied, "amax")
    copied = compute_ratio(mixture.copied, token_max.gather(-1, ids))
    return token_max, compute_ratio(generated, token_max).scatter_add_(-1, ids, copied)
