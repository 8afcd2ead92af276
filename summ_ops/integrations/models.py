"""The subclasses of patched BART and T5. They keep transformers' class names, because config.json records them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import Seq2SeqLMOutput, Seq2SeqModelOutput
from transformers.utils import can_return_tuple

from summ_ops.integrations.config import SummOpsBartConfig, SummOpsT5Config
from summ_ops.integrations.copy_head import BilinearCopyHead
from summ_ops.integrations.left_padding import register_position_hook
from summ_ops.integrations.patched_model import PatchedModel
from summ_ops.integrations.window import patch_encoder
from summ_ops.nn.fusion import is_plain_linear
from summ_ops.nn.vocabulary_loss import compute_vocabulary_loss
from summ_ops.ops.arguments import FLOAT_DTYPES, ID_DTYPES, MASK_DTYPES, ArgumentValidator, get_accumulation_dtype
from summ_ops.ops.copy_log_probs import copy_log_probs
from summ_ops.ops.copy_loss import copy_loss

type CopyArgs = dict[str, Any]
_IGNORE_INDEX = -100


class _BiasedLayer(nn.Module):
    """An output layer followed by a bias that the layer does not own, such as BART's `final_logits_bias`."""

    def __init__(self, layer: nn.Module, bias: Tensor | None) -> None:
        super().__init__()
        self.layer, self.bias = layer, bias

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer(hidden) if self.bias is None else self.layer(hidden) + self.bias


class PatchedSeq2SeqModel(PatchedModel):
    """Replaces the logits and the loss of a transformers model, and passes the source ids to its copy head."""

    lm_head: nn.Linear
    prepare_decoder_input_ids_from_labels: Callable[[Tensor], Tensor]
    copy_head: BilinearCopyHead

    def __init__(self, config: SummOpsBartConfig | SummOpsT5Config) -> None:
        super().__init__(config)
        self.apply_patches()

    def apply_patches(self) -> None:
        if self.config.copy_head and not hasattr(self, "copy_head"):
            weight = self.lm_head.weight
            self.copy_head = BilinearCopyHead(weight.shape[1], device=weight.device, dtype=weight.dtype).train(
                self.training
            )

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Any = None,
        *,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        source_ids: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        """Runs the base model's `forward`. With copying enabled, `logits` are the mixture's log-probabilities.

        In training mode, `logits` is None if the loss is fused.

        Args:
            source_ids: [B,S], the token id that each source position copies. Defaults to `input_ids`.
            num_items_in_batch: The divisor of the summed loss. Defaults to the number of labels that are not -100.
        """
        if labels is not None and decoder_input_ids is None and decoder_inputs_embeds is None:
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
        states = self._run_encoder_decoder(
            input_ids=input_ids,
            attention_mask=attention_mask,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
            encoder_outputs=encoder_outputs,
            inputs_embeds=inputs_embeds,
            decoder_inputs_embeds=decoder_inputs_embeds,
            use_cache=use_cache if labels is None else bool(use_cache),
            return_dict=True,
            **kwargs,
        )
        source_ids = input_ids if source_ids is None else source_ids
        copy_args = self._build_copy_args(states, source_ids, attention_mask) if self._is_copying else {}
        hidden, bias = self._get_lm_head_inputs(states["last_hidden_state"])
        fused = labels is not None and (self._is_copying or self.config.fused_loss)

        loss: Any = None
        logits: Any = None
        if not (fused and self.training):
            logits = self._compute_logits(hidden, bias, copy_args)
        if labels is not None:
            labels = labels.to(hidden.device)
            if fused:
                loss = self._compute_fused_loss(hidden, bias, copy_args, labels)
            else:
                loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
            label_count = (labels != _IGNORE_INDEX).sum() if num_items_in_batch is None else num_items_in_batch
            loss = loss / torch.as_tensor(label_count, device=loss.device).clamp(min=1)
        other_outputs = {name: value for name, value in states.items() if name != "last_hidden_state"}
        return Seq2SeqLMOutput(loss=loss, logits=logits, **other_outputs)

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """Runs the base model's `generate`, which expands `source_ids` to the beams and passes it to each step."""
        if self._is_copying and kwargs.get("source_ids") is None:
            kwargs["source_ids"] = kwargs.get("input_ids") if inputs is None else inputs
        if self._is_copying and not isinstance(kwargs.get("assistant_model"), PatchedSeq2SeqModel | None):
            raise TypeError("assistant_model also receives source_ids, so call add_copy_head on it first")
        return super().generate(inputs, *args, **kwargs)  # type: ignore[misc]

    @property
    def _is_copying(self) -> bool:
        return self.config.copy_head and self.config.copying

    def _build_copy_args(self, states: Seq2SeqModelOutput, source_ids: Tensor | None, mask: Tensor | None) -> CopyArgs:
        """Returns the source-side arguments of `copy_loss` and `copy_log_probs`."""
        if source_ids is None:
            raise ValueError(
                "a copy head needs the source's token ids, which inputs_embeds and encoder_outputs do not contain; "
                "pass them as source_ids, or set model.config.copying = False"
            )
        source, mask = states["encoder_last_hidden_state"], None if mask is None else mask.bool()
        validator = ArgumentValidator()
        validator.check_tensor("the encoder's output", source, "BSE", FLOAT_DTYPES)
        validator.check_tensor("source_ids", source_ids, "BS", ID_DTYPES)
        if mask is not None:
            validator.check_tensor("attention_mask", mask, "BS", MASK_DTYPES)
        scores, gate = self.copy_head(states["last_hidden_state"], source)
        # The ops accept these in float32 with logits of any dtype, which `final_logits_bias` may have promoted.
        dtype = get_accumulation_dtype(scores.dtype)
        return {"copy_scores": scores.to(dtype), "source_ids": source_ids, "gate": gate.to(dtype), "source_mask": mask}

    def _compute_logits(self, hidden: Tensor, bias: Tensor | None, copy_args: CopyArgs) -> Tensor:
        logits = self.lm_head(hidden) if bias is None else self.lm_head(hidden) + bias
        return copy_log_probs(logits, **copy_args, extended_size=logits.shape[2]) if copy_args else logits

    def _compute_fused_loss(self, hidden: Tensor, bias: Tensor | None, copy_args: CopyArgs, labels: Tensor) -> Tensor:
        options = copy_args or {"copy_scores": None, "source_ids": None}
        options = options | {"target_ids": labels, "label_smoothing": self.config.label_smoothing, "reduction": "sum"}
        if is_plain_linear(self.lm_head):
            return copy_loss(hidden, self.lm_head.weight, bias, **options)
        return compute_vocabulary_loss(_BiasedLayer(self.lm_head, bias), hidden, **options)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, BilinearCopyHead):
            module.reset_parameters()

    def _run_encoder_decoder(self, **inputs: Any) -> Seq2SeqModelOutput:
        """Runs the encoder and the decoder."""
        raise NotImplementedError

    def _get_lm_head_inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the input of `lm_head`, and the bias [V] that is added to its output."""
        raise NotImplementedError


class BartForConditionalGeneration(PatchedSeq2SeqModel, transformers.BartForConditionalGeneration):
    config: SummOpsBartConfig

    def apply_patches(self) -> None:
        super().apply_patches()
        register_position_hook(self.model.encoder)
        if self.config.window_radius is not None:
            patch_encoder(self.model.encoder, self.config)

    def _run_encoder_decoder(self, **inputs: Any) -> Seq2SeqModelOutput:
        return self.model(**inputs)

    def _get_lm_head_inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        return hidden, self.final_logits_bias[0]


class T5ForConditionalGeneration(PatchedSeq2SeqModel, transformers.T5ForConditionalGeneration):
    config: SummOpsT5Config

    def _run_encoder_decoder(self, **inputs: Any) -> Seq2SeqModelOutput:
        # This class contains no T5Model, but has the `encoder` and `decoder` attributes that T5Model.forward uses.
        return transformers.T5Model.forward(self, **inputs)

    def _get_lm_head_inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        return hidden * self.model_dim**-0.5 if self.config.scale_decoder_outputs else hidden, None


PATCHED_CLASSES: dict[type, Any] = {
    transformers.BartForConditionalGeneration: BartForConditionalGeneration,
    transformers.T5ForConditionalGeneration: T5ForConditionalGeneration,
}
for model_class in PATCHED_CLASSES.values():
    transformers.AutoConfig.register(model_class.config_class.model_type, model_class.config_class)
    transformers.AutoModelForSeq2SeqLM.register(model_class.config_class, model_class)
