"""Synchronous bidirectional inference with a Transformer: the BIFT of Zhang et al. (2019)."""

import dataclasses
import functools

import torch
from torch import Tensor, nn

from summ_ops.decoding import Decoder
from summ_ops.models.common.synchronous import SynchronousConfig, SynchronousModel
from summ_ops.models.common.transformer import (
    DecoderLayer,
    EncoderLayer,
    TransformerConfig,
    enable_checkpointing,
    get_decoder_attention_args,
    initialize_weights,
)
from summ_ops.models.stepping import CachedDecoder
from summ_ops.nn import BeamCache, Dropout, Padding, SourceCache, SynchronousAttention
from summ_ops.nn.initialization import Embedding
from summ_ops.ops.arguments import get_accumulation_dtype
from summ_ops.ops.linear import linear

__all__ = ["SynchronousTransformer", "SynchronousTransformerConfig"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SynchronousTransformerConfig(SynchronousConfig, TransformerConfig):
    """The config of `SynchronousTransformer`. It has the fields of both base classes, with the paper's defaults."""

    encoder_layers: int = 6
    decoder_layers: int = 6
    activation_function: str = "relu"


class SynchronousLayer(DecoderLayer):
    attention: SynchronousAttention

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config, SynchronousAttention(*get_decoder_attention_args(config)))

    def forward(  # type: ignore[override]
        self,
        hidden: Tensor,
        padding: Padding | None,
        grouped_padding: Padding | None,
        partners: Tensor | None,
        source: Tensor | SourceCache,
        source_padding: Padding | None,
        kv_cache: BeamCache | None = None,
    ) -> Tensor:
        """`padding` is [B*K,T]. Cross-attention joins a source's K streams, so `grouped_padding` is [B,K*T].

        One step of a search passes the two caches, and no padding.
        """
        hidden = self.apply_self_attention(hidden, padding, partners=partners, cache=kv_cache)
        queries = hidden
        if grouped_padding is not None and hidden.dim() == 3:
            queries = hidden.reshape(*grouped_padding.shape, hidden.shape[2])
        masks = {"mask": grouped_padding, "segment_mask": source_padding}
        queries = self.apply_sublayer(self.cross_norm, self.cross_attention, queries, source, **masks)
        return self.apply_feed_forward(queries).view_as(hidden)


class SynchronousTransformer(SynchronousModel):
    """A Transformer whose decoder also attends to the other direction. It takes a `SynchronousTransformerConfig`."""

    architecture = "bidirectional-transformer"
    config_class = SynchronousTransformerConfig
    config: SynchronousTransformerConfig
    gradient_checkpointing_enable = enable_checkpointing

    def __init__(self, config: SynchronousTransformerConfig) -> None:
        super().__init__(config)
        self.embedding, self.dropout = Embedding(config.vocab_size, config.d_model), Dropout(config.dropout)
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.decoder = nn.ModuleList(SynchronousLayer(config) for _ in range(config.decoder_layers))
        initialize_weights(self, config)
        self.embedding.set_initializers(weight=functools.partial(nn.init.normal_, std=config.d_model**-0.5))

    @property
    def output_weight(self) -> Tensor:
        return self.embedding.weight

    def embed_tokens(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Embeds `ids`, and adds the sinusoidal encodings of `positions`: all sines, then all cosines."""
        width, embedded = self.config.d_model, self.embedding(ids)
        exponents = torch.arange(0, width, 2, dtype=get_accumulation_dtype(embedded.dtype), device=ids.device) / -width
        angles = positions[..., None] * 1e4**exponents
        encodings = torch.cat([angles.sin(), angles.cos()], -1)[..., :width].to(embedded.dtype)
        return self.dropout(torch.add(encodings, embedded, alpha=width**0.5))

    def encode_source(self, input_ids: Tensor, mask: Tensor, padding: Padding) -> Tensor:
        input_ids = self.sanitize_ids(input_ids, "input_ids", mask)
        states = self.embed_tokens(padding.remove(input_ids), padding.remove(mask.cumsum(1) - 1))
        for layer in self.encoder:
            states = layer(states, padding)
        return states

    def decode_target(self, input_ids: Tensor, source_mask: Tensor, tokens: Tensor, partners: Tensor | None) -> Tensor:
        source_padding, mask = Padding(source_mask), tokens != self.config.pad_token_id
        source = self.encode_source(input_ids, source_mask, source_padding)
        padding = Padding(mask)
        stream_count = tokens.shape[0] // torch.sym_max(input_ids.shape[0], 1)
        grouped_padding = Padding(mask.view(input_ids.shape[0], stream_count * tokens.shape[1]))
        hidden = padding.remove(self.embed_tokens(tokens, torch.arange(tokens.shape[1], device=tokens.device)))
        for layer in self.decoder:
            hidden = layer(hidden, padding, grouped_padding, partners, source, source_padding)
        return padding.restore(hidden)

    def start_decoding(self, input_ids: Tensor, source_mask: Tensor, max_steps: int) -> Decoder:
        source = self.encode_source(input_ids, source_mask, Padding(source_mask, allow_sync=True))
        return CachedDecoder(self._decode_step, SourceCache(source.flatten(0, -2), source_mask), max_steps)

    def _decode_step(self, tokens: Tensor, kv_cache: BeamCache, source: SourceCache) -> Tensor:
        hidden = self.embed_tokens(tokens, kv_cache.position)
        partners = self._get_beam_partners(len(tokens), len(source), tokens.device)
        for layer in self.decoder:
            hidden = layer(hidden, None, None, partners, source, None, kv_cache)
        return linear(hidden, self.output_weight, unrounded=True)
