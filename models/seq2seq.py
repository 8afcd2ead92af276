"""The attention baseline of See et al. (2017)."""

import dataclasses

from torch import Tensor

from summ_ops.decoding import Prediction
from summ_ops.models.base import ModelOutput
from summ_ops.models.common.recurrent import DecoderSteps, EncodedSources, RecurrentConfig, RecurrentModel
from summ_ops.nn import CopyHead

__all__ = ["Seq2Seq", "Seq2SeqConfig"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(RecurrentConfig):
    """The config of `Seq2Seq`. It has the fields of `RecurrentConfig`, whose defaults are the paper's."""


class Seq2Seq(RecurrentModel):
    """An LSTM encoder-decoder with attention and no copying. It takes a `Seq2SeqConfig`, and rejects extended ids."""

    architecture = "seq2seq"
    config_class = Seq2SeqConfig
    copies = False

    def __init__(self, config: Seq2SeqConfig) -> None:
        super().__init__(config)
        self.head = CopyHead(config.hidden_size, config.vocab_size, gated=False)

    def _compute_losses(
        self, output: Tensor, steps: DecoderSteps, sources: EncodedSources, labels: Tensor, label_smoothing: float
    ) -> ModelOutput:
        self.check_labels(labels)
        return ModelOutput.from_loss(self.head(output, None, None, labels, label_smoothing=label_smoothing))

    def _predict_tokens(self, output: Tensor, steps: DecoderSteps, sources: EncodedSources) -> Prediction:
        return Prediction(self.head.vocabulary(output))
