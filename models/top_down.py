"""The Top-Down Transformer (Pang et al., 2022): BART with an encoder for long documents."""

import dataclasses
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from summ_ops.models.bart import Bart, BartBase
from summ_ops.models.base import ModelOutput, compute_masked_mean
from summ_ops.models.common.tied_embedding import TiedModel
from summ_ops.models.common.transformer import (
    POSITION_OFFSET,
    BartConfig,
    EncoderLayer,
    Layer,
    LearnedPositions,
    compute_positions,
    get_encoder_attention_args,
    initialize_weights,
)
from summ_ops.nn import Linear, Padding, SegmentAttention, SegmentPool, WindowAttention
from summ_ops.nn.initialization import Embedding, LayerNorm
from summ_ops.nn.positions import extend_position_embeddings
from summ_ops.ops.arguments import get_accumulation_dtype

__all__ = ["ImportanceTagger", "TopDown", "TopDownConfig"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopDownConfig(BartConfig):
    """The config of `TopDown`. The defaults are the paper's.

    Attributes:
        max_source_positions: The maximum source length. `max_position_embeddings` limits only the target.
        radius: The number of tokens that a token attends to on each side, which is half of the paper's window.
        kernel_size: The number of tokens in a segment.
        stride: The number of tokens between the starts of consecutive segments, at most `kernel_size`.
        segment_layers: The number of layers of full self-attention over the segments.
        top_down_layers: How many of the last `encoder_layers` also attend to the segments.
        pooling: "average" is the paper's AvgPool. "adaptive" is its AdaPool, which adds an `ImportanceTagger`.
    """

    max_source_positions: int = 16_384
    radius: int = 512
    kernel_size: int = 32
    stride: int = 24
    segment_layers: int = 2
    top_down_layers: int = 4
    pooling: Literal["average", "adaptive"] = "average"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, limit in ("top_down_layers", "encoder_layers"), ("stride", "kernel_size"):
            if getattr(self, name) > getattr(self, limit):
                raise ValueError(f"{name} ({getattr(self, name)}) must be at most {limit} ({getattr(self, limit)}).")

    @staticmethod
    def get_layer_counts(encoder_layers: int) -> dict[str, int]:
        """Returns `top_down_layers` and `segment_layers` in the paper's proportions: 4 and 2 for 12 layers."""
        return {"top_down_layers": max(encoder_layers // 3, 1), "segment_layers": max(encoder_layers // 6, 1)}


class TopDownLayer(Layer):
    def __init__(self, config: TopDownConfig) -> None:
        args = get_encoder_attention_args(config)
        super().__init__(config, WindowAttention(*args, radius=config.radius), config.encoder_ffn_dim)
        self.cross_attention = SegmentAttention(*args)
        # A zero gain makes the layer equal to BART's. If the attention weights were zero too, both gradients would be.
        self.cross_norm = LayerNorm(config.d_model).set_initializers(weight=nn.init.zeros_)

    def forward(self, tokens: Tensor, padding: Padding, segments: Tensor, segment_padding: Padding) -> Tensor:
        tokens = self.apply_self_attention(tokens, padding)
        attended = self.cross_attention(tokens, segments, mask=padding, segment_mask=segment_padding)
        return self.apply_feed_forward(tokens + self.dropout(self.cross_norm(attended)))  # normalizes only the branch


class TopDownEncoder(nn.Module):
    def __init__(self, config: TopDownConfig) -> None:
        super().__init__()
        self.bottom_up_layers = config.encoder_layers - config.top_down_layers
        self.positions = LearnedPositions(config, config.max_source_positions)
        self.layers = nn.ModuleList(EncoderLayer(config, config.radius) for _ in range(self.bottom_up_layers))
        self.layers.extend(TopDownLayer(config) for _ in range(config.top_down_layers))
        self.pool = SegmentPool(config.kernel_size, config.stride)
        self.segment_layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.segment_layers))

    def forward(self, embedded: Tensor, padding: Padding, importance: Tensor | None = None) -> Tensor:
        """Encodes `embedded` [B,S,E], and returns the states in the layout of `padding.remove`."""
        layers = list(self.layers)
        tokens = padding.remove(self.positions(embedded, compute_positions(padding)))
        for layer in layers[: self.bottom_up_layers]:
            tokens = layer(tokens, padding)

        segments, segment_mask = self.pool(padding.restore(tokens), importance=importance, mask=padding.mask)
        segment_padding = Padding(segment_mask)
        segments = segment_padding.remove(segments)
        for layer in self.segment_layers:
            segments = layer(segments, segment_padding)

        for layer in layers[self.bottom_up_layers :]:
            tokens = layer(tokens, padding, segments, segment_padding)
        return tokens


class ImportanceTagger(nn.Module):
    """A second top-down encoder that predicts whether each word is in the summary. `config` is a `TopDownConfig`."""

    def __init__(self, config: TopDownConfig) -> None:
        super().__init__()
        self.embedding = Embedding(config.vocab_size, config.d_model, config.pad_token_id)
        self.encoder = TopDownEncoder(config)
        self.head = Linear(config.d_model, 1)
        initialize_weights(self, config)

    def forward(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        """Returns logits [B,S], in float32 or wider, for `input_ids` [B,S]. The boolean `mask` is False at padding."""
        padding = Padding(mask)
        states = self.encoder(self.embedding(input_ids.where(mask, 0)), padding)
        return padding.restore(self.head(states)).squeeze(2).to(get_accumulation_dtype(states.dtype))


class TopDown(BartBase):
    """BART with sliding-window attention, plus attention to pooled segments that cover the whole document.

    It takes a `TopDownConfig`. `tagger` is its `ImportanceTagger` if `pooling` is "adaptive", and otherwise None.
    """

    architecture = "top-down"
    config_class = TopDownConfig
    extra_inputs = ("importance",)
    config: TopDownConfig

    def __init__(self, config: TopDownConfig) -> None:
        super().__init__(config)
        self.encoder = TopDownEncoder(config)
        initialize_weights(self, config)
        self.tagger = ImportanceTagger(config) if config.pooling == "adaptive" else None

    @classmethod
    def from_bart(cls, bart: TiedModel, **fields: Any) -> Self:
        """Builds a model that equals `bart` on up to `radius + 1` source tokens. Its position table repeats BART's.

        Args:
            bart: A `Bart`, whose device, dtype and training mode the result takes. Another model raises TypeError.
            **fields: Dropout rates, and the fields that `TopDownConfig` adds. Any other raises ValueError.
        """
        layer_counts = TopDownConfig.get_layer_counts(bart.config.encoder_layers) if isinstance(bart, Bart) else {}
        return super().from_bart(bart, **layer_counts | fields)

    def _map_bart_weights(self, bart: TiedModel) -> dict[str, Tensor]:
        weights, table_name = bart.state_dict(), "encoder.positions.table.weight"
        weights[table_name] = extend_position_embeddings(weights[table_name], self.max_source_tokens, POSITION_OFFSET)
        return weights | {f"tagger.{name}": weight for name, weight in weights.items()}

    @property
    def max_source_tokens(self) -> int:
        return self.config.max_source_positions

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        label_smoothing: float = 0.0,
        importance: Tensor | None = None,
    ) -> ModelOutput:
        """Runs the model with teacher forcing. The other arguments and the result are those of `Bart.forward`.

        Args:
            importance: [B,S], for adaptive pooling only: 1 for a token whose word is in the summary, otherwise 0. It
                weights the pooling, and is the target of `tagger_loss`. Training requires it; in eval mode it
                defaults to the tagger's prediction.
        """
        source_mask = self.get_source_mask(input_ids, attention_mask)
        labels = self.align_labels(input_ids, labels, decoder_input_ids)
        padding = Padding(source_mask)
        source = self.encode_source(input_ids, source_mask, padding, importance)
        hidden = self.decoder(self._embed_target(input_ids, labels, decoder_input_ids), source, padding)
        output = self._compute_output(hidden, labels, label_smoothing)
        if self.tagger is None or output.loss is None:
            return output
        if importance is None:
            if self.training:
                raise ValueError("Training with pooling='adaptive' needs importance, which is the tagger's target.")
            return output
        logits = self.tagger(input_ids, source_mask)
        targets = importance.to(logits).where(source_mask, 0)
        token_losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        tagger_loss = compute_masked_mean(token_losses, source_mask)
        return output._replace(loss=output.loss + tagger_loss, tagger_loss=tagger_loss)

    def encode_source(
        self, input_ids: Tensor, source_mask: Tensor, padding: Padding, importance: Tensor | None = None
    ) -> Tensor:
        embedded = self.embed_tokens(input_ids, "input_ids", self.max_source_tokens, source_mask)
        if importance is not None:
            if self.tagger is None:
                raise ValueError("importance needs a model with pooling='adaptive'.")
            self._check_extra_input(input_ids, "importance", importance)
            importance = importance.to(get_accumulation_dtype(embedded.dtype))
        elif self.tagger is not None:
            with torch.no_grad():
                importance = self.tagger(input_ids, source_mask).sigmoid()
        return self.encoder(embedded, padding, importance)
