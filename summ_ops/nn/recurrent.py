"""The base classes of the LSTMs and GRUs, which run padded sequences in a backend's kernel or in torch's."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from summ_ops.nn.fusion import is_plain_module
from summ_ops.nn.initialization import copy_to_shard
from summ_ops.nn.recurrent_weights import TorchSource, TorchWeights, read_torch_weights
from summ_ops.ops.arguments import FLOAT_DTYPES, MASK_DTYPES, ArgumentValidator, apply_autocast, get_allowed_dtypes
from summ_ops.ops.lstm import can_use_lstm_kernel, lstm
from summ_ops.ops.recurrent_cell import apply_gru_gates, apply_lstm_gates
from summ_ops.ops.torch_compat import is_counting_flops, is_transform_active

_MAX_CUDNN_STEPS = 65_535


class RecurrentLayer(nn.Module, abc.ABC):
    """One direction of an LSTM or a GRU. A GRU's cell state is its hidden state."""

    is_gru: ClassVar[bool]
    # Added to every gate, this logit keeps a zero state at zero. Its sigmoid is exact, and it is finite in float16.
    _PADDING_LOGIT: ClassVar[float]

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
        gate_size = (3 if self.is_gru else 4) * hidden_size
        self.input_weight = nn.Parameter(torch.empty(gate_size, input_size, device=device, dtype=dtype))
        self.hidden_weight = nn.Parameter(torch.empty(gate_size, hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(4 * hidden_size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize_gate_weight(self.input_weight, self.hidden_size)
        initialize_gate_weight(self.hidden_weight, self.hidden_size)
        initialize_gate_bias(self.bias)

    @classmethod
    def from_torch(cls, source: TorchSource, *, layer: int | None = None) -> Self:
        """Returns a layer with a copy of the weights of torch's, on their device and in their dtype.

        Args:
            source: A unidirectional `torch.nn.LSTM` or `torch.nn.GRU`, a cell, or the state dict of either.
            layer: The index of the layer to convert, which is required if `source` has several.

        Raises:
            ValueError: If `source` has another cell type, another number of directions, or a projection.
        """
        (weights,) = read_torch_weights(source, layer, is_gru=cls.is_gru)
        return weights.build_module(cls, cls._convert_torch_weights(weights))

    @classmethod
    def _convert_torch_weights(cls, weights: TorchWeights, prefix: str = "") -> dict[str, Tensor]:
        return {
            f"{prefix}input_weight": weights.input_weight,
            f"{prefix}hidden_weight": weights.hidden_weight,
            f"{prefix}bias": cls._merge_torch_biases(weights),
        }

    @staticmethod
    @abc.abstractmethod
    def _merge_torch_biases(weights: TorchWeights) -> Tensor:
        """The inverse of `_get_torch_biases`."""

    @abc.abstractmethod
    def concatenate_weights(self) -> Tensor:
        """Returns the weight [4H,E+H] that the `lstm` op takes."""

    @abc.abstractmethod
    def _get_torch_biases(self) -> list[Tensor]:
        """The input bias and the hidden bias."""

    def _check_inputs(self, inputs: Tensor) -> ArgumentValidator:
        """Neither kernel validates sizes, and torch's writes out of bounds if they are wrong."""
        validator = ArgumentValidator()
        validator.check_tensor("input_weight", self.input_weight, "GE", FLOAT_DTYPES)
        validator.check_tensor("hidden_weight", self.hidden_weight, "GH", FLOAT_DTYPES)
        validator.check_tensor("inputs", inputs, "BTE", get_allowed_dtypes(inputs, self.input_weight.dtype))
        return validator

    def _run(
        self, inputs: Tensor, hidden: Tensor | None, cell: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if mask is not None:
            if hidden is not None or cell is not None:
                raise ValueError("mask cannot be combined with an initial state")
            return _run_directions([self], inputs, mask)
        validator, states = self._check_inputs(inputs), []
        for name, state in ("hidden", hidden), ("cell", cell):
            state = inputs.new_zeros(inputs.shape[0], self.hidden_size) if state is None else state
            validator.check_tensor(name, state, "BH", get_allowed_dtypes(state, self.input_weight.dtype))
            states.append(state)
        if inputs.shape[1] == 0:
            return F.linear(inputs, self.input_weight[: self.hidden_size]), states[0], states[1]
        return self._run_from_state(inputs, *states)

    def _run_from_state(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if can_use_lstm_kernel(inputs, hidden.shape[1]):
            weights = self.concatenate_weights()[None], self.bias[None]
            outputs, hidden, cell = lstm(inputs, *weights, hidden[None], cell[None], None, gru=self.is_gru)
            return outputs, hidden.squeeze(0), cell.squeeze(0)
        outputs, hidden, cell = self._run_torch_kernel(inputs.transpose(0, 1), self.input_weight, hidden, cell)
        return outputs.transpose(0, 1), hidden, cell

    def _run_masked_fallback(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Runs over the valid positions from a zero state, in torch's kernel.

        Each row's padding is moved to its front, so the last step is the last valid position, and an extra input
        feature adds `_PADDING_LOGIT` there. Zero inputs alone might also keep the state at zero, but would let
        the gradient grow through the padding until it overflowed.
        """
        batch, length = mask.shape
        state = inputs.new_zeros(batch, self.hidden_weight.shape[1])
        order = mask.argsort(dim=1, stable=True)
        positions = (order + length * torch.arange(batch, device=mask.device)[:, None]).T.flatten()  # [T*B]
        padding = ~mask[..., None]
        inputs = torch.cat([inputs.masked_fill(padding, 0), padding.to(inputs.dtype)], dim=2)
        inputs = inputs.flatten(0, 1).index_select(0, positions).unflatten(0, (length, batch))
        input_weight = F.pad(self.input_weight, (0, 1), value=self._PADDING_LOGIT)
        outputs, hidden, cell = self._run_torch_kernel(inputs, input_weight, state, state)
        return outputs.flatten(0, 1).index_select(0, positions.argsort()).unflatten(0, (batch, length)), hidden, cell

    def _run_torch_kernel(
        self, inputs: Tensor, input_weight: Tensor, hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`inputs` is time-major: [T,B,E]."""
        if is_transform_active() or is_counting_flops():  # torch's kernels have no batching rule or FLOP formula
            return self._run_step_loop(inputs, input_weight, hidden, cell)
        # cuDNN copies the weights unless they are views of one buffer, in this order.
        parameters = [input_weight, self.hidden_weight, *self._get_torch_biases()]
        buffer = apply_autocast(torch.cat([parameter.flatten() for parameter in parameters])).split(
            [parameter.numel() for parameter in parameters]
        )
        weights = [view.view_as(parameter) for view, parameter in zip(buffer, parameters, strict=True)]
        inputs, hidden, cell, outputs = (
            apply_autocast(inputs),
            apply_autocast(hidden)[None],
            apply_autocast(cell)[None],
            [],
        )
        options: dict[str, Any] = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False}
        options |= {"train": torch.is_grad_enabled(), "batch_first": False}
        # Under autocast, torch selects its kernel for float32, and then calls it with a dtype that it may not support.
        with torch.autocast(inputs.device.type, enabled=False):
            for chunk in inputs.split(_MAX_CUDNN_STEPS) if inputs.shape[0] > _MAX_CUDNN_STEPS else [inputs]:
                if self.is_gru:
                    chunk_outputs, hidden = torch.gru(chunk, hidden, weights, **options)
                    cell = hidden
                else:
                    chunk_outputs, hidden, cell = torch.lstm(chunk, [hidden, cell], weights, **options)
                outputs.append(chunk_outputs)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs), hidden.squeeze(0), cell.squeeze(0)

    def _run_step_loop(
        self, inputs: Tensor, input_weight: Tensor, hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Equals `_run_torch_kernel`, with one GEMM for each step."""
        (input_bias, hidden_bias), outputs = self._get_torch_biases(), []
        hidden, cell = apply_autocast(hidden), apply_autocast(cell)
        for gates in F.linear(inputs, input_weight, input_bias):
            hidden_gates = F.linear(hidden, self.hidden_weight, hidden_bias)
            if self.is_gru:
                hidden = cell = apply_gru_gates(gates, hidden_gates, hidden)
            else:
                hidden, cell = apply_lstm_gates(gates + hidden_gates, cell)
            outputs.append(hidden)
        return torch.stack(outputs), hidden, cell


class BidirectionalLayer(nn.Module):
    """Two directions, which run in one kernel unless one of them has a hook, an override or a wrapper."""

    _DIRECTION_CLASS: ClassVar[type[RecurrentLayer]]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.left_to_right = self._DIRECTION_CLASS(input_size, hidden_size, device=device, dtype=dtype)
        self.right_to_left = self._DIRECTION_CLASS(input_size, hidden_size, device=device, dtype=dtype)

    @classmethod
    def from_torch(cls, source: TorchSource, *, layer: int | None = None) -> Self:
        """Converts torch's layer with `bidirectional=True`, or its state dict, as `LSTM.from_torch` does."""
        direction_class = cls._DIRECTION_CLASS
        first, second = read_torch_weights(source, layer, is_gru=direction_class.is_gru, bidirectional=True)
        state_dict = direction_class._convert_torch_weights(first, "left_to_right.")
        return first.build_module(cls, state_dict | direction_class._convert_torch_weights(second, "right_to_left."))

    def _run(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        first, second, forward = self.left_to_right, self.right_to_left, self._DIRECTION_CLASS.forward
        if is_plain_module(first, forward) and is_plain_module(second, forward):
            return _run_directions([first, second], inputs, mask)
        validator = ArgumentValidator()
        validator.check_tensor("inputs", inputs, "BTE", FLOAT_DTYPES)
        validator.check_tensor("mask", mask, "BT", MASK_DTYPES)
        return _concatenate_directions(first(inputs, mask=mask), second(inputs.flip(1), mask=mask.flip(1)))


def _run_directions(directions: list[RecurrentLayer], inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Runs one or two layers from a zero state, and concatenates their features. The second runs from right to left."""
    first = directions[0]
    first._check_inputs(inputs).check_tensor("mask", mask, "BT", MASK_DTYPES)
    if inputs.shape[1] == 0:  # torch's kernel requires at least one step
        outputs, hidden, cell = _run_directions(directions, F.pad(inputs, (0, 0, 0, 1)), F.pad(mask, (0, 1)))
        return outputs[:, :0], hidden, cell
    if can_use_lstm_kernel(inputs, first.hidden_weight.shape[1]):
        state = inputs.new_zeros(len(directions), inputs.shape[0], first.hidden_weight.shape[1])
        weight = torch.stack([direction.concatenate_weights() for direction in directions])
        bias = torch.stack([direction.bias for direction in directions])
        outputs, hidden, cell = lstm(inputs, weight, bias, state, state, mask, gru=first.is_gru)
        return outputs, hidden.transpose(0, 1).flatten(1), cell.transpose(0, 1).flatten(1)
    forward_results = first._run_masked_fallback(inputs, mask)
    if len(directions) == 1:
        return forward_results
    reversed_results = directions[1]._run_masked_fallback(inputs.flip(1), mask.flip(1))
    outputs, hidden, cell = _concatenate_directions(forward_results, reversed_results)
    return outputs, hidden, cell


def _concatenate_directions(first: Sequence[Tensor], second: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Each argument is the outputs [B,T,H] and then the final states. `second` ran on the reversed sequence."""
    return tuple([torch.cat(pair, -1) for pair in zip(first, (second[0].flip(1), *second[1:]), strict=True)])


def initialize_gate_weight(weight: Tensor, hidden_size: int) -> None:
    """torch's uniform distribution."""
    nn.init.uniform_(weight, -(hidden_size**-0.5), hidden_size**-0.5)


@torch.no_grad()
def initialize_gate_bias(bias: Tensor) -> None:
    """1 for the forget gate (a GRU's update gate), which preserves the state, and 0 for the others."""
    hidden_size = bias.shape[0] // 4
    values = torch.zeros(bias.shape, device=bias.device, dtype=bias.dtype)
    values[hidden_size : 2 * hidden_size] = 1
    copy_to_shard(bias, values)
