"""Base classes of the word-level recurrent models, including the attentional LSTM of See et al. (2017)."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from summ_ops.decoding import Decoder, Prediction
from summ_ops.models.base import IGNORE_INDEX, Model, ModelOutput
from summ_ops.models.config import ModelConfig
from summ_ops.models.stepping import RecurrentDecoder
from summ_ops.nn import LSTM, BidirectionalLSTM, Linear, LSTMCell, PointerAttention, PointerMemory
from summ_ops.nn.attention_decoder import run_decoder
from summ_ops.nn.initialization import Embedding
from summ_ops.ops.arguments import get_accumulation_dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class WordConfig(ModelConfig):
    """The config of a word-level model. The default sizes are those of See et al. (2017).

    Attributes:
        embedding_size: The width E of the embedding table, which the source and the target share.
        hidden_size: The width H of the decoder, and of each direction of an encoder.
        dropout: The dropout probability of the embeddings, and of the input of any output layers.
    """

    embedding_size: int = 128
    hidden_size: int = 256
    dropout: float = 0.0


class WordModel(Model):
    """A word-level model with one embedding table for the source and the target."""

    reads = "words"

    def __init__(self, config: WordConfig) -> None:
        super().__init__(config)
        self.embedding = Embedding(config.vocab_size, config.embedding_size)
        # Adam's step size is scale-free, so small rows adapt faster.
        self.embedding.set_initializers(weight=functools.partial(nn.init.normal_, std=0.3))
        self.dropout = nn.Dropout(config.dropout)

    def embed_tokens(self, ids: Tensor, name: str, mask: Tensor | None = None) -> Tensor:
        """Returns the embeddings of `ids` after dropout. `name` identifies the argument in error messages."""
        return self.dropout(self.embedding(self.sanitize_ids(ids, name, mask)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentConfig(WordConfig):
    """The config of the attentional LSTM encoder-decoder.

    Attributes:
        input_feeding: Whether each decoder step takes the previous step's context as an input. If False, the LSTM and
            the attention each process the whole target in one call, and the attention query omits the cell state.
    """

    input_feeding: bool = True


class DecoderState(NamedTuple):
    hidden: Tensor  # [B,H]
    cell: Tensor  # [B,H]
    context: Tensor | None  # [B,2H]; None means zeros
    coverage: Tensor | None  # [B,S]; None means zeros


class EncodedSources(NamedTuple):
    memory: PointerMemory
    ids: Tensor  # [B,S]
    mask: Tensor  # [B,S]


class DecoderSteps(NamedTuple):
    """The per-step activations that the output layers take."""

    inputs: Tensor  # [B,T,E], the LSTM's inputs
    query: Tensor  # [B,T,2H], the cell and hidden states; without input feeding [B,T,H], the hidden state
    context: Tensor  # [B,T,2H]
    scores: Tensor  # [B,T,S]
    coverage_loss: Tensor  # [B,T]


class RecurrentModel(WordModel):
    """The encoder-decoder without its output head. A subclass implements `_compute_losses` and `_predict_tokens`."""

    config: RecurrentConfig

    def __init__(self, config: RecurrentConfig) -> None:
        super().__init__(config)
        embedding_size, hidden_size = config.embedding_size, config.hidden_size
        self.query_size = 2 * hidden_size if config.input_feeding else hidden_size

        self.encoder = BidirectionalLSTM(embedding_size, hidden_size)
        self.initial_hidden = Linear(2 * hidden_size, hidden_size)
        self.initial_cell = Linear(2 * hidden_size, hidden_size)
        if config.input_feeding:
            self.feed = Linear(embedding_size + 2 * hidden_size, embedding_size)
        self.decoder = (LSTMCell if config.input_feeding else LSTM)(embedding_size, hidden_size)
        coverage = getattr(config, "coverage", False)
        self.attention = PointerAttention(self.query_size, 2 * hidden_size, 2 * hidden_size, coverage=coverage)
        self.output = Linear(3 * hidden_size, hidden_size)

    @abc.abstractmethod
    def _compute_losses(
        self, output: Tensor, steps: DecoderSteps, sources: EncodedSources, labels: Tensor, label_smoothing: float
    ) -> ModelOutput:
        """Returns the losses of `labels`. `output` [B,T,H] is the result of the output projection."""

    @abc.abstractmethod
    def _predict_tokens(self, output: Tensor, steps: DecoderSteps, sources: EncodedSources) -> Prediction:
        """Returns each step's distribution. `output` [B,T,H] is the result of the output projection."""

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> ModelOutput:
        """Runs the model with teacher forcing.

        Args:
            input_ids: [B,S] source ids, padded on either side.
            attention_mask: [B,S], zero at padding. Defaults to `input_ids != pad_token_id`.
            labels: [B,T], each target followed by EOS, without the start token, padded on either side with -100.
            decoder_input_ids: [B,T]. Defaults to the start token followed by the labels, without the last one.
            label_smoothing: The weight, from 0 to 1, of the loss against a uniform distribution over the vocabulary.

        Returns:
            The losses if `labels` is passed, otherwise `log_probs`: [B,T,V], or [B,T,V+S] for a model that copies.
        """
        source_mask = self.get_source_mask(input_ids, attention_mask)
        labels = self.align_labels(input_ids, labels, decoder_input_ids)
        target_name = "labels" if decoder_input_ids is None else "decoder_input_ids"
        target_ids = self.get_decoder_input_ids(input_ids, labels, decoder_input_ids)

        # One lookup serves the source and the target, so that backward allocates only one [V,E] gradient.
        ids = self.sanitize_ids(input_ids, "input_ids", source_mask), self.sanitize_ids(target_ids, target_name)
        embedded = self.dropout(self.embedding(torch.cat(ids, dim=1)))
        source, target = embedded.split([input_ids.shape[1], target_ids.shape[1]], dim=1)

        memory, state = self._encode_embeddings(source, source_mask)
        steps, _ = self.decode_target(target, memory, state, None if labels is None else _count_target_steps(labels))
        output = self.output(self.dropout(self.concatenate_features(steps)))
        sources = EncodedSources(memory, input_ids, source_mask)
        if labels is None:
            return ModelOutput(log_probs=self._predict_tokens(output, steps, sources).log_probs())
        return self._compute_losses(output, steps, sources, labels, label_smoothing)

    def encode_source(self, input_ids: Tensor, source_mask: Tensor) -> tuple[PointerMemory, DecoderState]:
        return self._encode_embeddings(self.embed_tokens(input_ids, "input_ids", source_mask), source_mask)

    def _encode_embeddings(self, embedded: Tensor, source_mask: Tensor) -> tuple[PointerMemory, DecoderState]:
        encoded, hidden, cell = self.encoder(embedded, source_mask)
        state = DecoderState(self.initial_hidden(hidden).relu(), self.initial_cell(cell).relu(), None, None)
        return self.attention.prepare(encoded, source_mask, zero_padded=True), state

    def decode_target(
        self, embedded: Tensor, memory: PointerMemory, state: DecoderState, target_lengths: Tensor | None = None
    ) -> tuple[DecoderSteps, DecoderState]:
        """Runs T steps on `embedded` [B*K,T,E]. Results beyond a row's `target_lengths` [B*K] are unspecified."""
        if not self.config.input_feeding:
            query, hidden, cell = self.decoder(embedded, state.hidden, state.cell)
            attended = self.attention(query, memory, coverage=state.coverage)
            steps = DecoderSteps(embedded, query, attended.context, attended.scores, attended.coverage_loss)
            return steps, DecoderState(hidden, cell, state.context, attended.coverage)

        lstm_cell = cast(LSTMCell, self.decoder)
        output = run_decoder(self.feed, lstm_cell, self.attention, embedded, memory, *state, target_lengths)
        cell, hidden = output.states[:, -1].chunk(2, dim=1)
        return DecoderSteps(*output[:5]), DecoderState(hidden, cell, output.contexts[:, -1], output.coverage)

    def concatenate_features(self, steps: DecoderSteps) -> Tensor:
        """Returns the output projection's input [B,T,3H]: the hidden state and the context."""
        return torch.cat([steps.query[..., -self.config.hidden_size :], steps.context], dim=2)

    def start_decoding(self, input_ids: Tensor, source_mask: Tensor, max_steps: int) -> Decoder:
        memory, state = self.encode_source(input_ids, source_mask)
        coverage = torch.zeros_like(source_mask, dtype=get_accumulation_dtype(state.hidden.dtype))
        context = state.hidden.new_zeros(len(input_ids), 2 * self.config.hidden_size)
        state = state._replace(context=context, coverage=coverage)
        return RecurrentDecoder(self._decode_step, EncodedSources(memory, input_ids, source_mask), state)

    def _decode_step(
        self, tokens: Tensor, sources: EncodedSources, previous_state: Sequence[Tensor]
    ) -> tuple[Prediction, DecoderState]:
        embedded = self.embed_tokens(tokens, "tokens")
        steps, state = self.decode_target(embedded, sources.memory, DecoderState(*previous_state))
        prediction = self._predict_tokens(self.output(self.concatenate_features(steps)), steps, sources)
        return prediction._replace(coverage=state.coverage), state


def _count_target_steps(labels: Tensor) -> Tensor:
    """Returns [B], each row's length up to its last label that is not -100. An earlier -100 still counts as a step."""
    step_counts = torch.arange(1, labels.shape[1] + 1, device=labels.device)
    return (step_counts * (labels != IGNORE_INDEX)).amax(1)
