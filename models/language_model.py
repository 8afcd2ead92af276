"""BART's decoder without cross-attention, for the baseline pretraining objectives of Lewis et al. (2019).

Each objective's attention mask is given by ranks: a token attends to the tokens whose rank is at most its own.
"""

import dataclasses
from typing import Literal, cast

import torch
from torch import Tensor, nn

from summ_ops.decoding import Decoder, Prediction
from summ_ops.models.base import IGNORE_INDEX, ModelOutput
from summ_ops.models.common.tied_embedding import TiedModel
from summ_ops.models.common.transformer import (
    BartConfig,
    Layer,
    LearnedPositions,
    get_decoder_attention_args,
    initialize_weights,
)
from summ_ops.nn import BeamCache, Padding, SourceCache, TwoStreamAttention
from summ_ops.nn.kv_cache import update_static_buffer
from summ_ops.ops.arguments import ID_DTYPES
from summ_ops.ops.torch_compat import assert_on_device

__all__ = ["LanguageModel", "LanguageModelConfig"]

Objective = Literal["language-model", "permuted-lm", "masked-lm", "multitask-masked-lm"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageModelConfig(BartConfig):
    """The config of `LanguageModel`. It uses the decoder's sizes, and reserves 1/4 of the positions for the target.

    Attributes:
        objective: "language-model", which is causal, or "permuted-lm", "masked-lm" or "multitask-masked-lm".
    """

    objective: Objective = "language-model"


class TwoStreamLayer(Layer):
    attention: TwoStreamAttention

    def __init__(self, config: BartConfig) -> None:
        super().__init__(config, TwoStreamAttention(*get_decoder_attention_args(config)), config.decoder_ffn_dim)

    def forward(
        self, states: Tensor, padding: Padding | None, attention_mask: Tensor | None, kv_cache: BeamCache | None = None
    ) -> Tensor:
        return self.apply_feed_forward(
            self.apply_self_attention(states, padding, visible=attention_mask, cache=kv_cache)
        )


class TwoStreamDecoder(nn.Module):
    def __init__(self, config: BartConfig) -> None:
        super().__init__()
        self.positions = LearnedPositions(config, config.max_position_embeddings)
        self.layers = nn.ModuleList(TwoStreamLayer(config) for _ in range(config.decoder_layers))

    def forward(
        self,
        embedded: Tensor,
        positions: Tensor,
        mask: Tensor | None = None,
        ranks: Tensor | None = None,
        content_length: int = 0,
        kv_cache: BeamCache | None = None,
    ) -> Tensor:
        """Maps [B,N+P,E] to [B,N+P,E]. Only the first N = `content_length` are keys. No `ranks` means causal.

        With `kv_cache`, the call is one decoding step, and takes no mask.
        """
        if mask is None:
            states = self.positions(embedded, positions)
            for layer in self.layers:
                states = layer(states, None, None, kv_cache)
            return states
        padding, attention_mask = Padding(mask), None
        if ranks is not None:
            attention_mask = (ranks[:, None, :content_length] <= ranks[..., None]) & mask[:, None, :content_length]
        states = padding.remove(self.positions(embedded, positions.where(mask, 0)))
        for layer in self.layers:
            states = layer(states, padding, attention_mask)
        return padding.restore(states)


class LanguageModel(TiedModel):
    """A decoder-only Transformer that treats the source as a prefix of the target. It takes a `LanguageModelConfig`.

    With every objective except "language-model", attention within the prefix is bidirectional, and each target token
    is predicted by two-stream attention, from a query that has only its position and the preceding tokens.
    """

    architecture = "language-model"
    config_class = LanguageModelConfig
    config: LanguageModelConfig

    def __init__(self, config: LanguageModelConfig) -> None:
        super().__init__(config)
        self.decoder, self.two_streams = TwoStreamDecoder(config), config.objective != "language-model"
        if self.two_streams:
            self.mask_embedding = nn.Parameter(torch.empty(1, config.d_model))
        initialize_weights(self, config)

    @property
    def max_target_tokens(self) -> int:
        return max(self.config.max_position_embeddings // 4, 1)

    @property
    def max_source_tokens(self) -> int:
        return self.config.max_position_embeddings - self.max_target_tokens - 1

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        label_smoothing: float = 0.0,
        target_positions: Tensor | None = None,
        ranks: Tensor | None = None,
    ) -> ModelOutput:
        """Runs the model as `Bart.forward` does, or pretrains it on the uncorrupted batch of an `ObjectiveCollator`.

        Args:
            target_positions: [B,T], for pretraining: the indices in `input_ids` of the tokens in `labels`.
            ranks: [B,S], for pretraining: a token attends to those of equal or lower rank. Defaults to causal order.
        """
        mask = self.get_source_mask(input_ids, attention_mask)
        limit = self.max_source_tokens if target_positions is None else self.config.max_position_embeddings
        embedded = self.embed_tokens(input_ids, "input_ids", limit, mask)
        if target_positions is None:
            if ranks is not None:
                raise ValueError("ranks needs target_positions.")
            labels = self.align_labels(input_ids, labels, decoder_input_ids)
            target_ids = self.get_decoder_input_ids(input_ids, labels, decoder_input_ids)
            target = self.embed_tokens(target_ids, "labels or decoder_input_ids", self.max_target_tokens)
            return self._compute_output(self._decode_continuation(embedded, mask, target), labels, label_smoothing)

        validator = self.check_source(input_ids)
        validator.check_tensor("target_positions", target_positions, "BT", ID_DTYPES)
        for name, tensor, dims in ("labels", labels, "BT"), ("ranks", ranks, "BS"):
            if tensor is not None:
                validator.check_tensor(name, tensor, dims, ID_DTYPES)
        if decoder_input_ids is not None:
            raise ValueError("Pass target_positions to pretrain, or decoder_input_ids, but not both.")
        valid = torch.ones_like(target_positions, dtype=torch.bool) if labels is None else labels != IGNORE_INDEX
        start = int(not self.two_streams)  # a causal model cannot predict the token at position 0
        in_range = (target_positions >= start) & (target_positions < mask.shape[1])
        assert_on_device((in_range | ~valid).all(), f"target_positions must be from {start} to the last index.")
        hidden = self._decode_positions(embedded, mask, ranks, target_positions.long().where(valid, 0), valid)
        return self._compute_output(hidden, labels, label_smoothing)

    def _decode_positions(
        self, embedded: Tensor, mask: Tensor, ranks: Tensor | None, indices: Tensor, valid: Tensor
    ) -> Tensor:
        """Returns the states [B,T,E] that predict the tokens at `indices` [B,T] without attending to them."""
        positions, length = mask.cumsum(1) - 1, mask.shape[1]
        if not self.two_streams:
            if ranks is not None:
                raise ValueError("ranks must be None with objective='language-model', which is always causal.")
            return _gather_states(self.decoder(embedded, positions, mask, None, length), (indices - 1).clamp(min=0))
        if self.config.objective != "permuted-lm":
            is_masked = torch.zeros_like(positions).scatter_add(1, indices, valid.long()) > 0
            embedded = torch.where(is_masked[..., None], self.mask_embedding, embedded)
            return _gather_states(self.decoder(embedded, positions, mask, ranks, length), indices)
        ranks = positions if ranks is None else ranks
        queries = positions.gather(1, indices), valid, ranks.gather(1, indices) - 1
        return self._decode_queries(embedded, (positions, mask, ranks), queries)

    def _decode_continuation(self, source: Tensor, source_mask: Tensor, target: Tensor) -> Tensor:
        """Returns the states [B,T,E] that predict the token after each position of the embedded `target`."""
        length, embedded = source.shape[1], torch.cat([source, target], 1)
        mask = nn.functional.pad(source_mask, (0, target.shape[1]), value=True)
        positions = mask.cumsum(1) - 1
        if not self.two_streams:
            return self.decoder(embedded, positions, mask, None, mask.shape[1])[:, length:]
        ranks = (positions - source_mask.sum(1, keepdim=True) + 1).clamp(min=0)
        queries = positions[:, length:] + 1, mask[:, length:], ranks[:, length:]
        return self._decode_queries(embedded, (positions, mask, ranks), queries)

    def _decode_queries(self, embedded: Tensor, content: tuple[Tensor, ...], queries: tuple[Tensor, ...]) -> Tensor:
        """Runs both streams, each given as (positions, mask, ranks), and returns the query stream's states."""
        inputs = torch.cat([embedded, self.mask_embedding.expand(*queries[0].shape, -1)], 1)
        positions, mask, ranks = (torch.cat(pair, 1) for pair in zip(content, queries, strict=True))
        return self.decoder(inputs, positions, mask, ranks, embedded.shape[1])[:, embedded.shape[1] :]

    def start_decoding(self, input_ids: Tensor, source_mask: Tensor, max_steps: int) -> Decoder:
        return _PrefixDecoder(self, input_ids, source_mask, max_steps)


class _PrefixDecoder:
    """A `Decoder` whose KV cache is prefilled with the source."""

    replayable = True

    def __init__(self, model: LanguageModel, input_ids: Tensor, mask: Tensor, max_steps: int) -> None:
        self.model, self.layers = model, cast(list[TwoStreamLayer], list(model.decoder.layers))
        padding = Padding(mask, allow_sync=True)
        embedded = model.embed_tokens(input_ids, "input_ids", model.max_source_tokens, mask)
        states = padding.remove(model.decoder.positions(embedded, (mask.cumsum(1) - 1).clamp(min=0)))
        prefix, attention_mask = SourceCache(states.flatten(0, -2), mask), mask[:, None] if model.two_streams else None
        for layer in self.layers:
            layer.attention.store_prefix(states.flatten(0, -2), prefix)
            if layer is not self.layers[-1]:
                states = layer(states, padding, attention_mask)
        self.kv_cache = BeamCache(len(mask), max_steps, mask.device, prefix)
        self.start_positions = mask.sum(1, keepdim=True) + torch.arange(1 + model.two_streams, device=mask.device)

    def step(self, tokens: Tensor) -> Prediction:
        self.kv_cache.advance()
        states = self.model.embedding(tokens)[:, None]
        if self.model.two_streams:
            states = torch.cat([states, self.model.mask_embedding.expand_as(states)], 1)
        states = self.model.decoder(states, self.start_positions + self.kv_cache.position, kv_cache=self.kv_cache)
        return Prediction(self.model._compute_logits(states[:, -1:], unrounded=True))

    def reorder(self, parents: Tensor) -> None:
        self.kv_cache.reorder(parents)
        self.start_positions = update_static_buffer(self.start_positions, self.start_positions[parents])

    def keep_sources(self, sources: Tensor) -> None:
        """Does nothing: each beam holds the slot indices of its prefix, which `reorder` selects."""


def _gather_states(states: Tensor, indices: Tensor) -> Tensor:
    return states.gather(1, indices[..., None].expand(-1, -1, states.shape[2]))
