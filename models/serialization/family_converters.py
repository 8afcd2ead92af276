"""The converters of mBART, Pegasus and LED, whose checkpoints differ from BART's in a few names and defaults."""

from typing import Any, ClassVar

from summ_ops.io.weight_files import LazyWeight
from summ_ops.models.serialization.bart_converter import BartConverter
from summ_ops.models.serialization.checkpoint import CheckpointContents

_PEGASUS_UNK_TOKEN_ID = 105  # in the released tokenizer; transformers' config does not record it


class MBartConverter(BartConverter):
    model_type = "mbart"
    hf_class_name = "MBartForConditionalGeneration"

    def _convert_config_from_hf(self, contents: CheckpointContents[LazyWeight]) -> dict[str, Any]:
        """Only generation reads mBART's start token, so the config takes the one that transformers generates from."""
        config = super()._convert_config_from_hf(contents)
        self.config_class(**config)  # validates the saved value, which the next line may replace
        if (start_token_id := contents.generation_options.get("decoder_start_token_id")) is not None:
            config["decoder_start_token_id"] = start_token_id
        return {"decoder_start_token_id": config.get("bos_token_id", 0)} | config


class PegasusConverter(BartConverter):
    model_type = "pegasus"
    hf_class_name = "PegasusForConditionalGeneration"

    def _get_stack_prefixes(self, stack: str, config: dict[str, Any]) -> dict[str, str]:
        prefixes = super()._get_stack_prefixes(stack, config).items()
        return {native: hf for native, hf in prefixes if "positions" not in native} | {"positions.": "embed_positions."}

    def _convert_config_from_hf(self, contents: CheckpointContents[LazyWeight]) -> dict[str, Any]:
        config = super()._convert_config_from_hf(contents)
        if type(vocab_size := config.get("vocab_size")) is int and vocab_size > _PEGASUS_UNK_TOKEN_ID:
            config.setdefault("unk_token_id", _PEGASUS_UNK_TOKEN_ID)
        return config


class LEDConverter(BartConverter):
    model_type = "led"
    hf_class_name = "LEDForConditionalGeneration"
    base_model_prefix = "led."
    hf_field_names: ClassVar[dict[str, str]] = {
        "max_source_positions": "max_encoder_position_embeddings",
        "max_position_embeddings": "max_decoder_position_embeddings",
    }

    def _get_stack_prefixes(self, stack: str, config: dict[str, Any]) -> dict[str, str]:
        prefixes = super()._get_stack_prefixes(stack, config)
        if stack == "decoder":
            return prefixes
        return prefixes | {
            "layers.#.attention.in_proj_": "layers.#.self_attn.longformer_self_attn.{query,key,value}.",
            "layers.#.attention.global_proj_": "layers.#.self_attn.longformer_self_attn.{query,key,value}_global.",
            "layers.#.attention.out_proj.": "layers.#.self_attn.output.",
        }
