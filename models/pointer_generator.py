"""The pointer-generator network with coverage of See et al. (2017)."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from summ_ops.decoding import Prediction
from summ_ops.models.base import IGNORE_INDEX, ModelOutput, compute_masked_mean
from summ_ops.models.common.recurrent import DecoderSteps, EncodedSources, RecurrentConfig, RecurrentModel
from summ_ops.nn import CopyHead

__all__ = ["PointerGenerator", "PointerGeneratorConfig"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointerGeneratorConfig(RecurrentConfig):
    """The config of `PointerGenerator`. The defaults are the paper's, before its coverage phase.

    Attributes:
        coverage: Whether attention takes the sum of the earlier steps' weights, and the loss penalizes the overlap.
        coverage_loss_weight: The weight of the coverage loss in `loss`.
    """

    coverage: bool = False
    coverage_loss_weight: float = 1.0


class PointerGenerator(RecurrentModel):
    """An LSTM encoder-decoder whose gate mixes the vocabulary distribution with the attention over source words.

    It takes a `PointerGeneratorConfig`. Ids are extended: `vocab_size + i` is a row's i-th out-of-vocabulary word.
    """

    architecture = "pointer-generator"
    config_class = PointerGeneratorConfig
    copies = True
    config: PointerGeneratorConfig

    def __init__(self, config: PointerGeneratorConfig) -> None:
        super().__init__(config)
        gate_size = 2 * config.hidden_size + self.query_size + config.embedding_size
        self.head = CopyHead(config.hidden_size, config.vocab_size, gate_size=gate_size)

    def _compute_losses(
        self, output: Tensor, steps: DecoderSteps, sources: EncodedSources, labels: Tensor, label_smoothing: float
    ) -> ModelOutput:
        inputs = {"gate_input": _build_gate_input(steps), "source_mask": sources.mask}
        nll_loss = self.head(output, steps.scores, sources.ids, labels, **inputs, label_smoothing=label_smoothing)
        if not self.config.coverage:
            return ModelOutput.from_loss(nll_loss)
        coverage_loss = compute_masked_mean(steps.coverage_loss, labels != IGNORE_INDEX)
        return ModelOutput(nll_loss + self.config.coverage_loss_weight * coverage_loss, nll_loss, coverage_loss)

    def _predict_tokens(self, output: Tensor, steps: DecoderSteps, sources: EncodedSources) -> Prediction:
        assert self.head.gate is not None
        gate = self.head.gate(_build_gate_input(steps)).squeeze(2)
        return Prediction(self.head.vocabulary(output), steps.scores, sources.ids, gate, sources.mask)

    def _list_added_weights(self, saved_config: dict[str, Any]) -> list[str]:
        had_coverage = saved_config.get("coverage")
        if had_coverage and not self.config.coverage:
            raise ValueError("coverage cannot be False for a model trained with it. Set coverage_loss_weight=0.")
        # The weight is initialized to zero, so enabling coverage does not change the likelihood.
        return ["attention.coverage_weight"] if self.config.coverage and not had_coverage else []


def _build_gate_input(steps: DecoderSteps) -> Tensor:
    return torch.cat([steps.context, steps.query, steps.inputs], dim=2)
