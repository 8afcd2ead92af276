"""BART for translation: a new encoder for the source language replaces BART's source embeddings."""

import dataclasses
import functools
from typing import Any, cast

from torch import Tensor, nn

from summ_ops.models.bart import BartNetwork
from summ_ops.models.common.stacks import EncoderStack
from summ_ops.models.common.transformer import BartConfig, EncoderLayer, initialize_weights
from summ_ops.nn import Padding
from summ_ops.nn.initialization import Embedding, LayerNorm

__all__ = ["BartTranslator", "BartTranslatorConfig"]

_UNFROZEN_PREFIXES = (
    "source_",
    "encoder.positions.table.",
    "decoder.positions.table.",
    "encoder.layers.0.attention.in_proj_",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BartTranslatorConfig(BartConfig):
    """The config of `BartTranslator`. The source encoder has the layer sizes and the pad token of BART's encoder.

    Attributes:
        source_vocab_size: The vocabulary size of the source language.
        source_layers: The number of layers in the source encoder.
    """

    source_vocab_size: int = 32_000
    source_layers: int = 6


class BartTranslator(BartNetwork):
    """BART with an added encoder for the source language of `input_ids`. It takes a `BartTranslatorConfig`."""

    architecture = "bart-translator"
    config_class = BartTranslatorConfig
    config: BartTranslatorConfig

    def __init__(self, config: BartTranslatorConfig) -> None:
        super().__init__(config)
        self.source_embedding = Embedding(config.source_vocab_size, config.d_model, config.pad_token_id)
        layers = (EncoderLayer(config) for _ in range(config.source_layers))
        self.source_encoder = EncoderStack(config, self._build_positions(), layers)
        initialize_weights(nn.ModuleList([self.source_embedding, self.source_encoder]), config)
        # The output must have the scale of the token embeddings that it replaces, or it dominates BART's positions.
        output_norm = cast(LayerNorm, self.source_encoder.layers[-1].feed_forward_norm)
        output_norm.set_initializers(weight=functools.partial(nn.init.constant_, val=2 * config.init_std))

    def freeze_bart(self, frozen: bool = True) -> None:
        """Freezes BART, except its position tables and its first QKV projection. `frozen=False` unfreezes it."""
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(not frozen or name.startswith(_UNFROZEN_PREFIXES))

    def encode_source(self, input_ids: Tensor, source_mask: Tensor, padding: Padding, **inputs: Any) -> Tensor:
        embedded = self.embed_tokens(input_ids, "input_ids", self.max_source_tokens, source_mask, self.source_embedding)
        return self.encoder(padding.restore(self.source_encoder(embedded, padding)), padding)
