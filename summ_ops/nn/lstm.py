"""LSTMs with one bias vector. Gates are in torch's order: input, forget, candidate, output."""

import functools
from typing import Self

import torch
from torch import Tensor, nn

from summ_ops.backends import find_backend_for_kernel
from summ_ops.nn.linear import Linear
from summ_ops.nn.recurrent import BidirectionalLayer, RecurrentLayer, initialize_gate_bias, initialize_gate_weight
from summ_ops.nn.recurrent_weights import TorchSource, TorchWeights, read_torch_weights
from summ_ops.nn.shapes import check_cell_state, check_width
from summ_ops.ops.arguments import apply_autocast
from summ_ops.ops.linear import linear
from summ_ops.ops.recurrent_cell import apply_lstm_gates


class LSTMCell(nn.Module):
    """One LSTM step, with one GEMM over the concatenated input and hidden state.

    Args:
        input_size: The input width E.
        hidden_size: The state width H.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.gates = Linear(input_size + hidden_size, 4 * hidden_size, device=device, dtype=dtype).set_initializers(
            weight=functools.partial(initialize_gate_weight, hidden_size=hidden_size), bias=initialize_gate_bias
        )

    @classmethod
    def from_torch(cls, source: TorchSource, *, layer: int | None = None) -> Self:
        """Converts a `torch.nn.LSTMCell`, a `torch.nn.LSTM` or the state dict of either, as `LSTM.from_torch` does."""
        (weights,) = read_torch_weights(source, layer, is_gru=False)
        state_dict = {"gates.weight": torch.cat(weights[:2], 1), "gates.bias": weights.input_bias + weights.hidden_bias}
        return weights.build_module(cls, state_dict)

    def forward(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the next hidden and cell state [B,H], given `inputs` [B,E], `hidden` [B,H] and `cell` [B,H]."""
        check_width("inputs", inputs, "B", self.input_size)
        check_cell_state("hidden", hidden, inputs, self.hidden_size)
        check_cell_state("cell", cell, inputs, self.hidden_size)
        return apply_lstm_gates(self.gates(torch.cat([inputs, hidden], dim=1)), cell)


class LSTM(RecurrentLayer):
    """A single-layer, batch-first LSTM over full sequences.

    Args:
        input_size: The input width E.
        hidden_size: The state width H.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    is_gru, _PADDING_LOGIT = False, -1e4

    def forward(
        self, inputs: Tensor, hidden: Tensor | None = None, cell: Tensor | None = None, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Runs over `inputs` [B,T,E] from the initial state `hidden` [B,H] and `cell` [B,H], which default to zeros.

        With `mask` [B,T], it takes no initial state, and skips the positions that are False.

        Returns:
            The outputs [B,T,H], zero at padding, and the final hidden and cell state [B,H].
        """
        return self._run(inputs, hidden, cell, mask)

    def read(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Runs over `inputs` [B,T,E] from a zero state, at the positions where `mask` [B,T] is True.

        Returns:
            The outputs [B,T,H], zero at padding, and the final hidden and cell state [B,H], zero for an empty row.
        """
        # Calling the module runs its hooks, but the `forward` of a subclass may itself call `read`.
        return self(inputs, mask=mask) if type(self).forward is LSTM.forward else self._run(inputs, None, None, mask)

    def _run_from_state(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # A single step does not amortize weight packing, but a jit trace must accept any length.
        is_inference_step = not (torch.is_grad_enabled() or torch.jit.is_tracing()) and inputs.shape[1] == 1
        if not (is_inference_step and find_backend_for_kernel("cell_forward", inputs)):
            return super()._run_from_state(inputs, hidden, cell)
        gates = linear(inputs[:, 0], self.input_weight, self.bias, unrounded=True)
        gates = gates + linear(hidden, self.hidden_weight, unrounded=True)
        (hidden, cell), dtype = apply_lstm_gates(gates, cell), apply_autocast(inputs).dtype
        hidden, cell = hidden.to(dtype), cell.to(dtype)
        return hidden[:, None].clone(), hidden, cell

    def concatenate_weights(self) -> Tensor:
        return torch.cat([self.input_weight, self.hidden_weight], 1)

    def _get_torch_biases(self) -> list[Tensor]:
        return [self.bias, torch.zeros_like(self.bias)]

    @staticmethod
    def _merge_torch_biases(weights: TorchWeights) -> Tensor:
        return weights.input_bias + weights.hidden_bias


class BidirectionalLSTM(BidirectionalLayer):
    """A bidirectional LSTM that skips padding at any position.

    It equals `torch.nn.LSTM` on packed sequences, but does not need the lengths on the host.

    Args:
        input_size: The input width E.
        hidden_size: The state width H.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    _DIRECTION_CLASS = LSTM

    def forward(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Runs both directions over `inputs` [B,S,E] at the positions where `mask` [B,S] is True.

        Returns:
            The outputs [B,S,2H], zero at padding, and the final hidden and cell state [B,2H], zero for an empty row.
            The first H features of each belong to the left-to-right direction.
        """
        outputs, hidden, cell = self._run(inputs, mask)
        return outputs, hidden, cell
