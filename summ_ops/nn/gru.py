"""GRUs with torch's equations. Gates are in its order: reset, update, candidate."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from summ_ops.nn.linear import Linear
from summ_ops.nn.recurrent import BidirectionalLayer, RecurrentLayer
from summ_ops.nn.recurrent_weights import TorchSource, TorchWeights, read_torch_weights
from summ_ops.nn.shapes import check_cell_state, check_width
from summ_ops.ops.recurrent_cell import apply_gru_gates


class GRUCell(nn.Module):
    """One GRU step, with the equations of `torch.nn.GRUCell`.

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
        self.from_inputs = Linear(input_size, 3 * hidden_size, device=device, dtype=dtype)
        self.from_hidden = Linear(hidden_size, 3 * hidden_size, device=device, dtype=dtype)

    @classmethod
    def from_torch(cls, source: TorchSource, *, layer: int | None = None) -> Self:
        """Converts a `torch.nn.GRUCell`, a `torch.nn.GRU` or the state dict of either, as `GRU.from_torch` does."""
        (weights,) = read_torch_weights(source, layer, is_gru=True)
        names = "from_inputs.weight", "from_hidden.weight", "from_inputs.bias", "from_hidden.bias"
        return weights.build_module(cls, dict(zip(names, weights, strict=True)))

    def forward(self, inputs: Tensor, hidden: Tensor) -> Tensor:
        """Returns the next hidden state [B,H], given `inputs` [B,E] and `hidden` [B,H]."""
        check_width("inputs", inputs, "B", self.input_size)
        check_cell_state("hidden", hidden, inputs, self.hidden_size)
        return apply_gru_gates(self.from_inputs(inputs), self.from_hidden(hidden), hidden)


class GRU(RecurrentLayer):
    """A single-layer, batch-first GRU over full sequences.

    Its bias [4H] holds the three gates' biases, and then the bias of the candidate's hidden-state term.

    Args:
        input_size: The input width E.
        hidden_size: The state width H.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    is_gru, _PADDING_LOGIT = True, 1e4

    def forward(
        self, inputs: Tensor, hidden: Tensor | None = None, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Runs over `inputs` [B,T,E] from the initial state `hidden` [B,H], which defaults to zeros.

        With `mask` [B,T], it takes no initial state, and skips the positions that are False.

        Returns:
            The outputs [B,T,H], zero at padding, and the final hidden state [B,H].
        """
        return self._run(inputs, hidden, hidden, mask)[:2]

    def concatenate_weights(self) -> Tensor:
        width = self.hidden_weight.shape[1]
        gates, candidate = self.hidden_weight.split(2 * width)
        hidden_weight = torch.cat([gates, torch.zeros_like(candidate), candidate])
        return torch.cat([F.pad(self.input_weight, (0, 0, 0, width)), hidden_weight], 1)

    def _get_torch_biases(self) -> list[Tensor]:
        width = self.hidden_weight.shape[1]
        return [self.bias[: 3 * width], F.pad(self.bias[3 * width :], (2 * width, 0))]

    @staticmethod
    def _merge_torch_biases(weights: TorchWeights) -> Tensor:
        width = weights.hidden_weight.shape[1]
        gates, candidate = weights.hidden_bias.split(2 * width)
        return torch.cat([weights.input_bias + F.pad(gates, (0, width)), candidate])


class BidirectionalGRU(BidirectionalLayer):
    """A bidirectional GRU that skips padding at any position. It equals `torch.nn.GRU` on packed sequences.

    Args:
        input_size: The input width E.
        hidden_size: The state width H.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    _DIRECTION_CLASS = GRU

    def forward(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Runs both directions over `inputs` [B,S,E] at the positions where `mask` [B,S] is True.

        Returns:
            The outputs [B,S,2H] and the final hidden state [B,2H], as in `BidirectionalLSTM.forward`.
        """
        outputs, hidden, *_ = self._run(inputs, mask)
        return outputs, hidden
