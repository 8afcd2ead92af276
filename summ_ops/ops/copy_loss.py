"""The negative log-likelihood of a copy mixture, fused with the vocabulary layer."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from summ_ops.backends import get_requested_backend
from summ_ops.kernels.interface import Kernels
from summ_ops.ops.arguments import FLOAT_DTYPES, ArgumentValidator, apply_autocast, get_accumulation_dtype
from summ_ops.ops.attention_arguments import check_softcap
from summ_ops.ops.operators import allocate_like, define_operator
from summ_ops.ops.torch_compat import can_overwrite_saved
from summ_ops.ops.validation_cache import cache_validation

Reduction = Literal["mean", "sum", "none"]
_REDUCTIONS = get_args(Reduction)


def copy_loss(
    hidden: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    copy_scores: Tensor | None,
    source_ids: Tensor | None,
    target_ids: Tensor,
    *,
    gate: Tensor | None = None,
    source_mask: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`-log P(target)` for the P of `copy_log_probs`, with `logits = hidden @ weight.T + bias`.

    The extended distribution is never materialized, and only the reference backend stores all [B,T,V] logits. Without
    `copy_scores` this is a fused linear cross-entropy; without `hidden` and `weight`, a pure pointer. A target of
    probability 0 has loss +inf and adds no likelihood gradient.

    Flat input omits the T dimension: `hidden` [N,E], `copy_scores` [N,S], and `target_ids` and `gate` [N].

    Args:
        hidden: Decoder states [B,T,E], or None.
        weight: The vocabulary layer's weight [V,E], or None.
        bias: The vocabulary layer's bias [V], or None.
        copy_scores: [B,T,S], before any softmax, or None. A score of -inf is a masked position.
        source_ids: [B,S]. Ids from V up are the example's out-of-vocabulary tokens. For K targets per source, give
            the other tensors B*K rows: row r reads source r // K.
        target_ids: [B,T], in the extended vocabulary.
        gate: [B,T], the logit of the generation probability. Without it, logits and copy scores share one softmax.
        source_mask: [B,S], True for a valid position.
        ignore_index: The target id that contributes no loss.
        label_smoothing: e in `(1 - e) * loss + e * mean(-log_softmax(logits))`.
        reduction: "mean" (over targets that are not ignored; 0 if there are none), "sum" or "none".
        softcap: If given, each logit x becomes `softcap * tanh(x / softcap)`. Copy scores are not capped.
        z_loss: z in the term `z * logsumexp(logits) ** 2`, which is added to each target's loss.

    Returns:
        A scalar, or the shape of `target_ids` for `reduction="none"`. It is float32 for half-precision inputs.

    Raises:
        TypeError, ValueError: If an argument has the wrong type, dtype, shape, device or value.
        RuntimeError: If an unmasked id is negative, or a target id is at least V without `copy_scores`. On a GPU, this
            is a device-side assert.
    """
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}")
    first = copy_scores if hidden is None else hidden
    is_flat = isinstance(first, Tensor) and isinstance(target_ids, Tensor) and (first.ndim, target_ids.ndim) == (2, 1)
    if is_flat:
        _check_flat_shapes(hidden, copy_scores, gate, target_ids)
        hidden, copy_scores, gate = [None if x is None else x.unsqueeze(1) for x in (hidden, copy_scores, gate)]
        target_ids = target_ids.unsqueeze(1)
    *inputs, source_ids, target_ids, source_mask, label_smoothing, softcap, z_loss = _check_arguments(
        hidden, weight, bias, copy_scores, gate, source_ids, target_ids, source_mask, label_smoothing, softcap, z_loss
    )

    # The gradient of a reduced loss is known up to a scale factor, so forward computes it while it has the logits:
    # three GEMMs in total. Unreduced losses need their incoming gradients first, so backward recomputes the logits.
    computes_grads = reduction != "none" and torch.is_grad_enabled()
    needs_input_grad = [computes_grads and tensor is not None and tensor.requires_grad for tensor in inputs]
    options = (
        ignore_index,
        label_smoothing,
        needs_input_grad,
        reduction != "none",
        softcap,
        z_loss,
        get_requested_backend(),
    )
    loss = _compute_loss_and_grads(*inputs, source_ids, target_ids, source_mask, None, *options)[0]
    if reduction == "mean":
        return loss / (target_ids != ignore_index).sum().clamp(min=1)
    return loss.squeeze(1) if is_flat and reduction == "none" else loss


@cache_validation
def _check_flat_shapes(
    hidden: Tensor | None, copy_scores: Tensor | None, gate: Tensor | None, target_ids: Tensor
) -> tuple[Any, ...]:
    """Reports the shapes that the caller passed, before they gain a T dimension of size 1."""
    validator = ArgumentValidator()
    for name, tensor, shape in ("hidden", hidden, "NE"), ("copy_scores", copy_scores, "NS"), ("gate", gate, "N"):
        if tensor is not None:
            validator.check_tensor(name, tensor, shape, FLOAT_DTYPES)
    validator.check_ids("target_ids", target_ids, "N")
    return hidden, copy_scores, gate, target_ids


@cache_validation
def _check_arguments(
    hidden: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    copy_scores: Tensor | None,
    gate: Tensor | None,
    source_ids: Tensor | None,
    target_ids: Tensor,
    source_mask: Tensor | None,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> tuple[Any, ...]:
    if not 0.0 <= label_smoothing <= 1.0:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    if isinstance(z_loss, bool) or not isinstance(z_loss, (int, float, torch.SymFloat)):
        raise TypeError(f"z_loss must be a number, not {type(z_loss).__name__}")
    if not 0.0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be non-negative and finite, not {z_loss}")
    scalars = float(label_smoothing), check_softcap(softcap), float(z_loss)

    validator = ArgumentValidator()
    if hidden is not None and weight is not None:
        hidden, weight = apply_autocast(hidden), apply_autocast(weight)
        validator.check_tensor("hidden", hidden, "RTE", FLOAT_DTYPES)
        validator.check_tensor("weight", weight, "VE", (hidden.dtype,))
        if bias is not None:
            bias = validator.check_and_upcast("bias", bias, "V", hidden.dtype)
    elif hidden is not None or weight is not None or bias is not None:
        raise ValueError("a vocabulary requires both hidden and weight; a pure pointer takes no hidden, weight or bias")
    for name, value in zip(("label_smoothing", "softcap", "z_loss"), scalars, strict=True):
        if value > 0 and (weight is None or weight.shape[0] == 0):
            raise ValueError(f"{name} requires a vocabulary of at least one token")
    dtype = None if hidden is None else hidden.dtype
    source_ids, gate = validator.check_copy_inputs(copy_scores, source_ids, gate, source_mask, dtype)
    target_ids = validator.check_ids("target_ids", target_ids, "RT")
    source_mask = None if copy_scores is None else source_mask
    return hidden, weight, bias, copy_scores, gate, source_ids, target_ids, source_mask, *scalars


@define_operator("copy_loss", needs_input_grad="wanted", is_reduced="summed")
def _compute_loss_and_grads(
    kernels: Kernels,
    hidden: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    copy_scores: Tensor | None,
    gate: Tensor | None,
    source_ids: Tensor | None,
    target_ids: Tensor,
    source_mask: Tensor | None,
    grad_losses: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    needs_input_grad: list[bool],
    is_reduced: bool,
    softcap: float = 0.0,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The losses or their sum, and the requested gradients of `(losses * grad_losses).sum()`."""
    first = copy_scores if hidden is None else hidden
    assert first is not None
    losses = allocate_like(target_ids, dtype=get_accumulation_dtype(first.dtype))
    # bfloat16 has float32's range, so later scaling is safe. On a CPU, `grad_weight` dominates the memory traffic.
    weight_dtype = first.dtype if first.is_cpu and first.dtype == torch.bfloat16 else losses.dtype
    dtypes = losses.dtype, weight_dtype, losses.dtype, losses.dtype, losses.dtype
    differentiable = hidden, weight, bias, copy_scores, gate
    grad_hidden, grad_weight, grad_bias, grad_copy_scores, grad_gate = [
        allocate_like(tensor, dtype=dtype) if tensor is not None and needed else None
        for tensor, dtype, needed in zip(differentiable, dtypes, needs_input_grad, strict=True)
    ]
    inputs = hidden, weight, bias, copy_scores, source_ids, target_ids, gate, source_mask, grad_losses
    grads = grad_hidden, grad_weight, grad_bias, grad_copy_scores, grad_gate
    kernels.copy_loss(*inputs, ignore_index, label_smoothing, softcap, z_loss, losses, *grads)
    return losses.sum() if is_reduced else losses, *grads


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *ctx.options, _, ctx.is_reduced, ctx.softcap, ctx.z_loss, ctx.backend = inputs[9:]
    ctx.save_for_backward(*(output[1:] if ctx.is_reduced else inputs[:8]))
    ctx.mark_non_differentiable(*output[1:])


def _run_backward(ctx: Any, grad: Tensor, *_: None) -> Sequence[Tensor | None]:
    flags, saved = list(ctx.needs_input_grad[:5]), ctx.saved_tensors
    if not ctx.is_reduced:
        options = *ctx.options, flags, False, ctx.softcap, ctx.z_loss, ctx.backend
        return _compute_loss_and_grads(*saved, grad, *options)[1:]
    # Autograd rounds each gradient to its input's dtype only after this scaling.
    multiply = Tensor.mul_ if can_overwrite_saved(grad) else Tensor.mul
    return [multiply(unscaled, grad) if needed else None for unscaled, needed in zip(saved, flags, strict=True)]


_compute_loss_and_grads.register_autograd(_setup_context, _run_backward)
