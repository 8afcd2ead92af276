"""BART with a head that classifies a text, its tokens or a span. Both the encoder and the decoder take the text."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from summ_ops.decoding import Decoder
from summ_ops.models.bart import BartNetwork
from summ_ops.models.base import IGNORE_INDEX, ModelOutput, compute_masked_mean
from summ_ops.models.common.transformer import BartConfig, initialize_weights
from summ_ops.models.serialization.bart_converter import BartClassifierConverter, BartSpansConverter
from summ_ops.models.serialization.converters import register_converter
from summ_ops.nn import Dropout, Linear, Padding
from summ_ops.ops.arguments import ID_DTYPES, get_accumulation_dtype
from summ_ops.ops.torch_compat import assert_on_device

__all__ = ["BartClassifier", "BartClassifierConfig", "BartSpans", "BartTagger"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BartClassifierConfig(BartConfig):
    """The config of `BartClassifier` and `BartTagger`.

    Attributes:
        classes: The names of the C >= 2 classes, in the order of their ids.
        classifier_dropout: The dropout probability in the head.
        paired: Whether the model was trained on text pairs, so that `summ-ops` requires a second text.
    """

    classes: Sequence[str] = ("LABEL_0", "LABEL_1")
    classifier_dropout: float = 0.0
    paired: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        names = self.classes
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names) or len(names) < 2:
            raise ValueError(f"classes must be a list of at least two names, but is {names!r}.")
        object.__setattr__(self, "classes", tuple(names))


class BartWithHead(BartNetwork):
    """BART for classification, which does not generate. A subclass implements `compute_head_logits`."""

    @abc.abstractmethod
    def compute_head_logits(self, hidden: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        """Returns the logits of the decoder's states `hidden` [B,S,E], with the classes in the last dimension."""

    def _build_decoder_ids(self, input_ids: Tensor) -> Tensor:
        return F.pad(input_ids, (1, -1), value=self.config.decoder_start_token_id)

    def _compute_states(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        """Returns the decoder's states [B,S,E]. The decoder has no mask, so it reads rows with left padding rotated."""
        padding, length = Padding(mask), mask.shape[1]
        source = self.encode_source(input_ids, mask, padding)
        columns, first = torch.arange(length, device=mask.device), (mask.cumsum(1) == 0).sum(1, keepdim=True)
        decoder_ids = self._build_decoder_ids(input_ids.gather(1, (columns + first) % length))
        hidden = self.decoder(self.embedding(decoder_ids), source, padding)
        return hidden.take_along_dim(((columns - first) % length)[..., None], 1)

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> ModelOutput:
        """Classifies `input_ids` [B,S]. The other arguments are those of `Bart.forward`.

        Args:
            labels: Class indices in the shape of the logits without their last dimension. -100 is ignored.

        Returns:
            `logits` and `log_probs` in the shape that the class documents, and the mean loss if `labels` is passed.
        """
        mask = self.get_source_mask(input_ids, attention_mask)
        if input_ids.shape[1] == 0:
            raise ValueError("input_ids must have at least one token.")
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
        input_ids = input_ids.where(mask, self.config.pad_token_id)
        logits = self.compute_head_logits(self._compute_states(input_ids, mask), input_ids, mask)
        log_probs = logits.log_softmax(-1, dtype=get_accumulation_dtype(logits.dtype))
        if labels is None:
            return ModelOutput(logits=logits, log_probs=log_probs)
        labels = labels[:, 0] if logits.dim() == 2 and labels.shape[1:] == (1,) else labels
        if labels.shape != logits.shape[:-1] or labels.dtype not in ID_DTYPES:
            actual = f"{labels.dtype} of shape {list(labels.shape)}"
            raise ValueError(f"labels must be integers of shape {list(logits.shape[:-1])}, not {actual}")
        label_mask = labels != IGNORE_INDEX
        index, count = labels.long().where(label_mask, 0)[..., None], logits.shape[-1]
        assert_on_device(((index >= 0) & (index < count)).all(), f"labels has a class outside 0..{count - 1}.")
        allowed = logits != -math.inf  # a span cannot lie in the padding, so smoothing excludes those positions
        assert_on_device((allowed.gather(-1, index)[..., 0] | ~label_mask).all(), "labels points into the padding.")
        mean_log_probs = log_probs.where(allowed, 0).sum(-1) / allowed.sum(-1)
        losses = -torch.lerp(log_probs.gather(-1, index)[..., 0], mean_log_probs, label_smoothing)
        loss = compute_masked_mean(losses, label_mask)
        return ModelOutput.from_loss(loss)._replace(logits=logits, log_probs=log_probs)

    def start_decoding(self, input_ids: Tensor, source_mask: Tensor, max_steps: int, **inputs: Any) -> Decoder:
        raise ValueError(f"A {self.architecture} model does not support generate. Call the model, and use its logits.")


@register_converter(BartClassifierConverter())
class BartClassifier(BartWithHead):
    """Classifies a text by the state at its last EOS. It takes a `BartClassifierConfig`; logits are [B,C]."""

    architecture = "bart-classifier"
    config_class = BartClassifierConfig

    def __init__(self, config: BartClassifierConfig) -> None:
        super().__init__(config)
        self.dropout = Dropout(config.classifier_dropout)
        dense, out_proj = Linear(config.d_model, config.d_model), Linear(config.d_model, len(config.classes))
        self.classification_head = nn.ModuleDict({"dense": dense, "out_proj": out_proj})
        initialize_weights(self.classification_head, config)

    def compute_head_logits(self, hidden: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        is_eos = input_ids == self.config.eos_token_id
        assert_on_device(is_eos.any(1).all(), "Each row of input_ids must contain eos_token_id.")
        state = hidden[torch.arange(len(is_eos), device=is_eos.device), is_eos.cumsum(1).argmax(1)]
        head = self.classification_head
        return head["out_proj"](self.dropout(head["dense"](self.dropout(state)).tanh()))


class BartTagger(BartWithHead):
    """Classifies each token by its own decoder state. It takes a `BartClassifierConfig`; logits are [B,S,C]."""

    architecture = "bart-tagger"
    config_class = BartClassifierConfig

    def __init__(self, config: BartClassifierConfig) -> None:
        super().__init__(config)
        self.head = nn.Sequential(Dropout(config.classifier_dropout), Linear(config.d_model, len(config.classes)))
        initialize_weights(self.head, config)

    def _build_decoder_ids(self, input_ids: Tensor) -> Tensor:
        return input_ids

    def compute_head_logits(self, hidden: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        return self.head(hidden)


@register_converter(BartSpansConverter())
class BartSpans(BartWithHead):
    """Predicts the first and last positions of an answer span. It takes a `BartConfig`; logits are [B,2,S]."""

    architecture = "bart-spans"
    config_class = BartConfig

    def __init__(self, config: BartConfig) -> None:
        super().__init__(config)
        self.qa_outputs = Linear(config.d_model, 2)
        initialize_weights(self.qa_outputs, config)

    def compute_head_logits(self, hidden: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        allowed = mask | ~mask.any(1, keepdim=True)  # the softmax of an empty row needs finite logits
        return self.qa_outputs(hidden).mT.masked_fill(~allowed[:, None], -math.inf)
