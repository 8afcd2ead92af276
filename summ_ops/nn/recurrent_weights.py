"""Reads the weights of torch's recurrent modules, for `from_torch`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from summ_ops.ops.arguments import FLOAT_DTYPES, ArgumentValidator

type TorchSource = nn.Module | Mapping[str, Tensor]

_KEY = re.compile(r"(?:weight|bias)_[ih]h(?:_l(?P<layer>\d+)(?P<reverse>_reverse)?)?")


class TorchWeights(NamedTuple):
    """One direction of one layer, with G = 4H gates for an LSTM and 3H for a GRU."""

    input_weight: Tensor  # [G,E]
    hidden_weight: Tensor  # [G,H]
    input_bias: Tensor  # [G]
    hidden_bias: Tensor  # [G]

    def build_module[M: nn.Module](self, module_class: type[M], state_dict: dict[str, Tensor]) -> M:
        """Returns a module with the sizes, device and dtype of these weights, and a copy of `state_dict`."""
        sizes = self.input_weight.shape[1], self.hidden_weight.shape[1]
        module = module_class(*sizes, device=self.input_weight.device, dtype=self.input_weight.dtype)
        module.load_state_dict(state_dict)
        return module


def read_torch_weights(
    source: TorchSource, layer: int | None, *, is_gru: bool, bidirectional: bool = False
) -> list[TorchWeights]:
    """Returns each direction's weights. Raises ValueError if converting `source` would drop or misread a weight."""
    state_dict = source.state_dict() if isinstance(source, nn.Module) else source
    name = "GRU" if is_gru else "LSTM"
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"source must be a torch.nn.{name} or its state dict, not {type(source).__name__}")
    suffixes = _select_suffixes(list(state_dict), layer, name, bidirectional)
    validator, directions = ArgumentValidator(), []
    for suffix in suffixes:
        keys = [f"{key}{suffix}" for key in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        keys = keys if keys[2] in state_dict or keys[3] in state_dict else keys[:2]  # bias=False
        for key, shape in zip(keys, ("GE", "GH", "G", "G"), strict=False):
            if key not in state_dict:
                raise ValueError(f"source has no {key}")
            validator.check_tensor(key, state_dict[key], shape, FLOAT_DTYPES)
        input_weight, hidden_weight, *biases = (state_dict[key].detach() for key in keys)
        if hidden_weight.shape[0] != (gate_count := 3 if is_gru else 4) * hidden_weight.shape[1]:
            raise ValueError(
                f"{keys[1]} has shape {list(hidden_weight.shape)}, but that of a torch.nn.{name} is [{gate_count}H, H]"
            )
        biases = biases or [hidden_weight.new_zeros(hidden_weight.shape[0])] * 2
        directions.append(TorchWeights(input_weight, hidden_weight, *biases))
    return directions


def _select_suffixes(keys: list[str], layer: int | None, name: str, bidirectional: bool) -> list[str]:
    """Returns the key suffix of each direction of `layer`. A cell's keys have none."""
    matches = []
    for key in keys:
        if not (match := _KEY.fullmatch(key)):
            raise ValueError(f"source has {key}, which is not a key of a torch.nn.{name} without proj_size")
        matches.append(match)
    if any(match["reverse"] for match in matches) != bidirectional:
        advice = f"unidirectional: use {name}" if bidirectional else f"bidirectional: use Bidirectional{name}"
        raise ValueError(f"source is {advice}.from_torch")
    layer_count = len({match["layer"] for match in matches if match["layer"]})
    if layer is None and layer_count > 1:
        raise ValueError(f"source has {layer_count} layers: convert each one, with layer=0 to {layer_count - 1}")
    suffix = "" if layer is None and not layer_count else f"_l{layer or 0}"
    return [suffix, f"{suffix}_reverse"] if bidirectional else [suffix]
