"""The base class of the BART family: tied input and output embeddings, and initialization from a `Bart`."""

import dataclasses
import re
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from summ_ops.decoding import GenerationConfig, Prediction
from summ_ops.models.base import Model, ModelOutput
from summ_ops.models.common.transformer import BartConfig, enable_checkpointing
from summ_ops.models.serialization.pretrained import SkipRandomInitialization
from summ_ops.nn.initialization import Embedding, Initializable
from summ_ops.nn.int8 import Int8Embedding, reject_for_int8
from summ_ops.ops.copy_loss import copy_loss
from summ_ops.ops.int8_linear import Int8Weight
from summ_ops.ops.linear import linear

_INT8_WEIGHT_NAME = re.compile(
    r"(.*embedding|lm_head|.*(attention\.out_proj|\.expand|\.contract))\.weight|.*\.in_proj_weight"
)


class TiedModel(Initializable, Model):
    """A Transformer whose embedding table is also its output projection."""

    copies, reads = False, "subwords"
    config: BartConfig
    logits_bias: Tensor | None
    gradient_checkpointing_enable = enable_checkpointing

    def __init__(self, config: BartConfig) -> None:
        super().__init__(config)
        self.generation_config = GenerationConfig(max_new_tokens=min(100, self.max_target_tokens or 100))
        self.embedding = Embedding(config.vocab_size, config.d_model, config.pad_token_id)
        self.register_buffer("logits_bias", torch.zeros(config.vocab_size) if config.has_bias else None)
        self.set_initializers(logits_bias=nn.init.zeros_)

    @classmethod
    def from_bart(cls, bart: "TiedModel", **fields: Any) -> Self:
        """Builds a model with a copy of each weight of `bart` whose name and shape match. The rest are initialized.

        Args:
            bart: A `Bart`, whose device, dtype and training mode the result takes. Another model raises TypeError.
            **fields: Dropout rates, and the fields that this model's config adds. Any other raises ValueError.
        """
        if getattr(bart, "architecture", None) != "bart":
            raise TypeError(f"from_bart takes a Bart, not a {type(bart).__name__}.")
        inherited = dataclasses.asdict(bart.config)
        if fixed_names := [name for name in fields if name in inherited and not name.endswith("dropout")]:
            raise ValueError(f"{fixed_names[0]} is inherited from bart.config, and cannot be overridden.")
        with SkipRandomInitialization():
            model = cls(cast(BartConfig, cls.config_class.from_dict(inherited | fields)))
        shapes = {name: weight.shape for name, weight in model.state_dict().items()}
        candidates = model._map_bart_weights(bart)
        weights = {name: weight for name, weight in candidates.items() if weight.shape == shapes.get(name)}
        for prefix, module in model.named_modules():
            if any(name not in weights for name, _ in module.named_parameters(prefix, recurse=False)):
                cast(Initializable, module).reset_parameters()
        model.to(bart.embedding.weight).load_state_dict(weights, strict=False)
        return model.train(bart.training)

    def _map_bart_weights(self, bart: "TiedModel") -> dict[str, Tensor]:
        """Returns the weights that `from_bart` may copy, under this model's names."""
        return bart.state_dict()

    def _list_int8_weights(self) -> list[str]:
        """Position tables and the small heads of classifiers stay in float32."""
        return [name for name, _ in self.named_parameters() if _INT8_WEIGHT_NAME.fullmatch(name)]

    def _check_not_int8(self, action: str) -> None:
        """Raises before any state changes. The int8 layers would raise only after their parents have changed."""
        if isinstance(self.embedding, Int8Embedding):
            reject_for_int8(action)

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._check_not_int8("be trained")
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._check_not_int8("load a state dict")
        super()._load_from_state_dict(*args)

    @property
    def max_target_tokens(self) -> int | None:
        return self.config.max_position_embeddings

    def embed_tokens(
        self, ids: Tensor, name: str, limit: int | None, mask: Tensor | None = None, table: nn.Embedding | None = None
    ) -> Tensor:
        """Embeds `ids` [B,N], and checks that N is at most `limit`. `name` identifies the argument in errors."""
        if limit is not None and ids.shape[1] > limit:
            raise ValueError(f"{name} has {ids.shape[1]:,} tokens, but this model has {limit:,} positions for it.")
        table = table or self.embedding
        return table(self.sanitize_ids(ids, name, mask, table.num_embeddings))

    def _compute_logits(self, hidden: Tensor, *, unrounded: bool = False) -> Tensor:
        return linear(hidden, self.embedding.weight, self.logits_bias, unrounded=unrounded)

    def _compute_output(self, hidden: Tensor, labels: Tensor | None, label_smoothing: float) -> ModelOutput:
        if labels is None:
            logits = self._compute_logits(hidden)
            return ModelOutput(logits=logits, log_probs=Prediction(logits).log_probs())
        self.check_labels(labels)
        return ModelOutput.from_loss(self._compute_loss(hidden, labels, label_smoothing))

    def _compute_loss(self, hidden: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        weight, bias = self.embedding.weight, self.logits_bias
        if isinstance(weight, Int8Weight):
            weight = weight.dequantize()
        return copy_loss(hidden, weight, bias, None, None, labels, label_smoothing=label_smoothing)
