"""T5 (Raffel et al., 2020), with T5 1.1, Flan-T5 and mT5: pre-norm layers with a relative position bias."""

import dataclasses
import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from summ_ops.models.bart import BartNetwork
from summ_ops.models.common.stacks import DecoderStack, EncoderStack
from summ_ops.models.common.transformer import EncoderLayer, TextToTextConfig, make_normal_initializer
from summ_ops.models.serialization.converters import register_converter
from summ_ops.models.serialization.t5_converter import MT5Converter, T5Converter
from summ_ops.nn import Dropout, Linear, Padding
from summ_ops.nn.fusion import is_plain_linear
from summ_ops.nn.initialization import Embedding, Initializer
from summ_ops.nn.multihead_projections import MultiheadProjections
from summ_ops.nn.vocabulary_loss import compute_vocabulary_loss
from summ_ops.ops.linear import linear

__all__ = ["MT5", "T5", "MT5Config", "T5Config"]

_MAX_DISTANCE = 65_536  # bounds the bias table, whose size no saved weight confirms


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Config(TextToTextConfig):
    """The config of `T5`. The defaults are those of t5-small.

    Both stacks have the same head count and feed-forward width. `init_std` is unused: weights are scaled by fan-in.

    Attributes:
        d_kv: The width of an attention head, which need not divide `d_model`.
        is_gated_act: Whether the activation is multiplied by a second projection, as in T5 1.1 and Flan-T5.
        relative_attention_num_buckets: The number of learned biases per head.
        relative_attention_max_distance: The distance from which all positions share the last bucket.
        layer_norm_epsilon: The epsilon of the RMS norms.
        tie_word_embeddings: Whether the embedding table is also the output projection.
        scale_decoder_outputs: Whether the decoder's output is divided by `sqrt(d_model)`, as in the original T5.
        max_source_tokens: The source length that the model was trained on, and the default limit of `Summarizer` and
            the commands. `forward` and `generate` take any length.
    """

    pre_norm, has_bias, overflows_float16 = True, False, True

    vocab_size: int = 32_128
    pad_token_id: int = 0
    eos_token_id: int = 1
    unk_token_id: int = 2
    decoder_start_token_id: int = 0
    d_model: int = 512
    encoder_layers: int = 6
    decoder_layers: int = 6
    encoder_attention_heads: int = 8
    decoder_attention_heads: int = 8
    encoder_ffn_dim: int = 2048
    decoder_ffn_dim: int = 2048
    activation_function: str = "relu"
    d_kv: int = 64
    is_gated_act: bool = False
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool = True
    max_source_tokens: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        for size in "attention_heads", "ffn_dim":
            if (expected := getattr(self, f"encoder_{size}")) != (actual := getattr(self, f"decoder_{size}")):
                raise ValueError(f"decoder_{size} must be equal to encoder_{size} ({expected}), but is {actual}.")
        bucket_count, distance = self.relative_attention_num_buckets, self.relative_attention_max_distance
        if bucket_count < 4:
            raise ValueError(f"relative_attention_num_buckets must be at least 4, but is {bucket_count}.")
        if not bucket_count // 2 < distance <= _MAX_DISTANCE:
            raise ValueError(
                f"relative_attention_max_distance must be above half of relative_attention_num_buckets "
                f"({bucket_count}) and at most {_MAX_DISTANCE:,}, but is {distance}."
            )

    def get_attention_options(self) -> dict[str, Any]:
        return super().get_attention_options() | {"head_dim": self.d_kv, "scale": 1.0}

    def has_gated_activation(self) -> bool:
        return self.is_gated_act

    def build_norm(self) -> nn.Module:
        return RMSNorm(self.d_model, self.layer_norm_epsilon)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MT5Config(T5Config):
    """The config of `MT5`. It has the fields of `T5Config`, and the defaults are those of mt5-small."""

    vocab_size: int = 250_112
    encoder_layers: int = 8
    decoder_layers: int = 8
    encoder_attention_heads: int = 6
    decoder_attention_heads: int = 6
    encoder_ffn_dim: int = 1024
    decoder_ffn_dim: int = 1024
    activation_function: str = "gelu_new"
    is_gated_act: bool = True
    tie_word_embeddings: bool = False
    scale_decoder_outputs: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale_decoder_outputs:
            raise ValueError("scale_decoder_outputs must be False, because mT5 does not scale its output.")


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, which also normalizes a float32 residual stream for float16 weights."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps).to(self.weight.dtype)


class NoPositions(nn.Module):
    """Applies only dropout to the token embeddings."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.dropout = Dropout(config.dropout)

    def forward(self, embedded: Tensor, positions: Tensor | None = None) -> Tensor:
        return self.dropout(embedded)


class RelativeBias(nn.Module):
    """A learned bias for each head and each bucket of the offset from a query to a key."""

    def __init__(self, config: T5Config, *, causal: bool) -> None:
        super().__init__()
        self.causal, self.max_distance = causal, config.relative_attention_max_distance
        self.table = Embedding(config.relative_attention_num_buckets, config.encoder_attention_heads)
        self.table.set_initializers(weight=make_normal_initializer(config.d_model**-0.5))

    def forward(self) -> Tensor:
        """Returns the `relative_bias` [H,2L+1] of `window_attention`, for L = `max_distance`."""
        offsets = torch.arange(-self.max_distance, self.max_distance + 1, device=self.table.weight.device)
        distances = (-offsets).clamp(min=0) if self.causal else offsets.abs()
        # Of a direction's buckets, half hold one distance each, and the rest divide the others logarithmically.
        bucket_count = self.table.num_embeddings // (1 if self.causal else 2)
        exact_count = bucket_count // 2
        fractions = (distances.clamp(min=exact_count).float() / exact_count).log() / math.log(
            self.max_distance / exact_count
        )
        far_buckets = (exact_count + (fractions * (bucket_count - exact_count)).long()).clamp(max=bucket_count - 1)
        buckets = distances.where(distances < exact_count, far_buckets)
        return self.table(buckets if self.causal else buckets + (offsets > 0) * bucket_count).T.contiguous()


@register_converter(T5Converter(T5Config))
class T5(BartNetwork):
    """A pre-norm Transformer encoder-decoder with relative positions, and so no length limit. It takes a `T5Config`."""

    architecture = "t5"
    config_class: ClassVar[type[T5Config]] = T5Config
    config: T5Config  # type: ignore[assignment]

    def __init__(self, config: T5Config) -> None:
        super().__init__(config)  # type: ignore[arg-type]
        self.embedding.padding_idx = None  # the pad token is also the start token, whose embedding is trained
        self.dropout, self.lm_head = Dropout(config.dropout), None
        if not config.tie_word_embeddings:
            self.lm_head = Linear(config.d_model, config.vocab_size, bias=False)
            self.lm_head.set_initializers(weight=self._make_output_initializer())

    def _build_encoder(self) -> EncoderStack:
        layers = (EncoderLayer(self.config) for _ in range(self.config.encoder_layers))
        return EncoderStack(self.config, NoPositions(self.config), layers, RelativeBias(self.config, causal=False))

    def _build_decoder(self) -> DecoderStack:
        return DecoderStack(self.config, NoPositions(self.config), RelativeBias(self.config, causal=True))

    def _make_output_initializer(self) -> Initializer:
        """Gives logits of unit variance."""
        return make_normal_initializer(1 if self.config.scale_decoder_outputs else self.config.d_model**-0.5)

    def _initialize_weights(self) -> None:
        is_tied = self.config.tie_word_embeddings
        self.embedding.set_initializers(weight=self._make_output_initializer() if is_tied else nn.init.normal_)
        for module in self.modules():
            if isinstance(module, Linear):
                module.set_initializers(weight=make_normal_initializer(module.in_features**-0.5))
            elif isinstance(module, MultiheadProjections):
                std = module.embed_dim**-0.5 * module.head_dim**-0.25  # gives the unscaled scores unit variance
                module.set_initializers(in_proj_weight=make_normal_initializer(std))

    @property
    def max_source_tokens(self) -> None:
        return None

    @property
    def max_target_tokens(self) -> None:
        return None

    def encode_source(self, input_ids: Tensor, source_mask: Tensor, padding: Padding, **inputs: Any) -> Tensor:
        return self.dropout(super().encode_source(input_ids, source_mask, padding))

    def _prepare_output(self, hidden: Tensor) -> Tensor:
        hidden = self.dropout(hidden)
        return hidden * self.config.d_model**-0.5 if self.config.scale_decoder_outputs else hidden

    def _compute_logits(self, hidden: Tensor, *, unrounded: bool = False) -> Tensor:
        hidden, head = self._prepare_output(hidden), self.lm_head
        if head is None:
            return super()._compute_logits(hidden, unrounded=unrounded)
        return linear(hidden, head.weight, unrounded=unrounded) if is_plain_linear(head) else head(hidden)

    def _compute_loss(self, hidden: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        hidden = self._prepare_output(hidden)
        if self.lm_head is None:
            return super()._compute_loss(hidden, labels, label_smoothing)
        return compute_vocabulary_loss(self.lm_head, hidden, None, None, labels, label_smoothing=label_smoothing)


@register_converter(MT5Converter(MT5Config))
class MT5(T5):
    """The multilingual T5 (Xue et al., 2021). It takes an `MT5Config`."""

    architecture = "mt5"
    config_class = MT5Config
