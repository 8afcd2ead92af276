"""A tiny instance of each public layer, and inputs for it."""

from typing import NamedTuple

import torch

from summ_ops import nn

E, H, S, T, V = 4, 6, 7, 3, 11


class LayerCase(NamedTuple):
    sizes: tuple
    options: dict
    inputs: tuple
    keyword_inputs: tuple = ()


LAYERS = {
    "AttentionDecoder": LayerCase(
        (E, H, 8, 5), {"coverage": True}, ("embedded", "source", "hidden", "cell"), ("source_mask",)
    ),
    "BidirectionalGRU": LayerCase((E, H), {}, ("tokens", "mask")),
    "BidirectionalLSTM": LayerCase((E, H), {}, ("tokens", "mask")),
    "CopyHead": LayerCase((E, V), {}, ("embedded", "scores", "source_ids", "target_ids"), ("source_mask",)),
    "Dropout": LayerCase((0.0,), {}, ("tokens",)),
    "GRU": LayerCase((E, H), {}, ("tokens", "hidden")),
    "GRUCell": LayerCase((E, H), {}, ("step", "hidden")),
    "LSTM": LayerCase((E, H), {}, ("tokens", "hidden", "cell")),
    "LSTMCell": LayerCase((E, H), {}, ("step", "hidden", "cell")),
    "Linear": LayerCase((E, H), {}, ("tokens",)),
    "PointerAttention": LayerCase((E, 8, 5), {"coverage": True}, ("embedded", "source"), ("source_mask",)),
    "SegmentAttention": LayerCase((E, 2), {}, ("tokens", "embedded"), ("mask",)),
    "SegmentPool": LayerCase((3, 2), {}, ("tokens",), ("mask",)),
    "SynchronousAttention": LayerCase((E, 2), {}, ("tokens",), ("mask",)),
    "TwoStreamAttention": LayerCase((E, 2), {}, ("tokens",), ("mask",)),
    "WindowAttention": LayerCase((E, 2), {"radius": 2}, ("tokens",), ("mask",)),
}
LAYERS_WITH_PARAMETERS = [name for name in LAYERS if name not in ("Dropout", "SegmentPool")]


def make_layer(name, **options):
    return getattr(nn, name)(*LAYERS[name].sizes, **LAYERS[name].options, **options)


def make_layer_inputs(name, batch_size=2):
    """Returns the positional and keyword arguments of a call."""
    shapes = {"tokens": (S, E), "embedded": (T, E), "source": (S, 8), "scores": (T, S), "step": (E,)}
    tensors = {key: torch.randn(batch_size, *shape) for key, shape in (shapes | {"hidden": (H,), "cell": (H,)}).items()}
    tensors["mask"] = tensors["source_mask"] = torch.arange(S) < S - torch.arange(batch_size)[:, None] % S
    tensors["source_ids"] = torch.randint(V + 3, (batch_size, S))
    tensors["target_ids"] = torch.randint(V, (batch_size, T))
    case = LAYERS[name]
    return tuple(tensors[key] for key in case.inputs), {key: tensors[key] for key in case.keyword_inputs}
