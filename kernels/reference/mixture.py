"""The generate-or-copy mixture, shared by the copy loss and the copy log-probabilities."""

import math

import torch
from torch import Tensor

from summ_ops.kernels.reference.masking import apply_mask, masked_log_softmax, repeat_for_beams, store_optional


class Mixture:
    """Holds the log-probabilities `generated` [R,T,V] of each token and `copied` [R,T,S] of each source position.

    A softmax shared by both equals the gated mixture with `gate = logsumexp(logits) - logsumexp(scores)`. An omitted
    component has size 0. `valid_rows` [R,T,1] marks the rows whose ids are used.
    """

    def __init__(
        self,
        logits: Tensor | None,
        scores: Tensor | None,
        source_ids: Tensor | None,
        gate: Tensor | None,
        source_mask: Tensor | None,
        like: Tensor,
        valid_rows: Tensor | None = None,
    ) -> None:
        row_count, steps = like.shape[:2]
        empty = like.new_empty((row_count, steps, 0), dtype=torch.promote_types(like.dtype, torch.float32))
        logits = empty if logits is None else logits.to(empty.dtype)
        if scores is None or source_ids is None:
            scores, self.ids = empty, empty.long()
        else:
            mask = None if source_mask is None else repeat_for_beams(source_mask, row_count)[:, None]
            scores = apply_mask(apply_mask(scores.to(empty.dtype), mask, -math.inf), valid_rows, -math.inf)
            self.ids = torch.where(scores == -math.inf, 0, repeat_for_beams(source_ids, row_count)[:, None])
        self.valid_positions = scores != -math.inf
        self.has_gate = gate is not None
        self.vocabulary, self.attention = masked_log_softmax(logits), masked_log_softmax(scores)

        if gate is None:
            joint = masked_log_softmax(torch.cat([logits, scores], -1))
            self.generated, self.copied = joint.split([logits.shape[2], scores.shape[2]], -1)
        else:
            gate = gate[..., None].masked_fill((logits == -math.inf).all(-1, keepdim=True), -math.inf)
            gate = gate.masked_fill(~self.valid_positions.any(-1, keepdim=True), math.inf)
            self.generated, self.copied = self.vocabulary + _log_sigmoid(gate), self.attention + _log_sigmoid(-gate)
            self.gate = gate

    def compute_grads(
        self, grad_generated: Tensor, grad_copied: Tensor, grad_scores: Tensor | None, grad_gate: Tensor | None
    ) -> Tensor:
        """Stores the gradients of the scores and the gate, and returns the gradient of the logits."""
        generated_sum, copied_sum = grad_generated.sum(-1, keepdim=True), grad_copied.sum(-1, keepdim=True)
        if not self.has_gate:
            store_optional(grad_scores, grad_copied - (generated_sum + copied_sum) * self.copied.exp())
            return grad_generated - (generated_sum + copied_sum) * self.generated.exp()
        store_optional(grad_gate, (generated_sum * (-self.gate).sigmoid() - copied_sum * self.gate.sigmoid())[..., 0])
        store_optional(grad_scores, grad_copied - copied_sum * self.attention.exp())
        return grad_generated - generated_sum * self.vocabulary.exp()


def _log_sigmoid(x: Tensor) -> Tensor:
    """ONNX export turns `logsigmoid` into `log(sigmoid(x))`, which underflows."""
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


def check_condition(condition: Tensor, message: str) -> None:
    """Raises RuntimeError unless `condition` is all true. The assert needs no host sync, and can be traced."""
    if condition.is_cuda or condition.is_cpu:
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise RuntimeError(message)
