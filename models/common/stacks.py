"""The encoder and the decoder of a Transformer: a position module, the layers, and for pre-norm layers a last norm."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from summ_ops.models.common.transformer import DecoderLayer, Layer, TransformerConfig, compute_positions
from summ_ops.nn import BeamCache, Padding, SourceCache


class Stack(nn.Module):
    """The base of both stacks.

    Args:
        positions: Maps token embeddings and their positions to the first layer's input, as `LearnedPositions` does.
        relative_bias: Returns the `relative_bias` of every layer's self-attention, when called with no arguments.
    """

    def __init__(
        self,
        config: TransformerConfig,
        positions: nn.Module,
        layers: Iterable[Layer],
        relative_bias: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.positions, self.layers, self.relative_bias = positions, nn.ModuleList(layers), relative_bias
        self.norm = config.build_norm() if config.pre_norm else None

    def _run_layers(self, states: Tensor, *args: Any, **attention_inputs: Any) -> Tensor:
        if self.relative_bias is not None:
            attention_inputs["relative_bias"] = self.relative_bias()
        for layer in self.layers:
            states = layer(states, *args, **attention_inputs)
        return states if self.norm is None else self.norm(states)


class EncoderStack(Stack):
    def forward(self, embedded: Tensor, padding: Padding, **attention_inputs: Any) -> Tensor:
        """Encodes `embedded` [B,S,E], and returns the states in the layout of `padding.remove`."""
        tokens = padding.remove(self.positions(embedded, compute_positions(padding)))
        return self._run_layers(tokens, padding, **attention_inputs)


class DecoderStack(Stack):
    def __init__(self, config: TransformerConfig, positions: nn.Module, relative_bias: nn.Module | None = None) -> None:
        super().__init__(config, positions, (DecoderLayer(config) for _ in range(config.decoder_layers)), relative_bias)

    def forward(
        self,
        embedded: Tensor,
        source: Tensor | SourceCache,
        source_padding: Padding | None = None,
        kv_cache: BeamCache | None = None,
    ) -> Tensor:
        """Decodes `embedded` [B,T,E] or, with a `SourceCache` and `kv_cache`, one step of a search [B*K,E]."""
        hidden = self.positions(embedded, None if kv_cache is None else kv_cache.position)
        return self._run_layers(hidden, source, source_padding, cache=kv_cache)
