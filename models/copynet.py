"""CopyNet (Gu et al., 2016)."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from summ_ops.decoding import Decoder, Prediction
from summ_ops.models.base import ModelOutput
from summ_ops.models.common.recurrent import WordConfig, WordModel
from summ_ops.models.common.selective_read import compute_copy_scores, compute_selective_read, find_source_matches
from summ_ops.models.stepping import RecurrentDecoder, State
from summ_ops.nn import BidirectionalGRU, CopyHead, GRUCell, Linear, PointerAttention, PointerMemory, step_loop

__all__ = ["CopyNet", "CopyNetConfig"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CopyNetConfig(WordConfig):
    """The config of `CopyNet`. It has the fields of `WordConfig`."""


class EncodedSources(NamedTuple):
    memory: PointerMemory
    states: Tensor  # [B,S,2H]
    copy_keys: Tensor  # [B,S,H]
    ids: Tensor  # [B,S]
    mask: Tensor  # [B,S]


class CopyNet(WordModel):
    """A GRU encoder-decoder with one softmax over the vocabulary and the source. It takes a `CopyNetConfig`."""

    architecture = "copynet"
    config_class = CopyNetConfig
    copies = True
    config: CopyNetConfig

    def __init__(self, config: CopyNetConfig) -> None:
        super().__init__(config)
        embedding_size, hidden_size = config.embedding_size, config.hidden_size
        self.encoder = BidirectionalGRU(embedding_size, hidden_size)
        self.initial_hidden = Linear(2 * hidden_size, hidden_size)
        self.attention = PointerAttention(hidden_size, 2 * hidden_size, hidden_size)
        self.decoder = GRUCell(embedding_size + 4 * hidden_size, hidden_size)
        self.copy_projection = Linear(2 * hidden_size, hidden_size, bias=False)
        self.head = CopyHead(hidden_size, config.vocab_size, gated=False, bias=False)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> ModelOutput:
        """Runs the model with teacher forcing, on the arguments of `PointerGenerator.forward`, with extended ids.

        Returns:
            The loss if `labels` [B,T] is passed, otherwise `log_probs` [B,T,V+S].
        """
        sources, hidden = self.encode_source(input_ids, self.get_source_mask(input_ids, attention_mask))
        labels = self.align_labels(input_ids, labels, decoder_input_ids)
        tokens = self.get_decoder_input_ids(input_ids, labels, decoder_input_ids)
        outputs = self.dropout(self.decode_target(tokens, sources, hidden))
        if labels is None:
            return ModelOutput(log_probs=self._predict_tokens(outputs, sources).log_probs())
        scores = compute_copy_scores(outputs, sources.copy_keys)
        loss = self.head(outputs, scores, input_ids, labels, source_mask=sources.mask, label_smoothing=label_smoothing)
        return ModelOutput.from_loss(loss)

    def encode_source(self, input_ids: Tensor, mask: Tensor) -> tuple[EncodedSources, Tensor]:
        states, final_hidden = self.encoder(self.embed_tokens(input_ids, "input_ids", mask), mask)
        memory, copy_keys = self.attention.prepare(states, mask), self.copy_projection(states).tanh()
        return EncodedSources(memory, states, copy_keys, input_ids, mask), self.initial_hidden(final_hidden).tanh()

    def decode_target(self, tokens: Tensor, sources: EncodedSources, hidden: Tensor) -> Tensor:
        """Returns the hidden states [B*K,T,H] after each of `tokens` [B*K,T]."""
        embedded, outputs = self.embed_tokens(tokens, "labels or decoder_input_ids"), []
        # UNK represents many different words, so it must match no source position. Neither does the start token.
        is_special = (tokens == self.config.unk_token_id) | (tokens == self.config.decoder_start_token_id)
        word_ids = tokens.masked_fill(is_special, -1)
        matches = find_source_matches(word_ids, sources.ids, sources.mask, sources.copy_keys, sources.states)
        with step_loop():
            for embedding, step_matches in zip(embedded.unbind(1), matches, strict=True):
                context = self.attention(hidden, sources.memory).context
                selective_read = compute_selective_read(hidden, *step_matches)
                hidden = self.decoder(torch.cat([embedding, selective_read, context], 1), hidden)
                outputs.append(hidden)
        return torch.stack(outputs, 1)

    def _predict_tokens(self, outputs: Tensor, sources: EncodedSources) -> Prediction:
        scores = compute_copy_scores(outputs, sources.copy_keys)
        return Prediction(self.head.vocabulary(outputs), scores, sources.ids, source_mask=sources.mask)

    def start_decoding(self, input_ids: Tensor, source_mask: Tensor, max_steps: int) -> Decoder:
        sources, hidden = self.encode_source(input_ids, source_mask)
        return RecurrentDecoder(self._decode_step, sources, [hidden])

    def _decode_step(self, tokens: Tensor, sources: EncodedSources, state: State) -> tuple[Prediction, State]:
        outputs = self.decode_target(tokens, sources, state[0])
        return self._predict_tokens(outputs, sources), [outputs[:, 0]]
