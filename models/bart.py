"""BART (Lewis et al., 2019), which is saved in transformers' checkpoint format."""

import abc
from typing import Any, Self

from torch import Tensor, nn

from summ_ops.decoding import Decoder
from summ_ops.models.base import ModelOutput
from summ_ops.models.common.stacks import DecoderStack, EncoderStack
from summ_ops.models.common.tied_embedding import TiedModel
from summ_ops.models.common.transformer import BartConfig, EncoderLayer, LearnedPositions, initialize_weights
from summ_ops.models.serialization.bart_converter import BartConverter
from summ_ops.models.serialization.converters import register_converter
from summ_ops.models.stepping import CachedDecoder, build_source_cache
from summ_ops.nn import BeamCache, Padding, SourceCache
from summ_ops.ops.arguments import FLOAT_DTYPES, ID_DTYPES, MASK_DTYPES

__all__ = ["Bart", "BartConfig"]


class BartBase(TiedModel):
    """BART's embedding and decoder. A subclass adds an encoder, `encode_source` and `forward`."""

    def __init__(self, config: BartConfig) -> None:
        super().__init__(config)
        self.decoder = self._build_decoder()

    def _build_positions(self) -> nn.Module:
        """Builds a stack's position module. An override's module must have the `forward` of `LearnedPositions`."""
        return LearnedPositions(self.config, self.config.max_position_embeddings)

    def _build_decoder(self) -> DecoderStack:
        return DecoderStack(self.config, self._build_positions())

    @classmethod
    def from_bart(cls, bart: TiedModel, **fields: Any) -> Self:
        """Builds a model as `TiedModel.from_bart` does, and also copies the generation options of `bart`."""
        model = super().from_bart(bart, **fields)
        model.generation_config = bart.generation_config.replace()
        return model

    @abc.abstractmethod
    def encode_source(self, input_ids: Tensor, source_mask: Tensor, padding: Padding) -> Tensor:
        """Returns the encoder's states in the layout of `padding.remove`."""

    def _check_extra_input(self, input_ids: Tensor, name: str, tensor: Tensor) -> None:
        self.check_source(input_ids).check_tensor(name, tensor, "BS", (*FLOAT_DTYPES, *ID_DTYPES, *MASK_DTYPES))

    def start_decoding(self, input_ids: Tensor, source_mask: Tensor, max_steps: int, **inputs: Any) -> Decoder:
        inputs = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        for name, tensor in inputs.items():
            self._check_extra_input(input_ids, name, tensor)
        source = build_source_cache(self.encode_source, input_ids, source_mask, **inputs)
        return CachedDecoder(self._decode_step, source, max_steps)

    def _decode_step(self, tokens: Tensor, kv_cache: BeamCache, source: SourceCache) -> Tensor:
        return self._compute_logits(self.decoder(self.embedding(tokens), source, kv_cache=kv_cache), unrounded=True)

    def _embed_target(self, input_ids: Tensor, labels: Tensor | None, decoder_input_ids: Tensor | None) -> Tensor:
        target_ids = self.get_decoder_input_ids(input_ids, labels, decoder_input_ids)
        name = "labels" if decoder_input_ids is None else "decoder_input_ids"
        return self.embed_tokens(target_ids, name, self.max_target_tokens)


class BartNetwork(BartBase):
    """BART's encoder and decoder. Its fine-tuning variants share them, and the other families override their parts."""

    def __init__(self, config: BartConfig) -> None:
        super().__init__(config)
        self.encoder = self._build_encoder()
        self._initialize_weights()

    def _build_encoder(self) -> EncoderStack:
        layers = (EncoderLayer(self.config) for _ in range(self.config.encoder_layers))
        return EncoderStack(self.config, self._build_positions(), layers)

    def _initialize_weights(self) -> None:
        initialize_weights(self, self.config)

    @property
    def max_source_tokens(self) -> int | None:
        return self.config.max_position_embeddings

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> ModelOutput:
        """Runs the model with teacher forcing. S or T above `max_position_embeddings` raises ValueError.

        Args:
            input_ids: [B,S] source ids, padded on either side. Positions count from a row's first token.
            attention_mask: [B,S], zero at padding. Defaults to `input_ids != pad_token_id`.
            labels: [B,T], each target with its BOS and EOS, padded with -100.
            decoder_input_ids: [B,T]. Defaults to the start token followed by the labels, without the last one.
            label_smoothing: The weight, from 0 to 1, of the loss against a uniform distribution over the vocabulary.

        Returns:
            The loss if `labels` is passed, otherwise `logits` and `log_probs`, both [B,T,V].
        """
        return self._run_teacher_forcing(input_ids, attention_mask, labels, decoder_input_ids, label_smoothing)

    def _run_teacher_forcing(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        labels: Tensor | None,
        decoder_input_ids: Tensor | None,
        label_smoothing: float,
        **encoder_inputs: Tensor | None,
    ) -> ModelOutput:
        source_mask = self.get_source_mask(input_ids, attention_mask)
        labels, padding = self.align_labels(input_ids, labels, decoder_input_ids), Padding(source_mask)
        source = self.encode_source(input_ids, source_mask, padding, **encoder_inputs)
        hidden = self.decoder(self._embed_target(input_ids, labels, decoder_input_ids), source, padding)
        return self._compute_output(hidden, labels, label_smoothing)

    def encode_source(self, input_ids: Tensor, source_mask: Tensor, padding: Padding, **inputs: Any) -> Tensor:
        embedded = self.embed_tokens(input_ids, "input_ids", self.max_source_tokens, source_mask)
        return self.encoder(embedded, padding, **inputs)


@register_converter(BartConverter())
class Bart(BartNetwork):
    """A post-norm Transformer encoder-decoder with learned positions. It takes a `BartConfig`."""

    architecture = "bart"
    config_class = BartConfig
