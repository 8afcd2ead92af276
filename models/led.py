"""LED, the Longformer Encoder-Decoder (Beltagy et al., 2020): BART with sliding windows and global tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from summ_ops.models.bart import BartNetwork
from summ_ops.models.base import ModelOutput
from summ_ops.models.common.stacks import EncoderStack
from summ_ops.models.common.transformer import BartConfig, EncoderLayer, LearnedPositions
from summ_ops.models.serialization.converters import register_converter
from summ_ops.models.serialization.family_converters import LEDConverter
from summ_ops.nn import Padding, WindowAttention
from summ_ops.ops.arguments import get_accumulation_dtype
from summ_ops.ops.attention import segment_attention
from summ_ops.ops.linear import linear

__all__ = ["LED", "LEDConfig"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LEDConfig(BartConfig):
    """The config of `LED`.

    Attributes:
        max_source_positions: The maximum source length. `max_position_embeddings` limits only the target.
        attention_window: The even width of the encoder's windows, which is twice their radius, or one for each layer.
    """

    max_source_positions: int = 16_384
    attention_window: int | Sequence[int] = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.attention_window, list):
            object.__setattr__(self, "attention_window", tuple(self.attention_window))
        windows = self.get_windows()
        if len(windows) != self.encoder_layers or not all(
            type(x) is int and 0 < x < 2**31 and x % 2 == 0 for x in windows
        ):
            raise ValueError(
                f"attention_window must be a positive even 32-bit integer, or a list of {self.encoder_layers} of them, "
                f"but is {self.attention_window!r}."
            )
        if self.scale_embedding:
            raise ValueError("scale_embedding must be False, because LED does not scale its embeddings.")

    def get_windows(self) -> tuple[Any, ...]:
        """Returns the window width of each encoder layer."""
        window = self.attention_window
        return window if isinstance(window, tuple) else (window,) * self.encoder_layers


class LongformerAttention(WindowAttention):
    """`WindowAttention` in which a global token attends to all others through a second set of QKV projections."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.global_proj_weight = nn.Parameter(torch.empty(3 * self.embed_dim, self.embed_dim))
        self.global_proj_bias = nn.Parameter(torch.empty(3 * self.embed_dim))

    def forward(self, tokens: Tensor, *, mask: Padding, global_mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`tokens` and the result have the layout of `mask.remove`. `global_mask` [B,N] is False at padding."""
        output = super().forward(tokens, mask=mask, global_mask=global_mask)
        if global_mask is None:
            return output
        is_global = mask.remove(global_mask)
        if tokens.is_cpu and not torch.compiler.is_compiling():  # elsewhere, counting is a host sync or a graph break
            count = max(global_mask.sum(1).tolist(), default=0)
            if count * self.num_heads <= self.embed_dim:
                heads = self._attend_from_few_tokens(mask.restore(tokens), mask.mask, global_mask, count)
                return output.index_put((is_global,), self.out_proj(heads))
        projected = mask.restore(linear(tokens, self.global_proj_weight, self.global_proj_bias))
        q, k, v = projected.unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        heads = segment_attention(q, k, v, key_mask=mask.mask, query_mask=global_mask, dropout_p=self._dropout_p)
        return self._project_output(heads, mask, mask).where(is_global[..., None], output)

    def _attend_from_few_tokens(self, states: Tensor, mask: Tensor | None, global_mask: Tensor, count: int) -> Tensor:
        """Returns the concatenated heads [P,E] of the P global tokens, of which a row has at most G = `count`.

        Both `q . (W x)` and `sum(p * (W x))` are linear in x, so the key and value weights are applied to the G queries
        instead of the N states. That takes 2GHE multiply-adds per state instead of 2EE, and saves no keys or values.
        The key bias adds a constant to a query's scores, which the softmax cancels.
        """
        q_weight, k_weight, v_weight = self.global_proj_weight.view(3, self.num_heads, self.head_dim, -1)
        q_bias, _, v_bias = self.global_proj_bias.view(3, self.num_heads, -1)
        is_valid, indices = (x[:, :count] for x in global_mask.sort(dim=1, descending=True, stable=True))
        q = torch.einsum("bge,hde->bghd", states.take_along_dim(indices[..., None], 1), q_weight) + q_bias
        scores = torch.einsum(
            "bghe,bne->bghn", torch.einsum("bghd,hde->bghe", q * self.head_dim**-0.5, k_weight), states
        )
        if mask is not None:  # a finite value, because a row may have no valid token
            scores = scores.masked_fill(~mask[:, None, None], torch.finfo(scores.dtype).min)
        weights = F.dropout(scores.softmax(3, get_accumulation_dtype(scores.dtype)), self._dropout_p).to(scores.dtype)
        heads = torch.einsum("bghe,hde->bghd", torch.einsum("bghn,bne->bghe", weights, states), v_weight)
        return (heads + weights.sum(3, keepdim=True) * v_bias)[is_valid].flatten(1)


@register_converter(LEDConverter(LEDConfig))
class LED(BartNetwork):
    """BART with an encoder whose cost is linear in the source length. It takes an `LEDConfig`."""

    architecture = "led"
    config_class = LEDConfig
    extra_inputs = ("global_attention_mask",)
    config: LEDConfig

    def _build_positions(self) -> nn.Module:
        return LearnedPositions(self.config, self.config.max_position_embeddings, offset=0)

    def _build_encoder(self) -> EncoderStack:
        config = self.config
        layers = (EncoderLayer(config, window // 2, LongformerAttention) for window in config.get_windows())
        return EncoderStack(config, LearnedPositions(config, config.max_source_positions, offset=0), layers)

    @property
    def max_source_tokens(self) -> int:
        return self.config.max_source_positions

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        label_smoothing: float = 0.0,
        global_attention_mask: Tensor | None = None,
    ) -> ModelOutput:
        """Runs the model with teacher forcing. The other arguments and the result are those of `Bart.forward`.

        Args:
            global_attention_mask: [B,S], nonzero for a token that attends to, and is attended to by, all others. As in
                transformers, the default is no global token. `Summarizer` and the commands make the first one global.
        """
        arguments = input_ids, attention_mask, labels, decoder_input_ids, label_smoothing
        return self._run_teacher_forcing(*arguments, global_attention_mask=global_attention_mask)

    def encode_source(self, input_ids: Tensor, source_mask: Tensor, padding: Padding, **inputs: Any) -> Tensor:
        if (global_mask := inputs.get("global_attention_mask")) is not None:
            self._check_extra_input(input_ids, "global_attention_mask", global_mask)
            global_mask = global_mask.bool() & source_mask
        return super().encode_source(input_ids, source_mask, padding, global_mask=global_mask)
