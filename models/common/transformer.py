"""The configs, position embeddings and layers that the Transformer models share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from summ_ops.models.config import ModelConfig
from summ_ops.nn import Dropout, Linear, Padding, SegmentAttention, SourceCache, WindowAttention
from summ_ops.nn.fusion import add_and_normalize
from summ_ops.nn.initialization import Embedding, Initializable, Initializer, LayerNorm

POSITION_OFFSET = 2  # the first two rows of BART's position table are unused
_MAX_FLOAT16 = torch.finfo(torch.float16).max
_FLOAT16_HEADROOM = 64  # extends the range of a feed-forward network's float16 output to 4e6

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig(ModelConfig):
    """The config of a Transformer, with transformers' field names. The defaults are those of bart-large.

    Attributes:
        d_model: The hidden size E, which must be a multiple of both head counts.
        encoder_layers: The number of encoder layers.
        decoder_layers: The number of decoder layers.
        encoder_attention_heads: The number of attention heads in an encoder layer.
        decoder_attention_heads: The number of attention heads in a decoder layer.
        encoder_ffn_dim: The inner width of the encoder's feed-forward networks.
        decoder_ffn_dim: The inner width of the decoder's feed-forward networks.
        activation_function: "gelu", "gelu_new", "relu" or "silu".
        dropout: The dropout probability of the embeddings and of each sublayer's output.
        attention_dropout: The dropout probability of the attention weights.
        activation_dropout: The dropout probability after the activation function.
        init_std: The standard deviation of the initial weight matrices.
    """

    # The options that distinguish the families. They are constants of a config class, and are not saved.
    pre_norm: ClassVar[bool] = False  # a norm precedes each sublayer, and ends each stack
    has_bias: ClassVar[bool] = True
    overflows_float16: ClassVar[bool] = False  # the residual stream exceeds 65,504, so it is kept in float32

    vocab_size: int = 50_265
    pad_token_id: int = 1
    eos_token_id: int = 2
    unk_token_id: int = 3
    decoder_start_token_id: int = 2
    d_model: int = 1024
    encoder_layers: int = 12
    decoder_layers: int = 12
    encoder_attention_heads: int = 16
    decoder_attention_heads: int = 16
    encoder_ffn_dim: int = 4096
    decoder_ffn_dim: int = 4096
    activation_function: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    init_std: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("encoder_attention_heads", "decoder_attention_heads"):
            if "head_dim" not in self.get_attention_options() and self.d_model % getattr(self, name):
                raise ValueError(f"d_model ({self.d_model}) must be a multiple of {name} ({getattr(self, name)}).")
        if self.activation_function not in list(ACTIVATIONS):  # a list, because the value may be unhashable
            raise ValueError(
                f"activation_function must be one of {', '.join(ACTIVATIONS)}, but is {self.activation_function!r}."
            )

    def get_attention_options(self) -> dict[str, Any]:
        """Returns the keyword arguments of each attention layer."""
        return {"bias": self.has_bias}

    def has_gated_activation(self) -> bool:
        """Whether a feed-forward network multiplies its activation by a second projection, as in a GLU."""
        return False

    def build_norm(self) -> nn.Module:
        """Builds the norm of one sublayer or stack."""
        return LayerNorm(self.d_model)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextToTextConfig(TransformerConfig):
    """Adds the settings that `Summarizer` and the commands apply. `forward` and `generate` do not read them.

    Attributes:
        prefix: The text that precedes each source, such as T5's "summarize: ".
        task_specific_params: transformers' generation options for each task. Those of "summarization" are applied.
    """

    prefix: str = ""
    task_specific_params: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.prefix, str):
            raise ValueError(f"prefix must be a string, but is {self.prefix!r}.")
        tasks = self.task_specific_params
        if not isinstance(tasks, dict) or not all(isinstance(options, dict) for options in tasks.values()):
            raise ValueError(f"task_specific_params must be a dict of options for each task, but is {tasks!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BartConfig(TextToTextConfig):
    """The config of `Bart` and `BartSpans`. The defaults are those of bart-large.

    Attributes:
        bos_token_id: The id of the beginning-of-sequence token (BOS).
        max_position_embeddings: The maximum length of the source and of the target.
        scale_embedding: Whether to multiply the token embeddings by `sqrt(d_model)`.
    """

    bos_token_id: int = 0
    max_position_embeddings: int = 1024
    scale_embedding: bool = False


class LearnedPositions(nn.Module):
    """Adds BART's learned position embeddings to token embeddings, then applies LayerNorm and dropout.

    The table has `offset` unused rows before that of position 0.
    """

    def __init__(self, config: BartConfig, position_count: int, offset: int = POSITION_OFFSET) -> None:
        super().__init__()
        self.scale, self.offset = config.d_model**0.5 if config.scale_embedding else 1.0, offset
        self.table = Embedding(offset + position_count, config.d_model)
        self.norm = LayerNorm(config.d_model)
        self.dropout = Dropout(config.dropout)

    def forward(self, embedded: Tensor, positions: Tensor | None = None) -> Tensor:
        """`positions` defaults to 0 to N - 1, for `embedded` of shape [B,N,E]."""
        if positions is None:
            positions = torch.arange(embedded.shape[1], device=embedded.device)
        return self.dropout(self.norm(torch.add(self.table(positions + self.offset), embedded, alpha=self.scale)))


class Layer(nn.Module):
    """The base of a Transformer layer: self-attention and a feed-forward network. A subclass implements `forward`."""

    gradient_checkpointing = False

    def __init__(self, config: TransformerConfig, attention: WindowAttention, ffn_dim: int) -> None:
        super().__init__()
        self.pre_norm, self.overflows_float16 = config.pre_norm, config.overflows_float16
        self.is_gated = config.has_gated_activation()
        self.attention = attention
        self.attention_norm = config.build_norm()
        self.expand = Linear(config.d_model, (1 + self.is_gated) * ffn_dim, config.has_bias)
        self.contract = Linear(ffn_dim, config.d_model, config.has_bias)
        self.feed_forward_norm = config.build_norm()
        self.activation = ACTIVATIONS[config.activation_function]
        self.dropout, self.activation_dropout = Dropout(config.dropout), Dropout(config.activation_dropout)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(super().__call__, *args, use_reentrant=False, **kwargs)
        return super().__call__(*args, **kwargs)

    def apply_sublayer(
        self, norm: nn.Module, sublayer: Callable[..., Tensor], states: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Applies `sublayer(states, *args, **kwargs)` as a residual block, in training and in decoding."""
        output, dropout = sublayer(norm(states) if self.pre_norm else states, *args, **kwargs), self.dropout
        if self.overflows_float16 and output.dtype == torch.float16:
            output = output.clamp(-_MAX_FLOAT16, _MAX_FLOAT16).float()
        output = dropout(output) if dropout.training else output  # saves a call in each decode step
        return states + output if self.pre_norm else add_and_normalize(norm, output, states)

    def apply_self_attention(self, states: Tensor, padding: Padding | None, **inputs: Any) -> Tensor:
        return self.apply_sublayer(self.attention_norm, self.attention, states, mask=padding, **inputs)

    def apply_feed_forward(self, states: Tensor) -> Tensor:
        return self.apply_sublayer(self.feed_forward_norm, self._run_feed_forward_network, states)

    def _run_feed_forward_network(self, states: Tensor) -> Tensor:
        inner = self.expand(states)
        inner, gate = inner.chunk(2, -1) if self.is_gated else (inner, None)
        inner = self.activation(inner)
        # `contract` has no bias in a family that overflows, so a power of two passes through it exactly.
        is_rescaled = self.overflows_float16 and inner.dtype == torch.float16
        if is_rescaled:
            inner = inner / _FLOAT16_HEADROOM
        output = self.contract(self.activation_dropout(inner if gate is None else inner * gate))
        return output.float() * _FLOAT16_HEADROOM if is_rescaled else output


class EncoderLayer(Layer):
    def __init__(
        self,
        config: TransformerConfig,
        radius: int | None = None,
        attention_class: type[WindowAttention] = WindowAttention,
    ) -> None:
        attention = attention_class(
            *get_encoder_attention_args(config), radius=radius, **config.get_attention_options()
        )
        super().__init__(config, attention, config.encoder_ffn_dim)

    def forward(self, tokens: Tensor, padding: Padding, **attention_inputs: Any) -> Tensor:
        return self.apply_feed_forward(self.apply_self_attention(tokens, padding, **attention_inputs))


class DecoderLayer(Layer):
    def __init__(self, config: TransformerConfig, attention: WindowAttention | None = None) -> None:
        args, options = get_decoder_attention_args(config), config.get_attention_options()
        attention = attention or WindowAttention(*args, radius=None, causal=True, **options)
        super().__init__(config, attention, config.decoder_ffn_dim)
        self.cross_attention = SegmentAttention(*args, **options)
        self.cross_norm = config.build_norm()

    def forward(
        self, hidden: Tensor, source: Tensor | SourceCache, source_padding: Padding | None, **attention_inputs: Any
    ) -> Tensor:
        """Decodes `hidden` [B,T,E]. One step of a search passes [B*K,E], a `SourceCache` and `cache=kv_cache`."""
        hidden = self.apply_self_attention(hidden, None, **attention_inputs)
        hidden = self.apply_sublayer(self.cross_norm, self.cross_attention, hidden, source, segment_mask=source_padding)
        return self.apply_feed_forward(hidden)


def get_encoder_attention_args(config: TransformerConfig) -> tuple[int, int, float]:
    return config.d_model, config.encoder_attention_heads, config.attention_dropout


def get_decoder_attention_args(config: TransformerConfig) -> tuple[int, int, float]:
    return config.d_model, config.decoder_attention_heads, config.attention_dropout


def enable_checkpointing(model: nn.Module, **options: Any) -> None:
    """Enables activation checkpointing: each layer saves only its input, and is recomputed in backward.

    `options`, which transformers' `Trainer` passes, are ignored.
    """
    for layer in model.modules():
        if isinstance(layer, Layer):
            layer.gradient_checkpointing = True


def make_normal_initializer(std: float) -> Initializer:
    return functools.partial(nn.init.normal_, std=std)


def initialize_weights(module: nn.Module, config: TransformerConfig) -> None:
    """Draws matrices from N(0, init_std) and zeros biases, now and in `reset_parameters`. Norms are unchanged."""
    initializers = {1: nn.init.zeros_, 2: make_normal_initializer(config.init_std)}  # by the number of dimensions
    for child in module.modules():
        dims = {name: parameter.dim() for name, parameter in child.named_parameters(recurse=False)}
        if 2 in dims.values():
            cast(Initializable, child).set_initializers(**{name: initializers[dim] for name, dim in dims.items()})


def compute_positions(padding: Padding) -> Tensor | None:
    """Returns positions [B,N] that count from each row's first valid token, or None if there is no padding."""
    if padding.mask is None:
        return None
    return ((padding.mask.cumsum(1) > 0).cumsum(1) - 1).clamp(min=0)
