"""One case for each op and each family of its options, for the tests of PyTorch's tools."""

from typing import NamedTuple

import torch

import summ_ops
from summ_ops.ops.lstm import lstm
from tests.support import formulas, inputs


class OpCase(NamedTuple):
    name: str
    options: dict

    @property
    def op(self):
        return lstm if self.name == "lstm" else getattr(summ_ops, self.name)

    @property
    def formula(self):
        return getattr(formulas, self.name)

    def make_inputs(self, **overrides):
        """Returns the tensor arguments, and the other arguments."""
        arguments = getattr(inputs, self.name)("cpu", **self.options | overrides)
        tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        return tensors, {name: value for name, value in arguments.items() if name not in tensors}


_ATTENTION_OPTIONS = {"H": 4, "Hk": 2, "L": 3, "sinks": True, "softcap": 2.0, "radius": (4, 1)}
OP_CASES = {
    "window": OpCase("window_attention", {}),
    "window-options": OpCase("window_attention", _ATTENTION_OPTIONS | {"Nq": 7, "global_fraction": 0}),
    "window-packed": OpCase("window_attention", {"lengths": (5, 0, 9), "radius": None, "causal": True}),
    "segment": OpCase("segment_attention", {"H": 4, "Hk": 2}),
    "pool": OpCase("segment_pool", {}),
    "pointer": OpCase("pointer_attention", {"K": 2}),
    "decoder": OpCase("attention_decoder", {}),
    "log-probs": OpCase("copy_log_probs", {}),
    "log-probs-pointer": OpCase("copy_log_probs", {"mode": "pointer"}),
    "loss": OpCase("copy_loss", {"label_smoothing": 0.1}),
    "loss-vocabulary": OpCase("copy_loss", {"mode": "vocabulary", "reduction": "none", "softcap": 3.0, "z_loss": 0.1}),
    "lstm": OpCase("lstm", {}),
    "indexed": OpCase("indexed_attention", {"K": 2, "bias": True}),
}
DIFFERENTIABLE_CASES = [name for name in OP_CASES if name != "indexed"]


def list_outputs(output):
    return [tensor for tensor in ([output] if isinstance(output, torch.Tensor) else output) if tensor is not None]


def compute_scalar(output):
    """A nonlinear function of every floating-point output."""
    floats = [tensor for tensor in list_outputs(output) if tensor.is_floating_point()]
    return sum(tensor.masked_fill(tensor == -torch.inf, 0).sin().sum() for tensor in floats)
