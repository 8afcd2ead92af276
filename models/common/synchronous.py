"""The base class of the synchronous bidirectional models of Zhang et al. (2019): their streams, loss and search.

A stream is a target sequence in one direction. Its partner is the stream in the other direction that it attends to.
"""

import abc
import dataclasses
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.decoding import Decoder, GenerationConfig, Prediction, SearchOutput, synchronous_search
from summ_ops.decoding.synchronous import get_partner_indices, reverse_prefixes
from summ_ops.models.base import IGNORE_INDEX, Model, ModelOutput
from summ_ops.models.config import ModelConfig
from summ_ops.nn.padding import get_left_aligned_positions
from summ_ops.ops.arguments import ID_DTYPES
from summ_ops.ops.copy_loss import copy_loss
from summ_ops.ops.torch_compat import assert_on_device


@dataclasses.dataclass(frozen=True, kw_only=True)
class SynchronousConfig(ModelConfig):
    """The config of a synchronous bidirectional model.

    Attributes:
        reverse_start_token_id: The start token of the right-to-left direction.
        streams: "synchronous", "independent" (both directions, without interaction), "left-to-right" or
            "right-to-left". It applies to both training and generation.
        pseudo_loss_weight: The weight of the loss on the pseudo-references.
    """

    vocab_size: int = 30_720
    decoder_start_token_id: int = 0
    eos_token_id: int = 2
    unk_token_id: int = 3
    reverse_start_token_id: int = 4
    streams: Literal["synchronous", "independent", "left-to-right", "right-to-left"] = "synchronous"
    pseudo_loss_weight: float = 0.0

    @property
    def start_tokens(self) -> list[int]:
        """The start token of each direction that `streams` selects."""
        tokens = [self.decoder_start_token_id, self.reverse_start_token_id]
        return {"left-to-right": tokens[:1], "right-to-left": tokens[1:]}.get(self.streams, tokens)


class SynchronousModel(Model):
    """Both directions share all weights. A subclass adds `decode_target`, `output_weight` and `start_decoding`."""

    copies, reads = False, "subwords"
    config: SynchronousConfig

    def __init__(self, config: SynchronousConfig) -> None:
        super().__init__(config)
        suppressed = {config.pad_token_id, config.decoder_start_token_id, config.reverse_start_token_id}
        if len(suppressed | {config.eos_token_id}) < 4:
            raise ValueError("pad_token_id, eos_token_id and the two start token ids must all differ.")
        self.generation_config = GenerationConfig(suppress_tokens=sorted(suppressed))

    @abc.abstractmethod
    def decode_target(self, input_ids: Tensor, source_mask: Tensor, tokens: Tensor, partners: Tensor | None) -> Tensor:
        """Returns the states [B*K,T,E] of K padded streams per source. `partners` [B*K] are row indices of `tokens`."""

    @property
    @abc.abstractmethod
    def output_weight(self) -> Tensor:
        """The output projection, [V,E]."""

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.output_weight)

    def _compute_loss(self, hidden: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        return copy_loss(hidden, self.output_weight, None, None, None, targets, label_smoothing=label_smoothing)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        label_smoothing: float = 0.0,
        pseudo_references: Tensor | None = None,
    ) -> ModelOutput:
        """Runs the model with teacher forcing. The other arguments and the result are those of `Bart.forward`.

        Args:
            labels: [B,T], each target in left-to-right order followed by EOS, padded with -100. It is trained in each
                of the model's directions. These two streams never attend to each other, which would leak the labels.
            decoder_input_ids: Streams in generation order, each with its start token: [B,T] for one, or [B,2,T] for
                two partners. `labels` must have the same shape, and `log_probs` adds a dimension V to it.
            pseudo_references: [B,2,U] in the format of `labels`: the outputs of a left-to-right and a right-to-left
                model, which are the partners of the labels. Without them, the directions do not interact.
        """
        source_mask, validator = self.get_source_mask(input_ids, attention_mask), self.check_source(input_ids)
        if pseudo_references is not None and (decoder_input_ids is not None or self.config.streams != "synchronous"):
            raise ValueError("pseudo_references needs streams='synchronous', and labels instead of decoder_input_ids.")
        if decoder_input_ids is not None and decoder_input_ids.dim() == 3:
            validator.check_tensor("decoder_input_ids", decoder_input_ids, "BKT", ID_DTYPES)
            if decoder_input_ids.shape[1] != 2 or decoder_input_ids.shape[2] == 0:
                raise ValueError(f"decoder_input_ids must be [B, T] or [B, 2, T], not {list(decoder_input_ids.shape)}")
            self.check_right_padded(decoder_input_ids)
            if labels is not None:
                validator.check_tensor("labels", labels, "BKT", ID_DTYPES)
            tokens, has_partners = decoder_input_ids, self.config.streams == "synchronous"
        else:
            tokens = self.get_decoder_input_ids(input_ids, labels, decoder_input_ids)
            has_partners = pseudo_references is not None
            if labels is not None and decoder_input_ids is None:
                if pseudo_references is not None:
                    validator.check_tensor("pseudo_references", pseudo_references, "BKU", ID_DTYPES)
                tokens, labels = self.build_streams(labels, pseudo_references)

        rows = tokens.flatten(0, -2)
        self.check_ids(rows, "labels, pseudo_references or decoder_input_ids")
        partners = get_partner_indices(rows.shape[0], rows.shape[0] // 2, rows.device) if has_partners else None
        hidden = self.decode_target(input_ids, source_mask, rows, partners)
        if labels is None:
            logits, shape = self._compute_logits(hidden), tokens.shape[:-1]
            log_probs = Prediction(logits).log_probs()
            return ModelOutput(logits=logits.unflatten(0, shape), log_probs=log_probs.unflatten(0, shape))

        def compute_loss(targets: Tensor) -> Tensor:
            self.check_labels(targets)
            return self._compute_loss(hidden, targets.flatten(0, -2), label_smoothing)

        if pseudo_references is None:
            return ModelOutput.from_loss(compute_loss(labels))
        is_pseudo = torch.arange(4, device=rows.device)[:, None] % 3 > 0  # streams 1 and 2 of `build_streams`
        output = ModelOutput.from_loss(loss := compute_loss(labels.masked_fill(is_pseudo, IGNORE_INDEX)))
        if weight := self.config.pseudo_loss_weight:
            return output._replace(loss=loss + weight * compute_loss(labels.where(is_pseudo, IGNORE_INDEX)))
        return output

    def build_streams(self, labels: Tensor, pseudo_references: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the inputs and targets [B,K,T] of the streams, whose directions alternate.

        With pseudo-references, the streams are: labels, right-to-left output, left-to-right output, labels.
        """
        config, pad_id = self.config, self.config.pad_token_id
        start_ids, texts = config.start_tokens, [labels] * len(config.start_tokens)
        if pseudo_references is not None:
            if pseudo_references.shape[1] != 2:
                raise ValueError(f"pseudo_references must have shape [B, 2, U], not {list(pseudo_references.shape)}")
            start_ids, texts = start_ids * 2, [labels, pseudo_references[:, 1], pseudo_references[:, 0], labels]
        # Tokens beyond the length of the labels affect only the loss on the pseudo-references.
        length = max(text.shape[1] for text in texts) if config.pseudo_loss_weight else labels.shape[1]
        targets, inputs = [], []
        for start_id, text in zip(start_ids, texts, strict=True):
            text = text.gather(1, get_left_aligned_positions(text != IGNORE_INDEX))
            is_word = (text != IGNORE_INDEX) & (text != config.eos_token_id)
            is_special = (text == pad_id) | (text == start_ids[0]) | (text == start_ids[-1])
            assert_on_device(
                ~(is_special.any() | (is_word[:, 1:] > is_word[:, :-1]).any()),
                "labels and pseudo_references must contain words, then EOS, then -100, and no start or pad token.",
            )
            text = text if start_id == config.decoder_start_token_id else reverse_prefixes(text, is_word.sum(1))
            targets.append(F.pad(text, (0, length - text.shape[1]), value=IGNORE_INDEX))
            words = F.pad(text.where(is_word, pad_id), (0, length - text.shape[1]), value=pad_id)
            inputs.append(F.pad(words, (1, -1), value=start_id))
        return torch.stack(inputs, 1), torch.stack(targets, 1)

    def _get_beam_partners(self, row_count: int, source_count: int, device: torch.device) -> Tensor | None:
        return get_partner_indices(row_count, source_count, device) if self.config.streams == "synchronous" else None

    def resolve_generation_config(self, prompt_length: int = 1, /, **options: Any) -> GenerationConfig:
        config = super().resolve_generation_config(prompt_length, **options)
        if config.num_beams % len(self.config.start_tokens):
            raise ValueError(
                f"num_beams must be even, half for each direction (2 is greedy), but is {config.num_beams}."
            )
        if self.config.streams != "left-to-right" and (prompt_length > 1 or config.forced_bos_token_id is not None):
            raise ValueError("decoder_input_ids and forced_bos_token_id need a model with streams='left-to-right'.")
        if config.decoder_start_token_id not in (None, self.config.decoder_start_token_id):
            raise ValueError("decoder_start_token_id cannot be changed, because the start token selects the direction.")
        return config

    def run_search(self, decoder: Decoder, prompts: Tensor, config: GenerationConfig, **arguments: Any) -> SearchOutput:
        if self.config.streams == "left-to-right":
            return super().run_search(decoder, prompts, config, **arguments)
        return synchronous_search(
            decoder,
            prompts.new_tensor(self.config.start_tokens).expand(len(prompts), -1),
            config,
            start_token_id=self.config.decoder_start_token_id,
            eos_token_id=self.config.eos_token_id,
            pad_token_id=self.config.pad_token_id,
            **arguments,
        )
