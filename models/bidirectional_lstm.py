"""Synchronous bidirectional inference with LSTMs: the BI-RNMT of Zhang et al. (2019)."""

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from summ_ops.decoding import Decoder, Prediction
from summ_ops.models.common.synchronous import SynchronousConfig, SynchronousModel
from summ_ops.models.stepping import RecurrentDecoder, State
from summ_ops.nn import LSTM, BidirectionalLSTM, Dropout, Linear, LSTMCell, PointerAttention, PointerMemory, step_loop
from summ_ops.nn.vocabulary_loss import compute_vocabulary_loss

__all__ = ["SynchronousLSTM", "SynchronousLSTMConfig"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SynchronousLSTMConfig(SynchronousConfig):
    """The config of `SynchronousLSTM`.

    Attributes:
        embedding_size: The width of the embedding table, which the source and the target share.
        hidden_size: The width H of every LSTM.
        layers: The number of layers in the encoder and in the decoder. The first encoder layer is bidirectional.
        dropout: The dropout probability of the embeddings, between layers, and before the output projection.
    """

    embedding_size: int = 256
    hidden_size: int = 256
    layers: int = 2
    dropout: float = 0.1


class EncodedSources(NamedTuple):
    memory: PointerMemory


class SynchronousLSTM(SynchronousModel):
    """An LSTM whose decoder attends to the other direction's earlier states. It takes a `SynchronousLSTMConfig`."""

    architecture = "bidirectional-lstm"
    config_class = SynchronousLSTMConfig
    config: SynchronousLSTMConfig

    def __init__(self, config: SynchronousLSTMConfig) -> None:
        super().__init__(config)
        embedding_size, width = config.embedding_size, config.hidden_size
        self.embedding = nn.Embedding(config.vocab_size, embedding_size)
        self.dropout = Dropout(config.dropout)
        self.first_encoder, self.merge = BidirectionalLSTM(embedding_size, width), Linear(2 * width, width)
        self.encoders = nn.ModuleList(LSTM(width, width) for _ in range(config.layers - 1))
        input_sizes = [embedding_size + width] + [width] * (config.layers - 1)
        self.decoders = nn.ModuleList(LSTMCell(input_size, width) for input_size in input_sizes)
        self.attention, self.partner_attention = (PointerAttention(width, width, width) for _ in range(2))
        # The partner's part of the output layer is initialized to zero, so enabling interaction preserves the output.
        self.output, self.partner_output = Linear(2 * width, width, bias=False), Linear(width, width, bias=False)
        self.partner_output.set_initializers(weight=nn.init.zeros_)
        # DDP expects a gradient for every parameter that requires one.
        for layer in self.partner_attention, self.partner_output:
            layer.requires_grad_(config.streams == "synchronous")
        self.head = Linear(width, config.vocab_size, bias=False)
        # With torch's smaller default, the head could fit the word frequencies only by saturating the preceding tanh.
        self.head.set_initializers(weight=functools.partial(nn.init.normal_, std=3 * width**-0.5))

    @property
    def output_weight(self) -> Tensor:
        return self.head.weight

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def _compute_loss(self, hidden: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        return compute_vocabulary_loss(self.head, hidden, None, None, targets, label_smoothing=label_smoothing)

    def encode_source(self, input_ids: Tensor, mask: Tensor) -> PointerMemory:
        input_ids = self.sanitize_ids(input_ids, "input_ids", mask)
        states = self.merge(self.first_encoder(self.dropout(self.embedding(input_ids)), mask)[0])
        for layer in self.encoders:
            states = layer(self.dropout(states), mask=mask)[0]
        return self.attention.prepare(states, mask)

    def decode_target(self, input_ids: Tensor, source_mask: Tensor, tokens: Tensor, partners: Tensor | None) -> Tensor:
        memory = self.encode_source(input_ids, source_mask)
        return self.dropout(self._run_steps(tokens, memory, self._create_state(tokens.shape[0], memory), partners)[0])

    def _create_state(self, row_count: int, memory: PointerMemory) -> State:
        """Returns the values [B*K,0,H], keys and mask for a partner, the last output, and each layer's LSTM state."""
        empty, zeros = (memory.keys.new_zeros(row_count, *steps, self.config.hidden_size) for steps in ([0], []))
        return [empty, empty, empty[..., 0].bool(), *(zeros.clone() for _ in range(1 + 2 * self.config.layers))]

    def _run_steps(
        self, tokens: Tensor, memory: PointerMemory, state: State, partners: Tensor | None
    ) -> tuple[Tensor, State]:
        (values, keys, mask, output, *lstm_state), partner_attention, outputs = state, self.partner_attention, []
        embedded, token_mask = self.dropout(self.embedding(tokens)), tokens != self.config.pad_token_id
        with step_loop():
            for embedding, step_mask in zip(embedded.unbind(1), token_mask.split(1, 1), strict=True):
                hidden = torch.cat([embedding, output], 1)
                for index, cell in enumerate(self.decoders):
                    layer = slice(2 * index, 2 * index + 2)
                    hidden, _ = lstm_state[layer] = cell(self.dropout(hidden) if index else hidden, *lstm_state[layer])
                output = self.output(torch.cat([hidden, self.attention(hidden, memory).context], 1))
                if partners is not None:
                    # Partners exchange their queries and contexts, which are far smaller than their keys and values.
                    earlier_steps = PointerMemory(keys, values, partner_attention.score_weight, source_mask=mask)
                    attended = partner_attention(hidden.index_select(0, partners)[:, None], earlier_steps)
                    output = output + self.partner_output(attended.context[:, 0].index_select(0, partners))
                    values, mask = torch.cat([values, hidden[:, None]], 1), torch.cat([mask, step_mask], 1)
                    keys = torch.cat([keys, partner_attention.key_projection(hidden)[:, None]], 1)
                output = output.tanh()
                outputs.append(output)
        return torch.stack(outputs, 1), [values, keys, mask, output, *lstm_state]

    def start_decoding(self, input_ids: Tensor, source_mask: Tensor, max_steps: int) -> Decoder:
        memory = self.encode_source(input_ids, source_mask)
        state, state_grows = self._create_state(len(input_ids), memory), self.config.streams == "synchronous"
        return RecurrentDecoder(self._decode_step, EncodedSources(memory), state, replayable=not state_grows)

    def _decode_step(self, tokens: Tensor, sources: EncodedSources, state: State) -> tuple[Prediction, State]:
        partners = self._get_beam_partners(len(tokens), len(sources.memory.keys), tokens.device)
        outputs, state = self._run_steps(tokens, sources.memory, state, partners)
        return Prediction(self.head(outputs)), state
