"""mBART (Liu et al., 2020) and mBART-50: BART with pre-norm layers, and a language code in each text."""

import dataclasses

import torch
from torch import Tensor

from summ_ops.models.bart import BartNetwork
from summ_ops.models.base import IGNORE_INDEX
from summ_ops.models.common.transformer import BartConfig
from summ_ops.models.serialization.converters import register_converter
from summ_ops.models.serialization.family_converters import MBartConverter

__all__ = ["MBart", "MBartConfig"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MBartConfig(BartConfig):
    """The config of `MBart`. `Summarizer` and the commands apply the language codes; the model does not read them.

    Attributes:
        src_lang: The code of the source's language, such as "fr_XX". Defaults to the tokenizer's.
        tgt_lang: The code of the output's language. Defaults to the checkpoint's, and otherwise to `src_lang`.
    """

    pre_norm = True

    src_lang: str | None = None
    tgt_lang: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "src_lang", "tgt_lang":
            if not isinstance(code := getattr(self, name), str | None):
                raise ValueError(f"{name} must be a language code such as en_XX, but is {code!r}.")


@register_converter(MBartConverter(MBartConfig))
class MBart(BartNetwork):
    """A multilingual BART with pre-norm layers. It takes an `MBartConfig`.

    By default, `decoder_input_ids` are the labels rotated right: the last one, a language code or EOS, comes first.
    """

    architecture = "mbart"
    config_class = MBartConfig
    config: MBartConfig

    def get_decoder_input_ids(
        self, input_ids: Tensor, labels: Tensor | None, decoder_input_ids: Tensor | None
    ) -> Tensor:
        shifted = super().get_decoder_input_ids(input_ids, labels, decoder_input_ids)
        if labels is None or decoder_input_ids is not None:
            return shifted
        padded = labels.masked_fill(labels == IGNORE_INDEX, self.config.pad_token_id)
        last_indices = ((padded != self.config.pad_token_id).sum(1, keepdim=True) - 1).clamp(min=0)
        return torch.cat([padded.gather(1, last_indices), shifted[:, 1:]], 1)
