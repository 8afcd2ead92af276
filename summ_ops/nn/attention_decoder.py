"""An attentional LSTM decoder with input feeding, as a layer."""

import math

import torch
from torch import Tensor, nn

from summ_ops.nn.fusion import is_plain_linear, is_plain_module
from summ_ops.nn.linear import Linear
from summ_ops.nn.lstm import LSTMCell
from summ_ops.nn.pointer_attention import PointerAttention
from summ_ops.nn.shapes import check_width
from summ_ops.ops.arguments import FLOAT_DTYPES, ArgumentValidator
from summ_ops.ops.attention_decoder import AttentionDecoderOutput, attention_decoder
from summ_ops.ops.linear import step_loop
from summ_ops.ops.pointer_memory import PointerMemory
from summ_ops.ops.torch_compat import get_registered_parameters


class AttentionDecoder(nn.Module):
    """`summ_ops.attention_decoder` with its weights: a `feed` layer, an `LSTMCell` and a `PointerAttention`.

    The fused op reads the submodules' weights without calling them. If one has a hook or was replaced, as by an
    adapter, the layer calls the submodules in a step loop instead.

    Args:
        embedding_size: The width of a target embedding, and of the LSTM cell's input.
        hidden_size: The width of the LSTM cell's state.
        source_size: The width of a source state, and so of a context.
        attention_size: The width of the projected queries and keys.
        coverage: Whether coverage affects the scores, through a weight that is initialized to zero.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    def __init__(
        self,
        embedding_size: int,
        hidden_size: int,
        source_size: int,
        attention_size: int,
        *,
        coverage: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embedding_size = embedding_size
        self.feed = Linear(embedding_size + source_size, embedding_size, device=device, dtype=dtype)
        self.lstm_cell = LSTMCell(embedding_size, hidden_size, device=device, dtype=dtype)
        self.attention = PointerAttention(
            2 * hidden_size, source_size, attention_size, coverage=coverage, device=device, dtype=dtype
        )

    def forward(
        self,
        embedded: Tensor,
        source: Tensor | PointerMemory,
        hidden: Tensor,
        cell: Tensor,
        *,
        context: Tensor | None = None,
        coverage: Tensor | None = None,
        source_mask: Tensor | None = None,
        target_lengths: Tensor | None = None,
    ) -> AttentionDecoderOutput:
        """Runs T steps over `embedded` [B*K,T,embedding_size].

        `source` is [B,S,source_size], or the result of `attention.prepare`, which a search computes once for all of its
        steps. The other arguments and the result are those of `summ_ops.attention_decoder`.
        """
        check_width("embedded", embedded, "BT", self.embedding_size)
        memory = self.attention.get_memory(source, source_mask)
        state = hidden, cell, context, coverage
        return run_decoder(self.feed, self.lstm_cell, self.attention, embedded, memory, *state, target_lengths)


def run_decoder(
    feed: nn.Linear,
    lstm_cell: LSTMCell,
    attention: PointerAttention,
    embedded: Tensor,
    memory: PointerMemory,
    hidden: Tensor,
    cell: Tensor,
    context: Tensor | None,
    coverage: Tensor | None,
    target_lengths: Tensor | None,
) -> AttentionDecoderOutput:
    """`AttentionDecoder.forward`, for a model that holds the three modules under different attribute names."""
    keys, values, score_weight, coverage_weight, source_mask = memory.source
    if values is None:
        raise ValueError("the decoder requires a memory with values: each step reads the previous attention context")
    if _can_fuse(feed, lstm_cell, attention):
        return attention_decoder(
            *(embedded, keys, values, hidden, cell),
            feed_weight=feed.weight,
            feed_bias=feed.bias,
            gate_weight=lstm_cell.gates.weight,
            gate_bias=lstm_cell.gates.bias,
            query_weight=attention.query_projection.weight,
            query_bias=attention.query_projection.bias,
            score_weight=score_weight,
            coverage_weight=coverage_weight,
            context=context,
            coverage=coverage,
            source_mask=source_mask,
            target_lengths=target_lengths,
        )

    if embedded.dim() != 3 or embedded.shape[1] == 0:
        raise ValueError(f"embedded must have shape [B, T, D] with T at least 1, not {list(embedded.shape)}")
    context = values.new_zeros(embedded.shape[0], values.shape[2]) if context is None else context
    validator = ArgumentValidator()
    validator.check_tensor("values", values, "BSC", FLOAT_DTYPES)
    validator.check_tensor("embedded", embedded, "RTD", FLOAT_DTYPES)
    validator.check_tensor("context", context, "RC", FLOAT_DTYPES)
    if target_lengths is not None:
        has_steps = validator.check_ids("target_lengths", target_lengths, "R")[:, None] > 0
        # A NaN in the initial state of a row of length 0 would reach the weight gradients as 0 * NaN.
        hidden, cell, context = (state.where(has_steps, 0) for state in (hidden, cell, context))
    steps = []
    with step_loop():
        for t, token in enumerate(embedded.unbind(1)):
            is_valid = None if target_lengths is None else (t < target_lengths)[:, None]
            inputs = feed(torch.cat([_select_rows(is_valid, token, 0), context], dim=1))
            hidden, cell = lstm_cell(inputs, hidden, cell)
            state = torch.cat([cell, hidden], dim=1)
            context, _, scores, next_coverage, coverage_loss = attention(state, memory, coverage=coverage)
            coverage = _select_rows(is_valid, next_coverage, 0 if coverage is None else coverage)
            outputs = (inputs, 0), (state, 0), (context, 0), (scores, -math.inf), (coverage_loss[:, None], 0)
            steps.append([_select_rows(is_valid, output, padding) for output, padding in outputs])
    inputs, states, contexts, scores, coverage_loss = (torch.stack(field, dim=1) for field in zip(*steps, strict=True))
    assert coverage is not None
    if source_mask is not None and target_lengths is not None:  # a row of length 0 has unmasked initial coverage
        beam_count = coverage.shape[0] // torch.sym_max(keys.shape[0], 1)
        coverage = coverage.where(source_mask.repeat_interleave(beam_count, 0), 0)
    return AttentionDecoderOutput(inputs, states, contexts, scores, coverage_loss.squeeze(2), coverage)


def _select_rows(is_valid: Tensor | None, tensor: Tensor, padding: Tensor | float) -> Tensor:
    return tensor if is_valid is None else torch.where(is_valid, tensor, padding)


def _can_fuse(feed: nn.Module, lstm_cell: LSTMCell, attention: PointerAttention) -> bool:
    """Whether the weights alone determine what calling the modules would compute."""
    if not (is_plain_module(lstm_cell, LSTMCell.forward) and is_plain_module(attention, PointerAttention.forward)):
        return False
    for layer in feed, lstm_cell.gates, attention.query_projection:
        if not is_plain_linear(layer) or True in [value is None for value in get_registered_parameters(layer)]:
            return False  # the op requires each bias
    return True
