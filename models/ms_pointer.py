"""The multi-source pointer network of Sun et al. (2018)."""

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.decoding import Decoder, Prediction
from summ_ops.models.base import IGNORE_INDEX, ModelOutput
from summ_ops.models.common.recurrent import WordConfig, WordModel
from summ_ops.models.stepping import RecurrentDecoder, State
from summ_ops.nn import BidirectionalLSTM, Linear, LSTMCell, PointerAttention, PointerMemory, step_loop
from summ_ops.ops.arguments import ID_DTYPES, get_accumulation_dtype
from summ_ops.ops.copy_loss import copy_loss

__all__ = ["MSPointer", "MSPointerConfig"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MSPointerConfig(WordConfig):
    """The config of `MSPointer`. It has the fields of `WordConfig`; the vocabulary is used only for embedding."""


class EncodedSources(NamedTuple):
    title: PointerMemory
    knowledge: PointerMemory
    ids: Tensor  # [B,S+1+R]: the title, EOS and the knowledge
    mask: Tensor  # [B,S+1+R]


class MSPointer(WordModel):
    """A model that copies each word from one of two sources, a title and its knowledge, which a gate weights.

    It takes an `MSPointerConfig`. Both sources share one numbering of extended ids.
    """

    architecture = "ms-pointer"
    config_class = MSPointerConfig
    copies = True
    extra_inputs = ("knowledge_ids", "knowledge_mask")
    config: MSPointerConfig

    def __init__(self, config: MSPointerConfig) -> None:
        super().__init__(config)
        embedding_size, hidden_size = config.embedding_size, config.hidden_size
        self.title_encoder = BidirectionalLSTM(embedding_size, hidden_size)
        self.knowledge_encoder = BidirectionalLSTM(embedding_size, hidden_size)
        self.initial_hidden = Linear(4 * hidden_size, hidden_size)
        self.decoder = LSTMCell(embedding_size + 4 * hidden_size, hidden_size)
        self.title_attention = PointerAttention(hidden_size, 2 * hidden_size, hidden_size)
        self.knowledge_attention = PointerAttention(hidden_size, 2 * hidden_size, hidden_size)
        self.gate = Linear(embedding_size + 5 * hidden_size, 1, bias=False)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        knowledge_ids: Tensor | None = None,
        knowledge_mask: Tensor | None = None,
    ) -> ModelOutput:
        """Runs the model with teacher forcing. The other arguments are those of `PointerGenerator.forward`.

        Args:
            input_ids: [B,S], the title. The model appends EOS to it.
            labels: [B,T]. The loss ignores a label that occurs in neither source.
            knowledge_ids: [B,R]. Defaults to an empty sequence.
            knowledge_mask: [B,R], zero at padding. Defaults to `knowledge_ids != pad_token_id`.

        Returns:
            The loss if `labels` is passed, otherwise `log_probs` [B,T,V+S+1+R].
        """
        title_mask = self.get_source_mask(input_ids, attention_mask)
        sources, state = self.encode_source(input_ids, title_mask, knowledge_ids, knowledge_mask)
        labels = self.align_labels(input_ids, labels, decoder_input_ids)
        tokens = self.get_decoder_input_ids(input_ids, labels, decoder_input_ids)
        prediction, _ = self.decode_target(tokens, sources, state)
        if labels is None:
            return ModelOutput(log_probs=prediction.log_probs())
        is_copyable = ((labels[..., None] == sources.ids[:, None]) & sources.mask[:, None]).any(2)
        labels = labels.where(is_copyable, IGNORE_INDEX)
        loss = copy_loss(None, None, None, prediction.copy_scores, sources.ids, labels, source_mask=sources.mask)
        return ModelOutput.from_loss(loss)

    def encode_source(
        self,
        input_ids: Tensor,
        title_mask: Tensor,
        knowledge_ids: Tensor | None = None,
        knowledge_mask: Tensor | None = None,
    ) -> tuple[EncodedSources, State]:
        knowledge_ids = input_ids[:, :0] if knowledge_ids is None else knowledge_ids
        validator = self.check_source(input_ids)
        validator.check_tensor("knowledge_ids", knowledge_ids, "BR", ID_DTYPES)
        knowledge_mask = self._get_mask(knowledge_ids, knowledge_mask, validator, "knowledge_mask", "BR")
        title_ids = F.pad(input_ids, (0, 1), value=self.config.eos_token_id)
        title_mask = F.pad(title_mask, (0, 1), value=True)

        title, title_hidden, _ = self.title_encoder(self.embed_tokens(title_ids, "input_ids", title_mask), title_mask)
        embedded_knowledge = self.embed_tokens(knowledge_ids, "knowledge_ids", knowledge_mask)
        knowledge, knowledge_hidden, _ = self.knowledge_encoder(embedded_knowledge, knowledge_mask)
        sources = EncodedSources(
            self.title_attention.prepare(title, title_mask),
            self.knowledge_attention.prepare(knowledge, knowledge_mask),
            torch.cat([title_ids, knowledge_ids], 1),
            torch.cat([title_mask, knowledge_mask], 1),
        )
        final_hidden = torch.cat([title_hidden, knowledge_hidden], 1)
        hidden = self.initial_hidden(final_hidden).relu()
        return sources, [hidden, torch.zeros_like(hidden), torch.zeros_like(final_hidden)]

    def decode_target(self, tokens: Tensor, sources: EncodedSources, state: State) -> tuple[Prediction, State]:
        hidden, cell, context = state
        embedded, steps = self.embed_tokens(tokens, "labels or decoder_input_ids"), []
        with step_loop():
            for embedding in embedded.unbind(1):
                hidden, cell = self.decoder(torch.cat([embedding, context], 1), hidden, cell)
                title = self.title_attention(hidden, sources.title)
                knowledge = self.knowledge_attention(hidden, sources.knowledge)
                context = torch.cat([title.context, knowledge.context], 1)
                steps.append((hidden, context, title.scores, knowledge.scores))
        outputs, contexts, *scores = (torch.stack(field, 1) for field in zip(*steps, strict=True))
        gate = self.gate(torch.cat([outputs, embedded, contexts], 2))
        # The op applies a softmax to these, so the title gets all the probability if the knowledge is empty.
        log_probs = torch.cat(
            [_compute_gated_log_probs(gate, scores[0]), _compute_gated_log_probs(-gate, scores[1])], 2
        )
        extended_size = self.config.vocab_size + sources.ids.shape[1]
        return Prediction(None, log_probs, sources.ids, None, sources.mask, extended_size), [hidden, cell, context]

    def start_decoding(self, input_ids: Tensor, source_mask: Tensor, max_steps: int, **inputs: Any) -> Decoder:
        return RecurrentDecoder(self.decode_target, *self.encode_source(input_ids, source_mask, **inputs))


def _compute_gated_log_probs(gate: Tensor, scores: Tensor) -> Tensor:
    """Returns `log(sigmoid(gate) * softmax(scores))`, which is finite even if every score is -inf."""
    dtype = get_accumulation_dtype(scores.dtype)
    return F.logsigmoid(gate.to(dtype)) + scores.to(dtype).clamp(min=torch.finfo(dtype).min).log_softmax(2)
