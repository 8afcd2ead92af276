"""The full distribution of a copy mixture, over the extended vocabulary."""

from typing import Any

from torch import Tensor

from summ_ops.backends import get_requested_backend
from summ_ops.kernels.interface import Kernels
from summ_ops.ops.arguments import FLOAT_DTYPES, ArgumentValidator, check_limit, is_autocast_applicable
from summ_ops.ops.operators import allocate_like, define_operator
from summ_ops.ops.validation_cache import cache_validation


def copy_log_probs(
    logits: Tensor | None,
    copy_scores: Tensor | None,
    source_ids: Tensor | None,
    *,
    gate: Tensor | None = None,
    source_mask: Tensor | None = None,
    extended_size: int | None = None,
) -> Tensor:
    """The log-probability of each token being generated or copied, computed in log space with no epsilon.

    With `gate`, as in a pointer-generator:

        P = sigmoid(gate) * softmax(logits) + sigmoid(-gate) * scatter_add(softmax(copy_scores))

    Without it, logits and copy scores share one softmax, as in CopyNet. An empty source gets no weight, so P still
    sums to 1.

    Args:
        logits: Vocabulary logits [B,T,V], or None for a pure pointer.
        copy_scores: [B,T,S], before any softmax, or None. A score of -inf is a masked position.
        source_ids: [B,S]. Ids from V up are the example's out-of-vocabulary tokens. For K beams, give the other
            tensors B*K rows: row r reads source r // K.
        gate: [B,T], the logit of the generation probability.
        source_mask: [B,S], True for a valid position.
        extended_size: The size of the extended vocabulary. Defaults to V + S, and is required for a pure pointer.

    Returns:
        [B,T,extended_size] in the logits' dtype (float32 under autocast), with -inf for a token of probability 0.

    Raises:
        TypeError, ValueError: If an argument has the wrong type, dtype, shape, device or value.
        RuntimeError: If an unmasked source id is outside [0, extended_size). On a GPU, this is a device-side assert.
    """
    mixture = _check_arguments(logits, copy_scores, gate, source_ids, source_mask, extended_size)
    return _run_forward(*mixture, get_requested_backend())


@cache_validation
def _check_arguments(
    logits: Tensor | None,
    copy_scores: Tensor | None,
    gate: Tensor | None,
    source_ids: Tensor | None,
    source_mask: Tensor | None,
    extended_size: int | None,
) -> tuple[Any, ...]:
    return check_mixture(ArgumentValidator(), logits, copy_scores, source_ids, gate, source_mask, extended_size)


def check_mixture(
    validator: ArgumentValidator,
    logits: Tensor | None,
    copy_scores: Tensor | None,
    source_ids: Tensor | None,
    gate: Tensor | None,
    source_mask: Tensor | None,
    extended_size: int | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, int]:
    """Returns `logits`, `copy_scores`, `gate`, `source_ids`, `source_mask` and `extended_size`, validated and cast."""
    if is_autocast_applicable(copy_scores if logits is None else logits):
        logits, copy_scores, gate = (
            _upcast_under_autocast(logits),
            _upcast_under_autocast(copy_scores),
            _upcast_under_autocast(gate),
        )
    if logits is not None:
        validator.check_tensor("logits", logits, "RTV", FLOAT_DTYPES)
    dtype = None if logits is None else logits.dtype
    source_ids, gate = validator.check_copy_inputs(copy_scores, source_ids, gate, source_mask, dtype)
    source_mask = None if copy_scores is None else source_mask

    vocab_size = 0 if logits is None else logits.shape[2]
    if extended_size is None:
        if logits is None:
            raise ValueError("extended_size is required when there are no logits")
        extended_size = vocab_size + (0 if copy_scores is None else copy_scores.shape[2])
    elif extended_size < vocab_size:
        raise ValueError(f"extended_size must be at least the vocabulary size, {vocab_size}, not {extended_size}")
    check_limit("extended_size", extended_size)
    return logits, copy_scores, gate, source_ids, source_mask, extended_size


def _upcast_under_autocast(tensor: Tensor | None) -> Tensor | None:
    return tensor.float() if tensor is not None and is_autocast_applicable(tensor) else tensor


@define_operator("copy_log_probs")
def _run_forward(
    kernels: Kernels,
    logits: Tensor | None,
    copy_scores: Tensor | None,
    gate: Tensor | None,
    source_ids: Tensor | None,
    source_mask: Tensor | None,
    extended_size: int,
) -> Tensor:
    first = copy_scores if logits is None else logits
    assert first is not None
    log_probs = first.new_empty((first.shape[0], first.shape[1], extended_size))
    kernels.copy_log_probs_forward(logits, copy_scores, source_ids, gate, source_mask, log_probs)
    return log_probs


@define_operator("copy_log_probs_backward")
def _compute_input_grads(
    kernels: Kernels,
    grad_log_probs: Tensor,
    logits: Tensor | None,
    copy_scores: Tensor | None,
    gate: Tensor | None,
    source_ids: Tensor | None,
    source_mask: Tensor | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    grad_logits, grad_copy_scores, grad_gate = [
        None if tensor is None else allocate_like(tensor) for tensor in (logits, copy_scores, gate)
    ]
    grads = grad_logits, grad_copy_scores, grad_gate
    kernels.copy_log_probs_backward(grad_log_probs, logits, copy_scores, source_ids, gate, source_mask, *grads)
    return grads


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, _, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _run_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _compute_input_grads(grad, *ctx.saved_tensors, ctx.backend)


_run_forward.register_autograd(_setup_context, _run_backward)
