"""The generate-or-copy mixture of one row, shared by the copy loss and the copy log-probabilities."""

from typing import NamedTuple

import triton
import triton.language as tl

from summ_ops.kernels.triton.numerics import INF, get_safe_max, get_safe_sum
from summ_ops.kernels.triton.views import get_pointers, get_valid_mask


class MixtureComponent(NamedTuple):
    """The softmax statistics and the mixture weight of either the vocabulary or the source."""

    shift: tl.tensor  # the maximum score
    log_sum: tl.tensor  # log(sum(exp(scores - shift)))
    log_weight: tl.tensor


@triton.jit
def load_source(copy_scores, source_ids, source_mask, source, row, step, positions, length):
    """Loads the copy scores and token ids at `positions`, with -inf and -1 at masked positions."""
    valid = get_valid_mask(source_mask, source, positions, length)
    scores = tl.load(get_pointers(copy_scores, (row, step, positions)), valid, -INF).to(tl.float32)
    return scores, tl.load(get_pointers(source_ids, (source, positions)), valid, -1)


@triton.jit
def build_mixture(vocab_max, vocab_sum, source_max, source_sum, gate, row, step):
    """Returns the vocabulary and source components from their softmax statistics. An empty component has weight 0."""
    vocab_shift, vocab_log_sum = get_safe_max(vocab_max), tl.log(get_safe_sum(vocab_sum))
    source_shift, source_log_sum = get_safe_max(source_max), tl.log(get_safe_sum(source_sum))
    if gate is None:  # one softmax over the vocabulary and the source
        logit = (vocab_shift - source_shift) + (vocab_log_sum - source_log_sum)
    else:
        logit = tl.load(get_pointers(gate, (row, step)))
    logit = tl.where(source_sum == 0, INF, tl.where(vocab_sum == 0, -INF, logit))
    softplus = tl.log(1 + tl.exp(-tl.abs(logit)))
    return (
        MixtureComponent(vocab_shift, vocab_log_sum, tl.minimum(logit, 0.0) - softplus),
        MixtureComponent(source_shift, source_log_sum, tl.minimum(-logit, 0.0) - softplus),
    )


@triton.jit
def get_log_softmax(component, scores):
    return (scores - component.shift) - component.log_sum


@triton.jit
def get_log_prob(component, scores):
    """Returns the log-probability in the full mixture of the component's entries that have `scores`."""
    return get_log_softmax(component, scores) + component.log_weight


@triton.jit
def get_mixture_grads(generated, copied, d_generated, d_copied, gate):
    """Returns each component's softmax gradient coefficient and the gate gradient.

    `d_generated` and `d_copied` are the gradients of `get_log_prob`, summed over each component. A score's gradient is
    that of its `get_log_prob`, minus the component's coefficient times the score's softmax.
    """
    p_generate, p_copy = tl.exp(generated.log_weight), tl.exp(copied.log_weight)
    grad_gate = d_generated * p_copy - d_copied * p_generate
    if gate is None:
        d_generated, d_copied = (d_generated + d_copied) * p_generate, (d_generated + d_copied) * p_copy
    return d_generated, d_copied, grad_gate
