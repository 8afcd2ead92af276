"""`copy_loss` for an output layer that is a module, and so may have hooks or a wrapper."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from summ_ops.nn.fusion import is_plain_linear
from summ_ops.ops.arguments import FLOAT_DTYPES, ArgumentValidator, get_accumulation_dtype
from summ_ops.ops.copy_loss import Reduction, copy_loss
from summ_ops.ops.torch_compat import assert_on_device


def compute_vocabulary_loss(
    layer: nn.Module,
    hidden: Tensor,
    copy_scores: Tensor | None,
    source_ids: Tensor | None,
    target_ids: Tensor,
    *,
    gate: Tensor | None = None,
    source_mask: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """Returns `summ_ops.copy_loss` for the logits `layer(hidden)`, which are stored only if `layer` must be called."""
    if is_plain_linear(layer):
        linear = cast(nn.Linear, layer)
        return copy_loss(
            *(hidden, linear.weight, linear.bias, copy_scores, source_ids, target_ids),
            gate=gate,
            source_mask=source_mask,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            reduction=reduction,
        )

    if not 0.0 <= label_smoothing <= 1.0:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    validator = ArgumentValidator()
    validator.check_tensor("hidden", hidden, "RTE", FLOAT_DTYPES)
    source_ids, gate = validator.check_copy_inputs(copy_scores, source_ids, gate, source_mask, hidden.dtype)
    is_counted = validator.check_ids("target_ids", target_ids, "RT") != ignore_index
    # A NaN in an ignored row would reach the layer's weight gradient, as 0 * NaN.
    logits = layer(hidden.where(is_counted[..., None], 0))
    logits = logits.to(get_accumulation_dtype(logits.dtype))

    # To a pure pointer, the vocabulary is V more source positions.
    scores, ids = logits, torch.arange(logits.shape[2], device=logits.device)[None]
    if copy_scores is None or source_ids is None:
        assert_on_device(((target_ids < logits.shape[2]) | ~is_counted).all(), "target_ids exceeds the vocabulary")
        ids = ids.expand(logits.shape[0], -1)
    else:
        scores = _concatenate_scores(logits, copy_scores, gate, source_mask, is_counted)
        source_ids = source_ids if source_mask is None else source_ids.where(source_mask, 0)
        ids = torch.cat([ids.expand(source_ids.shape[0], -1), source_ids], 1)
    loss = copy_loss(None, None, None, scores, ids, target_ids, ignore_index=ignore_index, reduction=reduction)
    if not label_smoothing:
        return loss
    uniform_loss = -logits.log_softmax(2).mean(2).where(is_counted, 0)
    if reduction != "none":
        uniform_loss = uniform_loss.sum() / (is_counted.sum().clamp(min=1) if reduction == "mean" else 1)
    return uniform_loss if label_smoothing == 1 else (1 - label_smoothing) * loss + label_smoothing * uniform_loss


def _concatenate_scores(
    logits: Tensor, copy_scores: Tensor, gate: Tensor | None, source_mask: Tensor | None, is_counted: Tensor
) -> Tensor:
    """Returns scores [R,T,V+S] whose softmax is the mixture, with -inf at each masked source position."""
    is_visible = is_counted[..., None] & (copy_scores != -math.inf)
    if source_mask is not None:
        beam_count = logits.shape[0] // torch.sym_max(source_mask.shape[0], 1)
        is_visible = is_visible & source_mask.repeat_interleave(beam_count, 0)[:, None]
    copy_scores = copy_scores.to(logits.dtype).where(is_visible, torch.finfo(logits.dtype).min)
    if gate is not None:
        gate = gate.where(is_counted, 0)[..., None]
        logits = F.logsigmoid(gate) + logits.log_softmax(2)
        copy_scores = F.logsigmoid(-gate) + copy_scores.log_softmax(2)
    return torch.cat([logits, copy_scores.where(is_visible, -math.inf)], 2)
