"""An output layer that can copy from the source."""

import torch
from torch import Tensor, nn

from summ_ops.nn.linear import Linear
from summ_ops.nn.shapes import check_width
from summ_ops.nn.vocabulary_loss import compute_vocabulary_loss
from summ_ops.ops.copy_log_probs import copy_log_probs
from summ_ops.ops.copy_loss import Reduction


class CopyHead(nn.Module):
    """A vocabulary layer and a copy gate. Calling it returns the loss, and `log_probs` returns the distribution.

    Assign to `vocabulary.weight` to tie it to an embedding. If `vocabulary` has a hook or was replaced, as by an
    adapter, the loss calls it and stores its logits.

    Args:
        hidden_size: The width of the decoder states.
        vocab_size: The size V of the vocabulary.
        gate_size: The width of `gate_input`. Defaults to `hidden_size`.
        gated: If False, logits and copy scores share one softmax. Without copy scores, the head is then an ordinary
            output layer with a fused cross-entropy.
        bias: Whether the vocabulary layer has a bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If `gate_size` is given with `gated=False`.
    """

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        *,
        gate_size: int | None = None,
        gated: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if gate_size is not None and not gated:
            raise ValueError("gate_size requires gated=True")
        self.vocabulary = Linear(hidden_size, vocab_size, bias=bias, device=device, dtype=dtype)
        self.hidden_size, self.gate_size = hidden_size, hidden_size if gate_size is None else gate_size
        self.gate = Linear(self.gate_size, 1, device=device, dtype=dtype) if gated else None

    def forward(
        self,
        hidden: Tensor,
        copy_scores: Tensor | None,
        source_ids: Tensor | None,
        target_ids: Tensor,
        *,
        gate_input: Tensor | None = None,
        source_mask: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
    ) -> Tensor:
        """Returns `summ_ops.copy_loss` for `hidden` [B,T,hidden_size], `copy_scores` [B,T,S] and `target_ids` [B,T].

        The gate reads `gate_input` [B,T,gate_size], which defaults to `hidden`. The other arguments are the op's.
        """
        check_width("hidden", hidden, "BT", self.hidden_size)
        return compute_vocabulary_loss(
            self.vocabulary,
            hidden,
            copy_scores,
            source_ids,
            target_ids,
            gate=self._compute_gate(hidden, gate_input, is_valid=target_ids != ignore_index),
            source_mask=source_mask,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            reduction=reduction,
        )

    def log_probs(
        self,
        hidden: Tensor,
        copy_scores: Tensor | None,
        source_ids: Tensor | None,
        *,
        gate_input: Tensor | None = None,
        source_mask: Tensor | None = None,
        extended_size: int | None = None,
    ) -> Tensor:
        """Returns `summ_ops.copy_log_probs` [B,T,extended_size]. The arguments are those of `forward` and the op."""
        check_width("hidden", hidden, "BT", self.hidden_size)
        return copy_log_probs(
            self.vocabulary(hidden),
            copy_scores,
            source_ids,
            gate=self._compute_gate(hidden, gate_input),
            source_mask=source_mask,
            extended_size=extended_size,
        )

    def _compute_gate(self, hidden: Tensor, gate_input: Tensor | None, is_valid: Tensor | None = None) -> Tensor | None:
        if self.gate is None:
            if gate_input is not None:
                raise ValueError("gate_input requires a head with gated=True")
            return None
        gate_input = hidden if gate_input is None else gate_input
        expected = [*hidden.shape[:-1], self.gate_size]
        if list(gate_input.shape) != expected:
            raise ValueError(f"gate_input must have shape {expected}, not {list(gate_input.shape)}")
        # A NaN in an ignored row would reach the gate's weight gradient, as 0 * NaN. The op reports a wrong shape.
        if isinstance(is_valid, Tensor) and is_valid.shape == gate_input.shape[:-1]:
            gate_input = torch.where(is_valid[..., None], gate_input, 0.0)
        return self.gate(gate_input).squeeze(-1)
