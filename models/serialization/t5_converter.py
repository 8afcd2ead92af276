"""Converts T5 and mT5 checkpoints between transformers' format and the native config and weight names."""

from typing import Any, ClassVar

from summ_ops.io.weight_files import LazyWeight
from summ_ops.models.common.transformer import TextToTextConfig
from summ_ops.models.serialization.bart_converter import EMBEDDING_NAMES, BartConverter
from summ_ops.models.serialization.checkpoint import CheckpointContents

# The first releases saved this weight, which the model never reads.
_UNUSED_WEIGHT = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
_OTHER_DROPOUT_FIELDS = ("attention_dropout", "activation_dropout")  # transformers has one rate for all three


class T5Converter(BartConverter):
    model_type = "t5"
    hf_class_name = "T5ForConditionalGeneration"
    base_model_prefix = ""
    hf_field_names: ClassVar[dict[str, str]] = {
        "encoder_layers": "num_layers",
        "decoder_layers": "num_decoder_layers",
        "encoder_attention_heads": "num_heads",
        "decoder_attention_heads": "num_heads",
        "encoder_ffn_dim": "d_ff",
        "decoder_ffn_dim": "d_ff",
        "activation_function": "dense_act_fn",
        "dropout": "dropout_rate",
        "max_source_tokens": "n_positions",
    }

    def get_hf_field_name(self, native_name: str) -> str | None:
        return None if native_name in _OTHER_DROPOUT_FIELDS else super().get_hf_field_name(native_name)

    def _get_stack_prefixes(self, stack: str, config: dict[str, Any]) -> dict[str, str]:
        feed_forward = f"block.#.layer.{1 if stack == 'encoder' else 2}."
        prefixes = {
            "relative_bias.table.": "block.0.layer.0.SelfAttention.relative_attention_bias.",
            "norm.": "final_layer_norm.",
            "layers.#.attention.in_proj_": "block.#.layer.0.SelfAttention.{q,k,v}.",
            "layers.#.attention.out_proj.": "block.#.layer.0.SelfAttention.o.",
            "layers.#.attention_norm.": "block.#.layer.0.layer_norm.",
            "layers.#.expand.": feed_forward
            + "DenseReluDense."
            + ("wi_{0,1}." if config.get("is_gated_act") else "wi."),
            "layers.#.contract.": feed_forward + "DenseReluDense.wo.",
            "layers.#.feed_forward_norm.": feed_forward + "layer_norm.",
        }
        if stack == "encoder":
            return prefixes
        return prefixes | {
            "layers.#.cross_attention.in_proj_": "block.#.layer.1.EncDecAttention.{q,k,v}.",
            "layers.#.cross_attention.out_proj.": "block.#.layer.1.EncDecAttention.o.",
            "layers.#.cross_norm.": "block.#.layer.1.layer_norm.",
        }

    def _convert_config_to_hf(self, config: dict[str, Any]) -> dict[str, Any]:
        hf_config = super()._convert_config_to_hf(config)
        for name in _OTHER_DROPOUT_FIELDS:
            if config[name] == config["dropout"]:
                del hf_config[name]
        activation = "gated-" * config["is_gated_act"] + config["activation_function"]
        return hf_config | {"feed_forward_proj": activation.replace("gated-gelu_new", "gated-gelu")}

    def _convert_config_from_hf(self, contents: CheckpointContents[LazyWeight]) -> dict[str, Any]:
        hf_config, weights = contents.config, contents.weights
        config = super()._convert_config_from_hf(contents)
        defaults = self._get_derived_fields(hf_config)
        # As in transformers, two saved tables decide this: the field has also meant "scale the output" since T5 1.1.
        table = next((weights[name] for name in EMBEDDING_NAMES[:-1] if name in weights), None)
        head, is_valid = weights.get("lm_head.weight"), isinstance(config.get("tie_word_embeddings", True), bool)
        if table is not None and head is not None and is_valid:
            config["tie_word_embeddings"] = table.equals(head)
        return {"tie_word_embeddings": True} | defaults | config

    def _get_derived_fields(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        """Returns the values that transformers derives for the fields that config.json may omit."""
        defaults = self.config_class()
        fields = dict.fromkeys(_OTHER_DROPOUT_FIELDS, hf_config.get("dropout_rate", defaults.dropout))
        fields["decoder_layers"] = hf_config.get("num_layers", defaults.encoder_layers)
        fields["scale_decoder_outputs"] = hf_config.get("tie_word_embeddings") is not False
        if (activation := hf_config.get("feed_forward_proj")) is not None:
            name = str(activation).removeprefix("gated-")
            fields["is_gated_act"] = name != activation
            fields["activation_function"] = "gelu_new" if activation == "gated-gelu" else name
        return fields

    def _merge_embeddings(self, hf_weights: dict[str, LazyWeight], config: TextToTextConfig) -> dict[str, LazyWeight]:
        weights = super()._merge_embeddings(hf_weights, config)
        weights.pop(_UNUSED_WEIGHT, None)
        return weights


class MT5Converter(T5Converter):
    model_type = "mt5"
    hf_class_name = "MT5ForConditionalGeneration"

    def _convert_config_from_hf(self, contents: CheckpointContents[LazyWeight]) -> dict[str, Any]:
        config = super()._convert_config_from_hf(contents)
        return config if "scale_decoder_outputs" in contents.config else config | {"scale_decoder_outputs": False}
