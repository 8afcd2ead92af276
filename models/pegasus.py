"""Pegasus (Zhang et al., 2020): BART with pre-norm layers and sinusoidal positions."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from summ_ops.models.bart import BartNetwork
from summ_ops.models.common.transformer import BartConfig
from summ_ops.models.serialization.converters import register_converter
from summ_ops.models.serialization.family_converters import PegasusConverter
from summ_ops.nn import Dropout
from summ_ops.nn.initialization import Initializable

__all__ = ["Pegasus", "PegasusConfig"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PegasusConfig(BartConfig):
    """The config of `Pegasus`. It has the fields of `BartConfig`, with Pegasus's token ids as the defaults."""

    pre_norm = True

    pad_token_id: int = 0
    eos_token_id: int = 1
    decoder_start_token_id: int = 0


def _fill_sinusoids(table: Tensor) -> None:
    """Fills each row of `table` [N,E] with the sines of its position, followed by the cosines."""
    length, width = table.shape
    exponents = torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / -width
    angles = torch.arange(length, device="cpu")[:, None] * 1e4**exponents
    table.copy_(torch.cat([angles.sin(), angles.cos()], 1)[:, :width])


class SinusoidalPositions(Initializable):
    """Adds fixed position encodings to token embeddings. They are a buffer, because checkpoints may hold their own."""

    weight: Tensor

    def __init__(self, config: BartConfig) -> None:
        super().__init__()
        self.scale = config.d_model**0.5 if config.scale_embedding else 1.0
        self.register_buffer("weight", torch.empty(config.max_position_embeddings, config.d_model))
        self.set_initializers(weight=_fill_sinusoids)
        self.dropout = Dropout(config.dropout)

    def forward(self, embedded: Tensor, positions: Tensor | None = None) -> Tensor:
        encodings = self.weight[: embedded.shape[1]] if positions is None else self.weight[positions]
        return self.dropout(torch.add(encodings, embedded, alpha=self.scale))


@register_converter(PegasusConverter(PegasusConfig))
class Pegasus(BartNetwork):
    """A pre-norm Transformer encoder-decoder with sinusoidal positions. It takes a `PegasusConfig`."""

    architecture = "pegasus"
    config_class = PegasusConfig

    def _build_positions(self) -> nn.Module:
        return SinusoidalPositions(self.config)

    def _list_added_weights(self, saved_config: dict[str, Any]) -> list[str]:
        return ["encoder.positions.weight", "decoder.positions.weight"]  # most checkpoints omit them
