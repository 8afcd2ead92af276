"""`window_attention` and a longer position table for transformers' BART encoder."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.models.bart.modeling_bart import BartLearnedPositionalEmbedding

from summ_ops.integrations.config import SummOpsBartConfig
from summ_ops.nn.positions import extend_position_embeddings
from summ_ops.ops.attention import window_attention

_ATTENTION_NAME = "summ_ops_window"


class EncoderConfig(SummOpsBartConfig):
    """A config for the encoder alone. It shadows the property that `set_attn_implementation` sets."""

    _attn_implementation = _ATTENTION_NAME  # type: ignore[override]


class SourcePositions(BartLearnedPositionalEmbedding):
    def forward(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        length, limit = input_ids.shape[1], self.num_embeddings - self.offset
        if length > limit:
            raise ValueError(
                f"the source has {length} tokens, but the encoder has {limit} positions; "
                "truncate it, or call use_window_attention with a larger max_positions"
            )
        return super().forward(input_ids, *args, **kwargs)


def patch_encoder(encoder: Any, config: SummOpsBartConfig) -> None:
    """Applies the attention window and the `max_source_positions` of `config` to the encoder."""
    encoder.config = copy.copy(config)
    encoder.config.__class__ = EncoderConfig
    for layer in encoder.layers:
        # The window is read from the model's own config, so that what runs is always what would be saved.
        layer.self_attn.config, layer.self_attn.window_config = encoder.config, config

    table = encoder.embed_positions
    table.__class__ = SourcePositions
    if config.max_source_positions != encoder.max_source_positions:
        assert config.max_source_positions is not None
        weight = extend_position_embeddings(table.weight.detach(), config.max_source_positions, table.offset)
        table.weight, table.num_embeddings = nn.Parameter(weight, table.weight.requires_grad), len(weight)
        encoder.max_source_positions = config.max_source_positions


def _compute_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, dropout: float, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Maps q, k and v [B,H,N,D] to the output [B,N,H,D]. The attention weights are never materialized."""
    config, (batch_size, _heads, length, _width) = module.window_config, q.shape
    if mask is not None and mask.shape != (batch_size, length):
        raise ValueError(
            f"a windowed encoder needs an attention_mask of {[batch_size, length]}, not {list(mask.shape)}"
        )
    global_mask = None
    if config.global_tokens:
        valid_mask = q.new_ones(batch_size, length, dtype=torch.bool) if mask is None else mask
        global_mask = valid_mask & (valid_mask.cumsum(1) <= config.global_tokens)
    output = window_attention(
        q, k, v, config.window_radius, key_mask=mask, global_mask=global_mask, dropout_p=dropout, scale=scaling
    )
    return output.transpose(1, 2), None


def _get_padding_mask(*, attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
    """Returns the boolean [B,N] mask unchanged. Without a registered mask function, transformers passes no mask."""
    return attention_mask


AttentionInterface.register(_ATTENTION_NAME, _compute_attention)
AttentionMaskInterface.register(_ATTENTION_NAME, _get_padding_mask)
